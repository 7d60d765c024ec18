//! A source that is read once: standard input, or a command's output.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;

use super::scan::changed;
use crate::cast::args::Selection;
use crate::cast::pieces::PIECE_BYTES;
use crate::cast::protocol::PipeEnd;
use crate::cast::stamp::{FileStamp, covers_mappings};

const STDIN: &str = "standard input";
const EXIT_POLL: Duration = Duration::from_millis(5);

pub struct Pipe {
    pub name: Option<OsString>,
    pub end: PipeEnd,
    command: Option<String>,
    /// The stamp of the file that standard input was redirected from.
    stamp: Option<FileStamp>,
    child: Mutex<Option<Child>>,
}

impl Pipe {
    pub fn new(selection: &Selection) -> Result<Self> {
        let command = selection.exec.clone();
        let (left, stamp) = match command {
            Some(_) => (None, None),
            None => measure_stdin().with_context(|| format!("cannot read {STDIN}"))?,
        };
        let end = match selection.size.or(left) {
            Some(bytes) => PipeEnd::Length(bytes),
            None if command.is_some() => PipeEnd::Exit,
            None => PipeEnd::Unverified,
        };
        Ok(Self { name: selection.rename.clone(), end, command, stamp, child: Mutex::new(None) })
    }

    /// What it is, for messages.
    pub fn shown(&self) -> String {
        self.command.as_ref().map_or(STDIN.into(), |command| format!("the output of `{command}`"))
    }

    /// Gives `send` whatever can be read at once, so that a trickle is not held up. Fails unless
    /// that was all that there should have been.
    pub fn drain(&self, mut send: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let shown = self.shown();
        let cannot_read = || format!("cannot read {shown}");
        let mut input = self.open().with_context(cannot_read)?;
        // A larger pipe gives fuller batches. Other kinds of input refuse, and need none.
        let _ = fcntl(&input, FcntlArg::F_SETPIPE_SZ(PIECE_BYTES as i32));
        if let Some(stamp) = self.stamp {
            // Where this fails, the stamp still shows every write but those through a mapping.
            covers_mappings(&input, stamp.size);
        }
        let (mut buffer, mut total) = (vec![0; PIECE_BYTES], 0);
        loop {
            let len = input.read(&mut buffer).with_context(cannot_read)?;
            if let Some(stamp) = self.stamp {
                ensure!(FileStamp::of_file(&input)? == stamp, changed(&shown));
            }
            if len == 0 {
                break;
            }
            total += len as u64;
            if let PipeEnd::Length(size) = self.end {
                ensure!(total <= size, "{shown} goes on past the {size} bytes that it should have");
            }
            send(&buffer[..len])?;
        }
        self.await_success()?;
        if let PipeEnd::Length(size) = self.end {
            ensure!(total == size, "{shown} ended after {total} of its {size} bytes");
        }
        Ok(())
    }

    /// Ends the command, if it still runs. What it has started ends at its next write.
    pub fn stop(&self) {
        if let Some(child) = &mut *self.child.lock() {
            let _ = child.kill();
        }
    }

    fn open(&self) -> io::Result<File> {
        let Some(command) = &self.command else { return stdin() };
        // Without `pipefail`, only the last stage of a pipeline counts. Older `sh` lack it.
        let run = |shell| {
            let mut shell = Command::new(shell);
            shell.args(["-o", "pipefail", "-c", command]).stdout(Stdio::piped()).spawn()
        };
        let mut child = match run("bash") {
            Err(error) if error.kind() == ErrorKind::NotFound => run("/bin/sh"),
            started => started,
        }?;
        let output = child.stdout.take().expect("standard output is piped");
        *self.child.lock() = Some(child);
        Ok(OwnedFd::from(output).into())
    }

    fn await_success(&self) -> Result<()> {
        let Some(command) = &self.command else { return Ok(()) };
        // Polled, so that `stop` can have the lock meanwhile.
        loop {
            if let Some(child) = &mut *self.child.lock()
                && let Some(status) = child.try_wait()?
            {
                ensure!(status.success(), "`{command}` failed ({status})");
                return Ok(());
            }
            thread::sleep(EXIT_POLL);
        }
    }
}

fn stdin() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

/// What is left of standard input if that is a disk or a stored file, and the file's stamp.
fn measure_stdin() -> io::Result<(Option<u64>, Option<FileStamp>)> {
    let mut input = stdin()?;
    let found = input.metadata()?;
    // The files of /proc and /sys have no blocks, and their sizes mean nothing.
    let stamp = (found.is_file() && found.blocks() > 0).then(|| FileStamp::of(&found));
    if stamp.is_none() && !found.file_type().is_block_device() {
        return Ok((None, None));
    }
    let (start, end) = (input.stream_position()?, input.seek(SeekFrom::End(0))?);
    input.seek(SeekFrom::Start(start))?;
    Ok((Some(end.saturating_sub(start)), stamp))
}
