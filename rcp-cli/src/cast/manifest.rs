//! The list of everything in a transfer, apart from the files' contents.
//!
//! An entry names its parent and one component. There are no paths, so none can lead outside.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::iter;
use std::ops::{Index, Range};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::FileStat;
use serde::{Deserialize, Serialize};

use super::xattrs::{Xattr, XattrSet};

pub const MAX_ENTRIES: usize = 4_000_000;
pub const MAX_ENCODED_BYTES: usize = 256 << 20;
/// A receiver holds one descriptor for each level.
pub const MAX_DEPTH: usize = 256;
const MAX_NAME_BYTES: usize = 255;
const MAX_LINK_BYTES: usize = 4095;

/// Followed by 16 hexadecimal digits, this begins the names of a receiver's unfinished work.
pub const RESERVED_PREFIX: &str = ".rcp-cast-";

/// An entry's position in its manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EntryId(u32);

impl EntryId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Seconds since 1970, and nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time(pub i64, pub i64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// An earlier folder, or `None` at the top of the receiver's DIR.
    pub parent: Option<EntryId>,
    pub name: OsString,
    pub kind: Kind,
    pub attributes: Attributes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// The permission, sticky and set-id bits.
    pub mode: u32,
    pub modified: Time,
    pub user: u32,
    pub group: u32,
    /// An index into the manifest's `xattr_sets`.
    pub xattrs: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Folder,
    File(Content),
    Symlink(OsString),
    /// Another name for a [`Kind::File`].
    HardLink(EntryId),
    Fifo,
    Device {
        is_block: bool,
        number: u64,
    },
}

/// The shape of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    pub size: u64,
    /// In order, and not overlapping.
    pub holes: Vec<Range<u64>>,
}

impl Content {
    /// The stretches between the holes.
    pub fn data(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = iter::once(0).chain(self.holes.iter().map(|hole| hole.end));
        let ends = self.holes.iter().map(|hole| hole.start).chain([self.size]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty())
    }

    fn is_valid(&self) -> bool {
        let edges = self.holes.iter().flat_map(|hole| [hole.start, hole.end]);
        edges.chain([self.size, i64::MAX as u64]).is_sorted()
    }
}

/// A symbolic link at the source that is sent as what it points to. A receiver whose DIR holds
/// the source knows it by these numbers, and must not replace it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FollowedLink {
    pub inode: u64,
    pub changed: Time,
}

/// Something at the source that has no entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftOut {
    pub parent: Option<EntryId>,
    pub name: OsString,
}

/// What `--delete` asks of a receiver: to remove from the manifest's folders all that the source
/// lacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deletion {
    /// Whether DIR stands for a folder of the source, so that its own entries may go too.
    pub covers_dir: bool,
    /// The patterns of `--exclude`. What they match stays.
    pub excludes: Vec<String>,
    /// What the source has, and leaves out on purpose. It stays, whatever its type is here.
    pub spared: Vec<LeftOut>,
    /// The inode and name of each source, and of the folders above it. A receiver that shares the
    /// sender's file system may have them below DIR, and leaves them alone.
    pub sources: HashSet<(u64, OsString)>,
    /// The receiver only says what it would remove, and changes nothing.
    pub is_dry_run: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    entries: Vec<Entry>,
    pub followed: HashMap<EntryId, FollowedLink>,
    /// Each different set once, since whole trees tend to share one ACL or label.
    xattr_sets: Vec<XattrSet>,
    /// What `--skip-unreadable` has left out.
    pub unreadable: Vec<LeftOut>,
    pub deletion: Option<Deletion>,
}

/// Finds an entry by its parent and name.
pub type Names<'a> = HashMap<(Option<EntryId>, &'a OsStr), EntryId>;

impl Manifest {
    pub fn push(&mut self, entry: Entry) -> Result<EntryId> {
        ensure!(
            self.entries.len() < MAX_ENTRIES,
            "a transfer holds at most {MAX_ENTRIES} files and folders; send the tree in parts"
        );
        self.entries.push(entry);
        Ok(EntryId(self.entries.len() as u32 - 1))
    }

    pub fn replace(&mut self, id: EntryId, entry: Entry) {
        self.entries[id.index()] = entry;
    }

    /// Gives entries their extended attributes, as indices into `sets`.
    pub fn set_xattrs(
        &mut self,
        sets: Vec<XattrSet>,
        owners: impl Iterator<Item = (EntryId, u32)>,
    ) {
        self.xattr_sets = sets;
        owners.for_each(|(id, set)| self.entries[id.index()].attributes.xattrs = Some(set));
    }

