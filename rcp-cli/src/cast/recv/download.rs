//! Receives the data: during the pass by multicast or from a relay, and what was missed over the
//! control stream.

use std::io::{self, ErrorKind};
use std::mem;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rcp_sys::{GroupReceiver, RcpAddr};
use tracing::info;

use super::delta::{self, Found, Reusable};
use super::gaps::Gaps;
use super::relay::{self, Next};
use super::store::{Sink, Store};
use super::upstream::Upstream;
use crate::cast::batch::Batch;
use crate::cast::packing::Unpacker;
use crate::cast::pieces::{Layout, PieceSet};
use crate::cast::progress::Progress;
use crate::cast::protocol::{Notice, Reply, Request, TransferId};

/// How often progress is reported to the sender, and the control stream is checked for an abort.
const TICK: Duration = Duration::from_millis(200);
/// After keeping up for this long, a node that is dropped backs off from one second again.
const BACKOFF_RESET: Duration = Duration::from_secs(20);
const FETCH_BYTES: usize = 4 << 20;

pub struct Download<'a> {
    upstream: &'a Upstream,
    inflow: Inflow,
    sender: RcpAddr,
    transfer: TransferId,
    pass_unpacker: Unpacker,
    fetch_unpacker: Unpacker,
    pass_is_over: bool,
    received: u64,
    /// What the sender was last told of that.
    reported: u64,
    total: Option<u64>,
    progress: Progress,
    next_tick: Instant,
}

/// The outcome of a transfer that succeeded.
pub struct Stored {
    /// What had to be received.
    pub bytes: u64,
    pub remarks: Vec<String>,
}

/// Where the pass comes from.
enum Inflow {
    Group(GroupReceiver),
    Relay(relay::Reader),
    /// It is left as soon as no more is needed from it, so that this node slows nobody.
    Left,
}

/// What came of the pass.
enum Input<T> {
    Batch(T),
    PassIsOver,
    /// The sender has dropped this member, or seems to have died.
    CutOff(io::Error),
}

enum Fetched {
    Pieces,
    NotYet { most_have_left: bool },
}

impl<'a> Download<'a> {
    pub fn new(
        upstream: &'a Upstream,
        group: Option<GroupReceiver>,
        sender: RcpAddr,
        notice: Notice,
    ) -> Self {
        Self {
            upstream,
            inflow: group.map_or(Inflow::Left, Inflow::Group),
            sender,
            transfer: notice.transfer,
            pass_is_over: notice.pass_is_over,
            pass_unpacker: Unpacker::default(),
            fetch_unpacker: Unpacker::default(),
            received: 0,
            reported: 0,
            total: None,
            progress: Progress::new(),
            next_tick: Instant::now(),
        }
    }

    /// Gets the `lacking` pieces into `store`. A second call uses only the control stream.
    pub fn files(
        &mut self,
        layout: &Layout,
        mut lacking: PieceSet,
        store: &mut dyn Store,
    ) -> Result<Stored> {
        let Found { whole, patchable } = delta::find(layout, &mut lacking, store, self.upstream)?;
        self.total = Some(self.received + layout.bytes_of(lacking.iter_ones()));
        let filled = self.fill(&mut Gaps::new(layout, lacking, patchable, store), &whole);
        (filled.and_then(|()| store.finish()))
            .map(|remarks| Stored { bytes: self.received, remarks })
            .inspect_err(|error| store.abandon(error))
    }

    /// Whether the last call of [`files`](Self::files) got all its pieces, so that no reply to
    /// it is still on its way.
    pub fn is_complete(&self) -> bool {
        self.total == Some(self.received)
    }

    /// Passes a pipe on to `sink`.
    pub fn pipe(mut self, sink: &mut impl Sink) -> Result<Stored> {
        self.await_start(&[])?;
        for number in 0.. {
            let offset = self.received;
            let write = |Batch { numbers, data, .. }: Batch| {
                ensure!(numbers == [number], "part of the pipe did not arrive");
                if data.is_empty() {
                    Ok(0)
                } else {
                    sink.write_at(offset, &data).map(|()| data.len())
                }
            };
            match self.recv_batch(write)? {
                Input::Batch(0) => break,
                Input::Batch(len) => self.received += len as u64,
                Input::PassIsOver => return Err(self.upstream.unexpected_reply()),
                Input::CutOff(cause) => {
                    return self.upstream.check().and(Err(self.upstream.lost(cause)));
                }
            }
        }
        self.inflow = Inflow::Left;
        sink.close().map(|remarks| Stored { bytes: self.received, remarks })
    }

    fn await_start(&mut self, lacking: &[u8]) -> Result<()> {
        self.upstream.send_with(&Request::Ready, lacking)?;
        let (Reply::Start(terms), _) = self.upstream.recv()? else {
            return Err(self.upstream.unexpected_reply());
        };
        (self.next_tick, self.reported) = (Instant::now() + TICK, 0);
        match (terms, &self.inflow) {
            (Some(terms), _) => {
                self.inflow = Inflow::Relay(self.upstream.relay(self.transfer, terms)?)
            }
            (None, Inflow::Group(group)) => group.set_read_timeout(Some(TICK))?,
            (None, _) => {}
        }
        Ok(())
    }

