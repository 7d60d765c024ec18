//! Reads pieces from the scanned files, and notices when one of those changes.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::iter;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;

use super::fingerprints::Fingerprints;
use super::generated;
use super::scan::{Scan, cannot_read, changed};
use crate::cast::anchor::{ANCHOR_BYTES, Anchor};
use crate::cast::batch::{Batch, Encoded, MAX_BATCH_PIECES};
use crate::cast::blocks::{BlockHashes, Blocks};
use crate::cast::manifest::{Content, EntryId, Kind};
use crate::cast::packing::Packer;
use crate::cast::pieces::{Layout, PIECE_BYTES, is_zero_in};
use crate::cast::protocol::{Digest, HEAD_BYTES, TransferId};
use crate::cast::stamp::{FileStamp, covers_mappings};
use crate::output::note_escaped;

/// Receivers compare the same pieces at about the same time, so a cache of bounded size lets
/// the sender hash each piece once.
const CACHED_DIGESTS: usize = 1 << 18;
/// Reading this much ahead takes long enough to be explained.
const LONG_READ_BYTES: u64 = 4 << 30;

/// The files of a transfer, shared by the threads that read them.
pub struct Source {
    scan: Scan,
    pub layout: Layout,
    pub encoded_manifest: Vec<u8>,
    digests: Vec<Mutex<Option<(usize, Digest)>>>,
    /// For each entry, made before its first piece is read.
    baselines: Vec<OnceLock<Baseline>>,
}

/// `None` if the file's stamp shows every change. An error ends the transfer, so text will do.
type Baseline = Result<Option<Fingerprints>, Box<str>>;

impl Source {
    pub fn new(scan: Scan) -> Result<Self> {
        let layout = Layout::of(&scan.manifest)?;
        let slots = layout.count().min(CACHED_DIGESTS);
        Ok(Self {
            encoded_manifest: scan.manifest.encode()?,
            digests: iter::repeat_with(Mutex::default).take(slots).collect(),
            baselines: scan.stamps.iter().map(|_| OnceLock::new()).collect(),
            layout,
            scan,
        })
    }

    pub fn name(&self) -> Option<&OsStr> {
        self.scan.name()
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { source: self, open: None }
    }

    /// The first of `numbers` that fit in one batch.
    pub fn next_batch(&self, numbers: impl IntoIterator<Item = usize>) -> Vec<usize> {
        self.layout.leading(numbers, PIECE_BYTES, MAX_BATCH_PIECES)
    }

    /// Looks for changes in the entries that are never read: links and empty files. A receiver
    /// whose DIR holds the source would otherwise put the old state back over the new.
    pub fn check_unread(&self) -> Result<()> {
        for (id, entry) in self.scan.manifest.iter() {
            let metadata = match &entry.kind {
                Kind::Symlink(_) => fs::symlink_metadata(self.scan.path(id)),
                _ if self.scan.snapshots.contains_key(&id) => continue,
                Kind::File(content) if content.data().next().is_some() => continue,
                Kind::File(_) | Kind::HardLink(_) => fs::metadata(self.scan.path(id)),
                _ => continue,
            };
            self.check_stamp(id, metadata)?;
        }
        self.scan.check_nothing_added()
    }

    fn take_baseline(&self, id: EntryId, file: &File) -> Result<Option<Fingerprints>> {
        let Kind::File(Content { size, holes }) = &self.scan.manifest[id].kind else {
            return Ok(None);
        };
        let path = || self.scan.path(id);
        let is_device = self.scan.devices.contains_key(&id);
        let fingerprints = if !is_device && covers_mappings(file, *size) {
            Ok(None)
        } else {
            if self.layout.bytes_of(self.layout.pieces_of(id)) >= LONG_READ_BYTES {
                let path = path();
                note_escaped(format_args!(
                    "reading {} ahead, to notice if it changes",
                    path.display()
                ));
            }
            let pieces = self.layout.pieces_of(id).map(|number| self.layout.piece(number));
            Fingerprints::take(file, pieces).map(Some)
        };
        match fingerprints.and_then(|taken| Ok((taken, is_zero_in(file, holes)?))) {
            Ok((taken, true)) => Ok(taken),
            Ok((_, false)) => Err(changed(path().display())),
            Err(error) if is_device => Err(error).with_context(|| cannot_read(&path())),
            Err(error) => {
                self.check_stamp(id, file.metadata())?;
                Err(error).with_context(|| cannot_read(&path()))
            }
        }
    }

    fn check_stamp(&self, id: EntryId, now: io::Result<fs::Metadata>) -> Result<()> {
        match now {
            Ok(now) if FileStamp::of(&now) == self.scan.stamps[id.index()] => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| cannot_read(&self.scan.path(id)))
            }
            _ => Err(changed(self.scan.path(id).display())),
        }
    }
}

/// Reads the files for one thread, and keeps the last one open.
pub struct Reader<'a> {
    source: &'a Source,
    open: Option<(EntryId, File)>,
}

