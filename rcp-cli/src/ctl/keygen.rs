//! `rcp-ctl keygen`.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use rcp_sys::{Config, Key};
use serde_json::json;

use crate::command::Status;
use crate::output::{self, printable};
use crate::settings::Settings;

/// Make a cluster key, in a new file that only its owner can read
#[derive(Args, Debug)]
pub(super) struct Keygen {
    /// Where to put it [default: where the other commands look first]
    file: Option<PathBuf>,

    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    settings: Settings,
}

impl Keygen {
    pub(super) fn run(self) -> anyhow::Result<Status> {
        let file = self.file.or(self.settings.key).or_else(|| Config::new().first_key_file());
        let file = file.context("there is no home directory: name a file for the key")?;
        if let Some(folder) = file.parent() {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
            made.with_context(|| format!("cannot make the folder {}", folder.display()))?;
        }
        Key::generate().write_new(&file)?;

        let file = file.to_string_lossy();
        if self.json {
            output::json(true, &json!({ "file": file }))?;
        } else {
            let file = printable(&file);
            output::line(format_args!("Wrote {file}. Copy it to every node, with `scp -p`."))?;
        }
        Ok(Status::Success)
    }
}
