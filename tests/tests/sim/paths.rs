//! Sessions with several paths: what goes where, what a failure costs, and whose share they take.

use std::fmt::Write;

use insta::assert_snapshot;
use rcp_core::group::{Next, Slow};
use rcp_core::{Addr, Channel, Machine, Medium, MessageEndpoint, Nanos, PathUse, SendMode};
use rcp_tests::sim::frames::{self, Header, kind};
use rcp_tests::sim::{Cable, Cubic, Network, Node, Packet, Wiring, addr_of, keyed, open, payload};

use crate::bulk::{PAYLOAD_SHARE, Transfer, Unicast};
use crate::sessions::of_kind;

const MILLISECOND: Nanos = Nanos::from_millis(1);
const MESSAGE_LEN: usize = 64 << 10;
const BOTH: [Medium; 2] = [Medium::Ethernet, Medium::Ip];

fn wiring(cables: &[Cable], media: &[Medium]) -> Wiring {
    Wiring { cables: cables.into(), media: media.into() }
}

/// Two sockets whose cards of each rank are on a rail of their own.
fn on_rails(cards: usize) -> (Network, [Node<MessageEndpoint>; 2]) {
    let mut net = Network::new(1);
    let wiring = wiring(&vec![Cable::default(); cards], &BOTH);
    let nodes = [(); 2].map(|()| net.add(wiring.clone(), |site| site.messages(&keyed())));
    lay_rails(&mut net, nodes, cards);
    (net, nodes)
}

fn lay_rails(net: &mut Network, nodes: [Node<MessageEndpoint>; 2], cards: usize) {
    nodes.into_iter().for_each(|node| (0..cards).for_each(|rank| net.card(node, rank).rail = rank));
}

fn bulk_on_rails(cables: &[Cable]) -> (Network, Unicast) {
    let mut net = Network::new(1);
    let mut transfer = Unicast::new(&mut net, wiring(cables, &BOTH), MESSAGE_LEN);
    transfer.add_sender(&mut net, wiring(cables, &BOTH));
    lay_rails(&mut net, [transfer.receiver, transfer.senders[0]], cables.len());
    (net, transfer)
}

/// Each path's link, use and frames sent, by link.
fn paths(net: &Network, node: Node<MessageEndpoint>) -> Vec<(u32, PathUse, u64)> {
    let all = net[node]
        .paths()
        .into_iter()
        .map(|(_, it)| (it.addr.host.link.0, it.usage, it.frames_sent));
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|(link, ..)| *link);
    all
}

/// The goodput over this time, in megabits a second of cable.
fn megabits(net: &mut Network, transfer: &mut Unicast, span: Nanos) -> f64 {
    transfer.received.fill(0);
    transfer.run_for(net, span);
    transfer.received() as f64 * 8e3 / span.0 as f64 / PAYLOAD_SHARE
}

/// The longest time in which nothing is delivered.
fn longest_pause(net: &mut Network, transfer: &mut Unicast, span: Nanos) -> Nanos {
    let (until, mut last, mut longest) = (net.now() + span, net.now(), Nanos::ZERO);
    while net.now() < until {
        let before = transfer.received();
        transfer.run_for(net, MILLISECOND / 4);
        longest = longest.max(net.now() - last);
        if transfer.received() > before {
            last = net.now();
        }
    }
    longest
}

#[test]
fn lone_messages_go_raw_and_open_no_other_path_and_runs_go_by_udp() {
    let (mut net, [a, b]) = on_rails(1);
    (0..50).for_each(|_| _ = net.deliver(a, b, 64));
    assert_eq!(paths(&net, a).len(), 1);
    net.deliver(a, b, 4 << 20);
    let [(0, PathUse::Short, raw), (1, PathUse::Bulk, udp)] = paths(&net, a)[..] else {
        panic!("{:?}", paths(&net, a))
    };
    assert!(raw < 100 && udp > 2800, "{raw} {udp}");
    (0..50).for_each(|_| _ = net.deliver(a, b, 64));
    assert_eq!(paths(&net, a), [(0, PathUse::Short, raw + 50), (1, PathUse::Bulk, udp)]);
}

