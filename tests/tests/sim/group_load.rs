//! What a group costs and how fast it goes, when its members are many, lossy, slow or beyond multicast.

use std::fmt::{self, Write};
use std::num::NonZeroU64;

use insta::assert_snapshot;
use rcp_core::group::{Change, Interruption, Next, Receiver, Sender, Slow};
use rcp_core::{Channel, FlowStats, Limit, Nanos, SendMode, Settings};
use rcp_tests::sim::frames::{self, kind};
use rcp_tests::sim::{Cable, Network, Node, Traffic, keyed, open, payload};

use crate::heap_of;
use crate::sessions::of_kind;

const MESSAGE_LEN: usize = 64 << 10;
const MIB: usize = 1 << 20;
const SECOND: Nanos = Nanos::from_secs(1);

struct Group {
    net: Network,
    sender: Node<Sender>,
    members: Vec<Node<Receiver>>,
    /// The member that does not read.
    sleeper: Option<usize>,
    sent: usize,
    read: Vec<usize>,
    flush_began: Option<Traffic>,
}

struct Figures {
    /// Goodput, as a share of the sender's cable.
    speed: f64,
    /// Bytes that the sender sent, for each byte of payload.
    cost: f64,
    /// Frames that it received for each frame of new data, until the flush began.
    feedback: f64,
    /// Frames that it received from then on, for each member.
    flush_feedback: f64,
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { speed, cost, feedback, flush_feedback } = self;
        write!(f, "{speed:.3} of the link, {cost:.3} bytes a byte, {feedback:.3} reports a frame")?;
        write!(f, " and {flush_feedback:.1} a member for the flush")
    }
}

fn gigabit() -> Cable {
    Cable::megabits(1000)
}

impl Group {
    fn new(slow: Slow, settings: &Settings, cables: &[Cable]) -> Self {
        let mut net = Network::new(1);
        let sender = net.sender(gigabit(), slow, settings);
        let members = Vec::from_iter(cables.iter().map(|cable| net.member(*cable, settings)));
        net.run_until(SECOND * 5, |net| net[sender].names().len() == cables.len());
        net.run_for(Nanos::from_millis(20));
        Self {
            net,
            sender,
            read: vec![0; members.len()],
            members,
            sleeper: None,
            sent: 0,
            flush_began: None,
        }
    }

    /// Sends until `total` bytes have been sent and read. Returns false if `timeout` runs out.
    fn transfer(&mut self, total: usize, timeout: Nanos) -> bool {
        let (until, mut turn) = (self.net.now() + timeout, Some(0usize));
        self.flush_began = None;
        let mut unfinished = self.members.len() - self.sleeper.iter().len();
        while let Some(index) = turn.filter(|_| unfinished > 0) {
            while self.sent < total && self.net[self.sender].has_room() {
                let message = payload(&mut self.net.rng, MESSAGE_LEN).into();
                self.net[self.sender].send(Channel::DEFAULT, &message, SendMode::Now).unwrap();
                self.sent += MESSAGE_LEN;
            }
            let has_left = |flow: FlowStats| flow.limit == Limit::Application;
            if index == 0
                && self.sent == total
                && self.flush_began.is_none()
                && self.net[self.sender].flows().next().is_some_and(has_left)
            {
                self.net[self.sender].start_flush();
                self.flush_began = Some(self.net.traffic(self.sender));
            }
            while let Some(m) = index.checked_sub(1).filter(|m| self.sleeper != Some(*m))
                && let Some(Next::Message(len)) = self.net[self.members[m]].peek()
            {
                self.net[self.members[m]].receive(|_, _| ());
                self.read[m] += len;
                unfinished -= usize::from(self.read[m] == total);
            }
            turn = self.net.step(until);
        }
        unfinished == 0
    }

