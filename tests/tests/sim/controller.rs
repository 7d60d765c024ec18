//! Goodput and fairness under Fast-Adapt/Slow-Recover.
//!
//! The assertions are the requirements. The snapshots show what a change to the controller does;
//! `INSTA_UPDATE=always` accepts new ones.

use std::fmt::{self, Write};

use insta::assert_snapshot;
use rcp_core::Nanos;
use rcp_tests::sim::{Cable, Cubic, Faults, Network};

use crate::bulk::{PAYLOAD_SHARE, Transfer, Unicast};

const MESSAGE_LEN: usize = 64 << 10;

/// Senders that always have more to send to one receiver.
#[derive(Clone, Copy)]
struct Load {
    senders: usize,
    sender: Cable,
    receiver: Cable,
    /// Between the starts of two senders.
    stagger: Nanos,
    warm_up: Nanos,
    measured: Nanos,
    seed: u64,
}

struct Figures {
    /// Goodput, as a share of the most that the receiver's cable allows.
    used: f64,
    resent: f64,
    /// Jain's index.
    fairness: f64,
    round_trip: Nanos,
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { used, resent, fairness, round_trip } = self;
        let (used, resent, micros) = (used * 100.0, resent * 100.0, round_trip.0 / 1_000);
        write!(f, "used {used:5.1}%  resent {resent:5.2}%  fairness {fairness:.3}  rtt {micros} us")
    }
}

impl Load {
    fn new(senders: usize, cable: Cable, measured_millis: u64) -> Self {
        let measured = Nanos::from_millis(measured_millis);
        let (stagger, warm_up) = (Nanos::ZERO, measured / 4);
        Self { senders, sender: cable, receiver: cable, stagger, warm_up, measured, seed: 1 }
    }

    fn run(self) -> Figures {
        let mut net = Network::new(self.seed);
        let mut transfer = Unicast::new(&mut net, self.receiver, MESSAGE_LEN);
        for _ in 0..self.senders {
            transfer.add_sender(&mut net, self.sender);
            transfer.run_for(&mut net, self.stagger);
        }
        let frames = |net: &Network, transfer: &Unicast| {
            let counters = transfer.senders.iter().map(|sender| net[*sender].counters());
            counters.fold([0.0; 2], |[sent, resent], counters| {
                [sent + counters.frames_sent as f64, resent + counters.frames_resent as f64]
            })
        };
        transfer.run_for(&mut net, self.warm_up);
        let before = frames(&net, &transfer);
        transfer.received.fill(0);
        transfer.run_for(&mut net, self.measured);
        let (after, total) = (frames(&net, &transfer), transfer.received() as f64);
        let squares: f64 = transfer.received.iter().map(|bytes| (*bytes as f64).powi(2)).sum();
        Figures {
            used: total / self.capacity(),
            resent: (after[1] - before[1]) / (after[0] - before[0]),
            fairness: total * total / squares / self.senders as f64,
            round_trip: net[transfer.senders[0]].flows().next().unwrap().round_trip,
        }
    }

    /// The shares of one sender and of a CUBIC flow. The one that is `first` has the warm-up alone.
    fn run_beside_cubic(self, first: First) -> [f64; 2] {
        let mut net = Network::new(self.seed);
        let mut transfer = Unicast::new(&mut net, self.receiver, MESSAGE_LEN);
        let mut cubic = Cubic::new(self.sender.delay * 2 + self.receiver.delay);
        let mut run_both = |net: &mut Network, transfer: &mut Unicast, span| {
            let (until, before) = (net.now() + span, cubic.delivered);
            while net.now() < until {
                let next = cubic.run(net, transfer.receiver);
                transfer.run_for(net, next.min(until) - net.now());
            }
            cubic.delivered - before
        };
        if first == First::Cubic {
            run_both(&mut net, &mut transfer, self.warm_up);
        }
        transfer.add_sender(&mut net, self.sender);
        if first == First::Rcp {
            transfer.run_for(&mut net, self.warm_up);
        }
        run_both(&mut net, &mut transfer, self.warm_up);
        transfer.received.fill(0);
        let frames = run_both(&mut net, &mut transfer, self.measured);
        [transfer.received() as f64, frames as f64 * 1464.0].map(|bytes| bytes / self.capacity())
    }

