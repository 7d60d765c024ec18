//! A block device, or a disk image of fixed size, as a destination. It is overwritten in place.

mod image;
mod ioctl;

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, OFlag, PosixFadviseAdvice, fallocate, posix_fadvise};

use self::image::Disk;
use super::compare::{Comparison, GiveUp};
use super::store::{Sink, write_behind};
use super::watch::Watch;
use crate::cast::pieces::{PieceSet, chunks};
use crate::cast::protocol::HEAD_BYTES;
use crate::cast::stamp::FileStamp;
use crate::units::Size;

/// A multiple of every device's sector.
const ZEROING_ALIGNMENT: u64 = 64 << 10;
/// udev opens partitions for a moment to probe them, and the table cannot be reread meanwhile.
const REREAD_ATTEMPTS: usize = 20;
const REREAD_PAUSE: Duration = Duration::from_millis(100);

/// Which images a device takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Images {
    /// Not those that cannot work on it.
    Usable,
    Any,
}

pub struct Device<'a> {
    path: &'a Path,
    file: File,
    size: u64,
    holes: &'a [Range<u64>],
    /// `None` for an image file.
    sector_bytes: Option<u64>,
    watch: Watch,
    /// The start of a pipe, held back until there is enough to inspect. `None` after that.
    head: Option<Vec<u8>>,
    /// Set from the first write until all is well, for whoever has to report a failure.
    half_written: &'a AtomicBool,
}

impl<'a> Device<'a> {
    /// Catches a mistyped path before any sender has come.
    pub fn check_path(path: &Path) -> Result<()> {
        let found = fs::metadata(path).with_context(|| cannot_open(path))?;
        ensure!(
            found.file_type().is_block_device() || found.is_file(),
            "{} is neither a block device nor a disk image",
            path.display()
        );
        Ok(())
    }

    /// Claims the device for an image of at least `needed` bytes.
    pub fn open(
        path: &'a Path,
        needed: u64,
        holes: &'a [Range<u64>],
        images: Images,
        half_written: &'a AtomicBool,
    ) -> Result<Self> {
        Self::check_path(path)?;
        let in_use = || format!("{} is in use; unmount it, or end what holds it", path.display());
        // The kernel refuses this flag while a block device is mounted or otherwise claimed.
        let opened =
            File::options().read(true).write(true).custom_flags(OFlag::O_EXCL.bits()).open(path);
        let mut file = match opened {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => bail!(in_use()),
            opened => opened.with_context(|| cannot_open(path))?,
        };
        let (sector_bytes, watch) = if file.metadata()?.is_file() {
            // Only images are locked: udev locks a block device whenever it probes one.
            ensure!(!matches!(file.try_lock(), Err(TryLockError::WouldBlock)), in_use());
            (None, Watch::on(&file)?)
        } else {
            (Some(ioctl::sector_bytes(&file).with_context(|| cannot_open(path))?), Watch::default())
        };
        let size = file.seek(SeekFrom::End(0))?;
        ensure!(
            needed <= size,
            "{} is too small: it holds {size} bytes ({}), and the image has {needed} ({})",
            path.display(),
            Size(size),
            Size(needed)
        );
        let head = (images == Images::Usable).then(Vec::new);
        Ok(Self { path, file, size, holes, sector_bytes, watch, head, half_written })
    }

    /// Refuses an image that begins with `head`, if it cannot work here.
    pub fn inspect(&mut self, head: &[u8]) -> Result<()> {
        let disk = Disk { size: self.size, sector_bytes: self.sector_bytes };
        match self.head.take().and_then(|_| image::flaw(head, disk)) {
            Some(flaw) => bail!(
                "{} is untouched, because the image {flaw}, or give --force to recv or push",
                self.path.display()
            ),
            None => Ok(()),
        }
    }

    /// The pieces that an interrupted run has not left on the device.
    pub fn lacking(&self, comparison: Comparison) -> Result<PieceSet> {
        // What a failed sync has left in the page cache is not on the device.
        self.file.sync_data().with_context(|| self.cannot_write())?;
        posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        let everything = !comparison.layout.no_pieces();
        let open = |_| self.file.try_clone();
        Ok(!comparison.matching(everything, GiveUp::WhenNothingMatches, open)?)
    }

