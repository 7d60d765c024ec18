//! Throughput: messages back to back, timed until the receivers have confirmed the last.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::client::control::Control;
use super::client::{self, Connection, Connector};
use super::duplex::{Frames, RecvHalf, SendHalf};
use super::payload::Payloads;
use super::protocol::{Order, Receipt, Work};
use super::report::{Conditions, Ends, Throughput};
use super::usage::Stopwatch;

/// The clock is read once for so many bytes, or messages if they are short.
const BYTES_PER_CLOCK_READ: usize = 16 << 10;
const MESSAGES_PER_CLOCK_READ: usize = 256;

/// Runs that are ready to start. Every sender is given every message.
pub(super) struct Flood {
    pub(super) conditions: Conditions,
    pub(super) controls: Vec<Control>,
    pub(super) senders: Vec<Box<dyn SendHalf>>,
    /// One for each thread. More than one share each control's socket, and so must send RCP messages.
    pub(super) sources: Vec<Payloads>,
}

impl Flood {
    /// Arranges a run with each of `servers`, which may name one server many times.
    pub(super) fn connect(
        connector: &Connector,
        servers: &[impl AsRef<str>],
        size: usize,
        threads: usize,
    ) -> Result<Self> {
        // Long payloads take a while to make, and a server starts its stopwatch when it is asked.
        let sources = (0..threads).map(|_| Payloads::new(size)).collect();
        let order = if threads > 1 { Order::Interleaved } else { Order::Sequence };
        let connect = |server: &str| connector.connect(server, Work::Sink, size, order);
        let connections = servers.iter().map(|server| connect(server.as_ref()));
        Ok(Self::over(connections, sources)?.0)
    }

    /// Gathers runs. Also returns where each server's echoes come in.
    pub(super) fn over(
        connections: impl Iterator<Item = Result<Connection>>,
        sources: Vec<Payloads>,
    ) -> Result<(Self, Vec<Box<dyn RecvHalf>>)> {
        let (mut controls, mut senders, mut receivers) = (Vec::new(), Vec::new(), Vec::new());
        let mut conditions = None;
        for connection in connections {
            let connection = connection?;
            controls.push(connection.control);
            senders.push(connection.duplex.tx);
            receivers.push(connection.duplex.rx);
            conditions = Some(connection.conditions);
        }
        let conditions = conditions.context("there is no server to send to")?;
        Ok((Self { conditions, controls, senders, sources }, receivers))
    }

    pub(super) fn run(mut self, time: Duration) -> Result<Throughput> {
        let Conditions { transport, size, .. } = self.conditions;
        // Datagrams are always full, whatever the size of a message.
        let datagrams = self.senders[0].datagrams();
        let unit = datagrams.map_or(size, |datagrams| datagrams.size * datagrams.per_call);
        let mut payloads = std::mem::take(&mut self.sources);
        if unit != size {
            payloads.fill_with(|| Payloads::new(unit));
        }

        let stopwatch = Stopwatch::start()?;
        let sent = self.send_from_each(&mut payloads, stopwatch.started + time)?;
        let receipts = client::finish(transport, &mut self.senders, &self.controls)?;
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
        let frames = self.senders.iter().filter_map(|tx| tx.frames()).reduce(Frames::plus);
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
                let senders = self.controls.iter().map(|it| Ok(it.duplex(payloads.size())?.tx));
                let senders: Result<Vec<_>> = senders.collect();
                scope.spawn(move || send_until(deadline, payloads, &mut senders?))
            });
            let threads: Vec<_> = spawned.collect();
            let sent = send_until(deadline, own, &mut self.senders);
            let joined =
                threads.into_iter().map(|thread| thread.join().expect("a sender panicked"));
            joined.chain([sent]).sum()
        })
    }
}

fn send_until(
    deadline: Instant,
    payloads: &mut Payloads,
    senders: &mut [Box<dyn SendHalf>],
) -> Result<u64> {
    let batch = (BYTES_PER_CLOCK_READ / payloads.size().max(1)).min(MESSAGES_PER_CLOCK_READ);
    let batch = (batch / senders.len()).max(1);
    let mut sent = 0;
    loop {
        match senders {
            [only] => only.send_several(payloads, batch)?,
            _ => (0..batch).try_for_each(|_| {
                let payload = payloads.next();
                senders.iter_mut().try_for_each(|tx| tx.send_payload(payload))
            })?,
        }
        sent += batch as u64;
        if Instant::now() >= deadline {
            return Ok(sent);
        }
    }
}
