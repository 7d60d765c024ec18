//! Takes over what an interrupted transfer staged, and removes the rest of it.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::io;

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use nix::sys::stat::SFlag;
use nix::unistd::Uid;

use super::dirent::{Dirent, file_type};
use super::inode::Inode;
use super::staging::Staging;
use crate::cast::manifest::{Content, EntryId, Kind, Names};
use crate::cast::pieces::{PieceSet, is_zero_in};
use crate::cast::recv::compare::{Comparison, GiveUp};

/// What an earlier run has done of this one's work.
pub struct Recovered {
    /// The staged files and folders that exist.
    pub entries: HashSet<EntryId>,
    pub pieces: PieceSet,
}

pub fn recover(staging: &mut Staging, comparison: Comparison) -> Result<Recovered> {
    let (manifest, layout) = (staging.manifest, comparison.layout);
    let staged = staging.staged();
    let paths: HashSet<_> = staged.iter().map(|&id| manifest.path(id)).collect();
    staging
        .state
        .discard(|path| paths.contains(path))
        .with_context(|| staging.cannot_store(None))?;

    let (mut entries, names) = (HashSet::new(), OnceCell::new());
    for id in staged {
        staging
            .with(id, |staging| prune(&staging.dirent(id)?, id, staging, &names, &mut entries))?;
    }

    let files: Vec<_> = manifest.files().filter(|(id, _)| entries.contains(id)).collect();
    let mut candidates = layout.no_pieces();
    for &(id, content) in &files {
        let length = staging.with(id, |staging| usable_length(staging, id, content))?;
        for number in layout.pieces_of(id).take_while(|&at| layout.piece(at).end() <= length) {
            candidates.set(number, true);
        }
    }
    let open = |id| staging.dirent(id)?.open(OFlag::O_RDONLY);
    let pieces = comparison.matching(candidates, GiveUp::Never, open)?;
    for (id, _) in files.into_iter().filter(|&(id, _)| pieces[layout.pieces_of(id)].not_any()) {
        staging.with(id, |staging| staging.dirent(id)?.remove())?;
        entries.remove(&id);
    }
    Ok(Recovered { entries, pieces })
}

/// Leaves at `dirent` only files and folders that the manifest has there too.
fn prune<'a>(
    dirent: &Dirent,
    id: EntryId,
    staging: &Staging<'a>,
    names: &OnceCell<Names<'a>>,
    kept: &mut HashSet<EntryId>,
) -> io::Result<()> {
    let Some(stat) = dirent.stat()? else { return Ok(()) };
    let entry = &staging.manifest[id];
    // Another user's file under our temporary name would leave that user owning the result.
    let is_ours = stat.st_uid == Uid::effective().as_raw()
        || staging.policy.privileges.owners && stat.st_uid == entry.attributes.user;
    match (&entry.kind, file_type(&stat)) {
        (Kind::Folder, SFlag::S_IFDIR) if is_ours => {
            dirent.unlock(&stat)?;
            for child in dirent.children()? {
                let all = names.get_or_init(|| staging.manifest.names());
                match all.get(&(Some(id), &*child.name)).copied() {
                    Some(child_id) => prune(&child, child_id, staging, names, kept)?,
                    None => child.remove()?,
                }
            }
        }
        (Kind::File(_), SFlag::S_IFREG) if is_ours => {}
        _ => return dirent.remove(),
    }
    kept.insert(id);
    Ok(())
}

/// How much of a staged file is worth comparing.
fn usable_length(staging: &mut Staging, id: EntryId, content: &Content) -> io::Result<u64> {
    let dirent = staging.dirent(id)?;
    // Writing to a file that has a second name could change something outside DIR.
    let found =
        dirent.stat()?.filter(|stat| stat.st_nlink == 1 && stat.st_size as u64 <= content.size);
    let Some(stat) = found else { return Ok(0) };
    dirent.unlock(&stat)?;
    staging.verified.set(id, &Inode::At(&dirent).stat()?);
    let fits =
        content.holes.is_empty() || is_zero_in(&dirent.open(OFlag::O_RDONLY)?, &content.holes)?;
    Ok(if fits { stat.st_size as u64 } else { 0 })
}
