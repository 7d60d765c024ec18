//! Throughput: messages back to back, timed until the receivers have confirmed the last.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::client::control::Control;
use super::client::{self, Conditions, Connection, Dialer, Ends};
use super::payload::Payloads;
use super::protocol::{Order, Receipt, Work};
use super::transport::{Frames, Inlet, Outlet};
use super::usage::Stopwatch;
use crate::units::{Rate, Size};

/// The clock is read once for so many bytes, or messages if they are short.
const BYTES_PER_CLOCK_READ: usize = 16 << 10;
const MESSAGES_PER_CLOCK_READ: usize = 256;

/// Runs that are ready to start. Every outlet is given every message.
pub(super) struct Flood {
    pub(super) conditions: Conditions,
    pub(super) controls: Vec<Control>,
    pub(super) outlets: Vec<Box<dyn Outlet>>,
    /// One for each thread. More than one share each control's socket, and so must send RCP messages.
    pub(super) sources: Vec<Payloads>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Throughput {
    #[serde(flatten)]
    pub(super) conditions: Conditions,
    pub(super) gbps: f64,
    /// The payload that the receivers confirmed.
    pub(super) bytes: u64,
    messages_per_second: f64,
    pub(super) messages: u64,
    /// More than `bytes` if an unreliable transport lost some.
    sent_bytes: u64,
    pub(super) seconds: f64,
    pub(super) frames: Option<u64>,
    pub(super) retransmitted_frames: Option<u64>,
    cpu_cores: Ends<f64>,
    pub(super) cpu_us_per_message: Ends<f64>,
}

impl Flood {
    /// Arranges a run with each of `servers`, which may name one server many times.
    pub(super) fn connect(
        dialer: &Dialer,
        servers: &[impl AsRef<str>],
        size: usize,
        threads: usize,
    ) -> Result<Self> {
        // Long payloads take a while to make, and a server starts its stopwatch when it is asked.
        let sources = (0..threads).map(|_| Payloads::new(size)).collect();
        let order = if threads > 1 { Order::Interleaved } else { Order::Sequence };
        let connect = |server: &str| dialer.connect(server, Work::Sink, size, order);
        let connections = servers.iter().map(|server| connect(server.as_ref()));
        Ok(Self::over(connections, sources)?.0)
    }

    /// Gathers runs. Also returns where each server's echoes come in.
    pub(super) fn over(
        connections: impl Iterator<Item = Result<Connection>>,
        sources: Vec<Payloads>,
    ) -> Result<(Self, Vec<Box<dyn Inlet>>)> {
        let (mut controls, mut outlets, mut inlets) = (Vec::new(), Vec::new(), Vec::new());
        let mut conditions = None;
        for connection in connections {
            let connection = connection?;
            controls.push(connection.control);
            outlets.push(connection.pipe.outlet);
            inlets.push(connection.pipe.inlet);
            conditions = Some(connection.conditions);
        }
        let conditions = conditions.context("there is no server to send to")?;
        Ok((Self { conditions, controls, outlets, sources }, inlets))
    }

    pub(super) fn run(mut self, time: Duration) -> Result<Throughput> {
        let Conditions { transport, size, .. } = self.conditions;
        // Datagrams are filled to the brim, whatever the size of a message.
        let datagrams = self.outlets[0].datagrams();
        let unit = datagrams.map_or(size, |datagrams| datagrams.size * datagrams.per_call);
        let mut payloads = std::mem::take(&mut self.sources);
        if unit != size {
            payloads.fill_with(|| Payloads::new(unit));
        }

        let stopwatch = Stopwatch::start()?;
        let sent = self.send_from_each(&mut payloads, stopwatch.started + time)?;
        let receipts = client::finish(transport, &mut self.outlets, &self.controls)?;
        let (seconds, cores) = (stopwatch.started.elapsed().as_secs_f64(), stopwatch.cores()?);

        let total =
            |field: fn(&Receipt) -> u64| receipts.iter().map(field).fold(0, u64::saturating_add);
        let bytes = total(|receipt| receipt.bytes);
        let messages = if transport.is_reliable() {
            for Receipt { messages, .. } in &receipts {
                ensure!(*messages == sent, "{sent} messages were sent, but {messages} arrived");
            }
            total(|receipt| receipt.messages)
        } else {
            bytes / size as u64
        };
        let frames = self.outlets.iter().filter_map(|outlet| outlet.frames()).reduce(Frames::plus);
        let server = receipts.iter().map(|receipt| receipt.cores).fold(0.0, f64::max);
        let cpu_cores = Ends { client: cores, server };
        // Less than one message may have arrived of an unreliable transport.
        let exact =
            if transport.is_reliable() { messages as f64 } else { bytes as f64 / size as f64 };
        let messages_per_second = exact / seconds;
        Ok(Throughput {
            conditions: self.conditions,
            gbps: bytes as f64 * 8e-9 / seconds,
            bytes,
            messages_per_second,
            messages,
            sent_bytes: sent * (unit * receipts.len()) as u64,
            seconds,
            frames: frames.map(|frames| frames.sent),
            retransmitted_frames: frames.map(|frames| frames.resent),
            cpu_cores,
            cpu_us_per_message: cpu_cores.micros_each(messages_per_second),
        })
    }

    /// Gives each source of payloads a thread. Returns how many messages each server was sent.
    fn send_from_each(&mut self, sources: &mut [Payloads], deadline: Instant) -> Result<u64> {
        let (own, others) = sources.split_first_mut().expect("there is at least one thread");
        thread::scope(|scope| {
            let spawned = others.iter_mut().map(|payloads| {
                let outlets = self.controls.iter().map(|it| Ok(it.pipe(payloads.size())?.outlet));
                let outlets: Result<Vec<_>> = outlets.collect();
                scope.spawn(move || send_until(deadline, payloads, &mut outlets?))
            });
            let threads: Vec<_> = spawned.collect();
            let sent = send_until(deadline, own, &mut self.outlets);
            let joined =
                threads.into_iter().map(|thread| thread.join().expect("a sender panicked"));
            joined.chain([sent]).sum()
        })
    }
}

fn send_until(
    deadline: Instant,
    payloads: &mut Payloads,
    outlets: &mut [Box<dyn Outlet>],
) -> Result<u64> {
    let batch = (BYTES_PER_CLOCK_READ / payloads.size().max(1)).min(MESSAGES_PER_CLOCK_READ);
    let batch = (batch / outlets.len()).max(1);
    let mut sent = 0;
    loop {
        match outlets {
            [only] => only.send_several(payloads, batch)?,
            _ => (0..batch).try_for_each(|_| {
                let payload = payloads.next();
                outlets.iter_mut().try_for_each(|outlet| outlet.send_payload(payload))
            })?,
        }
        sent += batch as u64;
        if Instant::now() >= deadline {
            return Ok(sent);
        }
    }
}

impl fmt::Display for Throughput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages_per_second, messages, seconds, .. } = self;
        writeln!(f, "{}", self.conditions)?;
        writeln!(f, "throughput  {}, {messages_per_second:.0} messages/s", Rate(self.gbps * 1e9))?;
        write!(f, "received    {} in {messages} messages, in {seconds:.2} s", Size(self.bytes))?;
        if !self.conditions.transport.is_reliable() {
            write!(f, ", of {} sent", Size(self.sent_bytes))?;
        }
        if let (Some(frames), Some(resent)) = (self.frames, self.retransmitted_frames) {
            write!(f, "\nframes      {frames} sent, {resent} of them again")?;
        }
        write!(f, "\nCPU         {}", self.cpu_cores)
    }
}
