//! Bringing this program to the nodes that lack it. `bootstrap.sh` is their half.

use std::fs;

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};

use crate::cast::protocol::protocol_line;

/// The command that runs the first line of its standard input. The script cannot be an argument,
/// since a login shell of the csh family takes no line breaks.
pub const LOADER: &str = r#"read -r s || echo "no script came on standard input; is the remote shell run with -n?"; eval "$(printf %b "$s")""#;
/// Leads the lines by which a node says how far it has come.
pub const MARKER: &str = "rcp-cast-push:";

pub struct Bootstrap {
    pub program: Vec<u8>,
    /// The line that [`LOADER`] reads.
    pub script: String,
}

impl Bootstrap {
    pub fn new() -> Result<Self> {
        // This is the running program, even if an upgrade has replaced its file.
        let program = fs::read("/proc/self/exe")
            .context("cannot read rcp-cast itself; name the nodes' with --remote-command")?;
        let script = format!(
            "version='{}' size={} sha256={} marker={MARKER}\n{}",
            protocol_line(),
            program.len(),
            hex::encode(digest(&SHA256, &program)),
            include_str!("bootstrap.sh")
        );
        Ok(Self { program, script: script.replace('\\', r"\\").replace('\n', r"\n") + "\n" })
    }
}
