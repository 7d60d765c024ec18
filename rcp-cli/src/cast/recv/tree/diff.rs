//! Compares the manifest with what DIR has under the final names, and decides what to build.

use std::collections::{HashMap, HashSet};
use std::io;

use anyhow::{Result, bail};
use nix::fcntl::OFlag;
use nix::sys::stat::{FileStat, SFlag};

use super::attributes::may_change;
use super::dirent::{Dirent, file_type};
use super::inode::Inode;
use super::staging::{Place, Staging};
use super::surplus::Surplus;
use crate::cast::manifest::{EntryId, Kind, Manifest};
use crate::cast::pieces::is_zero_in;
use crate::cast::recv::compare::{Comparison, GiveUp};
use crate::cast::stamp::covers_mappings;

/// What is left to do for the files that stay.
pub struct Kept {
    /// Those that need other attributes.
    pub outdated_attributes: Vec<EntryId>,
    /// Those that could be written through a mapping, without changing their stamp.
    pub weakly_stamped: Vec<EntryId>,
}

/// Gives every entry its place, changing nothing.
pub fn diff(staging: &mut Staging, comparison: Comparison, surplus: &Surplus) -> Result<Kept> {
    let manifest = staging.manifest;
    let mut found = Found::default();
    for (id, entry) in manifest.iter() {
        let place = if matches!(entry.kind, Kind::Device { .. })
            && !staging.policy.privileges.special_files
        {
            Place::Omitted
        } else if entry.parent.is_some_and(|parent| staging.is_new(parent)) {
            Place::Inside
        } else if surplus.makes_way_for(id) {
            Place::Staged
        } else {
            found.examine(staging, id)?
        };
        staging.set_place(id, place);
    }
    found.drop_broken_links();
    let kept = found.keep_same_files(staging, comparison)?;
    for &FoundLink { link, file, .. } in &found.hard_links {
        staging.set_place(link, staging.place(file));
    }
    Ok(kept)
}

/// What may be right already, and needs a closer look.
#[derive(Default)]
struct Found {
    /// Files of the right size.
    files: HashMap<EntryId, FoundFile>,
    hard_links: Vec<FoundLink>,
}

/// A file under the name of a hard link.
struct FoundLink {
    link: EntryId,
    /// The file that it should be another name for.
    file: EntryId,
    inode: InodeId,
}

type InodeId = (u64, u64);

struct FoundFile {
    inode: InodeId,
    has_attributes: bool,
    /// Its names that the manifest does not account for. They may be outside DIR.
    other_names: u64,
    may_change: bool,
    stamp_covers_mappings: bool,
}

impl Found {
    fn examine(&mut self, staging: &mut Staging, id: EntryId) -> Result<Place> {
        let Some(stat) = staging.with(id, |staging| staging.final_dirent(id)?.stat())? else {
            return Ok(Place::Staged);
        };
        check_replaceable(staging, id, &stat)?;
        let dirent = staging.with(id, |staging| staging.final_dirent(id))?;
        if !staging.with(id, |staging| has_shape(staging.manifest, id, &dirent, &stat))? {
            return Ok(Place::Staged);
        }
        let (effective, inode) = (staging.effective(id), (stat.st_dev, stat.st_ino));
        let is_right = match staging.manifest[id].kind {
            Kind::Folder => true,
            Kind::File(_) => {
                // One that cannot be opened cannot be compared either.
                let Ok(file) = dirent.open(OFlag::O_RDONLY) else { return Ok(Place::Staged) };
                let found = FoundFile {
                    inode,
                    has_attributes: effective
                        .match_those_of(Inode::Open(&file), &stat)
                        .unwrap_or(false),
                    other_names: (stat.st_nlink as usize).saturating_sub(1) as u64,
                    may_change: may_change(&stat),
                    stamp_covers_mappings: stat.st_size == 0
                        || covers_mappings(&file, stat.st_size as u64),
                };
                self.files.insert(id, found);
                staging.verified.set(id, &stat);
                false
            }
            Kind::HardLink(file) => {
                self.hard_links.push(FoundLink { link: id, file, inode });
                false
            }
            _ => effective.match_those_of(Inode::At(&dirent), &stat).unwrap_or(false),
        };
        Ok(if is_right { Place::Final } else { Place::Staged })
    }

