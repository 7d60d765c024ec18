//! `rcp-cat`: a pipe between two hosts.
//!
//! The data goes one way over a stream, bare. The other way goes one verdict, which says that all
//! of it was written out, or why not.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;

use anyhow::{Context, anyhow, bail};
use clap::Parser;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use rcp_sys::{Config, RcpListener, RcpStream};
use serde::{Deserialize, Serialize};

use crate::command::Status;
use crate::output::printable;
use crate::peek::can_read_now;
use crate::settings::Settings;

/// Large enough to make system calls rare, small enough to stay in the cache.
const CHUNK_BYTES: usize = 256 << 10;
const PIPE_BYTES: i32 = 1 << 20;
const LONGEST_VERDICT: u64 = 4096;
/// How often a sender with no input looks after its receiver.
const IDLE_CHECK_MILLIS: u8 = 100;

/// Copy standard input to standard output on another host
///
/// The sender exits with 0 only when the receiver has written everything out. If either end dies
/// first, the other exits with 1.
#[derive(Debug, Parser)]
#[command(name = "rcp-cat", version)]
pub struct Cli {
    /// Where to send: HOST:PORT. With --listen, where to receive: :PORT
    address: String,

    /// Wait for one sender, and write what it sends to standard output
    #[arg(short, long)]
    listen: bool,

    #[command(flatten)]
    settings: Settings,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Written(u64),
    Failed(String),
}

/// Runs the command.
pub fn run(cli: Cli) -> anyhow::Result<Status> {
    let config = cli.settings.config();
    if cli.listen {
        receive(&cli.address, &config)?;
    } else {
        let stream =
            RcpStream::connect_with(cli.address.as_str(), &config.wait_for_listener(true))?;
        if let Err(error) = send(&stream) {
            // Dropping the stream would tell the receiver that the data is complete.
            let _ = stream.abort();
            return Err(error);
        }
    }
    Ok(Status::Success)
}

fn send(mut stream: &RcpStream) -> anyhow::Result<()> {
    let mut input = unbuffered(io::stdin())?;
    let mut chunk = vec![0; CHUNK_BYTES];
    let mut sent = 0;
    while !can_read_now(stream)? {
        if !is_readable(&input)? {
            continue;
        }
        let length = input.read(&mut chunk).context("cannot read standard input")?;
        if length == 0 {
            stream.shutdown(Shutdown::Write)?;
            return expect_written(stream, Some(sent));
        }
        stream.write_all(&chunk[..length])?;
        sent += length as u64;
    }
    expect_written(stream, None)
}

/// Waits a little for input. A blocked read would never notice that the receiver has died.
fn is_readable(input: &File) -> io::Result<bool> {
    match poll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], IDLE_CHECK_MILLIS) {
        Err(Errno::EINTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// Reads the verdict. `total` is the length of the input, if its end was reached.
fn expect_written(stream: &RcpStream, total: Option<u64>) -> anyhow::Result<()> {
    let mut verdict = Vec::new();
    stream.take(LONGEST_VERDICT).read_to_end(&mut verdict)?;
    match serde_json::from_slice(&verdict) {
        Ok(Verdict::Written(bytes)) if Some(bytes) == total => Ok(()),
        Ok(Verdict::Failed(cause)) => bail!("the receiver failed: {}", printable(&cause)),
        _ => bail!("the receiver did not confirm the data: is it `rcp-cat --listen`?"),
    }
}

fn receive(address: &str, config: &Config) -> anyhow::Result<()> {
    let mut output = unbuffered(io::stdout())?;
    let listener = RcpListener::bind_with(address, config)?;
    tracing::info!("listening on {}", listener.local_addr()?);
    let (mut stream, sender) = listener.accept()?;
    // A second sender is to be refused, not kept waiting.
    drop(listener);
    tracing::info!("receiving from {sender}");

    let mut chunk = vec![0; CHUNK_BYTES];
    let mut received = 0;
    let written = loop {
        let length = stream.read(&mut chunk).context("the data is incomplete")?;
        if length == 0 {
            // A network file system may report a failed write only now.
            break nix::unistd::close(output).map_err(io::Error::from);
        }
        if let Err(error) = output.write_all(&chunk[..length]) {
            break Err(error);
        }
        received += length as u64;
    };

    let outcome = written.map_err(|error| anyhow!("cannot write to standard output: {error}"));
    let verdict = match &outcome {
        Ok(()) => Verdict::Written(received),
        Err(error) => Verdict::Failed(error.to_string()),
    };
    if let Err(error) = deliver(&verdict, stream) {
        tracing::info!("the sender has gone: {error}");
    }
    outcome
}

fn deliver(verdict: &Verdict, mut stream: RcpStream) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(verdict)?)?;
    stream.shutdown(Shutdown::Write)?;
    // A sender that is blocked in a write cannot read the verdict.
    io::copy(&mut stream, &mut io::sink())?;
    stream.close()
}

/// A standard stream without the library's buffering, and with a larger pipe if it is one.
fn unbuffered(standard: impl AsFd) -> io::Result<File> {
    // This fails on anything but a pipe, and only speed depends on it.
    let _ = fcntl(&standard, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES));
    Ok(standard.as_fd().try_clone_to_owned()?.into())
}
