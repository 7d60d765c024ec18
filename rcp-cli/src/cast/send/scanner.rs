//! Walks the paths that the user named, and describes them in a manifest.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use nix::fcntl::OFlag;
use nix::unistd::{AccessFlags, Uid, eaccess};

use super::scan::{Scan, Unreadable, cannot_read};
use super::{extended, generated, links};
use crate::cast::args::Selection;
use crate::cast::exclude::Excludes;
use crate::cast::manifest::{
    Attributes, Content, Deletion, Entry, EntryId, FollowedLink, Kind, LeftOut, MAX_DEPTH,
    MAX_ENTRIES, Time, is_reserved,
};
use crate::cast::pieces::{PIECE_BYTES, stored_ranges};
use crate::cast::stamp::FileStamp;
use crate::output::{and_more, note_escaped, printable};

pub fn scan(paths: &[PathBuf], selection: &Selection) -> Result<Scan> {
    let mut scanner = Scanner::new(selection, HashMap::new())?;
    // An entry cannot be taken back, so links that fail to be followed call for another walk.
    while scanner.walk(paths)? == Walk::Again {
        scanner = Scanner::new(selection, scanner.unfollowable)?;
    }
    let Scanner { mut scan, notes, .. } = scanner;
    notes.iter().for_each(note_escaped);
    let unreadable = scan.unreadable.iter().map(|it| printable(&it.to_string()));
    let unreadable = unreadable.collect::<Vec<_>>().join("\n");
    if scan.roots.is_empty() {
        ensure!(unreadable.is_empty(), unreadable);
        ensure!(
            !selection.exclude.is_empty(),
            "there is nothing to send in {}",
            paths[0].display()
        );
        bail!("--exclude leaves nothing to send");
    }
    ensure!(
        unreadable.is_empty() || selection.skip_unreadable,
        "{unreadable}\nnothing was sent; add --skip-unreadable to send the rest"
    );
    scan.unreadable.iter().for_each(note_escaped);
    scan.protect_sources();
    extended::attach(&mut scan)?;
    Ok(scan)
}

#[derive(PartialEq, Eq)]
enum Walk {
    Complete,
    Again,
}

/// What has been read of a file, folder or link, before it becomes an entry.
struct Found {
    kind: Kind,
    /// The content of a file, if only reading tells how long it is.
    snapshot: Option<Vec<u8>>,
    children: Vec<Child>,
}

type Child = (OsString, io::Result<Metadata>);

struct Scanner<'a> {
    scan: Scan,
    selection: &'a Selection,
    excludes: Excludes,
    /// For each inode with several names, the entry that carries its data.
    first_names: HashMap<(u64, u64), EntryId>,
    /// The links whose targets `--follow-links` cannot read, and why.
    unfollowable: HashMap<PathBuf, String>,
    /// What to tell the user, once the walk is complete.
    notes: Vec<String>,
    user: u32,
    snapshot_room: u64,
}

impl<'a> Scanner<'a> {
    fn new(selection: &'a Selection, unfollowable: HashMap<PathBuf, String>) -> Result<Self> {
        let mut scan = Scan::default();
        scan.manifest.deletion = selection.delete.then(|| Deletion {
            covers_dir: selection.contents,
            excludes: selection.exclude.clone(),
            ..Deletion::default()
        });
        Ok(Self {
            scan,
            selection,
            excludes: Excludes::new(&selection.exclude)?,
            first_names: HashMap::new(),
            unfollowable,
            notes: Vec::new(),
            user: Uid::effective().as_raw(),
            snapshot_room: generated::MAX_TOTAL_BYTES,
        })
    }

    fn walk(&mut self, paths: &[PathBuf]) -> Result<Walk> {
        if let ([folder], true) = (paths, self.selection.contents) {
            self.add_contents(folder)?;
        } else if let ([path], Some(name)) = (paths, &self.selection.rename) {
            self.add_root(path, name.clone())?;
        } else {
            check_distinct(paths)?;
            paths.iter().try_for_each(|path| self.add_root(path, arrival_name(path)?))?;
        }
        if self.selection.keep_links { Ok(Walk::Complete) } else { self.settle_links() }
    }

