//! The controller on a grid of rates, round trips and conditions, for sockets and for groups.
//!
//! Each cell is the share of the bottleneck that one flow delivers, and of its frames that it resends.
//! Where the pipe is longer than the window's limit, the first is a share of that. The snapshots hold the cells
//! that are quick to simulate; `RCP_SIM_SCALE` adds those with long pipes.

use std::env;
use std::fmt::Write;

use insta::assert_snapshot;
use rcp_core::{MAX_WINDOW_FRAMES, Nanos};
use rcp_tests::sim::{Cable, Faults, Network};

use crate::bulk::{Multicast, PAYLOAD_SHARE, Transfer, Unicast};

const MEGABITS: [u64; 5] = [10, 100, 1_000, 10_000, 100_000];
const ROUND_TRIP_MICROS: [u64; 5] = [20, 200, 2_000, 20_000, 100_000];
const FRAME_BYTES: u64 = 1538;
/// A cell with more frames than this in its pipe takes seconds to simulate.
const QUICK_PIPE_FRAMES: u64 = 1_000;
/// The longest pipe that every receiver has the memory to fill, which a member's 16 MiB set.
const FULL_PIPE_FRAMES: u64 = 10_000;
/// The same under loss, when that memory must hold several round trips.
const LOSSY_PIPE_FRAMES: u64 = 2_000;
const MESSAGE_LEN: usize = 16 << 10;
const MEMBERS: usize = 3;
const WARM_UP_ROUND_TRIPS: u64 = 20;
const MEASURED_ROUND_TRIPS: u64 = 60;
/// Short paths are measured for this many frames.
const MEASURED_FRAMES: u64 = 8_000;
/// The warm-up must outlast a lost hello.
const LEAST_MEASURED: Nanos = Nanos::from_millis(9);

/// A sender's cable that is faster than the receiver's, and what else happens on the way.
#[derive(Clone, Copy)]
struct Path {
    sender: Cable,
    receiver: Cable,
    round_trip: Nanos,
    /// The receiver's cable is this much shorter at first.
    later_delay: Nanos,
    /// The receiver runs for this long, and then does not for as long.
    time_slice: Option<Nanos>,
    seed: u64,
}

impl Path {
    /// A clean path, whose queue holds one round trip, and 100 us and 256 KiB at least.
    fn new(megabits: u64, round_trip: Nanos) -> Self {
        let cable = |megabits| Cable { delay: round_trip / 4, ..Cable::megabits(megabits) };
        let (sender, receiver) = (cable(megabits * 4), cable(megabits));
        let path = Self {
            sender,
            receiver,
            round_trip,
            later_delay: Nanos::ZERO,
            time_slice: None,
            seed: 1,
        };
        path.queue(round_trip.max(Nanos::from_micros(100)), 256 << 10)
    }

    fn frame_time(&self) -> Nanos {
        Nanos::from_secs(FRAME_BYTES * 8) / self.receiver.bits_per_second
    }

    /// The bandwidth-delay product.
    fn pipe_frames(&self) -> u64 {
        self.round_trip.0 / self.frame_time().0
    }

    /// The part of the pipe, or of the window's limit, that is to be filled.
    fn share_within_memory(&self) -> f64 {
        let pipe = self.pipe_frames().min(MAX_WINDOW_FRAMES.into());
        let is_lossy = self.receiver.faults.loss > 0.0;
        let longest = if is_lossy { LOSSY_PIPE_FRAMES } else { FULL_PIPE_FRAMES };
        (longest as f64 / pipe as f64).min(1.0)
    }

    fn each_way(self, change: impl Fn(Cable) -> Cable) -> Self {
        Self { sender: change(self.sender), receiver: change(self.receiver), ..self }
    }

    fn at_receiver(self, change: impl Fn(Cable) -> Cable) -> Self {
        Self { receiver: change(self.receiver), ..self }
    }

    fn queue(self, span: Nanos, least_bytes: u64) -> Self {
        let queue_bytes = (span.0 / self.frame_time().0 * FRAME_BYTES).max(least_bytes);
        self.at_receiver(|cable| Cable { queue_bytes, ..cable })
    }

    fn shallow(self) -> Self {
        self.queue((self.round_trip / 50).max(Nanos::from_micros(10)), 32 << 10)
    }

