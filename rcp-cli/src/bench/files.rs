//! Saving a series of measurements, as CSV and as SVG.

use std::path::{self, Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use clap::Args;
use nix::unistd::{AccessFlags, access};
use serde::Serialize;

use super::plot::Plot;

#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub(super) struct Files {
    /// Also write every point to this CSV file
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,

    /// Also draw them in this SVG file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

impl Files {
    /// Fails now for a mistyped path, and not after a long measurement. It touches no file.
    pub(super) fn check(&self) -> Result<()> {
        let mut paths = self.csv.iter().chain(&self.svg);
        paths.try_for_each(|path| may_write(path).with_context(|| cannot_write(path)))
    }

    pub(super) fn save(
        &self,
        points: impl IntoIterator<Item: Serialize>,
        plot: &Plot,
    ) -> Result<()> {
        if let Some(path) = &self.csv {
            let mut table = csv::Writer::from_writer(Vec::new());
            points.into_iter().try_for_each(|point| table.serialize(point))?;
            fs::write(path, table.into_inner()?).with_context(|| cannot_write(path))?;
        }
        if let Some(path) = &self.svg {
            fs::write(path, plot.to_svg()?).with_context(|| cannot_write(path))?;
        }
        Ok(())
    }
}

fn may_write(file: &Path) -> io::Result<()> {
    let mut changed = path::absolute(file)?;
    if !file.exists() {
        changed.pop();
    }
    Ok(access(&changed, AccessFlags::W_OK)?)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