#[test]
fn behind_a_firewall_udp_gets_a_few_challenges_and_no_data_until_that_opens() {
    let (mut net, [a, b]) = on_rails(1);
    net.card(b, 0).blocks_ip = true;
    (0..20).for_each(|_| _ = net.deliver(a, b, 4 << 20));
    assert!(
        matches!(paths(&net, a)[..], [(0, PathUse::All, _), (1, PathUse::Unproved, ..8)]),
        "{:?}",
        paths(&net, a)
    );
    assert_eq!(net[a].counters().frames_resent, 0);
    net.card(b, 0).blocks_ip = false;
    net.run_for(Nanos::from_secs(2));
    net.deliver(a, b, 4 << 20);
    assert_eq!(paths(&net, a)[1].1, PathUse::Bulk);
}

#[test]
fn a_session_that_has_begun_over_ip_gains_a_raw_path_and_keeps_its_address() {
    let (mut net, [a, b]) = on_rails(1);
    let by_ip = |node: Node<_>| Addr {
        host: rcp_core::Host::new(rcp_core::LinkId(1), &[10, 0, 0, 0, 0, node.index() as u8]),
        ..node.addr()
    };
    for _ in 0..100 {
        let (bytes, ticket) = net.send(a, by_ip(b), 64);
        net.settle(a, &ticket).unwrap();
        assert_eq!(net.receive(b), Some((bytes, by_ip(a))));
    }
    assert!(matches!(paths(&net, a)[..], [(0, PathUse::Short, 20..), (1, PathUse::Bulk, _)]));
    assert_eq!(net[b].identify(a.addr()), by_ip(a));
    // A program that uses a second address all the same disturbs nothing on the first.
    let tickets = [by_ip(a), a.addr(), by_ip(a), a.addr()].map(|to| {
        net.run_for(MILLISECOND);
        net.send(b, to, 100_000).1
    });
    assert_eq!(tickets.map(|ticket| net.settle(b, &ticket)), [Ok(()); 4]);
}

#[test]
fn rails_add_up() {
    let far = Cable { delay: Nanos::from_micros(500), ..Cable::megabits(1_000) };
    let mut table = String::new();
    for (name, cables) in [
        ("1 + 1 Gb/s", &[1_000, 1_000].map(Cable::megabits)[..]),
        ("10 + 1 Gb/s", &[10_000, 1_000].map(Cable::megabits)),
        ("0.1 + 1 + 2 Gb/s", &[100, 1_000, 2_000].map(Cable::megabits)),
        ("1 Gb/s + 1 Gb/s, 2 ms away", &[Cable::megabits(1_000), far]),
        (
            "1 Gb/s + 1 Gb/s, 1% loss",
            &[Cable::megabits(1_000), Cable::megabits(1_000).with_loss(0.01)],
        ),
    ] {
        let (mut net, mut transfer) = bulk_on_rails(cables);
        transfer.run_for(&mut net, MILLISECOND * 40);
        let sum = cables.iter().map(|cable| cable.bits_per_second as f64 / 1e6).sum::<f64>();
        let used = megabits(&mut net, &mut transfer, MILLISECOND * 60) / sum;
        writeln!(table, "{name:30} used {:5.1}%", used * 100.0).unwrap();
        assert!(used >= 0.9, "{table}");
    }
    assert_snapshot!(table);
}

#[test]
fn a_pulled_cable_costs_a_short_pause_and_is_used_again_when_it_returns() {
    for (rank, is_one_switch) in [(0, false), (1, false), (0, true), (1, true)] {
        let (mut net, mut transfer) = bulk_on_rails(&[Cable::megabits(1_000); 2]);
        for node in [transfer.receiver, transfer.senders[0]].into_iter().filter(|_| is_one_switch) {
            net.card(node, 1).rail = 0;
        }
        transfer.run_for(&mut net, MILLISECOND * 20);
        net.card(transfer.receiver, rank).is_plugged = false;
        let pause = longest_pause(&mut net, &mut transfer, MILLISECOND * 100);
        assert!(pause < MILLISECOND * 20, "card {rank}: {pause:?}");
        assert!(megabits(&mut net, &mut transfer, MILLISECOND * 500) > 950.0);
        net.card(transfer.receiver, rank).is_plugged = true;
        transfer.run_for(&mut net, MILLISECOND * 260);
        assert!(megabits(&mut net, &mut transfer, MILLISECOND * 40) > 1_900.0);
    }
}

