//! What a host without the key can do with the frames that it makes up or overhears.

use rcp_core::group::{Next, Slow};
use rcp_core::{Channel, DropReason, MessageEndpoint, Nanos, SendMode};
use rcp_tests::sim::frames::{self, CLOSE, HEADER_LEN, Header, flag, kind};
use rcp_tests::sim::{Cable, Network, Node, Packet, addr_of, keyed, open, payload};

use crate::heap_of;
use crate::sessions::of_kind;

const MILLISECOND: Nanos = Nanos::from_millis(1);

/// Two keyed sockets that have talked, and every frame of that.
fn overheard() -> (Network, [Node<MessageEndpoint>; 2], Vec<Packet>) {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&keyed());
    net.capture();
    for len in [10, 3_000, 300_000] {
        net.deliver(a, b, len);
        net.deliver(b, a, len);
    }
    net.run_for(MILLISECOND * 500);
    let capture = net.capture();
    (net, [a, b], capture)
}

fn replay(net: &mut Network, packets: &[Packet]) {
    for packet in packets {
        net.inject(packet.clone());
        net.run_for(Nanos::from_micros(200));
    }
}

fn refusal(of: &Packet, reason: u8) -> Packet {
    let bytes = Header::new(kind::REFUSAL, Header::of(&of.bytes).session).frame(&[reason]).into();
    Packet { from: of.to, to: of.from, bytes }
}

/// Delivers a copy of the frame for each byte of its body and its tag, with that byte changed.
/// Returns how many copies that is.
fn replay_altered(net: &mut Network, genuine: &Packet) -> u64 {
    let altered = Vec::from_iter((HEADER_LEN..genuine.bytes.len()).map(|place| {
        let mut bytes = genuine.bytes.to_vec();
        bytes[place] ^= 1;
        Packet { bytes: bytes.into(), ..*genuine }
    }));
    replay(net, &altered);
    altered.len() as u64
}

#[test]
fn a_session_frame_whose_tag_fails_is_ignored() {
    let (mut net, [a, b], _) = overheard();
    net.cut(a, b);
    let (bytes, _) = net.send(a, b.addr(), 100);
    net.run_for(MILLISECOND);
    let genuine = net.capture().into_iter().find(|sent| sent.bytes.len() > 100).unwrap();
    let forgeries = replay_altered(&mut net, &genuine);
    assert_eq!(net[b].counters().drops.of(DropReason::NotAuthentic), forgeries);
    assert_eq!(net.receive(b), None);
    replay(&mut net, &[genuine]);
    assert_eq!(net.receive(b), Some((bytes, a.addr())));
}

#[test]
fn a_group_frame_whose_tag_fails_is_ignored() {
    let mut net = Network::new(1);
    let sender = net.sender(Cable::default(), Slow::Wait, &keyed());
    let member = net.member(Cable::default(), &keyed());
    net.run_for(MILLISECOND * 20);
    net.cut(sender, member);
    net.capture();
    net[sender].send(Channel::DEFAULT, &b"tick".into(), SendMode::Now).unwrap();
    net.run_for(MILLISECOND);
    let genuine = of_kind(&net.capture(), kind::GROUP).remove(0);
    let forgeries = replay_altered(&mut net, &genuine);
    assert_eq!(net[member].counters().drops.of(DropReason::NotAuthentic), forgeries);
    assert_eq!(net[member].peek(), None);
    replay(&mut net, &[genuine]);
    assert_eq!(net[member].peek(), Some(Next::Message(4)));
}

#[test]
fn a_capture_holds_no_payload() {
    for (settings, is_readable) in [(open(), true), (keyed(), false)] {
        let mut net = Network::new(1);
        let [a, b] = net.sockets(&settings);
        net.capture();
        let (bytes, ticket) = net.send(a, b.addr(), 1000);
        net.settle(a, &ticket).unwrap();
        let shows = |sent: &Packet| sent.bytes.windows(8).any(|window| window == &bytes[500..508]);
        assert_eq!(net.capture().iter().any(shows), is_readable);
    }
}

#[test]
fn a_replay_into_the_living_session_delivers_nothing_and_ends_nothing() {
    let (mut net, [a, b], capture) = overheard();
    replay(&mut net, &capture);
    assert_eq!((net.receive(a), net.receive(b)), (None, None));
    let to_b = of_kind(&capture, kind::SESSION).into_iter().filter(|sent| sent.to == b.addr());
    assert_eq!(net[b].counters().drops.of(DropReason::Duplicate), to_b.count() as u64);
    net.deliver(a, b, 10);
    assert!(of_kind(&net.capture(), kind::HELLO).is_empty(), "the session was displaced");
}

#[test]
fn a_replay_to_a_restarted_host_opens_nothing_even_if_the_ids_match() {
    let (mut net, [a, b], capture) = overheard();
    net.kill(a);
    net.restart(b, |site| site.messages(&keyed()));
    replay(&mut net, &capture);
    assert_eq!(of_kind(&net.capture(), kind::WELCOME).len(), 1);
    assert_eq!((net.receive(b), net[b].flows().count()), (None, 0));

    // With the same seed the host draws the same ids, so that only the keys differ.
    let mut twin = Network::new(1);
    let [a, b] = twin.sockets(&keyed());
    twin.kill(a);
    replay(&mut twin, &capture);
    assert!(twin[b].counters().drops.of(DropReason::NotAuthentic) > 0);
    assert_eq!((twin.receive(b), twin[b].flows().count()), (None, 0));
}

