//! Standard output as a destination.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result};

use super::store::Sink;

const CANNOT_WRITE: &str = "cannot write to standard output";

pub struct Stdout {
    /// Without the standard library's buffer, which would search the data for line ends.
    file: File,
    written: u64,
    size: u64,
}

impl Stdout {
    /// For a file of `size` bytes; a pipe counts as 0.
    pub fn open(size: u64) -> Result<Self> {
        let file = io::stdout().as_fd().try_clone_to_owned().context(CANNOT_WRITE)?.into();
        Ok(Self { file, written: 0, size })
    }

    fn fill_hole_up_to(&mut self, end: u64) -> Result<()> {
        let mut zeros = io::repeat(0).take(end.saturating_sub(self.written));
        self.written += io::copy(&mut zeros, &mut self.file).context(CANNOT_WRITE)?;
        Ok(())
    }
}

impl Sink for Stdout {
    const IS_SEQUENTIAL: bool = true;

    fn write_at(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.fill_hole_up_to(offset)?;
        self.written = offset + data.len() as u64;
        self.file.write_all(data).context(CANNOT_WRITE)
    }

    fn close(&mut self) -> Result<Vec<String>> {
        self.fill_hole_up_to(self.size)?;
        match self.file.sync_data() {
            // Pipes and terminals have nothing to sync.
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => {
                Err(error).context(CANNOT_WRITE)
            }
            _ => Ok(Vec::new()),
        }
    }
}
