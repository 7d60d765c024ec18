//! Holds the manifest against what DIR has under the final names, and decides what to build.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use nix::fcntl::OFlag;
use nix::sys::stat::{FileStat, SFlag};

use super::attributes::may_change;
use super::site::{Place, Site};
use super::spot::file_type;
use crate::cast::manifest::{EntryId, FollowedLink, Kind, Time};
use crate::cast::pieces::is_zero_in;
use crate::cast::recv::compare::{Comparison, GiveUp};

/// Gives every entry its place, changing nothing. Returns the files that stay, but need other
/// attributes.
pub fn survey(site: &mut Site, comparison: Comparison) -> Result<Vec<EntryId>> {
    let manifest = site.manifest;
    let mut found = Found::default();
    for (id, entry) in manifest.iter() {
        let place = if matches!(entry.kind, Kind::Device { .. }) && !site.privileges.special_files {
            Place::Omitted
        } else if entry.parent.is_some_and(|parent| site.is_new(parent)) {
            Place::Inside
        } else {
            found.examine(site, id)?
        };
        site.set_place(id, place);
    }
    found.drop_broken_links();
    let retouch = found.keep_same_files(site, comparison)?;
    for &FoundLink { link, file, .. } in &found.hard_links {
        site.set_place(link, site.place(file));
    }
    Ok(retouch)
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
    inode: Inode,
}

type Inode = (u64, u64);

struct FoundFile {
    inode: Inode,
    has_attributes: bool,
    /// Its names that the manifest does not account for. They may be outside DIR.
    other_names: u64,
    may_change: bool,
}

impl Found {
    fn examine(&mut self, site: &mut Site, id: EntryId) -> Result<Place> {
        let Some(stat) = site.with(id, |site| site.final_spot(id)?.stat())? else {
            return Ok(Place::Staged);
        };
        check_replaceable(site, id, &stat)?;
        let has_attributes = site.granted(id).are_on(&stat);
        let inode = (stat.st_dev, stat.st_ino);
        let is_right = match (&site.manifest[id].kind, file_type(&stat)) {
            (Kind::Folder, _) => true,
            (Kind::File(content), SFlag::S_IFREG) if stat.st_size as u64 == content.size => {
                let other_names = (stat.st_nlink as usize).saturating_sub(1) as u64;
                let may_change = may_change(&stat);
                self.files.insert(id, FoundFile { inode, has_attributes, other_names, may_change });
                false
            }
            (&Kind::HardLink(file), SFlag::S_IFREG) => {
                self.hard_links.push(FoundLink { link: id, file, inode });
                false
            }
            (Kind::Symlink(target), SFlag::S_IFLNK) => {
                has_attributes && site.with(id, |site| site.final_spot(id)?.read_link())? == *target
            }
            (Kind::Fifo, SFlag::S_IFIFO) => has_attributes,
            (&Kind::Device { is_block, number }, found) => {
                has_attributes && found == device_type(is_block) && stat.st_rdev == number
            }
            _ => false,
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

    /// Leaves in place the files whose content is right. Returns those that need other attributes.
    fn keep_same_files(&self, site: &mut Site, comparison: Comparison) -> Result<Vec<EntryId>> {
        let (manifest, layout) = (site.manifest, comparison.layout);
        let mut open = |id| site.final_spot(id)?.open(OFlag::O_RDONLY);
        let mut candidates = layout.no_pieces();
        let mut usable = Vec::new();
        for (id, content) in manifest.files() {
            let Some(found) = self.files.get(&id) else { continue };
            // An empty file is as soon made anew, and nothing would show that it can be opened.
            let can_retouch = found.may_change && found.other_names == 0 && content.size > 0;
            let holes = &content.holes;
            if (found.has_attributes || can_retouch)
                && (holes.is_empty()
                    || open(id).and_then(|file| is_zero_in(&file, holes)).unwrap_or(false))
            {
                candidates[layout.pieces_of(id)].fill(true);
                usable.push(id);
            }
        }
        let matching = comparison.matching(candidates, GiveUp::AtAnyDifference, open)?;
        usable.retain(|&id| matching[layout.pieces_of(id)].all());
        // Names that share an inode here, and not at the sender, must part.
        let mut inodes = HashSet::new();
        usable.retain(|id| inodes.insert(self.files[id].inode));
        usable.iter().for_each(|&id| site.set_place(id, Place::Final));
        usable.retain(|id| !self.files[id].has_attributes);
        Ok(usable)
    }
}

fn check_replaceable(site: &Site, id: EntryId, stat: &FileStat) -> Result<()> {
    let found = file_type(stat);
    let link =
        FollowedLink { inode: stat.st_ino, changed: Time(stat.st_ctime, stat.st_ctime_nsec) };
    let problem = match (site.manifest[id].kind == Kind::Folder, found) {
        (_, SFlag::S_IFLNK) if site.manifest.followed.get(&id) == Some(&link) => {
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
    bail!("{} {problem}", site.shown(Some(id)).display())
}

pub fn device_type(is_block: bool) -> SFlag {
    if is_block { SFlag::S_IFBLK } else { SFlag::S_IFCHR }
}
