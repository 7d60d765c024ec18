//! The plan on a network in virtual time, where every hop stores and forwards one stream segment.

use std::time::{Duration, Instant};

use super::plan::{Plan, Standing};
use crate::cast::protocol::{Position, Ticket};

const SEGMENT: u64 = 24 << 10;
const BATCH: u64 = 256 << 10;
const MIB: u64 = 1 << 20;
/// The time of one segment at 200 Mb/s.
const STEP: Duration = Duration::from_micros(983);
const STEPS_PER_REPORT: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// It neither reports nor forwards, from this step on.
    Stops(usize),
    /// These have a tenth of the others' speed.
    SlowDownlink,
    SlowUplink,
}

#[derive(Clone, Default)]
struct Node {
    parent: Option<usize>,
    received: u64,
    has_skipped: bool,
    fault: Option<Fault>,
}

/// How many copies' time it takes until the nodes without a fault have everything.
fn copies(count: usize, length: u64, faults: &[(usize, Fault)]) -> f64 {
    let (began, mut end) = (Instant::now(), 0);
    let (mut plan, mut nodes) =
        (Plan::new(began, count, Some(length)), vec![Node::default(); count]);
    (0..count).for_each(|at| plan.add(began, Ticket(at as u32), Standing::Sound, None));
    faults.iter().for_each(|&(at, fault)| nodes[at].fault = Some(fault));
    for step in 0.. {
        let now = began + STEP * step as u32;
        let is_running = |node: &Node| !matches!(node.fault, Some(Fault::Stops(at)) if step >= at);
        for (at, node) in nodes.iter_mut().enumerate() {
            if is_running(node) && (step == 0 || (step + at * 7) % STEPS_PER_REPORT == 0) {
                let position = Position {
                    received: node.received,
                    consumed: node.received,
                    ..Position::default()
                };
                let place = plan.on_report(now, Ticket(at as u32), position).unwrap();
                node.parent = place.parent.map(|Ticket(parent)| parent as usize);
                node.has_skipped |= place.start > node.received;
                node.received = node.received.max(place.start);
            }
        }
        if step % STEPS_PER_REPORT == 0 {
            plan.review(now);
        }
        let furthest = nodes.iter().map(|node| node.received).max().unwrap();
        while end < length.min(furthest + 5 * MIB) && !plan.is_window_full() {
            plan.on_batch(BATCH);
            end += BATCH;
        }

        let before = nodes.clone();
        let sender = Node { received: end, ..Node::default() };
        let parent_of = |node: &Node| node.parent.map_or(&sender, |parent| &before[parent]);
        let is_fed = |node: &Node| {
            is_running(node)
                && is_running(parent_of(node))
                && parent_of(node).received > node.received
        };
        let mut children = vec![0; count + 1];
        before
            .iter()
            .filter(|it| is_fed(it))
            .for_each(|it| children[it.parent.unwrap_or(count)] += 1);
        for node in nodes.iter_mut().filter(|it| is_fed(it)) {
            let speed =
                |node: &Node, slow| if node.fault == Some(slow) { SEGMENT / 10 } else { SEGMENT };
            let share =
                speed(parent_of(node), Fault::SlowUplink) / children[node.parent.unwrap_or(count)];
            let allowed = share.min(speed(node, Fault::SlowDownlink));
            node.received = parent_of(node).received.min(node.received + allowed);
        }

        let (sound, copies) = (
            || nodes.iter().filter(|it| it.fault.is_none()),
            (step as u64 * SEGMENT) as f64 / length as f64,
        );
        assert!(sound().all(|it| !it.has_skipped), "a sound node has lost data: {faults:?}");
        if sound().all(|it| it.received == length) {
            return copies;
        }
        assert!(copies < 30.0, "the pass is stuck");
    }
    unreachable!()
}

#[test]
fn a_chain_takes_little_more_than_one_copy() {
    for (nodes, length) in [(8, 64 * MIB), (32, 64 * MIB), (1000, 256 * MIB)] {
        let copies = copies(nodes, length, &[]);
        assert!((1.0..1.2).contains(&copies), "{nodes} nodes: {copies}");
    }
}

#[test]
fn a_short_pass_to_many_goes_down_a_tree() {
    let copies = copies(1000, 4 * MIB, &[]);
    assert!(copies < 2.3, "{copies}");
}

#[test]
fn a_node_that_stops_or_is_slow_costs_the_others_a_few_seconds_wherever_it_is() {
    const LENGTH: u64 = 256 * MIB;
    let seconds =
        |faults: &[_]| copies(32, LENGTH, faults) * (LENGTH / SEGMENT) as f64 * STEP.as_secs_f64();
    let usual = seconds(&[]);
    for at in [0, 1, 2, 17, 30, 31] {
        for (kind, fault) in
            [Fault::Stops(0), Fault::Stops(3000), Fault::SlowDownlink, Fault::SlowUplink]
                .into_iter()
                .enumerate()
        {
            let cost = seconds(&[(at, fault)]) - usual;
            assert!(cost < 2.5, "fault {kind} at {at}: {cost} s");
        }
    }
    let several = [
        (0, Fault::SlowDownlink),
        (9, Fault::SlowDownlink),
        (10, Fault::SlowDownlink),
        (20, Fault::SlowUplink),
    ];
    let cost = seconds(&several) - usual;
    assert!(cost < 7.0, "{cost} s");
}