    fn measure(&mut self, total: usize) -> Figures {
        let (started, before) = (self.net.now(), self.net.traffic(self.sender));
        assert!(self.transfer(total, SECOND * 20), "read: {:?}", self.read);
        let (after, total) = (self.net.traffic(self.sender), total as f64);
        let at_flush = self.flush_began.unwrap_or(after).frames_received;
        Figures {
            speed: total * 8.0 / (self.net.now() - started).0 as f64,
            cost: (after.bytes_sent - before.bytes_sent) as f64 / total,
            feedback: (at_flush - before.frames_received) as f64 / (total / 1450.0),
            flush_feedback: (after.frames_received - at_flush) as f64 / self.members.len() as f64,
        }
    }

    fn has_seen(&mut self, change: Change, member: usize) -> bool {
        std::iter::from_fn(|| self.net[self.sender].poll_event())
            .any(|event| (event.change, event.addr) == (change, self.members[member].addr()))
    }
}

#[test]
fn parity_keeps_the_cost_of_independent_losses_low() {
    let mut table = String::new();
    for (count, loss, least_speed, most_cost, most_feedback) in [
        (1, 0.0, 0.93, 1.05, 0.1),
        (8, 0.0, 0.93, 1.05, 0.2),
        (8, 0.01, 0.88, 1.1, 0.3),
        (32, 0.01, 0.87, 1.12, 0.3),
        // The window is only a few frames here, and the acker answers twice in each.
        (8, 0.05, 0.77, 1.2, 0.5),
    ] {
        let mut group = Group::new(Slow::Wait, &keyed(), &vec![gigabit().with_loss(loss); count]);
        let got = group.measure(16 * MIB);
        writeln!(table, "{count:2} members, {}% loss: {got}", loss * 100.0).unwrap();
        assert_eq!(group.net.tally.lost > 0, loss > 0.0);
        assert!(got.speed >= least_speed && got.cost <= most_cost, "{table}");
        assert!(got.feedback <= most_feedback, "{table}");
    }
    assert_snapshot!(table);
}

#[test]
fn parity_repairs_bulk_that_pauses_between_its_messages() {
    let mut group = Group::new(Slow::Wait, &open(), &[gigabit().with_loss(0.01); 32]);
    let Group { net, sender, members, .. } = &mut group;
    net[*sender].set_max_rate(NonZeroU64::new(100_000_000));
    for _ in 0..32 {
        let message = payload(&mut net.rng, 256 << 10).into();
        net[*sender].send(Channel::DEFAULT, &message, SendMode::Now).unwrap();
        let flow = |net: &mut Network| net[*sender].flows().next().unwrap();
        net.run_until(SECOND, |net| flow(net).limit == Limit::Application);
        net.run_for(Nanos::from_millis(1));
    }
    let flow = net[*sender].flows().next().unwrap();
    let repairs = flow.frames_resent as f64 / flow.frames_sent as f64;
    assert!(repairs < 0.055, "{repairs:.3} of the frames were repairs");

    // No flush follows, and the gaps in the last block are repaired all the same.
    net.run_for(Nanos::from_millis(30));
    for member in members {
        assert_eq!(std::iter::from_fn(|| net[*member].receive(|_, _| ())).count(), 32);
    }
}

#[test]
fn a_change_of_acker_does_not_stall_the_window() {
    const POLL: u8 = 4;
    let mut group = Group::new(Slow::Wait, &open(), &[gigabit().with_loss(0.05); 8]);
    group.net.capture();
    group.measure(48 * MIB);
    let sent = of_kind(&group.net.capture(), kind::GROUP);
    let heads = Vec::from_iter(sent.iter().map(|packet| frames::body(&packet.bytes)));
    let changes = heads.windows(2).filter(|pair| pair[0][1..3] != pair[1][1..3]).count();
    // While data waits, only a window that has stalled sends a poll.
    let stalls = heads.iter().filter(|head| head[0] == POLL).count();
    assert!(changes >= 20 && stalls <= changes / 5, "{stalls} stalls in {changes} changes");
}