    /// Inspects and writes what was held back.
    fn release_head(&mut self) -> Result<()> {
        let Some(head) = self.head.clone() else { return Ok(()) };
        self.inspect(&head)?;
        self.write_at(0, &head)
    }

    fn change(&mut self, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        self.half_written.store(true, Ordering::SeqCst);
        let written = self.watch.write(&self.file, self.size, || write(&self.file));
        written.with_context(|| self.cannot_write())
    }

    /// Whether an image file is still under its name, as we wrote it. Nothing keeps other
    /// programs away from one, as `O_EXCL` does from a disk.
    fn is_undisturbed(&mut self) -> io::Result<bool> {
        let ours = FileStamp::of_file(&self.file)?;
        Ok(self.watch.is_undisturbed(&self.file)?
            && ours.size == self.size
            && fs::metadata(self.path).is_ok_and(|named| FileStamp::of(&named).inode == ours.inode))
    }

    /// Has the kernel take up the new partitions. Returns a remark if it may not be asked.
    fn reread_partitions(&self) -> Result<Option<String>> {
        let mut result = ioctl::reread_partitions(&self.file);
        for _ in 1..REREAD_ATTEMPTS {
            let Err(Errno::EBUSY) = result else { break };
            thread::sleep(REREAD_PAUSE);
            result = ioctl::reread_partitions(&self.file);
        }
        let stale = format!(
            "{0} has the image, but the kernel still has its old partitions; \
             run `blockdev --rereadpt {0}` as root before using them",
            self.path.display()
        );
        match result {
            // It is a partition itself, or a device that has none.
            Ok(()) | Err(Errno::EINVAL | Errno::ENOTTY) => Ok(None),
            Err(Errno::EACCES | Errno::EPERM) => Ok(Some(stale)),
            Err(error) => Err(io::Error::from(error)).context(stale),
        }
    }

    fn cannot_write(&self) -> String {
        format!("cannot write to {}", self.path.display())
    }
}

impl Sink for Device<'_> {
    const IS_SEQUENTIAL: bool = false;

    fn write_at(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        if let Some(head) = &mut self.head {
            head.extend_from_slice(data);
            return if head.len() < HEAD_BYTES { Ok(()) } else { self.release_head() };
        }
        let end = offset + data.len() as u64;
        ensure!(
            end <= self.size,
            "{} is too small: the stream goes on past its {} bytes",
            self.path.display(),
            self.size
        );
        self.change(|file| file.write_all_at(data, offset))?;
        write_behind(&self.file, offset..end);
        Ok(())
    }

    fn close(&mut self) -> Result<Vec<String>> {
        self.release_head()?;
        for hole in self.holes {
            self.change(|file| zero(file, hole.clone()))?;
        }
        self.file.sync_all().with_context(|| self.cannot_write())?;
        let is_block_device = self.sector_bytes.is_some();
        ensure!(
            is_block_device || self.is_undisturbed()?,
            "another program changed or removed {} during the transfer; stop it, and send again",
            self.path.display()
        );
        self.half_written.store(false, Ordering::SeqCst);
        let remark = if is_block_device { self.reread_partitions()? } else { None };
        Ok(remark.into_iter().collect())
    }
}

fn zero(file: &File, hole: Range<u64>) -> io::Result<()> {
    let start = hole.start.next_multiple_of(ZEROING_ALIGNMENT);
    let end = hole.end - hole.end % ZEROING_ALIGNMENT;
    let how = FallocateFlags::FALLOC_FL_ZERO_RANGE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    if start < end && fallocate(file, how, start as i64, (end - start) as i64).is_ok() {
        write_zeros(file, hole.start..start)?;
        return write_zeros(file, end..hole.end);
    }
    write_zeros(file, hole)
}

fn write_zeros(file: &File, range: Range<u64>) -> io::Result<()> {
    let mut zeros = Vec::new();
    chunks(range).try_for_each(|(offset, len)| {
        zeros.resize(len, 0);
        file.write_all_at(&zeros, offset)
    })
}

fn cannot_open(path: &Path) -> String {
    format!("cannot open {}", path.display())
}
