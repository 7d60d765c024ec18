//! Memory stays bounded, and other peers are served, whatever one peer or application does.

use std::io::IoSlice;
use std::iter;

use rcp_core::{
    Cause, Channel, DropReason, Hint, Machine, MessageEndpoint, Nanos, Outcome, SendMode,
};
use rcp_core::{Role, SendError, Settings};
use rcp_tests::sim::frames::{self, FIRST_CHUNK};
use rcp_tests::sim::{Cable, Impostor, Network, Node, Site, addr_of, keyed, open, payload};

use crate::heap_of;

const MIB: usize = 1 << 20;
const MILLISECOND: Nanos = Nanos::from_millis(1);
const SECOND: Nanos = Nanos::from_secs(1);

/// Sends messages of `len` bytes until the queue stays full, and returns how many went in.
fn fill(
    net: &mut Network,
    from: Node<MessageEndpoint>,
    to: Node<MessageEndpoint>,
    len: usize,
) -> usize {
    let mut count = 0;
    while net[from].has_room(to.addr(), Channel::DEFAULT) {
        while net[from].has_room(to.addr(), Channel::DEFAULT) {
            let message = payload(&mut net.rng, len).into();
            net[from].send(to.addr(), Channel::DEFAULT, &message, SendMode::Now).unwrap();
            count += 1;
            assert!(count * len < 40 * MIB, "nothing holds the sender back");
        }
        net.run_for(MILLISECOND * 20);
    }
    count
}

#[test]
fn a_receiver_that_never_reads_stops_its_sender_and_is_not_dead() {
    for len in [100, 2_000, 100_000, MIB] {
        let mut net = Network::new(1);
        let [sender, sleeper, other] = net.sockets(&open());
        let count = fill(&mut net, sender, sleeper, len);
        net.run_for(SECOND * 100);
        assert!(net.deliver(sender, other, len) < MILLISECOND * 2);
        let mut read = 0;
        net.run_until(MILLISECOND * 50, |net| {
            read += iter::from_fn(|| net.receive(sleeper)).count();
            read == count
        });

        fill(&mut net, sender, sleeper, len);
        net.run_for(SECOND * 3);
        let held = [sender, sleeper].map(|node| heap_of(net.kill(node)));
        assert!(held[0] < 8 * MIB && held[1] < 16 * MIB, "{held:?} with messages of {len}");
    }
}

#[test]
fn many_senders_to_a_receiver_that_never_reads_share_one_budget() {
    let mut net = Network::new(1);
    let [sleeper, late] = net.sockets(&open());
    for sender in net.sockets::<30>(&open()) {
        fill(&mut net, sender, sleeper, 16_000);
    }
    let (_, ticket) = net.send(late, sleeper.addr(), 16_000);
    assert_eq!(net.settle(late, &ticket), Ok(()));
    let held = heap_of(net.kill(sleeper));
    assert!((60 * MIB..70 * MIB).contains(&held), "{held}");
}

#[test]
fn an_unread_stream_holds_up_no_other() {
    let mut net = Network::new(1);
    let [listener, one, other] = [Role::Listener, Role::Connector, Role::Connector]
        .map(|role| net.add(Cable::default(), |site| site.streams(role, &open())));
    let bytes = payload(&mut net.rng, 100_000);
    let written = [one, other].map(|client| {
        let (id, mut written) = (net.connect(client, listener), 0);
        while let Ok((len, _)) = net[client].write(id, &[IoSlice::new(&bytes)], SendMode::Now) {
            written += len;
            assert!(written < 9 * MIB, "nothing holds the writer back");
            net.run_for(MILLISECOND);
        }
        written
    });
    assert!(written[1] > 7 * MIB, "{written:?}");
}

