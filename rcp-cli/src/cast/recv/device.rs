//! A block device, or a disk image of fixed size, as a destination. It is overwritten in place.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{FallocateFlags, OFlag, PosixFadviseAdvice, fallocate, posix_fadvise};

use super::compare::{Comparison, GiveUp};
use super::store::{Sink, write_behind};
use crate::cast::manifest::Content;
use crate::cast::pieces::{PieceSet, chunks};
use crate::units::Size;

/// A multiple of every device's sector.
const ZEROING_ALIGNMENT: u64 = 64 << 10;

pub struct Device<'a> {
    path: &'a Path,
    file: File,
    size: u64,
    holes: &'a [Range<u64>],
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

    /// Claims the device for `image`, or for a pipe of unknown length.
    pub fn open(
        path: &'a Path,
        image: Option<&'a Content>,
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
        // Only images are locked: udev locks a block device whenever it probes one.
        if file.metadata()?.is_file() && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            bail!(in_use());
        }
        let size = file.seek(SeekFrom::End(0))?;
        let (needed, holes) = image.map_or((0, &[][..]), |image| (image.size, &image.holes));
        ensure!(
            needed <= size,
            "{} is too small: it holds {size} bytes ({}), and the image has {needed} ({})",
            path.display(),
            Size(size),
            Size(needed)
        );
        Ok(Self { path, file, size, holes, half_written })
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

    fn zero(&self, hole: Range<u64>) -> io::Result<()> {
        let start = hole.start.next_multiple_of(ZEROING_ALIGNMENT);
        let end = hole.end - hole.end % ZEROING_ALIGNMENT;
        let how = FallocateFlags::FALLOC_FL_ZERO_RANGE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if start < end && fallocate(&self.file, how, start as i64, (end - start) as i64).is_ok() {
            self.write_zeros(hole.start..start)?;
            return self.write_zeros(end..hole.end);
        }
        self.write_zeros(hole)
    }

    fn write_zeros(&self, range: Range<u64>) -> io::Result<()> {
        let mut zeros = Vec::new();
        chunks(range).try_for_each(|(offset, len)| {
            zeros.resize(len, 0);
            self.file.write_all_at(&zeros, offset)
        })
    }

    fn cannot_write(&self) -> String {
        format!("cannot write to {}", self.path.display())
    }
}

impl Sink for Device<'_> {
    const IS_SEQUENTIAL: bool = false;

    fn write_at(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let end = offset + data.len() as u64;
        ensure!(
            end <= self.size,
            "{} is too small: the stream goes on past its {} bytes",
            self.path.display(),
            self.size
        );
        self.half_written.store(true, Ordering::SeqCst);
        self.file.write_all_at(data, offset).with_context(|| self.cannot_write())?;
        write_behind(&self.file, offset..end);
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        for hole in self.holes {
            self.half_written.store(true, Ordering::SeqCst);
            self.zero(hole.clone()).with_context(|| self.cannot_write())?;
        }
        self.file.sync_all().with_context(|| self.cannot_write())?;
        self.half_written.store(false, Ordering::SeqCst);
        Ok(())
    }
}

fn cannot_open(path: &Path) -> String {
    format!("cannot open {}", path.display())
}
