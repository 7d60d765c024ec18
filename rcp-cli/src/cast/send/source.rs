//! Reads pieces from the scanned files, and notices when one of those changes.

use std::fs::{self, File};
use std::io;
use std::iter;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use anyhow::{Context, Result, anyhow};
use nix::fcntl::OFlag;
use parking_lot::Mutex;

use super::scan::{Scan, Stamp, cannot_read};
use crate::cast::batch::{Batch, MAX_BATCH_PIECES};
use crate::cast::manifest::{EntryId, Kind};
use crate::cast::pieces::{Layout, PIECE_BYTES, Piece};
use crate::cast::protocol::{Digest, TransferId};

/// Receivers compare the same pieces at about the same time, so a cache of bounded size lets
/// the sender hash each piece once.
const CACHED_DIGESTS: usize = 1 << 18;

/// The files of a transfer, shared by the threads that read them.
pub struct Source {
    scan: Scan,
    pub layout: Layout,
    pub encoded_manifest: Vec<u8>,
    digests: Vec<Mutex<Option<(usize, Digest)>>>,
}

impl Source {
    pub fn new(scan: Scan) -> Result<Self> {
        let layout = Layout::of(&scan.manifest)?;
        let slots = layout.count().min(CACHED_DIGESTS);
        Ok(Self {
            encoded_manifest: scan.manifest.encode()?,
            digests: iter::repeat_with(Mutex::default).take(slots).collect(),
            layout,
            scan,
        })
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
                Kind::File(content) if content.data().next().is_some() => continue,
                Kind::File(_) | Kind::HardLink(_) => fs::metadata(self.scan.path(id)),
                _ => continue,
            };
            self.check_stamp(id, metadata)?;
        }
        Ok(())
    }

    fn check_stamp(&self, id: EntryId, now: io::Result<fs::Metadata>) -> Result<()> {
        match now {
            Ok(now) if Stamp::of(&now) == self.scan.stamps[id.index()] => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| cannot_read(&self.scan.path(id)))
            }
            _ => Err(anyhow!(
                "{} changed while it was being sent; send it again when it is at rest",
                self.scan.path(id).display()
            )),
        }
    }
}

/// One thread's way into the files.
pub struct Reader<'a> {
    source: &'a Source,
    open: Option<(EntryId, File)>,
}

impl Reader<'_> {
    pub fn batch(&mut self, transfer: TransferId, numbers: &[usize]) -> Result<Vec<u8>> {
        let pieces: Vec<_> = numbers.iter().map(|&at| self.source.layout.piece(at)).collect();
        let bytes = pieces.iter().map(|piece| piece.len).sum();
        Batch::build(transfer, numbers, bytes, |mut room| {
            for piece in pieces {
                let (buffer, rest) = room.split_at_mut(piece.len);
                self.read(piece, buffer)?;
                room = rest;
            }
            Ok(())
        })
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
            let piece = layout.piece(number);
            buffer.resize(piece.len, 0);
            self.read(piece, &mut buffer)?;
            Ok(slot.insert((number, blake3::hash(&buffer).into())).1)
        };
        numbers.iter().map(digest).collect()
    }

    fn read(&mut self, piece: Piece, buffer: &mut [u8]) -> Result<()> {
        let source = self.source;
        let unreadable = || cannot_read(&source.scan.path(piece.file));
        if let Some(device) = source.scan.devices.get(&piece.file) {
            return device.read_exact_at(buffer, piece.offset).with_context(unreadable);
        }
        let file = match self.open(piece.file) {
            Ok(file) => file,
            Err(error) => return source.check_stamp(piece.file, Err(error)),
        };
        let read = file.read_exact_at(buffer, piece.offset);
        // A write stamps the file before it changes a byte, so this vouches for what was read.
        source.check_stamp(piece.file, file.metadata())?;
        read.with_context(unreadable)
    }

    fn open(&mut self, id: EntryId) -> io::Result<&File> {
        let file = match self.open.take() {
            Some((open, file)) if open == id => file,
            // Without the flag, a FIFO put in the file's place would block for ever.
            _ => (File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()))
                .open(self.source.scan.path(id))?,
        };
        Ok(&self.open.insert((id, file)).1)
    }
}