    fn add_contents(&mut self, folder: &Path) -> Result<()> {
        let children = list(folder).with_context(|| match folder.exists() && !folder.is_dir() {
            true => format!("--contents takes a folder, and {} is none", folder.display()),
            false => cannot_read(folder),
        })?;
        self.scan.name = arrival_name(folder).ok();
        self.scan.contents_of = Some(folder.to_owned());
        self.add_children(None, folder, children)
    }

    fn add_root(&mut self, path: &Path, name: OsString) -> Result<()> {
        let (metadata, link) = match self.look_at_root(path) {
            Ok(seen) => seen,
            Err(error) => return self.skip(None, name, path, error),
        };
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
            Some(self.add_device(name.clone(), path, &metadata)?)
        } else {
            self.add(None, name.clone(), path, &metadata)?
        };
        if let Some(id) = id {
            self.scan.manifest.followed.extend(link.map(|link| (id, link)));
            self.scan.name = Some(name).filter(|_| self.scan.roots.len() == 1);
        }
        Ok(())
    }

    /// Someone who names a link means what it points to, as with `cp -H`.
    fn look_at_root(&self, path: &Path) -> Result<(Metadata, Option<FollowedLink>)> {
        let metadata = fs::symlink_metadata(path)?;
        if metadata.is_symlink() && !self.selection.keep_links {
            return Ok((target_of(path)?, Some(followed_link(&metadata))));
        }
        Ok((metadata, None))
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
        let id = self.push(Entry { parent: None, name, kind, attributes }, path, metadata)?;
        self.scan.devices.insert(id, device);
        Ok(id)
    }

    /// Adds an entry with all that is in it, unless it cannot be read.
    fn add(
        &mut self,
        parent: Option<EntryId>,
        name: OsString,
        path: &Path,
        metadata: &Metadata,
    ) -> Result<Option<EntryId>> {
        let found = match self.read(path, metadata) {
            Ok(found) => found,
            Err(error) => return self.skip(parent, name, path, error).map(|()| None),
        };
        let entry = Entry { parent, name, kind: found.kind, attributes: attributes(metadata) };
        let id = self.push(entry, path, metadata)?;
        self.fill(id, path, metadata, found.snapshot, found.children).map(|()| Some(id))
    }

    fn skip(
        &mut self,
        parent: Option<EntryId>,
        name: OsString,
        path: &Path,
        error: impl Into<Error>,
    ) -> Result<()> {
        let Scan { manifest, unreadable, .. } = &mut self.scan;
        ensure!(unreadable.len() < MAX_ENTRIES, "over {MAX_ENTRIES} files cannot be read");
        let (path, error) = (path.display().to_string(), format!("{:#}", error.into()));
        unreadable.push(Unreadable { path, error });
        manifest.unreadable.push(LeftOut { parent, name });
        Ok(())
    }

    fn push(&mut self, entry: Entry, path: &Path, metadata: &Metadata) -> Result<EntryId> {
        let id = self.scan.manifest.push(entry)?;
        self.scan.stamps.push(FileStamp::of(metadata));
        if self.scan.manifest[id].parent.is_none() {
            self.scan.roots.insert(id, path.to_owned());
        }
        Ok(id)
    }

    /// Gives an entry its data or its children.
    fn fill(
        &mut self,
        id: EntryId,
        path: &Path,
        metadata: &Metadata,
        snapshot: Option<Vec<u8>>,
        children: Vec<Child>,
    ) -> Result<()> {
        self.share_data(id, metadata);
        match (&self.scan.manifest[id].kind, snapshot) {
            (Kind::File(_), Some(data)) => {
                self.snapshot_room -= data.len() as u64;
                self.scan.snapshots.insert(id, data);
            }
            (Kind::Folder, _) => {
                self.check_depth(id, path)?;
                self.add_children(Some(id), path, children)?;
            }
            _ => {}
        }
        Ok(())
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

    fn check_depth(&self, folder: EntryId, path: &Path) -> Result<()> {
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
        Ok(())
    }

    fn add_children(
        &mut self,
        folder: Option<EntryId>,
        path: &Path,
        children: Vec<Child>,
    ) -> Result<()> {
        for (name, metadata) in children {
            let path = path.join(&name);
            match metadata {
                Ok(metadata) if self.leaves_out(folder, &name, &path, &metadata) => {}
                Ok(metadata) => drop(self.add(folder, name, &path, &metadata)?),
                Err(_) if is_reserved(&name) || self.is_excluded(folder, &name, false) => {}
                Err(error) => self.skip(folder, name, &path, error)?,
            }
        }
        Ok(())
    }

    fn is_excluded(&self, parent: Option<EntryId>, name: &OsStr, is_folder: bool) -> bool {
        self.excludes.matches(|| self.scan.manifest.path_in(parent, name), is_folder)
    }

    fn leaves_out(
        &mut self,
        parent: Option<EntryId>,
        name: &OsStr,
        path: &Path,
        metadata: &Metadata,
    ) -> bool {
        let is_folder = metadata.is_dir()
            || self.selection.follow_links && metadata.is_symlink() && path.is_dir();
        let what = if self.is_excluded(parent, name, is_folder) {
            None
        } else if metadata.file_type().is_socket() {
            Some("a socket")
        } else if is_reserved(name) {
            Some("part of an unfinished transfer")
        } else {
            return false;
        };
        self.notes.extend(what.map(|what| format!("leaving out {}, {what}", path.display())));
        if let Some(deletion) = &mut self.scan.manifest.deletion {
            deletion.spared.push(LeftOut { parent, name: name.to_owned() });
        }
        true
    }

    fn read(&self, path: &Path, metadata: &Metadata) -> Result<Found> {
        if let Some(error) = self.unfollowable.get(path) {
            bail!("{error}");
        }
        let mut found =
            Found { kind: self.kind(path, metadata)?, snapshot: None, children: vec![] };
        if metadata.is_dir() {
            found.children = list(path)?;
        } else if metadata.is_file()
            && let Some(data) = generated::read(path, metadata, self.snapshot_room)?
        {
            found.kind = Kind::File(Content { size: data.len() as u64, holes: Vec::new() });
            found.snapshot = Some(data);
        }
        Ok(found)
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

    fn settle_links(&mut self) -> Result<Walk> {
        // A followed link may bring in a folder with more links.
        loop {
            let links::Leaving { dangling, mut to_system, of_system } = links::leaving(&self.scan);
            let known = self.unfollowable.len();
            if self.selection.follow_links && dangling.len() + to_system.len() > 0 {
                dangling.into_iter().chain(to_system).try_for_each(|link| self.follow(link))?;
                if self.unfollowable.len() > known {
                    return Ok(Walk::Again);
                }
                continue;
            }
            if let Some(links) = self.describe(&dangling) {
                bail!(
                    "the link {links} would arrive dangling, because what it points to is not \
                     sent; add --follow-links to send that in its place, or --keep-links to send \
                     the link as it is"
                );
            }
            to_system.extend(of_system);
            self.notes.extend(self.describe(&to_system).map(|links| {
                format!("links to system paths arrive as links, without their targets: {links}")
            }));
            return Ok(Walk::Complete);
        }
    }

    fn describe(&self, links: &[EntryId]) -> Option<String> {
        let path = self.scan.path(*links.first()?);
        let target = fs::read_link(&path).unwrap_or_default();
        Some(and_more(format_args!("{} -> {}", path.display(), target.display()), links.len()))
    }

    fn follow(&mut self, id: EntryId) -> Result<()> {
        let path = self.scan.path(id);
        let link = fs::symlink_metadata(&path).with_context(|| cannot_read(&path))?;
        let (found, metadata) =
            match target_of(&path).and_then(|it| Ok((self.read(&path, &it)?, it))) {
                Ok(target) => target,
                Err(error) => {
                    self.unfollowable.insert(path, format!("{error:#}"));
                    return Ok(());
                }
            };
        let Scan { manifest, stamps, .. } = &mut self.scan;
        let (kind, attributes) = (found.kind, attributes(&metadata));
        manifest.replace(id, Entry { kind, attributes, ..manifest[id].clone() });
        manifest.followed.insert(id, followed_link(&link));
        stamps[id.index()] = FileStamp::of(&metadata);
        self.fill(id, &path, &metadata, found.snapshot, found.children)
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
    let name = full.file_name().context("/ has no name to arrive under; use --as or --contents")?;
    Ok(name.to_owned())
}

fn list(folder: &Path) -> io::Result<Vec<Child>> {
    let mut children = fs::read_dir(folder)?
        .map(|child| child.map(|child| (child.file_name(), child.metadata())))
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
    fs::metadata(link).context("it is a link that cannot be followed (see --keep-links)")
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
