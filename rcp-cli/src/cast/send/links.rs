//! Finds the symbolic links that would dangle if a receiver held nothing but the transfer, and
//! tells those that stand for data from those that are meant for the system around them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use super::scan::Scan;
use crate::cast::manifest::{EntryId, Kind, Manifest, Names};

/// The kernel follows no more links than this for one path.
const MAX_HOPS: u32 = 40;
/// The folders of `/` that every node has a version of.
const SYSTEM_FOLDERS: [&str; 11] =
    ["bin", "boot", "etc", "lib", "lib32", "lib64", "libx32", "proc", "sbin", "sys", "usr"];
/// So it is with these, but they also hold users' data, as in `/dev/shm` and `/run/media`.
const RUNTIME_FOLDERS: [&str; 3] = ["/dev", "/run", "/var/run"];

/// The links whose targets are not sent.
#[derive(Default)]
pub struct Leaving {
    /// Those that may stand for data.
    pub dangling: Vec<EntryId>,
    /// Those to a system path, such as `/usr/bin/env`.
    pub to_system: Vec<EntryId>,
    /// Those of a root file system, and a virtualenv's interpreter. A copy of this host's target
    /// in their place would spoil the tree.
    pub of_system: Vec<EntryId>,
}

pub fn leaving(scan: &Scan) -> Leaving {
    let manifest = &scan.manifest;
    let mut links =
        manifest.iter().filter(|(_, it)| matches!(it.kind, Kind::Symlink(_))).peekable();
    let mut leaving = Leaving::default();
    if links.peek().is_none() {
        return leaving;
    }
    let unreadable = manifest.unreadable.iter().map(|it| (it.parent, &*it.name)).collect();
    let tree = Tree { scan, manifest, names: manifest.names(), unreadable };
    for (id, _) in links {
        let list = match tree.enter(id, &mut 0) {
            // The user is told about what is unreadable.
            Ok(_) | Err(End::Unreadable) => continue,
            Err(End::Missing(folder)) if tree.root_above(folder).is_some() => {
                &mut leaving.of_system
            }
            Err(End::Absolute(link, target)) if tree.belongs_to_system(link, target) => {
                &mut leaving.of_system
            }
            Err(End::Absolute(_, target)) if is_system_path(target) => &mut leaving.to_system,
            Err(_) => &mut leaving.dangling,
        };
        list.push(id);
    }
    leaving
}

/// Where a path leaves the manifest.
enum End<'a> {
    /// At this link, with this target.
    Absolute(EntryId, &'a Path),
    /// At a name that this folder lacks.
    Missing(Option<EntryId>),
    Unreadable,
    /// Above DIR, in a loop, or inside something that is no folder.
    Nowhere,
}

/// Resolves paths as the kernel would, in the manifest. `None` is the receiver's DIR.
struct Tree<'a> {
    scan: &'a Scan,
    manifest: &'a Manifest,
    names: Names<'a>,
    unreadable: HashSet<(Option<EntryId>, &'a OsStr)>,
}

impl<'a> Tree<'a> {
    fn enter(&self, id: EntryId, hops: &mut u32) -> Result<Option<EntryId>, End<'a>> {
        let Kind::Symlink(target) = &self.manifest[id].kind else { return Ok(Some(id)) };
        *hops += 1;
        match Path::new(target) {
            _ if *hops > MAX_HOPS => Err(End::Nowhere),
            target if target.is_absolute() => Err(End::Absolute(id, target)),
            target => self.resolve(self.manifest[id].parent, target, hops),
        }
    }

    /// An absolute path takes `from` for its root.
    fn resolve(
        &self,
        from: Option<EntryId>,
        path: &Path,
        hops: &mut u32,
    ) -> Result<Option<EntryId>, End<'a>> {
        path.components().try_fold(from, |at, step| match step {
            _ if at.is_some_and(|at| self.manifest[at].kind != Kind::Folder) => Err(End::Nowhere),
            Component::CurDir | Component::RootDir | Component::Prefix(_) => Ok(at),
            Component::ParentDir => Ok(self.manifest[at.ok_or(End::Nowhere)?].parent),
            Component::Normal(name) => match self.names.get(&(at, name)) {
                Some(&id) => self.enter(id, hops),
                None if self.unreadable.contains(&(at, name)) => Err(End::Unreadable),
                None => Err(End::Missing(at)),
            },
        })
    }

    fn has(&self, folder: Option<EntryId>, name: &str) -> bool {
        self.names.contains_key(&(folder, name.as_ref()))
    }

    /// The top of the root file system that has this folder.
    fn root_above(&self, folder: Option<EntryId>) -> Option<Option<EntryId>> {
        let lineage = folder.into_iter().flat_map(|id| self.manifest.lineage(id));
        lineage.map(Some).chain([None]).find(|&top| self.has(top, "etc") && self.has(top, "usr"))
    }

    fn belongs_to_system(&self, link: EntryId, target: &Path) -> bool {
        let entry = &self.manifest[link];
        let is_interpreter = (entry.parent.map(|bin| &self.manifest[bin]))
            .is_some_and(|bin| bin.name == "bin" && self.has(bin.parent, "pyvenv.cfg"))
            && [&b"python"[..], b"pypy"].iter().any(|it| entry.name.as_bytes().starts_with(it));
        is_interpreter
            || self.root_above(entry.parent).is_some_and(|root| {
                is_system_path(target)
                    || RUNTIME_FOLDERS.iter().any(|folder| target.starts_with(folder))
                    || !matches!(self.resolve(root, target, &mut 0), Err(End::Missing(_)))
                    || !self.scan.path(link).exists()
            })
    }
}

fn is_system_path(target: &Path) -> bool {
    let is_in = |folder: &&str| target.starts_with(Path::new("/").join(folder));
    !target.components().any(|step| step == Component::ParentDir)
        && (SYSTEM_FOLDERS.iter().any(is_in)
            || RUNTIME_FOLDERS.iter().any(is_in) && !target.is_file() && !target.is_dir())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cast::manifest::tests::{entry, file, manifest};

    fn dangles(target: &str) -> bool {
        let tree = manifest([
            entry(None, "top", Kind::Folder),
            entry(Some(0), "lib", Kind::Folder),
            entry(Some(1), "data", file(1, &[])),
            entry(Some(0), "lib64", Kind::Symlink("lib".into())),
            entry(None, "beside", file(1, &[])),
            entry(Some(0), "link", Kind::Symlink(target.into())),
        ]);
        !leaving(&Scan { manifest: tree, ..Scan::default() }).dangling.is_empty()
    }

    #[test]
    fn links_within_the_transfer_are_sound() {
        for target in ["lib/data", "./lib64/data", "lib64/../lib", "../beside", "../top/lib", "."] {
            assert!(!dangles(target), "{target}");
        }
    }

    #[test]
    fn links_to_system_paths_are_left_to_the_node() {
        for target in ["/etc/hosts", "/usr/bin/python3", "/dev/null", "/run/no such.sock"] {
            assert!(!dangles(target), "{target}");
        }
        for target in ["/home/me/blobs/1", "/usr/../home/me", "/dev/shm", "/usrdata", "/opt/a"] {
            assert!(dangles(target), "{target}");
        }
    }

    #[test]
    fn links_to_anything_else_dangle() {
        for target in ["../../blobs/1", "../other", "gone", "lib/data/..", "link"] {
            assert!(dangles(target), "{target}");
        }
    }
}