    /// Every entry, each after its parent.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (EntryId, &Entry)> + ExactSizeIterator {
        self.entries.iter().enumerate().map(|(index, entry)| (EntryId(index as u32), entry))
    }

    pub fn files(&self) -> impl Iterator<Item = (EntryId, &Content)> {
        self.iter().filter_map(|(id, entry)| match &entry.kind {
            Kind::File(content) => Some((id, content)),
            _ => None,
        })
    }

    /// The file, if that is all there is.
    pub fn only_file(&self) -> Option<&Content> {
        self.files().next().filter(|_| self.entries.len() == 1).map(|(_, content)| content)
    }

    pub fn xattrs(&self, id: EntryId) -> Vec<Xattr> {
        self[id]
            .attributes
            .xattrs
            .map_or_else(Vec::new, |set| self.xattr_sets[set as usize].to_vec())
    }

    /// The entry, its parent, and so on up to the top.
    pub fn lineage(&self, id: EntryId) -> impl Iterator<Item = EntryId> {
        iter::successors(Some(id), |&id| self[id].parent)
    }

    /// Where the entry arrives, relative to DIR.
    pub fn path(&self, id: EntryId) -> PathBuf {
        let lineage: Vec<_> = self.lineage(id).collect();
        lineage.into_iter().rev().map(|id| &self[id].name).collect()
    }

    /// Where something of this name in this folder arrives. `None` is DIR.
    pub fn path_in(&self, folder: Option<EntryId>, name: &OsStr) -> PathBuf {
        folder.map(|id| self.path(id)).unwrap_or_default().join(name)
    }

    /// Whether `stat` describes the very link at the source through which the entry was read.
    pub fn is_senders_link(&self, id: EntryId, stat: &FileStat) -> bool {
        let changed = Time(stat.st_ctime, stat.st_ctime_nsec);
        self.followed.get(&id) == Some(&FollowedLink { inode: stat.st_ino, changed })
    }

    /// What is unreadable, and what a deletion spares.
    pub fn left_out(&self) -> impl Iterator<Item = &LeftOut> {
        self.unreadable.iter().chain(self.deletion.iter().flat_map(|it| &it.spared))
    }

    pub fn names(&self) -> Names<'_> {
        self.iter().map(|(id, entry)| ((entry.parent, entry.name.as_os_str()), id)).collect()
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let encoded = postcard::to_stdvec(self)?;
        ensure!(
            encoded.len() <= MAX_ENCODED_BYTES,
            "the names, holes and attributes of a transfer take at most 256 MiB; send the tree in parts"
        );
        Ok(encoded)
    }

    /// Decodes a sender's manifest and checks everything that the receiver relies on.
    pub fn decode(encoded: &[u8]) -> Result<Self> {
        // The count comes first, and is checked before it can claim memory.
        let (count, _) = postcard::take_from_bytes::<usize>(encoded)?;
        ensure!(count <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        let manifest: Self = postcard::from_bytes(encoded)?;
        for (id, entry) in manifest.iter() {
            manifest.check(id).with_context(|| format!("'{}'", entry.name.display()))?;
        }
        ensure!(manifest.names().len() == count, "it has a name twice in one folder");
        ensure!(
            manifest.left_out().filter_map(|it| it.parent).all(|parent| parent.index() < count),
            "it leaves something out of a folder that it lacks"
        );
        Ok(manifest)
    }

    fn check(&self, id: EntryId) -> Result<()> {
        let Entry { parent, name, kind, attributes } = &self[id];
        ensure!(is_allowed_name(name), "the name is not allowed");
        ensure!(
            parent.is_none_or(|parent| parent < id && self[parent].kind == Kind::Folder),
            "its parent is not an earlier folder"
        );
        ensure!(self.lineage(id).count() <= MAX_DEPTH, "it is over {MAX_DEPTH} levels deep");
        ensure!(
            attributes.mode <= 0o7777 && (0..1_000_000_000).contains(&attributes.modified.1),
            "its mode or time is impossible"
        );
        ensure!(
            attributes.xattrs.is_none_or(|set| (set as usize) < self.xattr_sets.len()),
            "its extended attributes are missing"
        );
        match kind {
            Kind::File(content) if !content.is_valid() => bail!("its size or holes are impossible"),
            Kind::Symlink(target) if !(1..=MAX_LINK_BYTES).contains(&target.len()) => {
                bail!("its target is impossible")
            }
            Kind::HardLink(file) => match self.entries.get(file.index()) {
                Some(Entry { kind: Kind::File(_), .. }) => Ok(()),
                _ => bail!("it is a hard link to something that is not a file"),
            },
            _ => Ok(()),
        }
    }
}

