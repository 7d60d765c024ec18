//! Brings the data in: from the group while it lasts, and then the rest over the line.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rcp_sys::{GroupReceiver, RcpAddr};
use tracing::info;

use super::call::Call;
use super::gaps::Gaps;
use super::store::{Sink, Store};
use crate::cast::batch::Batch;
use crate::cast::pieces::{Layout, PieceSet};
use crate::cast::progress::Progress;
use crate::cast::protocol::{Notice, Reply, Request, TransferId};

/// How often the sender is told of progress, and its line checked for bad news.
const TICK: Duration = Duration::from_millis(200);
/// A node that has kept up for this long is forgiven its earlier falls.
const GOOD_RUN: Duration = Duration::from_secs(20);
const FETCH_BYTES: usize = 4 << 20;

pub struct Intake<'a> {
    call: &'a Call,
    /// Left as soon as it has nothing more to give, so that nobody is paced by this node.
    group: Option<GroupReceiver>,
    sender: RcpAddr,
    transfer: TransferId,
    pass_is_over: bool,
    received: u64,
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

/// What came from the group.
enum Heard {
    Batch(Bytes),
    PassIsOver,
    /// The sender has dropped this member, or seems to have died.
    CutOff(io::Error),
}

enum Fetched {
    Pieces,
    NotYet { most_are_away: bool },
}

impl<'a> Intake<'a> {
    pub fn new(call: &'a Call, group: GroupReceiver, sender: RcpAddr, notice: Notice) -> Self {
        Self {
            call,
            group: Some(group),
            sender,
            transfer: notice.transfer,
            pass_is_over: notice.pass_is_over,
            received: 0,
            total: None,
            progress: Progress::new(),
            next_tick: Instant::now(),
        }
    }

    /// Gets the `lacking` pieces into `store`. A second call fetches them all over the line.
    pub fn files(
        &mut self,
        layout: &Layout,
        lacking: PieceSet,
        store: &mut dyn Store,
    ) -> Result<Stored> {
        self.total = Some(self.received + layout.bytes_of(lacking.iter_ones()));
        let filled = self.fill(&mut Gaps::new(layout, lacking, store));
        (filled.and_then(|()| store.finish()))
            .map(|remarks| Stored { bytes: self.received, remarks })
            .inspect_err(|error| store.abandon(error))
    }

    /// Whether the last call of [`files`](Self::files) got all its pieces, so that nothing of it
    /// is still on the line.
    pub fn is_complete(&self) -> bool {
        self.total == Some(self.received)
    }

    /// Passes a pipe on to `sink`.
    pub fn pipe(mut self, sink: &mut impl Sink) -> Result<Stored> {
        self.await_start(&[])?;
        for number in 0.. {
            let encoded = match self.hear()? {
                Heard::Batch(encoded) => encoded,
                Heard::PassIsOver => return Err(self.call.out_of_turn()),
                Heard::CutOff(cause) => return self.call.check().and(Err(self.call.lost(cause))),
            };
            let batch = Batch::verify(self.transfer, &encoded)?;
            ensure!(batch.numbers == [number], "part of the pipe did not arrive");
            if batch.data.is_empty() {
                break;
            }
            sink.write_at(self.received, batch.data)?;
            self.received += batch.data.len() as u64;
        }
        self.group = None;
        sink.close().map(|remarks| Stored { bytes: self.received, remarks })
    }

    fn await_start(&mut self, lacking: &[u8]) -> Result<()> {
        self.call.send_with(&Request::Ready, lacking)?;
        let (Reply::Start, _) = self.call.recv()? else { return Err(self.call.out_of_turn()) };
        self.next_tick = Instant::now() + TICK;
        Ok(self.group.iter().try_for_each(|group| group.set_read_timeout(Some(TICK)))?)
    }

    fn fill(&mut self, gaps: &mut Gaps) -> Result<()> {
        if gaps.is_closed() {
            self.group = None;
        }
        self.await_start(gaps.encoded())?;
        gaps.begin()?;
        let (mut seconds_away, mut joined) = (1, Instant::now());
        while !self.pass_is_over && !gaps.is_closed() {
            match self.hear()? {
                Heard::Batch(batch) => self.received += gaps.take(self.transfer, &batch)?.bytes,
                Heard::PassIsOver => self.pass_is_over = true,
                Heard::CutOff(cause) => {
                    info!("what is missed will be fetched afterwards: {cause}");
                    // After a hiccup it pays to come back. A node that keeps falling behind
                    // costs the others repairs, so it stays away longer each time.
                    if joined.elapsed() > GOOD_RUN {
                        seconds_away = 1;
                    }
                    self.stay_away(seconds_away, gaps)?;
                    (seconds_away, joined) = (seconds_away.saturating_mul(2), Instant::now());
                }
            }
        }
        self.group = None;
        while !gaps.is_closed() {
            self.fetch(gaps)?;
        }
        self.tick()
    }

    /// Rejoins after about so many seconds, unless the pass has ended by then.
    fn stay_away(&mut self, seconds: u32, gaps: &mut Gaps) -> Result<()> {
        for _ in 0..seconds {
            match self.fetch(gaps)? {
                Fetched::Pieces => {
                    self.pass_is_over = true;
                    return Ok(());
                }
                Fetched::NotYet { most_are_away: true } => break,
                Fetched::NotYet { most_are_away: false } => {}
            }
        }
        Ok(self.group.iter().try_for_each(GroupReceiver::rejoin)?)
    }

    fn hear(&mut self) -> Result<Heard> {
        loop {
            self.tick_if_due()?;
            let Some(group) = &self.group else { return Ok(Heard::PassIsOver) };
            match group.recv_bytes() {
                Ok((message, origin)) if origin.sender == self.sender => {
                    match Notice::decode(&message) {
                        None => return Ok(Heard::Batch(message)),
                        Some(notice) if notice.pass_is_over => return Ok(Heard::PassIsOver),
                        Some(_) => {}
                    }
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => match lost_sender(&error) {
                    Some(sender) if sender == self.sender => return Ok(Heard::CutOff(error)),
                    Some(_) => {}
                    None => return Err(error).context("cannot hear the group"),
                },
            }
        }
    }

    /// Asks for some of the lacking pieces. The sender serves none while the pass lasts, and
    /// says so after a second.
    fn fetch(&mut self, gaps: &mut Gaps) -> Result<Fetched> {
        self.tick_if_due()?;
        let numbers = gaps.leading(FETCH_BYTES);
        let mut awaited = numbers.len();
        self.call.send(&Request::Fetch(numbers))?;
        while awaited > 0 {
            match self.call.recv()? {
                (Reply::StillCasting { most_are_away }, _) => {
                    return Ok(Fetched::NotYet { most_are_away });
                }
                (Reply::Batch, batch) => {
                    let taken = gaps.take(self.transfer, &batch)?;
                    awaited = awaited.saturating_sub(taken.pieces);
                    self.received += taken.bytes;
                }
                _ => return Err(self.call.out_of_turn()),
            }
        }
        Ok(Fetched::Pieces)
    }

    fn tick_if_due(&mut self) -> Result<()> {
        if Instant::now() < self.next_tick {
            return Ok(());
        }
        self.call.check()?;
        self.tick()
    }

    fn tick(&mut self) -> Result<()> {
        self.next_tick = Instant::now() + TICK;
        self.progress.moving(self.received, self.total, "");
        self.call.send(&Request::Progress(self.received))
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