    /// The payload that the receiver's cable can carry while it is measured.
    fn capacity(&self) -> f64 {
        self.receiver.bits_per_second as f64 / 8e9 * self.measured.0 as f64 * PAYLOAD_SHARE
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum First {
    Rcp,
    Cubic,
}

/// Runs each load, and checks it against the least use, the most resent and the least fairness.
fn table(rows: &[(&str, Load, [f64; 3])]) -> String {
    let (mut table, mut is_good) = (String::new(), true);
    for &(name, load, [used, resent, fairness]) in rows {
        let got = load.run();
        is_good &= got.used >= used && got.resent <= resent && got.fairness >= fairness;
        writeln!(table, "{name:34} {got}").unwrap();
    }
    assert!(is_good, "a requirement is not met:\n{table}");
    table
}

#[test]
fn random_loss_costs_little_more_than_the_frames_lost() {
    let lossy = |loss| Load::new(1, Cable::default().with_loss(loss), 40);
    assert_snapshot!(table(&[
        ("10 Gb/s, clean", lossy(0.0), [0.98, 0.0, 1.0]),
        ("1% loss each way", lossy(0.01), [0.85, 0.015, 1.0]),
        ("5% loss each way", lossy(0.05), [0.7, 0.06, 1.0]),
        ("20% loss each way", lossy(0.2), [0.005, 0.3, 1.0]),
    ]));
}

#[test]
fn reordering_causes_next_to_no_resends() {
    let reordered = |reordering, micros| {
        let faults =
            Faults { reordering, lateness: Nanos::from_micros(micros), ..Faults::default() };
        Load::new(1, Cable { faults, ..Cable::default() }, 40)
    };
    assert_snapshot!(table(&[
        ("every frame up to 5 us late", reordered(1.0, 5), [0.95, 0.0, 1.0]),
        ("one in ten up to 100 us late", reordered(0.1, 100), [0.95, 0.001, 1.0]),
        ("one in 100 up to 1 ms late", reordered(0.01, 1000), [0.95, 0.001, 1.0]),
    ]));
}

#[test]
fn senders_share_a_congested_port() {
    let into = |senders, megabits, queue_kib: u64, millis| Load {
        receiver: Cable { queue_bytes: queue_kib << 10, ..Cable::megabits(megabits) },
        ..Load::new(senders, Cable::default(), millis)
    };
    let late = Load { stagger: Nanos::from_millis(200), ..into(2, 500, 128, 1000) };
    assert_snapshot!(table(&[
        ("1 into 500 Mb/s, 128 KiB", into(1, 500, 128, 500), [0.9, 0.03, 1.0]),
        ("8 into 500 Mb/s, 128 KiB", into(8, 500, 128, 1000), [0.9, 0.03, 0.95]),
        ("2 into it, 200 ms apart", late, [0.9, 0.03, 0.95]),
        ("8 into 10 Gb/s, 256 KiB", into(8, 10_000, 256, 300), [0.9, 0.03, 0.8]),
        ("8 into 10 Gb/s, 64 KiB", into(8, 10_000, 64, 60), [0.9, 0.05, 0.9]),
        ("32 into 10 Gb/s, 64 KiB", into(32, 10_000, 64, 60), [0.9, 0.25, 0.8]),
    ]));
}

fn long(megabits: u64, round_trip_micros: u64, loss: f64, millis: u64) -> Load {
    let delay = Nanos::from_micros(round_trip_micros / 4);
    let receiver = Cable { delay, ..Cable::megabits(megabits).with_loss(loss) };
    Load { receiver, ..Load::new(1, Cable { delay, ..Cable::default() }, millis) }
}

#[test]
fn a_long_path_is_filled() {
    assert_snapshot!(table(&[
        ("10 Gb/s, 1 ms", long(10_000, 1_000, 0.0, 60), [0.9, 0.01, 1.0]),
        ("1 Gb/s, 10 ms", long(1_000, 10_000, 0.0, 800), [0.9, 0.01, 1.0]),
        ("1 Gb/s, 10 ms, 0.1% loss", long(1_000, 10_000, 0.001, 800), [0.7, 0.01, 1.0]),
        ("1 Gb/s, 50 ms", long(1_000, 50_000, 0.0, 3200), [0.9, 0.01, 1.0]),
    ]));
}

#[test]
fn latecomers_share_a_congested_port() {
    let into = |megabits, queue_kib: u64, millis| Load {
        receiver: Cable { queue_bytes: queue_kib << 10, ..Cable::megabits(megabits) },
        stagger: Nanos::from_millis(millis) / 16,
        // A sender as fast as the port would take each place in the queue the moment it is free.
        ..Load::new(8, Cable::megabits(25_000), millis)
    };
    assert_snapshot!(table(&[
        ("8 into 500 Mb/s, 128 KiB", into(500, 128, 4000), [0.9, 0.03, 0.9]),
        ("8 into 10 Gb/s, 256 KiB", into(10_000, 256, 300), [0.9, 0.03, 0.8]),
        ("8 into 10 Gb/s, 64 KiB", into(10_000, 64, 100), [0.9, 0.05, 0.8]),
    ]));
}

/// Each flow sees steady loss on a short path, as a lone flow on a faulty cable does.
#[test]
fn many_senders_do_not_take_their_own_losses_for_random_ones() {
    let into = |senders, megabits, queue_kib: u64, millis| {
        let load = long(megabits, 200, 0.0, millis);
        let receiver = Cable { queue_bytes: queue_kib << 10, ..load.receiver };
        Load {
            senders,
            receiver,
            stagger: Nanos::from_micros(300),
            warm_up: Nanos::from_millis(400),
            ..load
        }
    };
    assert_snapshot!(table(&[
        ("4 into 1 Gb/s, 0.2 ms, 16 KiB", into(4, 1_000, 16, 3000), [0.9, 0.04, 0.9]),
        ("8 into 1 Gb/s, 0.2 ms, 64 KiB", into(8, 1_000, 64, 3000), [0.9, 0.04, 0.9]),
        ("24 into 10 Gb/s, 0.2 ms, 128 KiB", into(24, 10_000, 128, 300), [0.9, 0.05, 0.8]),
    ]));
}

#[test]
fn senders_share_a_long_path() {
    let four =
        |loss| Load { senders: 4, stagger: Nanos::from_secs(1), ..long(100, 20_000, loss, 20_000) };
    assert_snapshot!(table(&[
        ("4 into 100 Mb/s, 20 ms, 1 s apart", four(0.0), [0.95, 0.01, 0.85]),
        ("the same with 1% loss", four(0.01), [0.9, 0.03, 0.85]),
        ("the same with other losses", Load { seed: 3, ..four(0.01) }, [0.9, 0.03, 0.85]),
        ("and with others again", Load { seed: 4, ..four(0.01) }, [0.9, 0.03, 0.85]),
    ]));
}

#[test]
fn neither_rcp_nor_cubic_starves_the_other() {
    let (mut table, mut is_good) = (String::new(), true);
    for (megabits, round_trip_micros, queue_kib, millis) in [
        (500, 20, 128, 2_000),
        (1_000, 200, 512, 4_000),
        (100, 2_000, 512, 120_000),
        (100, 20_000, 64, 20_000),
        (100, 20_000, 256, 120_000),
        (100, 20_000, 1024, 120_000),
        (100, 80_000, 512, 120_000),
    ] {
        let mut load = long(megabits, round_trip_micros, 0.0, millis);
        load.receiver.queue_bytes = queue_kib << 10;
        write!(table, "{megabits:4} Mb/s, {round_trip_micros:5} us, {queue_kib:4} KiB:").unwrap();
        for first in [First::Rcp, First::Cubic] {
            let [rcp, cubic] = load.run_beside_cubic(first).map(|share| share * 100.0);
            is_good &= rcp.min(cubic) >= 25.0;
            write!(table, "  {first:?} first: RCP {rcp:2.0}%, CUBIC {cubic:2.0}%").unwrap();
        }
        table.push('\n');
    }
    assert!(is_good, "a flow has under a quarter:\n{table}");
    assert_snapshot!(table);
}
