//! Walks the paths that the user named, and describes them in a manifest.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::OFlag;
use nix::unistd::{AccessFlags, Uid, eaccess};

use super::exclude::Excludes;
use super::scan::{Scan, cannot_read};
use super::{extended, generated, links};
use crate::cast::args::Selection;
use crate::cast::manifest::{
    Attributes, Content, Entry, EntryId, FollowedLink, Kind, MAX_DEPTH, Time, is_reserved,
};
use crate::cast::pieces::{PIECE_BYTES, stored_ranges};
use crate::cast::stamp::FileStamp;
use crate::output::note_escaped;

pub fn scan(paths: &[PathBuf], selection: &Selection) -> Result<Scan> {
    let mut scanner = Scanner {
        scan: Scan::default(),
        excludes: Excludes::new(&selection.exclude)?,
        dangling: match selection {
            Selection { keep_links: true, .. } => Dangling::Keep,
            Selection { follow_links: true, .. } => Dangling::Follow,
            _ => Dangling::Refuse,
        },
        first_names: HashMap::new(),
        user: Uid::effective().as_raw(),
        snapshot_room: generated::MAX_TOTAL_BYTES,
    };
    check_distinct(paths)?;
    for path in paths {
        let name = selection.rename.clone().map_or_else(|| arrival_name(path), Ok)?;
        scanner.add_root(path, name)?;
    }
    ensure!(!scanner.scan.roots.is_empty(), "--exclude leaves nothing to send");
    if scanner.dangling != Dangling::Keep {
        scanner.settle_dangling_links()?;
    }
    extended::attach(&mut scanner.scan)?;
    Ok(scanner.scan)
}

/// What to do with a symbolic link that would arrive dangling.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Dangling {
    Refuse,
    Follow,
    Keep,
}

struct Scanner {
    scan: Scan,
    excludes: Excludes,
    dangling: Dangling,
    /// For each inode with several names, the entry that carries its data.
    first_names: HashMap<(u64, u64), EntryId>,
    user: u32,
    snapshot_room: u64,
}

impl Scanner {
    fn add_root(&mut self, path: &Path, name: OsString) -> Result<()> {
        let mut metadata = fs::symlink_metadata(path).with_context(|| cannot_read(path))?;
        // Someone who names a link means what it points to, as with `cp -H`.
        let link = (metadata.is_symlink() && self.dangling != Dangling::Keep)
            .then(|| followed_link(&metadata));
        if link.is_some() {
            metadata = target_of(path)?;
        }
        let file_type = metadata.file_type();
        ensure!(
            !(file_type.is_fifo() || file_type.is_char_device() || file_type.is_socket()),
            "{0} is not a file, folder or block device; to send what it yields, use - with < {0}",
            path.display()
        );
        if self.leaves_out(None, &name, path, &metadata) {
            return Ok(());
        }
        let id = if file_type.is_block_device() {
            self.add_device(name, path, &metadata)?
        } else {
            self.add(None, name, path, &metadata)?
        };
        self.scan.manifest.followed.extend(link.map(|link| (id, link)));
        self.scan.roots.insert(id, path.to_owned());
        self.add_children(id, path)
    }