    fn fill(&mut self, gaps: &mut Gaps, reusable: &[Reusable]) -> Result<()> {
        if gaps.is_closed() {
            self.inflow = Inflow::Left;
        }
        self.await_start(gaps.encoded())?;
        gaps.begin()?;
        let (mut backoff_seconds, mut joined) = (1, Instant::now());
        while !self.pass_is_over && !gaps.is_closed() {
            match self.recv_batch(|batch| gaps.take(batch))? {
                Input::Batch(taken) => self.received += taken.bytes,
                Input::PassIsOver => self.pass_is_over = true,
                Input::CutOff(cause) => {
                    info!("what is missed will be fetched afterwards: {cause}");
                    // After a short stall it pays to rejoin. A node that keeps falling behind
                    // costs the others repairs, so it backs off exponentially.
                    if joined.elapsed() > BACKOFF_RESET {
                        backoff_seconds = 1;
                    }
                    self.back_off(backoff_seconds, gaps)?;
                    (backoff_seconds, joined) = (backoff_seconds.saturating_mul(2), Instant::now());
                }
            }
        }
        self.inflow = Inflow::Left;
        // Only now, since the pass would not wait for it.
        for piece in reusable {
            self.tick_if_due()?;
            let lost = gaps.reuse(piece)?;
            self.total = self.total.map(|total| total + lost);
        }
        while !gaps.is_closed() {
            self.fetch(gaps)?;
        }
        self.tick()
    }

    /// Rejoins after about so many seconds, unless the pass has ended by then.
    fn back_off(&mut self, seconds: u32, gaps: &mut Gaps) -> Result<()> {
        for _ in 0..seconds {
            match self.fetch(gaps)? {
                Fetched::Pieces => {
                    self.pass_is_over = true;
                    return Ok(());
                }
                Fetched::NotYet { most_have_left: true } => break,
                Fetched::NotYet { most_have_left: false } => {}
            }
        }
        match &self.inflow {
            Inflow::Group(group) => group.rejoin()?,
            _ => self.inflow = Inflow::Left,
        }
        Ok(())
    }

    /// Waits for the next batch of the pass, verifies it, and gives it to `take`.
    fn recv_batch<T>(&mut self, take: impl FnOnce(Batch) -> Result<T>) -> Result<Input<T>> {
        loop {
            self.tick_if_due()?;
            let encoded = match self.recv_encoded()? {
                Some(Input::Batch(encoded)) => encoded,
                Some(Input::PassIsOver) => return Ok(Input::PassIsOver),
                Some(Input::CutOff(cause)) => return Ok(Input::CutOff(cause)),
                None => continue,
            };
            match (
                Batch::verify(self.transfer, &encoded, &mut self.pass_unpacker),
                &mut self.inflow,
            ) {
                (Err(_), Inflow::Relay(reader)) => reader.reject()?,
                (Err(error), _) => return Err(error),
                (Ok(None), _) => {}
                (Ok(Some(batch)), _) if batch.numbers.is_empty() => return Ok(Input::PassIsOver),
                (Ok(Some(batch)), _) => return take(batch).map(Input::Batch),
            }
        }
    }

    /// Waits for one tick at most.
    fn recv_encoded(&mut self) -> Result<Option<Input<Bytes>>> {
        Ok(match &mut self.inflow {
            Inflow::Left => Some(Input::PassIsOver),
            Inflow::Relay(reader) => match reader.next(TICK)? {
                Next::Batch(batch) => Some(Input::Batch(batch.into())),
                Next::NothingYet => None,
                Next::CutOff => {
                    Some(Input::CutOff(io::Error::other("it guides this relay no more")))
                }
            },
            Inflow::Group(group) => match group.recv_bytes() {
                Ok((message, origin)) if origin.sender == self.sender => {
                    match Notice::decode(&message) {
                        None => Some(Input::Batch(message)),
                        Some(notice) => notice.pass_is_over.then_some(Input::PassIsOver),
                    }
                }
                Ok(_) => None,
                Err(error) if error.kind() == ErrorKind::WouldBlock => None,
                Err(error) => match lost_sender(&error) {
                    Some(sender) => (sender == self.sender).then_some(Input::CutOff(error)),
                    None => return Err(error).context("cannot receive from the group"),
                },
            },
        })
    }

    /// Asks for some of the lacking pieces. The sender serves none while the pass lasts, and
    /// says so after a second.
    fn fetch(&mut self, gaps: &mut Gaps) -> Result<Fetched> {
        self.tick_if_due()?;
        let numbers = gaps.leading(FETCH_BYTES);
        let mut awaited = numbers.len();
        self.upstream.send(&Request::Fetch(numbers))?;
        while awaited > 0 {
            match self.upstream.recv()? {
                (Reply::StillCasting { most_have_left }, _) => {
                    return Ok(Fetched::NotYet { most_have_left });
                }
                (Reply::Batch, batch) => {
                    let batch = Batch::verify(self.transfer, &batch, &mut self.fetch_unpacker)?;
                    let taken =
                        gaps.take(batch.ok_or_else(|| self.upstream.unexpected_reply())?)?;
                    awaited = awaited.saturating_sub(taken.pieces);
                    self.received += taken.bytes;
                }
                _ => return Err(self.upstream.unexpected_reply()),
            }
        }
        Ok(Fetched::Pieces)
    }

    fn tick_if_due(&mut self) -> Result<()> {
        if Instant::now() < self.next_tick {
            return Ok(());
        }
        self.upstream.check()?;
        self.tick()
    }

    fn tick(&mut self) -> Result<()> {
        self.next_tick = Instant::now() + TICK;
        self.progress.moving(self.received, self.total, "");
        if mem::replace(&mut self.reported, self.received) == self.received {
            return Ok(());
        }
        self.upstream.send(&Request::Progress(self.received))
    }
}

/// The sender that has died or dropped this member, if that is what a group's error says.
pub fn lost_sender(error: &io::Error) -> Option<RcpAddr> {
    match rcp_sys::Error::of(error)? {
        rcp_sys::Error::Dropped { sender } | rcp_sys::Error::Peer { addr: sender, .. } => {
            Some(*sender)
        }
        _ => None,
    }
}