/// Each echo uses both cables, and nothing else shows that one of them still works.
#[test]
fn an_exchange_outlives_a_cable_within_a_few_round_trips_at_each_end() {
    let round_trip = MILLISECOND * 2;
    let wiring = wiring(&[Cable { delay: round_trip / 4, ..Cable::megabits(1_000) }; 2], &BOTH);
    for (rank, phase) in [0, 1].into_iter().flat_map(|rank| (0..8).map(move |phase| (rank, phase)))
    {
        let mut net = Network::new(1);
        let [a, b] = [(); 2].map(|()| net.add(wiring.clone(), |site| site.messages(&keyed())));
        lay_rails(&mut net, [a, b], 2);
        let mut echo = |fails_after: Option<Nanos>| {
            let started = net.now();
            for (from, to) in [(a, b), (b, a)] {
                net.send(from, to.addr(), 200 << 10);
                net.run_until(Nanos::from_secs(1), |net| {
                    if fails_after.is_some_and(|span| net.now() >= started + span) {
                        net.card(b, rank).is_plugged = false;
                    }
                    net.receive(to).is_some()
                });
            }
            net.now() - started
        };
        let usual = (0..20).map(|_| echo(None)).last().unwrap();
        let failing = echo(Some(usual * phase / 8));
        let slowest = (0..20).map(|_| echo(Some(Nanos::ZERO))).fold(failing, Nanos::max);
        assert!(slowest - usual < round_trip * 9, "card {rank}, {phase}/8: {slowest:?}, {usual:?}");
    }
}

/// A sender with a fast cable, and a receiver whose routes have 100 Mb/s each.
fn bulk_over_routes(routes: Option<usize>, delay: Nanos) -> (Network, Unicast) {
    let (mut net, cable) =
        (Network::new(1), |rate| Cable { delay, routes, ..Cable::megabits(rate) });
    let far = Cable { queue_bytes: 128 << 10, ..cable(100) };
    let mut transfer = Unicast::new(&mut net, wiring(&[far], &BOTH), MESSAGE_LEN);
    transfer.add_sender(&mut net, wiring(&[cable(1_000)], &BOTH));
    (net, transfer)
}

fn count_paths(net: &Network, transfer: &Unicast, usage: PathUse) -> usize {
    paths(net, transfer.senders[0]).iter().filter(|it| it.1 == usage).count()
}

#[test]
fn bulk_fills_equal_cost_routes() {
    for (routes, delay) in [(2, MILLISECOND / 100), (3, MILLISECOND)] {
        let (mut net, mut transfer) = bulk_over_routes(Some(routes), delay);
        transfer.run_for(&mut net, Nanos::from_secs(1));
        let used = megabits(&mut net, &mut transfer, Nanos::from_secs(4)) / routes as f64;
        assert!(used > 90.0, "{routes} routes: {used:.0}%");
        assert_eq!(count_paths(&net, &transfer, PathUse::Bulk), routes);
    }
}

#[test]
fn further_source_ports_carry_no_data_on_one_route_and_never_tried_on_one_segment() {
    for (routes, standby) in [(Some(1), 7), (None, 0)] {
        let (mut net, mut transfer) = bulk_over_routes(routes, MILLISECOND / 4);
        transfer.run_for(&mut net, MILLISECOND * 50);
        assert!(megabits(&mut net, &mut transfer, Nanos::from_secs(1)) > 98.0);
        let counts = [PathUse::Bulk, PathUse::Standby].map(|it| count_paths(&net, &transfer, it));
        assert_eq!(counts, [1, standby]);
    }
}

#[test]
fn a_receiver_that_stops_now_and_then_keeps_all_its_cards_in_use() {
    let (mut net, cables) = (Network::new(1), [Cable::megabits(1_000); 4]);
    let mut transfer = Unicast::new(&mut net, wiring(&cables, &BOTH), MESSAGE_LEN);
    transfer.add_sender(&mut net, wiring(&cables, &BOTH));
    for millis in [6, 15, 40, 100] {
        transfer.run_for(&mut net, MILLISECOND * 10);
        net.stop(transfer.receiver, MILLISECOND * millis);
        transfer.run_for(&mut net, MILLISECOND * (millis + 20));
        assert!(megabits(&mut net, &mut transfer, MILLISECOND * 20) > 3_600.0, "{millis} ms");
    }
}