#[test]
fn a_joiner_starts_after_the_queued_messages_that_are_over_its_limit() {
    let mut group = Group::new(Slow::Wait, &open(), &[gigabit()]);
    let Group { net, sender, .. } = &mut group;
    // The cap keeps all but the first in the queue while the joiner is let in.
    net[*sender].set_max_rate(NonZeroU64::new(10_000_000));
    for len in [200_000, 100, 200_000, 300] {
        let message = payload(&mut net.rng, len).into();
        net[*sender].send(Channel::DEFAULT, &message, SendMode::Now).unwrap();
    }
    let joiner = net.member(gigabit(), &Settings { max_message: 100_000, ..open() });
    net.run_for(SECOND);
    assert_eq!(net[joiner].peek(), Some(Next::Message(300)));
    assert_eq!(net[joiner].receive(|_, origin| origin.index).unwrap().0, 3);
    assert_eq!(net[joiner].peek(), None);
}

#[test]
fn a_thousand_lossy_members_do_not_swamp_the_sender() {
    let mut group = Group::new(Slow::Wait, &open(), &[gigabit().with_loss(0.001); 1000]);
    let got = group.measure(12 * MIB);
    assert!(group.net.tally.lost > 0 && got.speed >= 0.8 && got.feedback <= 0.25, "{got}");
    assert_snapshot!(got.to_string());
}

#[test]
fn a_waiting_group_goes_at_the_pace_of_its_slowest_cable() {
    let slow = Cable { queue_bytes: 128 << 10, ..Cable::megabits(100) };
    let mut group = Group::new(Slow::Wait, &open(), &[gigabit(), gigabit(), slow, gigabit()]);
    let got = group.measure(16 * MIB);
    assert!(got.speed >= 0.085 && got.cost <= 1.15, "{got}");
    assert_snapshot!(got.to_string());
}

#[test]
fn a_dropping_group_leaves_a_slow_cable_behind() {
    let slow = Cable { queue_bytes: 128 << 10, ..Cable::megabits(100) };
    let mut group = Group::new(Slow::Drop(4 << 20), &open(), &[slow, gigabit(), gigabit()]);
    group.sleeper = Some(0);
    let got = group.measure(16 * MIB);
    assert!(got.speed >= 0.75 && group.has_seen(Change::Dropped, 0), "{got}");
    assert_snapshot!(got.to_string());
}

#[test]
fn a_waiting_group_waits_for_a_sleeping_reader_in_bounded_memory() {
    let mut group = Group::new(Slow::Wait, &open(), &[gigabit(); 3]);
    group.sleeper = Some(0);
    assert!(!group.transfer(32 * MIB, SECOND * 30));
    assert!(group.sent < 24 * MIB);
    group.sleeper = None;
    assert!(group.transfer(32 * MIB, SECOND));

    group.sleeper = Some(0);
    assert!(!group.transfer(96 * MIB, SECOND * 30));
    let held = [heap_of(group.net.kill(group.sender)), heap_of(group.net.kill(group.members[0]))];
    assert!(held[0] < 4 * MIB && held[1] < 20 * MIB, "{held:?}");
}

#[test]
fn a_dropping_group_tells_a_sleeping_reader_and_takes_it_back() {
    for count in [1, 2, 5] {
        let mut group = Group::new(Slow::Drop(MIB as u64), &open(), &vec![gigabit(); count + 1]);
        group.sleeper = Some(0);
        assert!(group.measure(8 * MIB).speed > 0.85 && group.has_seen(Change::Dropped, 0));
        let Group { net, sender, members, .. } = &mut group;
        while let Some(Next::Message(_)) = net[members[0]].peek() {
            net[members[0]].receive(|_, _| ());
        }
        let dropped = Next::Interruption(Interruption::Dropped(sender.addr()));
        assert_eq!(net[members[0]].peek(), Some(dropped));
        net[members[0]].rejoin();
        net.run_for(Nanos::from_millis(1));
        assert!(group.has_seen(Change::Joined, 0));
    }
}