    /// Keeps the links that share their file's inode, each of which accounts for one of its names.
    fn drop_broken_links(&mut self) {
        self.hard_links.retain(|link| match self.files.get_mut(&link.file) {
            Some(file) if file.inode == link.inode => {
                file.other_names = file.other_names.saturating_sub(1);
                true
            }
            _ => false,
        });
    }

    /// Leaves in place the files whose content is right.
    fn keep_same_files(&self, staging: &mut Staging, comparison: Comparison) -> Result<Kept> {
        let is_usable =
            |found: &FoundFile| found.has_attributes || found.may_change && found.other_names == 0;
        let files = staging.manifest.files().map(|(id, _)| id);
        let usable: Vec<_> = files.filter(|id| self.files.get(id).is_some_and(is_usable)).collect();
        let mut same = with_right_content(staging, comparison, &usable, Staging::final_dirent)?;
        // Names that share an inode here, but not at the sender, must become separate files.
        let mut inodes = HashSet::new();
        same.retain(|id| inodes.insert(self.files[id].inode));
        same.iter().for_each(|&id| staging.set_place(id, Place::Final));
        let those = |test: fn(&FoundFile) -> bool| {
            same.iter().copied().filter(|id| test(&self.files[id])).collect()
        };
        Ok(Kept {
            outdated_attributes: those(|it| !it.has_attributes),
            weakly_stamped: those(|it| !it.stamp_covers_mappings),
        })
    }
}

/// Whether what `stat` found at `dirent` has the entry's type, and its size, target or number.
pub fn has_shape(
    manifest: &Manifest,
    id: EntryId,
    dirent: &Dirent,
    stat: &FileStat,
) -> io::Result<bool> {
    Ok(match (&manifest[id].kind, file_type(stat)) {
        (Kind::Folder, SFlag::S_IFDIR) | (Kind::Fifo, SFlag::S_IFIFO) => true,
        (Kind::File(content), SFlag::S_IFREG) => stat.st_size as u64 == content.size,
        (&Kind::HardLink(file), _) => has_shape(manifest, file, dirent, stat)?,
        (Kind::Symlink(target), SFlag::S_IFLNK) => dirent.read_link()? == *target,
        (&Kind::Device { is_block, number }, found) => {
            found == device_type(is_block) && stat.st_rdev == number
        }
        _ => false,
    })
}

/// Those of `files`, in their order, that equal the sender's where `locate` finds them.
pub fn with_right_content<'a>(
    staging: &mut Staging<'a>,
    comparison: Comparison,
    files: &[EntryId],
    locate: fn(&mut Staging<'a>, EntryId) -> io::Result<Dirent>,
) -> Result<Vec<EntryId>> {
    let (manifest, layout) = (staging.manifest, comparison.layout);
    let mut open = |id| locate(staging, id)?.open(OFlag::O_RDONLY);
    let mut right = files.to_vec();
    right.retain(|&id| match &manifest[id].kind {
        Kind::File(content) if !content.holes.is_empty() => {
            open(id).and_then(|file| is_zero_in(&file, &content.holes)).unwrap_or(false)
        }
        _ => true,
    });
    let mut candidates = layout.no_pieces();
    right.iter().for_each(|&id| candidates[layout.pieces_of(id)].fill(true));
    let matching = comparison.matching(candidates, GiveUp::AtAnyDifference, open)?;
    right.retain(|&id| matching[layout.pieces_of(id)].all());
    Ok(right)
}

fn check_replaceable(staging: &Staging, id: EntryId, stat: &FileStat) -> Result<()> {
    let found = file_type(stat);
    let problem = match (staging.manifest[id].kind == Kind::Folder, found) {
        (_, SFlag::S_IFLNK) if staging.manifest.is_senders_link(id, stat) => {
            "is the sender's own link, and receiving would replace it; choose another folder"
        }
        (true, SFlag::S_IFDIR) => return Ok(()),
        (true, SFlag::S_IFLNK) => {
            "is a symbolic link here, which is never followed, but a folder at the sender; \
             move it away"
        }
        (true, _) => "is a file here but a folder at the sender; move it away",
        (false, SFlag::S_IFDIR) => "is a folder here, which is never replaced; move it away",
        (false, _) => return Ok(()),
    };
    bail!("{} {problem}", staging.shown(Some(id)).display())
}

pub fn device_type(is_block: bool) -> SFlag {
    if is_block { SFlag::S_IFBLK } else { SFlag::S_IFCHR }
}