#[test]
fn a_card_that_takes_no_more_frames_holds_up_nothing() {
    let (mut net, mut transfer) = bulk_on_rails(&[Cable::megabits(1_000); 2]);
    transfer.run_for(&mut net, MILLISECOND * 20);
    net.card(transfer.senders[0], 1).cable.bits_per_second = 1_000;
    assert!(longest_pause(&mut net, &mut transfer, MILLISECOND * 100) < MILLISECOND * 20);
    assert!(megabits(&mut net, &mut transfer, MILLISECOND * 100) > 950.0);
}

#[test]
fn a_port_that_waits_for_many_peers_broadcasts_for_few() {
    let (mut net, [caller, bystander]) = on_rails(1);
    (10..510).for_each(|absent| _ = net.send(caller, addr_of(absent), 1));
    net.run_for(Nanos::from_secs(1));
    assert!((2..=100).contains(&net.traffic(bystander).frames_received));
}

#[test]
fn a_short_message_finds_the_other_rail_with_a_session_or_without() {
    for has_session in [true, false] {
        let (mut net, [a, b]) = on_rails(2);
        net[b].identify(a.addr());
        if has_session {
            net.deliver(a, b, 64);
        }
        net.card(b, 0).is_plugged = false;
        assert!(net.deliver(a, b, 64) < MILLISECOND * 20);
        assert!(net.deliver(b, a, 64) < MILLISECOND * 20);
        assert!(net.deliver(a, b, 64) < MILLISECOND / 10);
    }
}

#[test]
fn either_end_may_change_its_only_addresses() {
    for is_sender in [true, false] {
        let (mut net, mut transfer) = bulk_on_rails(&[Cable::megabits(1_000)]);
        transfer.run_for(&mut net, MILLISECOND * 20);
        net.change_addresses(if is_sender { transfer.senders[0] } else { transfer.receiver }, 0);
        let pause = longest_pause(&mut net, &mut transfer, MILLISECOND * 50);
        assert!(pause < MILLISECOND * 20, "{pause:?}");
        assert!(megabits(&mut net, &mut transfer, MILLISECOND * 40) > 950.0);
        assert_eq!(paths(&net, transfer.senders[0])[1].1, PathUse::Bulk);
    }
}

/// The receiver has one slow port, which the sender's paths share with a TCP flow.
#[test]
fn paths_through_one_bottleneck_take_the_share_of_one_flow() {
    let share = |cards: usize, routes, round_trip_micros: u64, seed| {
        let delay = Nanos::from_micros(round_trip_micros / 4);
        let port = Cable { delay, queue_bytes: 128 << 10, ..Cable::megabits(100) };
        let mut net = Network::new(seed);
        let mut transfer = Unicast::new(&mut net, wiring(&[port], &BOTH), MESSAGE_LEN);
        let cable = Cable { delay, routes, ..Cable::default() };
        transfer.add_sender(&mut net, wiring(&vec![cable; cards], &BOTH));
        let mut cubic = Cubic::new(delay * 3);
        let [_, share] = [2, 6].map(|seconds| {
            let until = net.now() + Nanos::from_secs(seconds);
            (transfer.received[0], cubic.delivered) = (0, 0);
            while net.now() < until {
                let next = cubic.run(&mut net, transfer.receiver).min(until) - net.now();
                transfer.run_for(&mut net, next);
            }
            let ours = transfer.received() as f64;
            ours / (ours + cubic.delivered as f64 * 1464.0)
        });
        assert_eq!(count_paths(&net, &transfer, PathUse::Bulk), cards);
        share
    };
    let mut table = String::new();
    for micros in [100, 4_000] {
        let [one, two, four, routed] =
            [(1, None), (2, None), (4, None), (1, Some(1))].map(|(cards, routes)| {
                (0..5).map(|seed| share(cards, routes, micros, seed)).sum::<f64>() * 20.0
            });
        let shares = format!("1 path {one:.0}%, 2 paths {two:.0}%, 4 paths {four:.0}%");
        writeln!(table, "{micros:4} us: {shares}, beyond a router {routed:.0}%").unwrap();
        let is_fair = |share| (one - 15.0..one + 8.0).contains(share);
        assert!([two, four, routed].iter().all(is_fair), "{table}");
    }
    assert_snapshot!(table);
}