    /// With a little jitter, so that the members' policers do not all drop the same frames.
    fn policed(self) -> Self {
        self.each_way(|cable| Cable { jitter: self.frame_time(), ..cable })
            .queue(self.round_trip / 4, 64 << 10)
            .at_receiver(|cable| Cable { is_policed: true, ..cable })
    }

    fn lossy(self, loss: f64) -> Self {
        self.each_way(|cable| Cable { faults: Faults { loss, ..cable.faults }, ..cable })
    }

    fn jittery(self) -> Self {
        self.each_way(|cable| Cable { jitter: self.round_trip / 4, ..cable })
    }

    /// Every frame is late by up to a tenth of the round trip, and by 1,000 frames at most.
    fn reordered(self) -> Self {
        let lateness = (self.round_trip / 10).min(self.frame_time() * 1000);
        let shuffled = |faults| Faults { reordering: 1.0, lateness, ..faults };
        self.each_way(|cable| Cable { faults: shuffled(cable.faults), ..cable })
    }

    fn moderated(self) -> Self {
        self.each_way(|cable| Cable { moderation: Nanos::from_micros(50), ..cable })
    }

    /// The receiver takes 200 us to wake.
    fn sleepy(self) -> Self {
        let (reaction, frame_time) = (Nanos::from_micros(200), self.frame_time() / 8);
        self.at_receiver(|cable| Cable { reaction, frame_time, ..cable })
    }

    /// The receiver shares its core, in slices of 3 ms or of 500 frames.
    fn busy(self) -> Self {
        let time_slice = Some(Nanos::from_millis(3).min(self.frame_time() * 500));
        let frame_time = self.frame_time() / 8;
        Self { time_slice, ..self }.at_receiver(|cable| Cable { frame_time, ..cable })
    }

    /// As on the UDP link with an untuned kernel.
    fn small_buffers(self) -> Self {
        self.each_way(|cable| Cable { ring_frames: 130, has_timestamps: false, ..cable })
    }

    /// The round trip is only a little over half as long until the measurement begins.
    fn rerouted(self) -> Self {
        Self { later_delay: self.receiver.delay * 9 / 10, ..self }
    }

    /// Runs a transfer, and returns the share of the bottleneck that it delivers and that it resends.
    fn measure<T: Transfer>(self, start: impl Fn(&mut Network, Cable, Cable) -> T) -> [f64; 2] {
        let mut net = Network::new(self.seed);
        let at_first = Cable { delay: self.receiver.delay - self.later_delay, ..self.receiver };
        let mut transfer = start(&mut net, self.sender, at_first);
        let measured = (self.round_trip * MEASURED_ROUND_TRIPS)
            .max(self.frame_time() * MEASURED_FRAMES)
            .max(LEAST_MEASURED);
        self.run(&mut net, &mut transfer, measured * WARM_UP_ROUND_TRIPS / MEASURED_ROUND_TRIPS);
        transfer.rewire(&mut net, self.receiver);
        let (received, before) = (transfer.received(), transfer.counters(&net));
        self.run(&mut net, &mut transfer, measured);
        let after = transfer.counters(&net);
        let capacity = (measured.0 / self.frame_time().0 * FRAME_BYTES) as f64 * PAYLOAD_SHARE;
        let within_limit = (f64::from(MAX_WINDOW_FRAMES) / self.pipe_frames() as f64).min(1.0);
        let resent = (after.frames_resent - before.frames_resent) as f64;
        [
            (transfer.received() - received) as f64 / capacity / within_limit,
            resent / (after.frames_sent - before.frames_sent) as f64,
        ]
    }

    fn run(&self, net: &mut Network, transfer: &mut impl Transfer, span: Nanos) {
        let until = net.now() + span;
        while let Some(slice) = self.time_slice.filter(|_| net.now() < until) {
            transfer.stop_receivers(net, slice);
            transfer.run_for(net, (slice * 2).min(until - net.now()));
        }
        transfer.run_for(net, until - net.now());
    }
}