#[test]
fn a_hello_is_good_only_between_the_hosts_that_it_names() {
    let (mut net, [a, b], capture) = overheard();
    let ([c], hello) = (net.sockets(&keyed()), of_kind(&capture, kind::HELLO).remove(0));
    let diverted = Packet { to: c.addr(), ..hello.clone() };
    replay(&mut net, &[diverted, Packet { from: addr_of(9), ..hello }]);
    assert!(net.capture().is_empty());
    let misdirected =
        |node: Node<MessageEndpoint>| net[node].counters().drops.of(DropReason::Misdirected);
    assert_eq!([a, b, c].map(misdirected), [0, 1, 1]);
}

#[test]
fn forged_closes_end_nothing() {
    let (mut net, [a, b], capture) = overheard();
    let genuine = capture.iter().rfind(|sent| sent.to == b.addr()).unwrap();
    let last = Header::of(&genuine.bytes);
    let header = Header { number: last.number.wrapping_add(1), flags: 0, ..last };
    let falsely_sealed =
        [&Header { flags: flag::KEYED, ..header }.bytes(HEADER_LEN + 17), CLOSE, &[0; 16]].concat();
    for bytes in [header.frame(CLOSE), falsely_sealed] {
        replay(&mut net, &[Packet { bytes: bytes.into(), ..*genuine }]);
    }
    assert_eq!(net[b].counters().drops.of(DropReason::NotAuthentic), 2);
    net.deliver(a, b, 10);
    assert_eq!(net[a].counters().frames_resent, 0, "a forgery has used up a frame number");
}

#[test]
fn forged_refusals_do_not_end_a_session_even_while_its_peer_is_silent() {
    let (mut net, [a, b], _) = overheard();
    net.cut(b, a);
    let (bytes, ticket) = net.send(a, b.addr(), 10);
    net.run_for(MILLISECOND);
    let forged = refusal(&net.capture().remove(0), 1);
    replay(&mut net, &[forged.clone(), forged]);
    let sent = net.capture();
    assert!(!of_kind(&sent, kind::HELLO).is_empty(), "the claim is put to the test");
    assert!(of_kind(&sent, kind::WELCOME).is_empty(), "and the peer does not bear it out");
    net.heal();
    assert_eq!(net.settle(a, &ticket), Ok(()));
    assert_eq!((net.receive(b), net.receive(b)), (Some((bytes, a.addr())), None));
}

#[test]
fn forged_refusals_do_not_end_a_keyed_handshake() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&keyed());
    net.stop(b, MILLISECOND * 5);
    net.capture();
    let (_, ticket) = net.send(a, b.addr(), 10);
    net.run_for(MILLISECOND);
    let hello = net.capture().remove(0);
    replay(&mut net, &[1, 2, 3, 4, 5].map(|reason| refusal(&hello, reason)));
    assert_eq!(net[a].counters().frames_received, 5);
    assert_eq!(net.settle(a, &ticket), Ok(()));
}

#[test]
fn no_frame_draws_an_answer_more_than_one_byte_longer() {
    let (mut net, [a, _], capture) = overheard();
    net.kill(a);
    let mut answered = 0;
    for genuine in capture.iter().filter(|sent| sent.from == a.addr()).take(4) {
        let header = Header::of(&genuine.bytes);
        let variants = (1..=7).flat_map(|kind| {
            [(1, 0), (1, flag::KEYED), (2, 0)]
                .map(|(version, flags)| Header { kind, version, flags, ..header }.frame(&[]))
        });
        for bytes in [genuine.bytes.to_vec()].into_iter().chain(variants) {
            let len = bytes.len();
            replay(&mut net, &[Packet { bytes: bytes.into(), ..*genuine }]);
            let returned: usize = net.capture().iter().map(|sent| sent.bytes.len()).sum();
            assert!(returned <= len + 1, "{returned} bytes for {len}");
            answered += usize::from(returned > 0);
        }
    }
    assert!(answered > 0);
}

#[test]
fn a_flood_from_strangers_leaves_no_state_and_others_are_served() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&keyed());
    let (_, ticket) = net.send(a, b.addr(), 100_000);
    for stranger in 100..5_100 {
        let body = payload(&mut net.rng, 99);
        let header = Header::new([kind::HELLO, kind::SESSION][stranger % 2], net.rng.u32(1..));
        let bytes = Header { flags: flag::KEYED, ..header }.frame(&body).into();
        net.inject(Packet { from: addr_of(stranger), to: b.addr(), bytes });
        net.run_for(Nanos::from_micros(1));
    }
    assert_eq!(net[a].outcome(&ticket), rcp_core::Outcome::Acknowledged);
    assert!(net.receive(b).is_some());
    net.run_for(Nanos::from_secs(3));
    assert_eq!(net[b].counters().drops.total(), 5_000);
    assert!(heap_of(net.kill(b)) < 16 << 10);
}

#[test]
fn a_flood_of_good_first_frames_is_kept_in_a_bounded_pool_and_others_are_served() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    let mut tickets = Vec::new();
    for caller in 100..30_100 {
        let id = net.rng.u32(1..);
        let hello =
            Header::new(kind::HELLO, id).frame(&frames::hello(id, 1, addr_of(caller), b.addr()));
        net.inject(Packet { from: addr_of(caller), to: b.addr(), bytes: hello.into() });
        net.run_for(Nanos::from_micros(1));
        tickets.extend((caller == 10_000).then(|| net.send(a, b.addr(), 1000).1));
    }
    assert_eq!(net[a].outcome(&tickets[0]), rcp_core::Outcome::Acknowledged);
    assert!(net.traffic(b).frames_sent > 29_000 && net[b].flows().count() == 1);
    assert!(heap_of(net.kill(b)) < 1 << 20);
}