#[test]
fn peers_that_announce_huge_messages_and_send_nothing_lose_their_room() {
    let mut net = Network::new(1);
    let [honest, victim] = net.sockets(&open());
    for index in 100..103 {
        let mut impostor = Impostor::connect(&mut net, addr_of(index), victim.addr());
        (0..100).for_each(|channel| {
            impostor.send(&mut net, &frames::request_to_send(channel, FIRST_CHUNK, 64 << 20));
        });
    }
    assert!(net.deliver(honest, victim, 1000) < MILLISECOND);
    let waited = net.deliver(honest, victim, MIB);
    assert!((MILLISECOND * 200..SECOND).contains(&waited), "{waited:?}");
    // Room that is reserved and never written to is address space, not memory.
    assert!(heap_of(net.kill(victim)) < 400 * MIB);
}

#[test]
fn one_peer_cannot_fill_the_rendezvous_queue() {
    let mut net = Network::new(1);
    let [honest, victim] = net.sockets(&open());
    let mut impostor = Impostor::connect(&mut net, addr_of(100), victim.addr());
    for step in 0..5_000 {
        let chunk = FIRST_CHUNK.wrapping_add(step / 2);
        impostor.send(&mut net, &frames::request_to_send(step as u8 % 2, chunk, 64 << 20));
    }
    assert!(net[victim].counters().drops.of(DropReason::NoRoom) > 0);
    assert!(net.deliver(honest, victim, MIB) < MILLISECOND * 2);
}

#[test]
fn a_peer_that_takes_more_than_it_was_given_is_cut_off() {
    let next = FIRST_CHUNK + 1;
    for records in [
        vec![
            frames::fragment(0, FIRST_CHUNK, 20_000, b"x"),
            frames::fragment(0, next, 20_000, b"x"),
        ],
        vec![frames::fragment(0, FIRST_CHUNK.wrapping_add(4096), 1, b"x")],
        vec![frames::request_to_send(0, FIRST_CHUNK, (64 << 20) + 1)],
        vec![frames::request_to_send(0, FIRST_CHUNK, 1)],
    ] {
        let mut net = Network::new(1);
        let [honest, victim] = net.sockets(&open());
        let mut impostor = Impostor::connect(&mut net, addr_of(100), victim.addr());
        records.iter().for_each(|record| impostor.send(&mut net, record));
        net.run_for(SECOND);
        assert_eq!(net[victim].counters().drops.of(DropReason::Violation), 1);
        assert_eq!(net[victim].flows().count(), 0);
        net.deliver(honest, victim, 10);
    }
}

#[test]
fn a_full_endpoint_turns_new_peers_away_but_not_one_that_has_restarted() {
    let mut net = Network::new(1);
    let full = net.socket(Cable::default(), &Settings { max_peers: 2, ..keyed() });
    let [a, b, c] = net.sockets(&keyed());
    net.deliver(a, full, 10);
    net.deliver(b, full, 10);
    let refused = net[full].send(c.addr(), Channel::DEFAULT, &b"hi".into(), SendMode::Now);
    assert_eq!(refused, Err(SendError::TooManyPeers { limit: 2 }));
    let (_, ticket) = net.send(c, full.addr(), 10);
    assert_eq!(net.settle(c, &ticket).unwrap_err().cause, Cause::Unreachable(Some(Hint::Busy)));

    net.restart(a, |site| site.messages(&keyed()));
    net.deliver(a, full, 10);
    let (_, ticket) = net.send(c, full.addr(), 10);
    net.run_for(SECOND);
    assert_eq!(net[c].outcome(&ticket), Outcome::Pending);
    net[b].close();
    assert_eq!(net.settle(c, &ticket), Ok(()));
    assert!(net[b].is_finished());
}

