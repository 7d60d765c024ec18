//! The life of a session, one situation at a time.

use rcp_core::{Cause, Channel, DropReason, Failure, Hint, MessageEndpoint, Nanos, Outcome, Role};
use rcp_core::{SendError, SendMode, Settings, Time};
use rcp_tests::sim::frames::{FIRST_FRAME, Header, kind};
use rcp_tests::sim::{Cable, Network, Node, Packet, addr_of, keyed, open};

const MILLISECOND: Nanos = Nanos::from_millis(1);
const SECOND: Nanos = Nanos::from_secs(1);

pub fn of_kind(packets: &[Packet], kind: u8) -> Vec<Packet> {
    packets.iter().filter(|packet| Header::of(&packet.bytes).kind == kind).cloned().collect()
}

/// Runs until `from` has sent a frame of this kind, and returns the first.
fn next_sent(net: &mut Network, from: Node<MessageEndpoint>, kind: u8) -> Packet {
    let mut found = None;
    net.run_until(SECOND, |net| {
        net.run_for(Nanos::from_micros(1));
        found = of_kind(&net.capture(), kind).into_iter().find(|sent| sent.from == from.addr());
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn the_losing_session_of_a_simultaneous_open_cannot_come_back() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&keyed());
    net.capture();
    let tickets = [(a, b), (b, a)].map(|(from, to)| (from, net.send(from, to.addr(), 9).1));
    tickets.iter().for_each(|(from, ticket)| net.settle(*from, ticket).unwrap());
    let opening = net.capture();
    assert_eq!(of_kind(&opening, kind::WELCOME).len(), 2);
    assert!(net.receive(a).is_some() && net.receive(b).is_some());

    of_kind(&opening, kind::SESSION).into_iter().for_each(|packet| net.inject(packet));
    net.run_for(MILLISECOND);
    net.deliver(a, b, 100);
    net.deliver(b, a, 100);
    assert!(of_kind(&net.capture(), kind::HELLO).is_empty(), "the session was displaced");
}

#[test]
fn a_port_sends_to_itself() {
    for settings in [open(), keyed()] {
        let mut net = Network::new(1);
        let [a] = net.sockets(&settings);
        [0, 1, 50_000, 1 << 20].into_iter().for_each(|len| _ = net.deliver(a, a, len));
    }
}

#[test]
fn a_restart_is_reported_at_once_and_the_next_message_goes_through() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&keyed());
    net.deliver(a, b, 10);
    net.restart(b, |site| site.messages(&keyed()));
    let (started, (_, ticket)) = (net.now(), net.send(a, b.addr(), 10));
    assert_eq!(net.settle(a, &ticket).unwrap_err().cause, Cause::Restarted);
    assert!(net.now() - started < MILLISECOND);
    net.deliver(a, b, 10);
}

#[test]
fn a_session_that_is_stale_or_forgotten_costs_no_message() {
    for (idle_seconds, has_restarted) in [(21, true), (59, false), (61, false), (600, true)] {
        let mut net = Network::new(1);
        let [a, b] = net.sockets(&keyed());
        net.deliver(a, b, 10);
        net.run_for(SECOND * idle_seconds);
        if has_restarted {
            net.restart(b, |site| site.messages(&keyed()));
        }
        assert!(net.deliver(a, b, 10) < MILLISECOND);
    }
}

#[test]
fn an_end_that_has_just_spoken_does_not_forget_the_session() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    let (_, ticket) = net.send(a, b.addr(), 10_000);
    net.settle(a, &ticket).unwrap();
    net.run_for(SECOND * 55);

    net.capture();
    net.receive(b).unwrap();
    net.run_for(SECOND * 10);
    assert!(!net.capture().is_empty(), "the late read was to announce new credit");
    net.deliver(a, b, 10);
}

#[test]
fn a_frame_that_has_lain_unread_does_not_vouch_for_the_session() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    net.deliver(a, b, 10);
    net.send(a, b.addr(), 10);
    net.run_for(Nanos::from_micros(1));
    net.stop(a, SECOND * 63);
    net.run_for(SECOND * 64);
    net.receive(b).unwrap();
    net.deliver(a, b, 10);
}

#[test]
fn an_idle_session_sends_nothing_and_is_forgotten() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    net.deliver(a, b, 1 << 20);
    net.run_for(SECOND * 3);
    let (until, mut turns) = (net.now() + SECOND * 3600, 0);
    net.capture();
    while net.step(until).is_some() {
        turns += 1;
    }
    assert!(net.capture().is_empty() && turns <= 4, "{turns} turns");
    assert_eq!(net[a].flows().count() + net[b].flows().count(), 0);
}