    fn add_device(&mut self, name: OsString, path: &Path, metadata: &Metadata) -> Result<EntryId> {
        let opened = File::options().read(true).custom_flags(OFlag::O_EXCL.bits()).open(path);
        let mut device = match opened {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                bail!(
                    "{} is in use and could change; unmount it or send a snapshot",
                    path.display()
                )
            }
            opened => opened.with_context(|| cannot_read(path))?,
        };
        let kind = Kind::File(Content { size: device.seek(SeekFrom::End(0))?, holes: Vec::new() });
        let attributes = Attributes { mode: 0o600, ..attributes(metadata) };
        let id = self.push(Entry { parent: None, name, kind, attributes }, metadata)?;
        self.scan.devices.insert(id, device);
        Ok(id)
    }

    fn add(
        &mut self,
        parent: Option<EntryId>,
        name: OsString,
        path: &Path,
        metadata: &Metadata,
    ) -> Result<EntryId> {
        let kind = self.kind(path, metadata).with_context(|| cannot_read(path))?;
        let id =
            self.push(Entry { parent, name, kind, attributes: attributes(metadata) }, metadata)?;
        self.share_data(id, metadata);
        self.take_snapshot(id, path, metadata)?;
        Ok(id)
    }

    fn push(&mut self, entry: Entry, metadata: &Metadata) -> Result<EntryId> {
        self.scan.stamps.push(FileStamp::of(metadata));
        self.scan.manifest.push(entry)
    }

    /// Turns a file that was seen before under another name into a hard link.
    fn share_data(&mut self, id: EntryId, metadata: &Metadata) {
        if !metadata.is_file() || metadata.nlink() == 1 {
            return;
        }
        match self.first_names.entry((metadata.dev(), metadata.ino())) {
            Slot::Vacant(slot) => drop(slot.insert(id)),
            Slot::Occupied(first) => {
                let kind = Kind::HardLink(*first.get());
                self.scan.manifest.replace(id, Entry { kind, ..self.scan.manifest[id].clone() });
            }
        }
    }

    /// Reads a file now, if only that tells how long it is.
    fn take_snapshot(&mut self, id: EntryId, path: &Path, metadata: &Metadata) -> Result<()> {
        let Scan { manifest, snapshots, .. } = &mut self.scan;
        if matches!(manifest[id].kind, Kind::File(_))
            && let Some(data) = generated::read(path, metadata, self.snapshot_room)
                .with_context(|| cannot_read(path))?
        {
            let size = data.len() as u64;
            let kind = Kind::File(Content { size, holes: Vec::new() });
            manifest.replace(id, Entry { kind, ..manifest[id].clone() });
            snapshots.insert(id, data);
            self.snapshot_room -= size;
        }
        Ok(())
    }

    fn add_children(&mut self, folder: EntryId, path: &Path) -> Result<()> {
        if self.scan.manifest[folder].kind != Kind::Folder {
            return Ok(());
        }
        let lineage: Vec<_> = self.scan.manifest.lineage(folder).collect();
        let inode = |id: &EntryId| self.scan.stamps[id.index()].inode;
        ensure!(
            lineage[1..].iter().all(|above| inode(above) != inode(&folder)),
            "{} leads back to a folder above it; --exclude it, or use --keep-links",
            path.display()
        );
        ensure!(
            lineage.len() < MAX_DEPTH,
            "{} is {MAX_DEPTH} levels deep, the limit",
            path.display()
        );

        for (name, metadata) in list(path).with_context(|| cannot_read(path))? {
            let path = path.join(&name);
            if !self.leaves_out(Some(folder), &name, &path, &metadata) {
                let id = self.add(Some(folder), name, &path, &metadata)?;
                self.add_children(id, &path)?;
            }
        }
        Ok(())
    }

    fn leaves_out(
        &self,
        parent: Option<EntryId>,
        name: &OsStr,
        path: &Path,
        metadata: &Metadata,
    ) -> bool {
        let arrival =
            || parent.map(|id| self.scan.manifest.path(id)).unwrap_or_default().join(name);
        let what = if self.excludes.matches(arrival, metadata.is_dir()) {
            return true;
        } else if metadata.file_type().is_socket() {
            "a socket"
        } else if is_reserved(name) {
            "part of an unfinished transfer"
        } else {
            return false;
        };
        note_escaped(format_args!("leaving out {}, {what}", path.display()));
        true
    }

    fn kind(&self, path: &Path, metadata: &Metadata) -> io::Result<Kind> {
        let file_type = metadata.file_type();
        Ok(if file_type.is_file() {
            // An unreadable file should fail now, and not hours into the transfer.
            if metadata.uid() != self.user || metadata.mode() & 0o400 == 0 {
                eaccess(path, AccessFlags::R_OK)?;
            }
            Kind::File(Content { size: metadata.len(), holes: find_holes(path, metadata)? })
        } else if file_type.is_dir() {
            Kind::Folder
        } else if file_type.is_symlink() {
            Kind::Symlink(fs::read_link(path)?.into())
        } else if file_type.is_fifo() {
            Kind::Fifo
        } else if file_type.is_socket() {
            return Err(io::Error::other("it is a socket"));
        } else {
            Kind::Device { is_block: file_type.is_block_device(), number: metadata.rdev() }
        })
    }

    fn settle_dangling_links(&mut self) -> Result<()> {
        // A followed link may bring in a folder with more links.
        loop {
            let dangling = links::dangling(&self.scan.manifest);
            let Some(&first) = dangling.first() else { return Ok(()) };
            if self.dangling == Dangling::Refuse {
                let path = self.scan.path(first);
                let others = match dangling.len() - 1 {
                    0 => String::new(),
                    count => format!(" (and {count} more)"),
                };
                bail!(
                    "the link {} -> {}{others} would arrive dangling, because what it points to \
                     is not sent; add --follow-links to send that in its place, or --keep-links \
                     to send the link as it is",
                    path.display(),
                    fs::read_link(&path).unwrap_or_default().display()
                );
            }
            dangling.into_iter().try_for_each(|link| self.follow(link))?;
        }
    }

    fn follow(&mut self, id: EntryId) -> Result<()> {
        let path = self.scan.path(id);
        let link = fs::symlink_metadata(&path).with_context(|| cannot_read(&path))?;
        let metadata = target_of(&path)?;
        let kind = self.kind(&path, &metadata).with_context(|| cannot_read(&path))?;
        let Scan { manifest, stamps, .. } = &mut self.scan;
        manifest
            .replace(id, Entry { kind, attributes: attributes(&metadata), ..manifest[id].clone() });
        manifest.followed.insert(id, followed_link(&link));
        stamps[id.index()] = FileStamp::of(&metadata);
        self.share_data(id, &metadata);
        self.take_snapshot(id, &path, &metadata)?;
        self.add_children(id, &path)
    }
}

