//! Goodput and fairness under Fast-Adapt/Slow-Recover.
//!
//! The assertions are the requirements. The snapshots show what a change to the controller does;
//! `INSTA_UPDATE=always` accepts new ones.

use std::fmt::{self, Write};

use insta::assert_snapshot;
use rcp_core::{Channel, Endpoint, Haste, Nanos};
use rcp_tests::sim::{Cable, Faults, Network, Node, open, payload};

const MESSAGE_LEN: usize = 64 << 10;
/// The part of a cable's time that full frames spend on payload.
const PAYLOAD_SHARE: f64 = 1464.0 / 1538.0;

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
        Self { senders, sender: cable, receiver: cable, stagger, warm_up, measured }
    }

    fn run(self) -> Figures {
        let mut net = Network::new(1);
        let receiver = net.socket(self.receiver, &open());
        let (mut senders, mut received) = (Vec::new(), vec![0.0; self.senders]);
        let mut run_for = |net: &mut Network, senders: &[Node<Endpoint>], span| {
            received.fill(0.0);
            let (until, mut turn) = (net.now() + span, Some(senders.len()));
            while let Some(index) = turn {
                while let Some((sender, _)) = net[receiver].receive(|_, from, _| from) {
                    let is_it = |node: &Node<_>| node.addr() == sender;
                    received[senders.iter().position(is_it).unwrap()] += MESSAGE_LEN as f64;
                }
                while let Some(&sender) = index.checked_sub(1).map(|index| &senders[index])
                    && net[sender].has_room(receiver.addr(), Channel::DEFAULT)
                {
                    let message = payload(&mut net.rng, MESSAGE_LEN).into();
                    net[sender]
                        .send(receiver.addr(), Channel::DEFAULT, message, Haste::Now)
                        .unwrap();
                }
                turn = net.step(until);
            }
            received.clone()
        };
        for _ in 0..self.senders {
            senders.push(net.socket(self.sender, &open()));
            run_for(&mut net, &senders, self.stagger);
        }
        let frames = |net: &Network| {
            let counters = senders.iter().map(|sender| net[*sender].counters());
            counters.fold([0.0; 2], |[sent, resent], counters| {
                [sent + counters.frames_sent as f64, resent + counters.frames_resent as f64]
            })
        };
        run_for(&mut net, &senders, self.warm_up);
        let before = frames(&net);
        let bytes = run_for(&mut net, &senders, self.measured);
        let (after, total) = (frames(&net), bytes.iter().sum::<f64>());
        let capacity = self.receiver.bits_per_second as f64 / 8e9 * self.measured.0 as f64;
        let squares: f64 = bytes.iter().map(|bytes| bytes * bytes).sum();
        Figures {
            used: total / capacity / PAYLOAD_SHARE,
            resent: (after[1] - before[1]) / (after[0] - before[0]),
            fairness: total * total / squares / self.senders as f64,
            round_trip: net[senders[0]].flows().next().unwrap().round_trip,
        }
    }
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

#[test]
fn a_long_path_is_filled() {
    let long = |megabits, round_trip_micros: u64, loss, millis| {
        let delay = Nanos::from_micros(round_trip_micros / 4);
        let receiver = Cable { delay, ..Cable::megabits(megabits).with_loss(loss) };
        Load { receiver, ..Load::new(1, Cable { delay, ..Cable::default() }, millis) }
    };
    assert_snapshot!(table(&[
        ("10 Gb/s, 1 ms", long(10_000, 1_000, 0.0, 60), [0.9, 0.01, 1.0]),
        ("1 Gb/s, 10 ms", long(1_000, 10_000, 0.0, 800), [0.9, 0.01, 1.0]),
        ("1 Gb/s, 10 ms, 0.1% loss", long(1_000, 10_000, 0.001, 800), [0.7, 0.01, 1.0]),
        ("1 Gb/s, 50 ms: the window's limit", long(1_000, 50_000, 0.0, 2400), [0.35, 0.01, 1.0]),
    ]));
}