#[test]
fn silence_is_reported_soon_after_the_timeout() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    net.deliver(a, b, 10);
    net.cut(b, a);
    for (to, expected) in
        [(b.addr(), (Cause::Silent, true)), (addr_of(9), (Cause::Unreachable(None), false))]
    {
        let (started, (_, ticket)) = (net.now(), net.send(a, to, 10));
        let failure = net.settle(a, &ticket).unwrap_err();
        assert_eq!((failure.cause, failure.in_doubt), expected);
        assert!((SECOND * 10..MILLISECOND * 10_200).contains(&(net.now() - started)));
    }
}

#[test]
fn a_stop_during_the_first_round_trip_does_not_lengthen_the_peer_timeout() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    net.capture();
    let (_, ticket) = net.send(a, b.addr(), 10);
    next_sent(&mut net, a, kind::SESSION);
    net.stop(a, SECOND * 30);
    net.run_for(SECOND * 30);
    net.kill(b);
    let resumed = net.now();
    assert!(net.settle(a, &ticket).is_err());
    assert!(net.now() - resumed < SECOND * 11);
}

#[test]
fn an_initiator_that_was_told_to_wait_is_not_answered_for_its_earlier_hello() {
    let mut net = Network::new(1);
    let [a, holder] = net.sockets(&keyed());
    let b = net.socket(Cable::default(), &Settings { max_peers: 1, ..keyed() });
    net.deliver(holder, b, 10);
    net.capture();
    let (_, ticket) = net.send(a, b.addr(), 10);
    let first_hello = next_sent(&mut net, a, kind::HELLO);
    net.run_for(Nanos::from_micros(200));
    net[holder].close();
    net.run_for(Nanos::from_micros(200));
    net.inject(first_hello);
    assert_eq!(net.settle(a, &ticket), Ok(()));
}

#[test]
fn each_mismatch_of_keys_is_named_and_nothing_falls_back() {
    let other = Settings::new(Some(rcp_core::ClusterKey::new([1; 32])));
    for (initiator, responder, hint) in [
        (keyed(), other, Hint::OtherKey),
        (open(), keyed(), Hint::NeedsKey),
        (keyed(), open(), Hint::HasNoKey),
    ] {
        let mut net = Network::new(1);
        let [a, b] = [initiator, responder].map(|settings| net.socket(Cable::default(), &settings));
        let (_, ticket) = net.send(a, b.addr(), 10);
        assert_eq!(net.settle(a, &ticket).unwrap_err().cause, Cause::Unreachable(Some(hint)));
        assert_eq!((net.receive(b), net[b].flows().count()), (None, 0));
    }
}

#[test]
fn another_version_is_refused_and_named() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    net.cut(a, b);
    net.capture();
    let (_, ticket) = net.send(a, b.addr(), 10);
    let hello = next_sent(&mut net, a, kind::HELLO);
    let header = Header { version: 1, ..Header::of(&hello.bytes) };
    let bytes = header.frame(rcp_tests::sim::frames::body(&hello.bytes)).into();
    net.inject(Packet { bytes, ..hello });
    let cause = net.settle(a, &ticket).unwrap_err().cause;
    assert_eq!(cause, Cause::Unreachable(Some(Hint::OtherVersion)));
}

#[test]
fn a_message_socket_and_a_listener_do_not_mix() {
    let mut net = Network::new(1);
    let [a] = net.sockets(&keyed());
    let listener = net.add(Cable::default(), |site| site.streams(Role::Listener, &keyed()));
    let (_, ticket) = net.send(a, listener.addr(), 10);
    assert_eq!(net.settle(a, &ticket).unwrap_err().cause, Cause::OtherService);
}

#[test]
fn a_message_over_the_peers_limit_fails_and_the_next_goes_through() {
    let mut net = Network::new(1);
    let [a] = net.sockets(&open());
    let b = net.socket(Cable::default(), &Settings { max_message: 1 << 20, ..open() });
    let (_, ticket) = net.send(a, b.addr(), (1 << 20) + 1);
    assert_eq!(net.settle(a, &ticket).unwrap_err().cause, Cause::TooLong { limit: 1 << 20 });
    net.deliver(a, b, 1 << 20);
}