#[test]
fn a_member_without_multicast_is_served_by_unicast_and_that_is_reported() {
    let filtered = Cable { hears_multicast: false, ..gigabit() };
    let mut group = Group::new(Slow::Wait, &keyed(), &[gigabit(), filtered, gigabit()]);
    let got = group.measure(16 * MIB);
    assert!(got.speed >= 0.35 && group.has_seen(Change::ServedByUnicast, 1), "{got}");
    assert_snapshot!(got.to_string());

    let mut group = Group::new(Slow::Drop(20 << 20), &open(), &[gigabit(), filtered, gigabit()]);
    assert!(group.transfer(32 * MIB, SECOND), "it was dropped before it was moved to unicast");
}

#[test]
fn a_dead_acker_does_not_hold_up_a_dropping_group() {
    for dead in 0..3 {
        let mut group = Group::new(Slow::Drop(MIB as u64), &open(), &[gigabit(); 3]);
        group.measure(MIB);
        group.net.kill(group.members[dead]);
        group.sleeper = Some(dead);
        assert!(group.transfer(8 * MIB, Nanos::from_millis(100)));
    }
}

#[test]
fn a_dead_member_holds_a_waiting_group_up_for_the_timeout_only() {
    let mut group = Group::new(Slow::Wait, &open(), &[gigabit(); 3]);
    group.net.kill(group.members[0]);
    group.sleeper = Some(0);
    assert!(group.transfer(8 * MIB, SECOND * 11) && group.has_seen(Change::Died, 0));
    assert_eq!(group.net[group.sender].take_casualties().len(), 1);
}

#[test]
fn a_rate_cap_holds() {
    let mut group = Group::new(Slow::Wait, &open(), &[gigabit(); 3]);
    group.net[group.sender].set_max_rate(NonZeroU64::new(200_000_000));
    assert!((0.18..0.2).contains(&group.measure(8 * MIB).speed));
}

#[test]
fn a_lone_loss_on_a_quiet_stream_is_repaired_in_microseconds() {
    let mut group = Group::new(Slow::Wait, &keyed(), &[gigabit(); 8]);
    let Group { net, sender, members, .. } = &mut group;
    net.cut(*sender, members[3]);
    net[*sender].send(Channel::DEFAULT, &b"tick".into(), SendMode::Now).unwrap();
    net.run_until(SECOND, |net| net[members[0]].peek().is_some());
    net.heal();
    let took = net.run_until(SECOND, |net| net[members[3]].peek().is_some());
    assert!(net.tally.cut_off == 1 && took < Nanos::from_micros(300), "{took:?}");
}

#[test]
fn a_host_without_the_key_joins_nothing_and_reads_nothing() {
    let mut group = Group::new(Slow::Wait, &keyed(), &[gigabit()]);
    let Group { net, sender, members, .. } = &mut group;
    let other_key = Settings::new(Some(rcp_core::ClusterKey::new([1; 32])));
    let strangers = [open(), other_key].map(|settings| net.member(gigabit(), &settings));
    net.run_for(SECOND);
    net.capture();
    net[*sender].send(Channel::DEFAULT, &b"a secret".into(), SendMode::Now).unwrap();
    net.run_for(SECOND);
    let capture = net.capture();
    assert!(!capture.iter().any(|sent| sent.bytes.windows(8).any(|window| window == b"a secret")));
    assert!(
        strangers.iter().all(|node| net[*node].peek().is_none() && net[*node].mismatch().is_some())
    );
    assert_eq!(net[*sender].names().len(), 1);

    assert!(net[members[0]].receive(|_, _| ()).is_some());
    capture.into_iter().for_each(|packet| net.inject(packet));
    net.run_for(SECOND);
    assert_eq!(net[members[0]].peek(), None, "a replay was delivered");
}