#[test]
fn clients_past_the_backlog_wait_until_one_is_accepted() {
    let mut net = Network::new(1);
    let listener = net.add(Cable::default(), |site| site.streams(Role::Listener, &open()));
    let calls = Vec::from_iter((0..1030).map(|_| {
        let client = net.add(Cable::default(), |site| site.streams(Role::Connector, &open()));
        (client, net.connect(client, listener))
    }));
    let open_after_a_while = |net: &mut Network| {
        net.run_for(MILLISECOND * 300);
        calls.iter().filter(|(client, id)| net[*client].is_open(*id) == Ok(true)).count()
    };
    assert_eq!(open_after_a_while(&mut net), 1024);
    (0..6).for_each(|_| assert!(net[listener].accept().is_some()));
    assert_eq!(open_after_a_while(&mut net), 1030);
}

#[test]
fn an_idle_peer_costs_well_under_four_kibibytes() {
    const PEERS: usize = 10_000;
    let mut net = Network::new(1);
    let [hub] = net.sockets(&open());
    for index in 0..PEERS {
        let [peer] = net.sockets(&open());
        net.deliver(peer, hub, 3_000);
        net.deliver(hub, peer, if index % 16 == 0 { MIB } else { 3_000 });
    }
    net.run_for(SECOND * 3);
    assert_eq!(net[hub].flows().count(), PEERS);
    let each = heap_of(net.kill(hub)) / PEERS;
    assert!(each <= 2_800, "{each} bytes");
}

/// What the two ends of a lossy session hold, some seconds after `talk` has used it.
fn held_when_idle<M: Machine + 'static>(
    make: [fn(Site) -> M; 2],
    flows: fn(&M) -> usize,
    talk: impl FnOnce(&mut Network, [Node<M>; 2]),
) -> [usize; 2] {
    let (mut net, cable) = (Network::new(1), Cable::default().with_loss(0.02));
    let nodes = make.map(|make| net.add(cable, make));
    talk(&mut net, nodes);
    net.run_for(SECOND * 5);
    nodes.map(|node| {
        assert_eq!(flows(&net[node]), 1, "the session has ended");
        heap_of(net.kill(node))
    })
}

#[track_caller]
fn assert_no_more_than(after_burst: [usize; 2], after_trickle: [usize; 2]) {
    let is_as_small = |end: usize| after_burst[end] <= after_trickle[end] + 512;
    assert!(is_as_small(0) && is_as_small(1), "{after_burst:?} against {after_trickle:?}");
}

#[test]
fn an_idle_peer_gives_back_what_a_burst_of_messages_took() {
    let held_after = |count| {
        let make: fn(Site) -> _ = |site| site.messages(&open());
        held_when_idle(
            [make; 2],
            |endpoint| endpoint.flows().count(),
            |net, [a, b]| {
                let tickets = Vec::from_iter((0..count).map(|_| net.send(a, b.addr(), 3_000).1));
                net.settle(a, &tickets[count - 1]).unwrap();
                assert_eq!(iter::from_fn(|| net.receive(b)).count(), count);
                assert!(count == 1 || net.tally.lost > 0);
            },
        )
    };
    assert_no_more_than(held_after(1000), held_after(1));
}

#[test]
fn an_idle_stream_gives_back_what_a_burst_took() {
    let held_after = |len| {
        let make: [fn(Site) -> _; 2] = [
            |site| site.streams(Role::Connector, &open()),
            |site| site.streams(Role::Listener, &open()),
        ];
        held_when_idle(
            make,
            |endpoint| endpoint.flows().count(),
            |net, [client, listener]| {
                let id = net.connect(client, listener);
                for piece in payload(&mut net.rng, len).chunks(3_000) {
                    net[client].write(id, &[IoSlice::new(piece)], SendMode::Now).unwrap();
                }
                net[client].finish(id);
                net.run_until(SECOND, |net| net[client].is_settled(id));
                let id = net[listener].accept().unwrap();
                let mut buffer = vec![0; len];
                let reads = iter::repeat_with(|| net[listener].read(id, &mut buffer[..]).0);
                assert_eq!(reads.take_while(|read| *read > 0).sum::<usize>(), len);
            },
        )
    };
    assert_no_more_than(held_after(3 * MIB), held_after(3_000));
}