#[test]
fn counters_and_the_clock_wrap_in_the_middle_of_a_lossy_transfer() {
    for brink in [1 << 32, 1_000 << 32, 1 << 63] {
        let mut net = Network::starting_at(Time(brink) - MILLISECOND, 1);
        let [a, b] = [(); 2].map(|()| net.socket(Cable::default().with_loss(0.05), &keyed()));
        net.capture();
        (0..100).for_each(|_| _ = net.deliver(a, b, 20_000));
        let frames = of_kind(&net.capture(), kind::SESSION);
        let numbers: Vec<_> = frames.iter().map(|sent| Header::of(&sent.bytes).number).collect();
        assert!([FIRST_FRAME, u32::MAX, 0].iter().all(|number| numbers.contains(number)));
        assert!(net.now() > Time(brink) && net.tally.lost > 0);
        assert!(net.now() < Time(brink) + MILLISECOND * 50, "a timer has gone astray");
    }
}

#[test]
fn a_credit_update_is_repeated_though_later_frames_arrive() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    let mut last = None;
    while last.as_ref().is_none_or(|ticket| net[a].outcome(ticket) == Outcome::Acknowledged) {
        last = Some(net.send(a, b.addr(), 10_000).1);
        net.run_for(MILLISECOND);
    }

    net.cut(b, a);
    while net.receive(b).is_some() {}
    net.run_for(Nanos::from_micros(20));
    net.heal();
    net.send(b, a.addr(), 10);
    net.run_for(MILLISECOND);
    assert_eq!(net[a].outcome(&last.unwrap()), Outcome::Acknowledged);
}

#[test]
fn a_slow_peer_gets_one_probe_at_a_time_and_none_for_the_probes() {
    const MESSAGES: u64 = 20;
    let mut net = Network::new(1);
    let [a] = net.sockets(&open());
    let b = net.socket(Cable { reaction: MILLISECOND * 30, ..Cable::default() }, &open());
    (0..2).for_each(|_| _ = net.deliver(a, b, 10));
    net.run_for(SECOND);
    let before = net.traffic(a).frames_sent;
    for _ in 0..MESSAGES {
        net.deliver(a, b, 10);
        net.run_for(SECOND);
    }
    let sent = net.traffic(a).frames_sent - before;
    assert!(sent <= 2 * MESSAGES, "{sent} frames");
}

#[test]
fn a_slow_responder_gets_few_hellos_and_pings_and_answers_them_once() {
    let mut net = Network::new(1);
    let [a] = net.sockets(&keyed());
    let b = net.socket(Cable { reaction: MILLISECOND * 60, ..Cable::default() }, &keyed());
    net.capture();
    net.send(a, b.addr(), 10);
    net.run_for(MILLISECOND * 119);
    let sent = net.capture();
    let counts = [kind::HELLO, kind::WELCOME, kind::SESSION].map(|it| of_kind(&sent, it).len());
    assert_eq!(counts, [4, 1, 2]);
}

#[test]
fn a_reply_opens_no_session_to_a_client_that_has_closed() {
    let mut net = Network::new(1);
    let [client, server] = net.sockets(&keyed());
    (0..3).for_each(|_| _ = net.send(client, server.addr(), 10));
    let mut requests = 0;
    net[client].close();
    net.run_for(MILLISECOND);
    net.capture();
    while net.receive(server).is_some() {
        let reply =
            net[server].send(client.addr(), Channel::DEFAULT, &b"late".into(), SendMode::Now);
        assert!(matches!(reply, Err(SendError::Failed(Failure { cause: Cause::Closed, .. }))));
        requests += 1;
    }
    net.run_for(MILLISECOND);
    assert_eq!((requests, net.capture().len()), (3, 0));
}

#[test]
fn a_peer_that_only_reconnects_does_not_lift_its_failure() {
    let mut net = Network::new(1);
    let [client, server] = net.sockets(&keyed());
    net.deliver(client, server, 10);
    net.cut(server, client);
    net.send(server, client.addr(), 10);
    net.run_for(SECOND * 61);
    net.heal();
    net.deliver(client, server, 10);
    let next = net[server].send(client.addr(), Channel::DEFAULT, &b"next".into(), SendMode::Now);
    assert!(matches!(next, Err(SendError::Failed(_))), "the client would see a gap");
}

#[test]
fn messages_that_fit_no_buffer_take_at_most_half_the_places() {
    let mut net = Network::new(1);
    let server = net.socket(Cable::default(), &Settings { max_peers: 4, ..open() });
    for _ in 0..10 {
        let [wordy] = net.sockets(&open());
        let (_, ticket) = net.send(wordy, server.addr(), 5000);
        net.settle(wordy, &ticket).unwrap();
        assert_eq!(net[server].select(100), Ok(Some(5000)));
        net[server].set_aside(100);
        assert_eq!(net[server].select(100), Ok(None));
        net.run_for(MILLISECOND);
    }
    assert_eq!(net[server].counters().drops.of(DropReason::NoRoom), 8);
    assert_eq!((net[server].flows().count(), net[server].select(5000)), (2, Ok(Some(5000))));
}
