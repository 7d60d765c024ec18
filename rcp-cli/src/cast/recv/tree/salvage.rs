//! Takes over what an interrupted transfer staged, and removes the rest of it.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::io;

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use nix::sys::stat::SFlag;
use nix::unistd::Uid;

use super::inode::Inode;
use super::site::Site;
use super::spot::{Spot, file_type};
use crate::cast::manifest::{Content, EntryId, Kind, Names};
use crate::cast::pieces::{PieceSet, is_zero_in};
use crate::cast::recv::compare::{Comparison, GiveUp};

/// What an earlier run has done of this one's work.
pub struct Salvage {
    /// The staged files and folders that exist.
    pub entries: HashSet<EntryId>,
    pub pieces: PieceSet,
}

pub fn salvage(site: &mut Site, comparison: Comparison) -> Result<Salvage> {
    let (manifest, layout) = (site.manifest, comparison.layout);
    let staged = site.staged();
    let paths: HashSet<_> = staged.iter().map(|&id| manifest.path(id)).collect();
    site.state.discard(|path| paths.contains(path)).with_context(|| site.cannot_store(None))?;

    let (mut entries, names) = (HashSet::new(), OnceCell::new());
    for id in staged {
        site.with(id, |site| prune(&site.spot(id)?, id, site, &names, &mut entries))?;
    }

    let files: Vec<_> = manifest.files().filter(|(id, _)| entries.contains(id)).collect();
    let mut candidates = layout.no_pieces();
    for &(id, content) in &files {
        let length = site.with(id, |site| usable_length(site, id, content))?;
        for number in layout.pieces_of(id).take_while(|&at| layout.piece(at).end() <= length) {
            candidates.set(number, true);
        }
    }
    let open = |id| site.spot(id)?.open(OFlag::O_RDONLY);
    let pieces = comparison.matching(candidates, GiveUp::Never, open)?;
    for (id, _) in files.into_iter().filter(|&(id, _)| pieces[layout.pieces_of(id)].not_any()) {
        site.with(id, |site| site.spot(id)?.remove())?;
        entries.remove(&id);
    }
    Ok(Salvage { entries, pieces })
}

/// Leaves at `spot` only files and folders that the manifest has there too.
fn prune<'a>(
    spot: &Spot,
    id: EntryId,
    site: &Site<'a>,
    names: &OnceCell<Names<'a>>,
    kept: &mut HashSet<EntryId>,
) -> io::Result<()> {
    let Some(stat) = spot.stat()? else { return Ok(()) };
    let entry = &site.manifest[id];
    // Whoever planted something under our name would own the result.
    let is_ours = stat.st_uid == Uid::effective().as_raw()
        || site.policy.privileges.owners && stat.st_uid == entry.attributes.user;
    match (&entry.kind, file_type(&stat)) {
        (Kind::Folder, SFlag::S_IFDIR) if is_ours => {
            spot.unlock(&stat)?;
            for child in spot.children()? {
                let all = names.get_or_init(|| site.manifest.names());
                match all.get(&(Some(id), &*child.name)).copied() {
                    Some(child_id) => prune(&child, child_id, site, names, kept)?,
                    None => child.remove()?,
                }
            }
        }
        (Kind::File(_), SFlag::S_IFREG) if is_ours => {}
        _ => return spot.remove(),
    }
    kept.insert(id);
    Ok(())
}

/// How much of a staged file is worth comparing.
fn usable_length(site: &mut Site, id: EntryId, content: &Content) -> io::Result<u64> {
    let spot = site.spot(id)?;
    // Writing to a file that has a second name could change something outside DIR.
    let found =
        spot.stat()?.filter(|stat| stat.st_nlink == 1 && stat.st_size as u64 <= content.size);
    let Some(stat) = found else { return Ok(0) };
    spot.unlock(&stat)?;
    site.seals.set(id, &Inode::At(&spot).stat()?);
    let fits =
        content.holes.is_empty() || is_zero_in(&spot.open(OFlag::O_RDONLY)?, &content.holes)?;
    Ok(if fits { stat.st_size as u64 } else { 0 })
}
