//! The result of walking the sources.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Error, anyhow};

use crate::cast::manifest::{EntryId, Manifest};
use crate::cast::stamp::FileStamp;

/// The manifest, and where on this host each entry came from.
#[derive(Debug, Default)]
pub struct Scan {
    pub manifest: Manifest,
    /// One for each entry.
    pub stamps: Vec<FileStamp>,
    /// The block devices that are sent as files, held open so that nobody mounts them.
    pub devices: HashMap<EntryId, File>,
    /// The contents of the files whose size says nothing about them, as in /proc and /sys.
    pub snapshots: HashMap<EntryId, Vec<u8>>,
    /// The paths that the user named.
    pub roots: HashMap<EntryId, PathBuf>,
}

impl Scan {
    /// The name under which it arrives, if there is one source.
    pub fn name(&self) -> Option<&OsStr> {
        let only = self.roots.keys().next().filter(|_| self.roots.len() == 1)?;
        Some(&self.manifest[*only].name)
    }

    /// Where the entry is on this host.
    pub fn path(&self, id: EntryId) -> PathBuf {
        let entry = &self.manifest[id];
        let Some(parent) = entry.parent else { return self.roots[&id].clone() };
        let mut path = self.path(parent);
        path.push(&entry.name);
        path
    }
}

pub fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

pub fn changed(what: impl Display) -> Error {
    anyhow!("{what} changed while it was being sent; send it again when it is at rest")
}
