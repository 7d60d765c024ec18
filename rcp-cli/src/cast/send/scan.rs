//! The result of walking the sources.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::Serialize;

use crate::cast::exclude::Excludes;
use crate::cast::manifest::{EntryId, Kind, Manifest, is_reserved};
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
    /// Where the entries at the top of DIR are.
    pub roots: HashMap<EntryId, PathBuf>,
    /// The folder that `--contents` sends.
    pub contents_of: Option<PathBuf>,
    /// The name under which it arrives, if there is one source.
    pub name: Option<OsString>,
    pub unreadable: Vec<Unreadable>,
}

/// Something at the source that cannot be sent.
#[derive(Clone, Debug, Serialize)]
pub struct Unreadable {
    pub path: String,
    pub error: String,
}

impl Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", cannot_read(self.path.as_ref()), self.error)
    }
}

impl Scan {
    pub fn name(&self) -> Option<&OsStr> {
        self.name.as_deref()
    }

    /// Where the entry is on this host.
    pub fn path(&self, id: EntryId) -> PathBuf {
        let entry = &self.manifest[id];
        let Some(parent) = entry.parent else { return self.roots[&id].clone() };
        let mut path = self.path(parent);
        path.push(&entry.name);
        path
    }

    /// With `--delete`, tells the receivers where the sources lie, in case that is below their DIR.
    pub fn protect_sources(&mut self) {
        if self.manifest.deletion.is_none() {
            return;
        }
        let named = self.roots.values().chain(&self.contents_of).cloned();
        let followed = self.manifest.followed.keys().map(|&id| self.path(id));
        let real = Vec::from_iter(named.chain(followed).filter_map(|it| it.canonicalize().ok()));
        let paths: HashSet<_> = real.iter().flat_map(|path| path.ancestors()).collect();
        let identity =
            |path: &Path| Some((path.metadata().ok()?.ino(), path.file_name()?.to_owned()));
        if let Some(deletion) = &mut self.manifest.deletion {
            deletion.sources = paths.into_iter().filter_map(identity).collect();
        }
    }

    /// With `--delete`, fails if a folder has gained a name since it was scanned. A receiver whose
    /// DIR holds the source would otherwise delete the only copy.
    pub fn check_nothing_added(&self) -> Result<()> {
        let Self { manifest, stamps, .. } = self;
        let Some(deletion) = &manifest.deletion else { return Ok(()) };
        let excludes = Excludes::new(&deletion.excludes)?;
        let known = LazyCell::new(|| {
            let sent = manifest.iter().map(|(_, it)| (it.parent, &*it.name));
            sent.chain(manifest.left_out().map(|it| (it.parent, &*it.name))).collect::<HashSet<_>>()
        });
        let folders = manifest.iter().filter(|(_, entry)| entry.kind == Kind::Folder);
        let touched = folders.map(|(id, _)| (id, self.path(id))).filter(|(id, path)| {
            !fs::metadata(path).is_ok_and(|now| FileStamp::of(&now) == stamps[id.index()])
        });
        let top = self.contents_of.clone().map(|path| (None, path));
        for (folder, path) in top.into_iter().chain(touched.map(|(id, path)| (Some(id), path))) {
            for child in fs::read_dir(&path).with_context(|| cannot_read(&path))? {
                let child = child.with_context(|| cannot_read(&path))?;
                let (name, is_folder) =
                    (child.file_name(), child.file_type().is_ok_and(|it| it.is_dir()));
                ensure!(
                    known.contains(&(folder, &*name))
                        || is_reserved(&name)
                        || excludes.matches(|| manifest.path_in(folder, &name), is_folder),
                    changed(path.display())
                );
            }
        }
        Ok(())
    }
}

pub fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

pub fn changed(what: impl Display) -> Error {
    anyhow!("{what} changed while it was being sent; send it again when it is at rest")
}
