//! Round trips: one message out, the same message back, and only then the next.

use std::time::{Duration, Instant};
use std::{fmt, hint, thread};

use anyhow::{Result, bail, ensure};
use rcp_sys::{Outcome, Ticket};
use serde::Serialize;

use super::client::control::Control;
use super::client::{self, Connection, Connector};
use super::duplex::{Arrival, Duplex, Waiting};
use super::histogram::{Percentiles, Samples};
use super::payload::{self, Payloads};
use super::protocol::{BULK, Order, Work};
use super::report::{Conditions, Ends};
use super::usage::Stopwatch;
use crate::command::Misuse;

/// The length of the unrecorded warm-up, as a share of the measured time.
pub(super) const WARM_UP_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Plan {
    pub(super) size: usize,
    pub(super) time: Duration,
    /// The least time from one send to the next.
    pub(super) pace: Option<Duration>,
    /// The size of the long messages that keep another channel busy meanwhile.
    pub(super) beside: Option<usize>,
}

#[derive(Debug, Serialize)]
pub(super) struct Latency {
    #[serde(flatten)]
    conditions: Conditions,
    pub(super) rtt_us: Percentiles,
    pub(super) samples: u64,
    /// Messages of an unreliable transport that never came back. They are not among the samples.
    lost: u64,
    seconds: f64,
    /// What the client sent.
    frames: Option<u64>,
    cpu_cores: Ends<f64>,
    pub(super) cpu_us_per_round_trip: Ends<f64>,
}

pub(super) fn measure(connector: &Connector, server: &str, plan: Plan) -> Result<Latency> {
    let Connection { control, duplex, conditions } =
        connector.connect(server, Work::Echo, plan.size, Order::Sequence)?;
    if let Some(datagrams) = duplex.tx.datagrams().filter(|limit| plan.size > limit.size) {
        let (transport, most) = (connector.transport, datagrams.size);
        bail!(Misuse(format!("a round trip over {transport} carries at most {most} bytes here")));
    }
    let reliable = connector.transport.is_reliable();
    let mut pinger = Pinger { duplex, payloads: Payloads::new(plan.size), reliable };
    let warm = Instant::now() + plan.time.mul_f64(WARM_UP_SHARE);
    // The server's CPU time includes the warm-up, so that keeps the pace too.
    let keep_pace = |sent| {
        if let Some(pace) = plan.pace {
            wait_until(sent + pace, connector.waiting);
        }
    };
    while let Some(sent) = Some(Instant::now()).filter(|&now| now < warm) {
        pinger.round_trip()?;
        keep_pace(sent);
    }

    let mut bulk = plan.beside.map(|size| Bulk::new(control.clone(), size));
    let (mut samples, mut lost) = (Samples::new(), 0);
    let frames_before = pinger.duplex.tx.frames().unwrap_or_default();
    let stopwatch = Stopwatch::start()?;
    let mut time_is_up = false;
    while bulk.as_mut().map_or(Ok(!time_is_up), |bulk| bulk.keep_busy(time_is_up))? {
        let sent = Instant::now();
        let returned = pinger.round_trip()?;
        let now = Instant::now();
        if returned {
            samples.record(now - sent);
        } else {
            lost += 1;
        }
        time_is_up = now - stopwatch.started >= plan.time;
        keep_pace(sent);
    }
    let (seconds, cores) = (stopwatch.started.elapsed().as_secs_f64(), stopwatch.cores()?);
    let frames = pinger.duplex.tx.frames().map(|frames| frames.sent - frames_before.sent);

    let receipts = client::finish(connector.transport, &mut [pinger.duplex.tx], &[control])?;
    ensure!(samples.len() > 0, "none of {lost} messages came back: check firewalls and MTUs");
    let cpu_cores = Ends { client: cores, server: receipts[0].cores };
    Ok(Latency {
        conditions,
        rtt_us: samples.percentiles(),
        samples: samples.len(),
        lost,
        seconds,
        frames,
        cpu_cores,
        cpu_us_per_round_trip: cpu_cores.micros_each(samples.len() as f64 / seconds),
    })
}

fn wait_until(time: Instant, waiting: Waiting) {
    while let Some(left) = time.checked_duration_since(Instant::now()) {
        if waiting == Waiting::Spin { hint::spin_loop() } else { thread::sleep(left) }
    }
}

struct Pinger {
    duplex: Duplex,
    payloads: Payloads,
    reliable: bool,
}

impl Pinger {
    /// Returns whether the message came back.
    #[inline]
    fn round_trip(&mut self) -> Result<bool> {
        let payload = self.payloads.next();
        self.duplex.tx.send_payload(payload)?;
        let mut returned = false;
        while !returned {
            let mut check = |echo: &[u8]| {
                returned |= echo == &*payload;
                let overdue = || !self.reliable && payload::is_whole(echo);
                ensure!(returned || overdue(), "a message came back damaged or out of order");
                Ok(())
            };
            match self.duplex.rx.receive(&mut check)? {
                Arrival::Data => {}
                Arrival::Nothing => break,
                Arrival::End => bail!("the server hung up"),
            }
        }
        Ok(returned)
    }
}

/// Long messages on another channel, one after the other.
struct Bulk {
    control: Control,
    payloads: Payloads,
    under_way: Option<Ticket>,
}

impl Bulk {
    fn new(control: Control, size: usize) -> Self {
        Self { control, payloads: Payloads::new(size), under_way: None }
    }

    /// Starts the next long message unless the time is up. Returns whether one is under way.
    fn keep_busy(&mut self, time_is_up: bool) -> Result<bool> {
        let Control { socket, server } = &self.control;
        if let Some(ticket) = &self.under_way {
            if matches!(socket.outcome(ticket), Outcome::Pending) {
                return Ok(true);
            }
            socket.wait(ticket)?;
        }
        if !time_is_up {
            self.under_way = Some(socket.send(self.payloads.next().shared(), *server, BULK)?);
        }
        Ok(!time_is_up)
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.conditions)?;
        writeln!(f, "round trip  {}", self.rtt_us)?;
        write!(f, "samples     {} in {:.2} s", self.samples, self.seconds)?;
        if !self.conditions.transport.is_reliable() {
            write!(f, ", besides {} lost", self.lost)?;
        }
        write!(f, "\nCPU         {}", self.cpu_cores)
    }
}