impl Reader<'_> {
    pub fn batch(
        &mut self,
        transfer: TransferId,
        numbers: &[usize],
        packer: Option<&mut Packer>,
    ) -> Result<Encoded> {
        let layout = &self.source.layout;
        let bytes = layout.bytes_of(numbers.iter().copied()) as usize;
        Batch::build(transfer, (numbers, None), bytes, packer, |mut room| {
            for &number in numbers {
                let (buffer, rest) = room.split_at_mut(layout.piece(number).len);
                self.read(number, buffer)?;
                room = rest;
            }
            Ok(())
        })
    }

    /// A batch with only some blocks of one piece.
    pub fn patch(
        &mut self,
        transfer: TransferId,
        (number, blocks): (usize, Blocks),
        packer: Option<&mut Packer>,
    ) -> Result<Encoded> {
        let piece = self.piece(number)?;
        Batch::build(
            transfer,
            (&[number], Some(blocks)),
            blocks.bytes(piece.len()),
            packer,
            |mut room| {
                Ok(blocks
                    .ranges(piece.len())
                    .try_for_each(|range| room.write_all(&piece[range]))?)
            },
        )
    }

    pub fn block_hashes(&mut self, numbers: &[usize]) -> Result<Vec<BlockHashes>> {
        numbers.iter().map(|&number| Ok(BlockHashes::of(&self.piece(number)?))).collect()
    }

    /// The start of the first file, with zeros for its holes.
    pub fn head(&mut self) -> Result<Vec<u8>> {
        let Source { layout, scan, .. } = self.source;
        let Some((id, content)) = scan.manifest.files().next() else { return Ok(Vec::new()) };
        let mut head = vec![0; HEAD_BYTES + PIECE_BYTES];
        for number in layout.pieces_of(id) {
            let piece = layout.piece(number);
            if piece.offset >= HEAD_BYTES as u64 {
                break;
            }
            self.read(number, &mut head[piece.offset as usize..piece.end() as usize])?;
        }
        head.truncate(content.size.min(HEAD_BYTES as u64) as usize);
        Ok(head)
    }

    /// They are only hints, so a piece that cannot be read has any, and fails when it is sent.
    pub fn anchors(&mut self, numbers: &[usize]) -> Vec<Anchor> {
        let anchor = |&number: &usize| {
            let (piece, mut start) = (self.source.layout.piece(number), [0; ANCHOR_BYTES]);
            let start = &mut start[..piece.len.min(ANCHOR_BYTES)];
            _ = self.open(piece.file).and_then(|file| file.read_exact_at(start, piece.offset));
            Anchor::of(start)
        };
        numbers.iter().map(anchor).collect()
    }

    pub fn digests(&mut self, numbers: &[usize]) -> Result<Vec<Digest>> {
        let Source { layout, digests, .. } = self.source;
        let mut buffer = Vec::new();
        let digest = |&number: &usize| {
            // Whoever holds the slot does the work, and the others wait for it.
            let mut slot = digests[number % digests.len()].lock();
            if let Some((_, digest)) = slot.filter(|&(cached, _)| cached == number) {
                return Ok(digest);
            }
            buffer.resize(layout.piece(number).len, 0);
            self.read(number, &mut buffer)?;
            Ok(slot.insert((number, blake3::hash(&buffer).into())).1)
        };
        numbers.iter().map(digest).collect()
    }

    fn piece(&mut self, number: usize) -> Result<Vec<u8>> {
        let mut piece = vec![0; self.source.layout.piece(number).len];
        self.read(number, &mut piece).map(|()| piece)
    }

    fn read(&mut self, number: usize, buffer: &mut [u8]) -> Result<()> {
        let source @ Source { scan, layout, .. } = self.source;
        let piece = layout.piece(number);
        let id = piece.file;
        if let Some(snapshot) = scan.snapshots.get(&id) {
            buffer.copy_from_slice(&snapshot[piece.offset as usize..][..piece.len]);
            return Ok(());
        }
        let device = scan.devices.get(&id);
        let file = match device.map_or_else(|| self.open(id), Ok) {
            Ok(file) => file,
            Err(error) => return source.check_stamp(id, Err(error)),
        };
        let baseline = source.baselines[id.index()].get_or_init(|| {
            source.take_baseline(id, file).map_err(|error| format!("{error:#}").into())
        });
        let fingerprints = baseline.as_ref().map_err(|error| anyhow!("{error}"))?;

        let read = file.read_exact_at(buffer, piece.offset);
        if device.is_none() {
            // A write stamps the file before it changes a byte, so this vouches for what was read.
            source.check_stamp(id, file.metadata())?;
        }
        read.with_context(|| cannot_read(&scan.path(id)))?;
        match fingerprints {
            Some(taken) if !taken.matches(number - layout.pieces_of(id).start, buffer) => {
                Err(changed(scan.path(id).display()))
            }
            _ => Ok(()),
        }
    }

    fn open(&mut self, id: EntryId) -> io::Result<&File> {
        let file = match self.open.take() {
            Some((open, file)) if open == id => file,
            _ => generated::open(&self.source.scan.path(id))?,
        };
        Ok(&self.open.insert((id, file)).1)
    }
}