#[test]
fn frames_from_a_forged_source_draw_nothing_there_but_a_few_challenges() {
    let mut net = Network::new(1);
    let ([a, b], victim) = (net.sockets(&open()), addr_of(9));
    net.capture();
    net.deliver(a, b, 64);
    let last = net.capture().into_iter().rfind(|it| it.to == a.addr()).unwrap();
    let (header, mut to_victim) = (Header::of(&last.bytes), Vec::new());
    net.send(a, b.addr(), 8 << 20);
    for forged in 0..1000 {
        let header = Header {
            kind: kind::SESSION + 1,
            flags: 0,
            number: frames::FIRST_FRAME.wrapping_add(forged),
            ..header
        };
        net.inject(Packet { from: victim, to: a.addr(), bytes: header.frame(frames::PING).into() });
        net.run_for(Nanos::from_micros(100));
        to_victim.extend(net.capture().into_iter().filter(|it| it.to == victim));
    }
    assert!((1..20).contains(&to_victim.len()), "{}", to_victim.len());
    assert!(
        to_victim.iter().all(|it| matches!(frames::body(&it.bytes), [12, _, _, _, _, _, _, _, _]))
    );
}

#[test]
fn a_group_reaches_members_of_either_medium_once_each() {
    let (mut net, cables) = (Network::new(1), [Cable::default(); 2]);
    let sender = net.sender(wiring(&cables, &BOTH), Slow::Wait, &keyed());
    let members = [&BOTH[..], &BOTH[..1], &BOTH[1..]]
        .map(|media| net.member(wiring(&cables, media), &keyed()));
    net.run_for(Nanos::from_secs(2));
    assert_eq!(net[sender].names().len(), 3);
    net[sender].send(Channel::DEFAULT, &[7; 100_000][..].into(), SendMode::Now).unwrap();
    net.run_for(MILLISECOND * 10);
    for member in members {
        assert!(matches!(net[member].peek(), Some(Next::Message(100_000))));
        net[member].receive(|_, _| ());
        assert!(net[member].peek().is_none());
    }
}

#[test]
fn a_busy_member_asks_once_and_joins_by_one_raw_path() {
    let (mut net, wiring) = (Network::new(1), wiring(&[Cable::default()], &BOTH));
    let member = net.member(wiring.clone(), &keyed());
    net.capture();
    net.run_for(MILLISECOND);
    net.stop(member, MILLISECOND * 40);
    let sender = net.sender(wiring, Slow::Wait, &keyed());
    net.run_for(MILLISECOND * 500);
    assert_eq!(net[sender].names().len(), 1);
    let sent = Vec::from_iter(net.capture().into_iter().filter(|it| it.from == member.addr()));
    assert_eq!(of_kind(&sent, kind::QUERY).len(), 2, "one to all, and one to the sender");
    assert_eq!(net.traffic(member).frames_sent, sent.len() as u64, "all are raw");
}

#[test]
fn a_group_sends_bulk_by_udp_while_every_member_hears_that_and_lone_messages_raw() {
    let (mut net, wiring) = (Network::new(1), wiring(&[Cable::default()], &BOTH));
    let sender = net.sender(wiring.clone(), Slow::Wait, &open());
    let members = [(); 3].map(|()| net.member(wiring.clone(), &open()));
    net.run_for(MILLISECOND * 20);
    // The shares of the data frames that go raw and by UDP.
    let send = |net: &mut Network, len: usize| {
        net.capture();
        let message = payload(&mut net.rng, len).into();
        net[sender].send(Channel::DEFAULT, &message, SendMode::Now).unwrap();
        net.run_for(MILLISECOND * 200);
        assert!(
            members
                .iter()
                .all(|member| net[*member].receive(|body, _| body.len()).unwrap().0 == len)
        );
        assert!(net[sender].members().all(|member| !member.by_unicast));
        let data = net
            .capture()
            .into_iter()
            .filter(|it| Header::of(&it.bytes).kind == kind::GROUP && it.bytes.len() > 100);
        let (raw, udp): (Vec<_>, Vec<_>) = data.partition(|it| it.from == sender.addr());
        [raw.len(), udp.len()].map(|frames| (frames * 100).div_ceil(raw.len() + udp.len()))
    };
    assert_eq!(send(&mut net, 4 << 20), [0, 100]);
    assert_eq!(send(&mut net, 200), [100, 0]);
    net.card(members[1], 0).blocks_ip = true;
    assert!(matches!(send(&mut net, 4 << 20), [1..=100, 1..=100]));
    assert_eq!(send(&mut net, 4 << 20), [100, 0]);
}