impl Index<EntryId> for Manifest {
    type Output = Entry;

    fn index(&self, id: EntryId) -> &Entry {
        &self.entries[id.index()]
    }
}

/// Whether an entry may have this name.
pub fn is_allowed_name(name: &OsStr) -> bool {
    let bytes = name.as_bytes();
    !matches!(bytes, b"" | b"." | b"..")
        && bytes.len() <= MAX_NAME_BYTES
        && !bytes.iter().any(|byte| matches!(byte, b'/' | 0))
        && !is_reserved(name)
}

/// Whether `name` is that of a receiver's unfinished work, which is never sent or accepted.
pub fn is_reserved(name: &OsStr) -> bool {
    let tag = name.as_bytes().strip_prefix(RESERVED_PREFIX.as_bytes());
    tag.and_then(|tag| tag.get(..16)).is_some_and(|tag| tag.iter().all(u8::is_ascii_hexdigit))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn entry(parent: Option<u32>, name: &str, kind: Kind) -> Entry {
        let attributes = Attributes::default();
        Entry { parent: parent.map(EntryId), name: name.into(), kind, attributes }
    }

    pub fn file(size: u64, holes: &[(u64, u64)]) -> Kind {
        Kind::File(Content { size, holes: holes.iter().map(|&(start, end)| start..end).collect() })
    }

    pub fn manifest(entries: impl Into<Vec<Entry>>) -> Manifest {
        Manifest { entries: entries.into(), ..Manifest::default() }
    }

    fn refusal(entries: impl Into<Vec<Entry>>) -> String {
        format!("{:#}", Manifest::decode(&manifest(entries).encode().unwrap()).unwrap_err())
    }

    #[test]
    fn a_tree_survives_encoding() {
        let tree = manifest([
            entry(None, "top", Kind::Folder),
            entry(Some(0), "twin", Kind::HardLink(EntryId(2))),
            entry(Some(0), ".rcp-cast-notes", file(10, &[(0, 2), (8, 10)])),
        ]);
        assert_eq!(Manifest::decode(&tree.encode().unwrap()).unwrap(), tree);
        assert_eq!(tree.path(EntryId(1)), PathBuf::from("top/twin"));
    }

    #[test]
    fn names_that_could_leave_their_folder_are_refused() {
        let long = "x".repeat(256);
        for name in ["..", ".", "", "/etc", "a/../../b", "a\0", ".rcp-cast-0123456789abcdef", &long]
        {
            assert!(refusal([entry(None, name, Kind::Folder)]).contains("not allowed"), "{name}");
        }
    }

    #[test]
    fn nothing_can_be_written_through_an_offered_link() {
        let link = entry(None, "way", Kind::Symlink("/etc".into()));
        let child = entry(Some(0), "passwd", file(1, &[]));
        assert!(refusal([link.clone(), child]).contains("not an earlier folder"));
        assert!(refusal([link.clone(), entry(None, "way", Kind::Folder)]).contains("twice"));
        let twin = entry(None, "twin", Kind::HardLink(EntryId(0)));
        assert!(refusal([link, twin]).contains("not a file"));
    }

    #[test]
    fn impossible_shapes_are_refused() {
        assert!(refusal([entry(Some(0), "loop", Kind::Folder)]).contains("earlier folder"));
        assert!(refusal([entry(None, "a", Kind::HardLink(EntryId(7)))]).contains("not a file"));
        let attributes = Attributes { xattrs: Some(0), ..Attributes::default() };
        assert!(
            refusal([Entry { attributes, ..entry(None, "a", Kind::Fifo) }]).contains("missing")
        );
        let unreadable = vec![LeftOut { parent: Some(EntryId(0)), name: "a".into() }];
        let stray = Manifest { unreadable, ..Manifest::default() }.encode().unwrap();
        assert!(Manifest::decode(&stray).unwrap_err().to_string().contains("that it lacks"));
        for kind in [file(u64::MAX, &[]), file(9, &[(5, 10)]), file(9, &[(4, 6), (5, 7)])] {
            assert!(refusal([entry(None, "a", kind)]).contains("impossible"));
        }
    }

    #[test]
    fn limits_are_stated() {
        let levels = (0..=MAX_DEPTH as u32).map(|at| entry(at.checked_sub(1), "d", Kind::Folder));
        assert!(refusal(levels.collect::<Vec<_>>()).contains("over 256 levels"));
        let boast = postcard::to_stdvec(&(MAX_ENTRIES + 1)).unwrap();
        assert!(Manifest::decode(&boast).unwrap_err().to_string().contains("4000000"));
    }
}
