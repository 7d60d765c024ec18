//! Finds the symbolic links that would dangle if a receiver held nothing but the transfer.

use std::path::{Component, Path};

use crate::cast::manifest::{EntryId, Kind, Manifest, Names};

/// The kernel follows no more links than this for one path.
const MAX_HOPS: u32 = 40;

pub fn dangling(manifest: &Manifest) -> Vec<EntryId> {
    let is_link = |kind: &Kind| matches!(kind, Kind::Symlink(_));
    let mut links: Vec<_> =
        manifest.iter().filter(|(_, entry)| is_link(&entry.kind)).map(|(id, _)| id).collect();
    if !links.is_empty() {
        let names = manifest.names();
        links.retain(|&id| Walk { manifest, names: &names, hops: 0 }.enter(id).is_err());
    }
    links
}

struct Dangles;

/// Resolves a path as the kernel would, in the manifest. `None` is the receiver's DIR.
struct Walk<'a> {
    manifest: &'a Manifest,
    names: &'a Names<'a>,
    hops: u32,
}

impl Walk<'_> {
    fn enter(&mut self, id: EntryId) -> Result<Option<EntryId>, Dangles> {
        let manifest = self.manifest;
        let Kind::Symlink(target) = &manifest[id].kind else { return Ok(Some(id)) };
        self.hops += 1;
        if self.hops > MAX_HOPS {
            return Err(Dangles);
        }
        Path::new(target).components().try_fold(manifest[id].parent, |at, step| match step {
            _ if at.is_some_and(|at| manifest[at].kind != Kind::Folder) => Err(Dangles),
            Component::CurDir => Ok(at),
            Component::ParentDir => Ok(manifest[at.ok_or(Dangles)?].parent),
            Component::Normal(name) => self.enter(*self.names.get(&(at, name)).ok_or(Dangles)?),
            Component::RootDir | Component::Prefix(_) => Err(Dangles),
        })
    }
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
        !dangling(&tree).is_empty()
    }

    #[test]
    fn links_within_the_transfer_are_sound() {
        for target in ["lib/data", "./lib64/data", "lib64/../lib", "../beside", "../top/lib", "."] {
            assert!(!dangles(target), "{target}");
        }
    }

    #[test]
    fn links_to_anything_else_dangle() {
        for target in ["/etc/hosts", "../../blobs/1", "../other", "gone", "lib/data/..", "link"] {
            assert!(dangles(target), "{target}");
        }
    }
}
