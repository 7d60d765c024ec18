//! `rcp-bench window`: the congestion window over time.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::Result;
use clap::Args;
use rcp_sys::RcpSocket;
use serde::Serialize;

use super::files::Files;
use super::flood::Flood;
use super::options::{ConnectOptions, Output};
use super::plot::{Line, Panel, Plot};
use super::report::Throughput;
use super::transport::Transport;
use crate::units::parse_positive_time;

const MESSAGE_BYTES: usize = 1 << 20;
const SAMPLES: u32 = 1000;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

/// Record the congestion window while sending as fast as possible
#[derive(Args, Debug)]
pub(super) struct WindowArgs {
    /// The server: HOST:PORT
    server: String,

    /// How long to send
    #[arg(short, long, default_value = "2s", value_parser = parse_positive_time)]
    time: Duration,

    #[command(flatten)]
    files: Files,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    connect: ConnectOptions,
}

#[derive(Debug, Serialize)]
struct Sample {
    seconds: f64,
    window_frames: f64,
    rtt_us: f64,
    /// Of the frames sent since the sample before.
    resent_percent: f64,
}

#[derive(Debug, Serialize)]
struct Trace {
    #[serde(flatten)]
    throughput: Throughput,
    samples: Vec<Sample>,
}

impl WindowArgs {
    pub(super) fn run(self) -> Result<()> {
        self.files.check()?;
        let connector = self.connect.connector(Transport::Rcp);
        let flood = Flood::connect(&connector, &[&self.server], MESSAGE_BYTES, 1)?;
        let socket = flood.controls[0].socket.clone();
        let interval = (self.time / SAMPLES).max(SHORTEST_INTERVAL);
        let trace = thread::scope(|scope| {
            let sender = scope.spawn(|| flood.run(self.time));
            let samples = sample(&socket, interval, || sender.is_finished());
            let throughput = sender.join().expect("the sender panicked")?;
            anyhow::Ok(Trace { throughput, samples })
        })?;
        self.files.save(&trace.samples, &trace.plot())?;
        self.output.print(&trace)
    }
}

fn sample(socket: &RcpSocket, interval: Duration, is_done: impl Fn() -> bool) -> Vec<Sample> {
    let started = Instant::now();
    let (mut samples, mut sent, mut resent) = (Vec::new(), 0, 0);
    while let Some(peer) = socket.peers().pop() {
        let frames = peer.frames_sent.saturating_sub(sent).max(1);
        samples.push(Sample {
            seconds: started.elapsed().as_secs_f64(),
            window_frames: peer.window_frames as f64,
            rtt_us: peer.round_trip.as_secs_f64() * 1e6,
            resent_percent: peer.frames_resent.saturating_sub(resent) as f64 * 100.0
                / frames as f64,
        });
        (sent, resent) = (peer.frames_sent, peer.frames_resent);
        if is_done() {
            break;
        }
        thread::sleep(interval);
    }
    samples
}

impl Trace {
    fn plot(&self) -> Plot {
        let panel = |y_label: &'static str, figure: fn(&Sample) -> f64| {
            let points = self.samples.iter().map(|sample| (sample.seconds, figure(sample)));
            Panel { y_label, lines: vec![Line { name: y_label.into(), points: points.collect() }] }
        };
        Plot {
            x_label: "seconds",
            x_format: |&seconds| (seconds as f32).to_string(),
            logarithmic: false,
            panels: vec![
                panel("window, frames", |sample| sample.window_frames),
                panel("frames resent, %", |sample| sample.resent_percent),
                panel("round trip, us", |sample| sample.rtt_us),
            ],
        }
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.throughput)?;
        let mut windows: Vec<_> = self.samples.iter().map(|sample| sample.window_frames).collect();
        windows.sort_by(f64::total_cmp);
        if let (Some(least), Some(most)) = (windows.first(), windows.last()) {
            let (median, count) = (windows[windows.len() / 2], windows.len());
            write!(
                f,
                "\nwindow      {least} to {most} frames, median {median}, in {count} samples"
            )?;
        }
        Ok(())
    }
}