/// Refuses two paths that would arrive under one name.
fn check_distinct(paths: &[PathBuf]) -> Result<()> {
    let mut seen = HashMap::new();
    for path in paths {
        if let Some(other) = seen.insert(arrival_name(path)?, path) {
            bail!("{} and {} would arrive under the same name", other.display(), path.display());
        }
    }
    Ok(())
}

fn arrival_name(path: &Path) -> Result<OsString> {
    if let Some(name) = path.file_name() {
        return Ok(name.to_owned());
    }
    let full = path.canonicalize().with_context(|| cannot_read(path))?;
    let name = full.file_name().context("/ has no name to arrive under; name what is in it")?;
    Ok(name.to_owned())
}

fn list(folder: &Path) -> io::Result<Vec<(OsString, Metadata)>> {
    let mut children = fs::read_dir(folder)?
        .map(|child| child.and_then(|child| Ok((child.file_name(), child.metadata()?))))
        .collect::<io::Result<Vec<_>>>()?;
    children.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
    Ok(children)
}

fn find_holes(path: &Path, metadata: &Metadata) -> io::Result<Vec<Range<u64>>> {
    let size = metadata.len();
    let mut holes = Vec::new();
    if size <= PIECE_BYTES as u64 && metadata.blocks() * 512 >= size {
        return Ok(holes);
    }
    let mut start = 0;
    for data in stored_ranges(&File::open(path)?, 0..size).chain([Ok(size..size)]) {
        let data = data?;
        holes.extend(Some(start..data.start).filter(|hole| !hole.is_empty()));
        start = data.end;
    }
    Ok(holes)
}

fn target_of(link: &Path) -> Result<Metadata> {
    fs::metadata(link).with_context(|| {
        format!("cannot follow the link {}; --exclude it, or use --keep-links", link.display())
    })
}

fn followed_link(link: &Metadata) -> FollowedLink {
    FollowedLink { inode: link.ino(), changed: Time(link.ctime(), link.ctime_nsec()) }
}

fn attributes(metadata: &Metadata) -> Attributes {
    Attributes {
        mode: metadata.mode() & 0o7777,
        modified: Time(metadata.mtime(), metadata.mtime_nsec()),
        user: metadata.uid(),
        group: metadata.gid(),
        xattrs: None,
    }
}
