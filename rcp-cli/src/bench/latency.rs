//! Round trips: one message out, the same message back, and only then the next.

use std::time::{Duration, Instant};
use std::{fmt, hint, thread};

use anyhow::{Result, bail, ensure};
use hdrhistogram::Histogram;
use rcp_sys::{Outcome, Ticket};
use serde::Serialize;

use super::client::control::Control;
use super::client::{self, Conditions, Connection, Dialer, Ends};
use super::payload::{self, Payloads};
use super::protocol::{BULK, Order, Work};
use super::transport::{Arrival, Pipe};
use super::usage::Stopwatch;
use crate::command::Misuse;

/// The share of the time that goes before it, unrecorded, to fill caches and open windows.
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

pub(super) fn measure(dialer: &Dialer, server: &str, plan: Plan) -> Result<Latency> {
    let Connection { control, pipe, conditions } =
        dialer.connect(server, Work::Echo, plan.size, Order::Sequence)?;
    if let Some(datagrams) = pipe.outlet.datagrams().filter(|limit| plan.size > limit.size) {
        let (transport, most) = (dialer.transport, datagrams.size);
        bail!(Misuse(format!("a round trip over {transport} carries at most {most} bytes here")));
    }
    let reliable = dialer.transport.is_reliable();
    let mut pinger = Pinger { pipe, payloads: Payloads::new(plan.size), reliable };
    let warm = Instant::now() + plan.time.mul_f64(WARM_UP_SHARE);
    while Instant::now() < warm {
        pinger.round_trip()?;
    }

    let mut bulk = plan.beside.map(|size| Bulk::new(control.clone(), size));
    let (mut samples, mut lost) = (Samples::new(), 0);
    let frames_before = pinger.pipe.outlet.frames().unwrap_or_default();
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
        if let Some(pace) = plan.pace {
            wait_until(sent + pace, dialer.spins);
        }
    }
    let (seconds, cores) = (stopwatch.started.elapsed().as_secs_f64(), stopwatch.cores()?);
    let frames = pinger.pipe.outlet.frames().map(|frames| frames.sent - frames_before.sent);

    let receipts = client::finish(dialer.transport, &mut [pinger.pipe.outlet], &[control])?;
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

fn wait_until(time: Instant, spins: bool) {
    while let Some(left) = time.checked_duration_since(Instant::now()) {
        if spins { hint::spin_loop() } else { thread::sleep(left) }
    }
}

struct Pinger {
    pipe: Pipe,
    payloads: Payloads,
    reliable: bool,
}

impl Pinger {
    /// Returns whether the message came back.
    #[inline]
    fn round_trip(&mut self) -> Result<bool> {
        let payload = self.payloads.next();
        self.pipe.outlet.send_payload(payload)?;
        let mut returned = false;
        while !returned {
            let mut check = |echo: &[u8]| {
                returned |= echo == &*payload;
                let overdue = || !self.reliable && payload::is_whole(echo);
                ensure!(returned || overdue(), "a message came back damaged or out of order");
                Ok(())
            };
            match self.pipe.inlet.receive(&mut check)? {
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

    /// Returns whether a long message is under way, which it sees to until the time is up.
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

/// Times, kept to three digits.
pub(super) struct Samples(Histogram<u64>);

impl Samples {
    pub(super) fn new() -> Self {
        const HOUR_NANOS: u64 = 3_600_000_000_000;
        Self(Histogram::new_with_max(HOUR_NANOS, 3).expect("the bounds are valid"))
    }

    pub(super) fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    pub(super) fn len(&self) -> u64 {
        self.0.len()
    }

    pub(super) fn percentiles(&self) -> Percentiles {
        let micros = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(micros);
        Percentiles { p50, p99, p999, max, mean: self.0.mean().round() / 1e3 }
    }
}

/// In microseconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Percentiles {
    pub(super) p50: f64,
    pub(super) p99: f64,
    p999: f64,
    max: f64,
    mean: f64,
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Percentiles { p50, p99, p999, max, mean } = self.rtt_us;
        writeln!(f, "{}", self.conditions)?;
        write!(f, "round trip  p50 {p50:.2} us, p99 {p99:.2}, p99.9 {p999:.2}, ")?;
        writeln!(f, "max {max:.2}, mean {mean:.2}")?;
        write!(f, "samples     {} in {:.2} s", self.samples, self.seconds)?;
        if !self.conditions.transport.is_reliable() {
            write!(f, ", besides {} lost", self.lost)?;
        }
        write!(f, "\nCPU         {}", self.cpu_cores)
    }
}