/// A name, and what it does to a clean path.
type Condition = (&'static str, fn(Path) -> Path);

const CONDITIONS: &[Condition] = &[
    ("clean", |path| path),
    ("0.1% loss", |path| path.lossy(0.001)),
    ("1% loss", |path| path.lossy(0.01)),
    ("5% loss", |path| path.lossy(0.05)),
    ("shallow queue", Path::shallow),
    ("  and 1% loss", |path| path.shallow().lossy(0.01)),
    ("policer", Path::policed),
    ("  and 1% loss", |path| path.policed().lossy(0.01)),
    ("jitter", Path::jittery),
    ("  and 1% loss", |path| path.jittery().lossy(0.01)),
    ("reordering", Path::reordered),
    ("  and 1% loss", |path| path.reordered().lossy(0.01)),
    ("moderation", Path::moderated),
    ("  and 1% loss", |path| path.moderated().lossy(0.01)),
    ("sleeping receiver", Path::sleepy),
    ("  and 1% loss", |path| path.sleepy().lossy(0.01)),
    ("busy receiver", Path::busy),
    ("  and 1% loss", |path| path.busy().lossy(0.01)),
    ("small buffers", Path::small_buffers),
    ("  and 1% loss", |path| path.small_buffers().lossy(0.01)),
    ("longer route", Path::rerouted),
    ("  and 1% loss", |path| path.rerouted().lossy(0.01)),
    ("  and jitter", |path| path.rerouted().lossy(0.01).jittery()),
];

fn is_full_run() -> bool {
    env::var_os("RCP_SIM_SCALE").is_some()
}

/// Measures each condition on each path, and fails if a cell has collapsed.
fn table<T: Transfer>(start: impl Fn(&mut Network, Cable, Cable) -> T) -> String {
    let all = MEGABITS.iter().flat_map(|&rate| {
        ROUND_TRIP_MICROS.map(|micros| Path::new(rate, Nanos::from_micros(micros)))
    });
    let is_wanted = |path: &Path| is_full_run() || path.pipe_frames() <= QUICK_PIPE_FRAMES;
    let (paths, mut table) = (Vec::from_iter(all.filter(is_wanted)), String::new());
    let mut row = |title: &str, cell: &dyn Fn(Path) -> String| {
        let cells = String::from_iter(paths.iter().map(|path| format!("{:>7}", cell(*path))));
        writeln!(table, "{title:18}{cells}").unwrap();
    };
    row("Mb/s", &|path| (path.receiver.bits_per_second / 1_000_000).to_string());
    row("round trip, ms", &|path| (path.round_trip.0 as f64 / 1e6).to_string());
    for &(name, condition) in CONDITIONS {
        row(name, &|path| {
            let least = match name {
                "clean" => 0.95,
                // A flow of a dozen frames cannot tell these three conditions together from sharing a
                // full queue with many others. It may then get no more than TCP's window.
                "  and jitter" if path.pipe_frames() < 32 => 0.3,
                _ => 0.6,
            };
            let path = condition(path);
            let [used, resent] = path.measure(&start);
            let mark = if used < least * path.share_within_memory() { "!" } else { "" };
            format!("{mark}{:.0}/{:.0}", used * 100.0, resent * 100.0)
        });
    }
    assert!(!table.contains('!'), "the cells with a ! are too slow:\n{table}");
    table
}

fn start_socket(net: &mut Network, sender: Cable, receiver: Cable) -> Unicast {
    let mut transfer = Unicast::new(net, receiver, MESSAGE_LEN);
    transfer.add_sender(net, sender);
    transfer
}

#[test]
fn a_short_lossy_path_stays_full_through_the_delays_of_its_hosts() {
    let path = Path::new(1_000, Nanos::from_micros(200)).lossy(0.01);
    let (jitter, reaction) = (Nanos::from_micros(150), Nanos::from_micros(50));
    let slow_to_wake = path.each_way(|cable| Cable { jitter, reaction, ..cable });
    for path in [slow_to_wake, path.busy()] {
        let used =
            [1, 2, 3, 4, 5, 6, 7, 8].map(|seed| Path { seed, ..path }.measure(start_socket)[0]);
        assert!(used.iter().all(|used| *used >= 0.8), "for each seed: {used:.2?}");
    }
}

#[test]
fn no_path_collapses_a_socket() {
    let table = table(start_socket);
    if is_full_run() { println!("{table}") } else { assert_snapshot!(table) }
}

#[test]
fn no_path_collapses_a_group() {
    let table =
        table(|net, sender, member| Multicast::new(net, sender, &[member; MEMBERS], MESSAGE_LEN));
    if is_full_run() { println!("{table}") } else { assert_snapshot!(table) }
}
