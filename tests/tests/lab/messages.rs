//! What a message socket promises.

use std::io::IoSlice;
use std::thread;

use bytes::Bytes;
use rcp_sys::lab::{Ip, Lab};
use rcp_sys::{Cause, Channel, Error, Outcome, Wait};

use crate::bed::{Bed, PORT, Setup};
use crate::peers;
use crate::support::*;

on_every_link! {
    every_length_up_to_the_limit_arrives_exactly,
    a_message_over_either_limit_is_refused,
    a_short_buffer_leaves_the_message_queued,
    every_way_to_send_meets_every_way_to_receive,
    channels_keep_their_order_and_unordered_messages_come_once,
    a_blocked_channel_does_not_hold_up_another,
    threads_share_a_socket,
    every_way_of_waiting_works,
    a_failure_names_its_peer_and_spares_the_others,
    a_peer_that_never_reads_costs_bounded_memory_and_blocks_nobody,
}

fn every_length_up_to_the_limit_arrives_exactly(bed: &Bed) {
    const LIMIT: usize = 3 * MIB;
    let [near, far] =
        [&bed.near, &bed.far].map(|node| node.socket_with(0, |c| c.max_message(LIMIT)));
    let around_a_frame = (0..130).chain(1390..1510);
    let around_powers = (10..22).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let lengths: Vec<_> = around_a_frame.chain(around_powers).chain([LIMIT]).collect();
    transfer(&near, &far, &lengths);

    let (sent, received) = (near.counters(), far.counters());
    let totals = (lengths.len() as u64, lengths.iter().sum::<usize>() as u64);
    assert_eq!((sent.messages_sent, sent.bytes_sent), totals);
    assert_eq!((received.messages_received, received.bytes_received), totals);
    assert!(sent.frames_sent >= received.frames_received && received.frames_received > 0);
    let peers: Vec<_> = near.peers().iter().map(|peer| (peer.addr, peer.queued_bytes)).collect();
    assert_eq!(peers, [(far.local_addr().unwrap(), 0)]);
}

#[test]
fn the_default_limit_is_64_mib_and_can_be_raised_to_a_gibibyte() {
    Setup::PACKET_OPEN.test(|bed| {
        let (near, far, to) = bed.sockets();
        let (len, limit) = (64 * MIB + 1, 64 * MIB);
        assert_eq!(
            failure::<Error>(near.send_to(&vec![0; len], to)),
            Error::TooLong { len, limit }
        );
        transfer(&near, &far, &[limit]);
        let raised =
            [&bed.near, &bed.far].map(|node| node.socket_with(0, |c| c.max_message(1 << 30)));
        transfer(&raised[0], &raised[1], &[len]);
    });
}

#[test]
fn the_udp_link_crosses_a_router_by_both_ip_versions() {
    Setup::UDP.test_on(&[|_| Lab::router(3).ip(Ip::Both)], |bed| {
        let (_echo, near) = (bed.far.start(PORT, peers::echo), bed.near.socket(0));
        for host in [bed.far.host.ipv4().to_string(), format!("[{}]", bed.far.host.ipv6())] {
            let (to, message) = (format!("{host}:{PORT}"), payload(1, MIB));
            near.send_to(&message, &to).unwrap();
            assert_eq!(assert_receives(&near, &message).to_string(), to);
        }
    });
}

fn a_message_over_either_limit_is_refused(bed: &Bed) {
    let near = bed.near.socket_with(0, |config| config.max_message(MIB));
    let far = bed.far.socket_with(PORT, |config| config.max_message(64 * KIB));
    let to = bed.far.addr(PORT);
    let send = |len| near.send_to_sync(&vec![0; len], to);

    assert_eq!(failure::<Error>(send(MIB + 1)), Error::TooLong { len: MIB + 1, limit: MIB });
    assert_eq!(near.counters().frames_sent, 0);
    // Only the handshake tells the peer's limit.
    assert_eq!(lost_peer(send(MIB)), (to, Cause::TooLong { limit: 64 * KIB }));
    transfer(&near, &far, &[64 * KIB]);
    assert_eq!(failure::<Error>(send(MIB)), Error::TooLong { len: MIB, limit: 64 * KIB });
}

fn a_short_buffer_leaves_the_message_queued(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    for needed in [1, 100, 300 * KIB] {
        let (message, mut buffer, given) = (payload(1, needed), vec![0; needed], needed - 1);
        near.send_to(&message, to).unwrap();
        let error: Error = failure(far.recv_from(&mut buffer[..given]));
        assert_eq!(error, Error::BufferTooShort { needed, given });
        assert_eq!(far.recv_from(&mut buffer).unwrap(), (needed, near.local_addr().unwrap()));
        assert_same(&buffer, &message);
    }
}

fn every_way_to_send_meets_every_way_to_receive(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    for len in [10, 5 * KIB, 300 * KIB] {
        let [whole, shared, gathered] = [1, 2, 3].map(|seed| payload(seed, len));
        let parts = [&gathered[..3], &[], &gathered[3..]].map(IoSlice::new);
        assert_eq!(near.send_to_sync(&whole, to).unwrap(), len);
        near.send(Bytes::from(shared.clone()), to, Channel::DEFAULT).unwrap();
        let ticket = near.send(&parts, to, Channel::DEFAULT).unwrap();

        let mut buffer = vec![0; len + 1];
        let (received, _) = far.recv_from(&mut buffer).unwrap();
        assert_same(&buffer[..received], &whole);
        assert_receives(&far, &shared);
        far.recv_with(|view, from, _| far.send_to(view, from)).unwrap().unwrap();
        assert_eq!(assert_receives(&near, &gathered), to);
        near.wait(&ticket).unwrap();
        assert_eq!(near.outcome(&ticket), Outcome::Acknowledged);
    }
}

pub fn channels_keep_their_order_and_unordered_messages_come_once(bed: &Bed) {
    const CHANNELS: [Channel; 4] =
        [Channel::DEFAULT, Channel::ordered(1), Channel::ordered(255), Channel::UNORDERED];
    let (near, far, to) = bed.sockets();
    let mut rng = fastrand::Rng::with_seed(1);
    let sent: Vec<_> = (0..400)
        .map(|seed| (CHANNELS[rng.usize(..4)], payload(seed, 8 << rng.usize(..14))))
        .collect();
    let mut received = thread::scope(|scope| {
        scope.spawn(|| {
            sent.iter().for_each(|(on, message)| _ = near.send(message, to, *on).unwrap())
        });
        let receive = |_| far.recv_with(|message, _, channel| (channel, message.to_vec())).unwrap();
        sent.iter().map(receive).collect::<Vec<_>>()
    });
    near.flush().unwrap();
    assert_receives_nothing(&far);

    let mut sent = sent;
    for list in [&mut sent, &mut received] {
        list.sort_by_cached_key(|(on, message)| {
            (*on, (*on == Channel::UNORDERED).then(|| message.clone()))
        });
    }
    assert!(sent == received);
}

fn a_blocked_channel_does_not_hold_up_another(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    let long = Bytes::from(payload(1, 5 * MIB));
    near.wait(&near.send(long.clone(), to, Channel::ordered(1)).unwrap()).unwrap();
    // The receiver has not read the first, so it has no room for the second.
    let blocked = near.send(long.clone(), to, Channel::ordered(1)).unwrap();
    near.send_to_sync(b"overtaking", to).unwrap();
    assert_eq!(near.outcome(&blocked), Outcome::Pending);

    let mut lengths = [(); 3].map(|()| far.recv_bytes().unwrap().0.len());
    lengths.sort();
    assert_eq!(lengths, [10, long.len(), long.len()]);
    near.wait(&blocked).unwrap();
}

fn threads_share_a_socket(bed: &Bed) {
    let (_echo, near) = (bed.far.start(PORT, peers::echo), bed.near.socket(0));
    let (to, message) =
        (bed.far.addr(PORT), |seed: u64| payload(seed, 8 + seed as usize * 7 % 5000));
    let mut received: Vec<Bytes> = thread::scope(|scope| {
        let receivers = [0, 1, 2, 3].map(|thread| {
            let clone = near.try_clone().unwrap();
            let seeds = thread * 250..(thread + 1) * 250;
            scope.spawn(move || {
                seeds.for_each(|seed| _ = clone.send_to(&message(seed), to).unwrap())
            });
            scope.spawn(|| (0..250).map(|_| near.recv_bytes().unwrap().0).collect::<Vec<_>>())
        });
        receivers.into_iter().flat_map(|receiver| receiver.join().unwrap()).collect()
    });
    let mut sent: Vec<_> = (0..1000).map(message).collect();
    sent.sort();
    received.sort();
    assert!(received == sent);
}

fn every_way_of_waiting_works(bed: &Bed) {
    let _echo = bed.far.start(PORT, peers::echo);
    // The driver of an earlier socket would lend its background thread, so that mode is first.
    for background in [false, true] {
        for wait in [Wait::Adaptive, Wait::Sleep, Wait::Spin] {
            let near = bed.near.socket_with(0, |config| config.wait(wait).background(background));
            (0..10).for_each(|_| assert_echoes(&near, bed.far.addr(PORT)));
            near.close().unwrap();
        }
    }
}

fn a_failure_names_its_peer_and_spares_the_others(bed: &Bed) {
    let bed = bed.impatient();
    let (_echo, near) = (bed.third.start(PORT + 1, peers::echo), bed.near.socket(0));
    let (living, absent) = (bed.third.addr(PORT + 1), bed.far.addr(PORT));

    let ticket = near.send(b"to nobody", absent, Channel::DEFAULT).unwrap();
    assert_eq!(near.outcome(&ticket), Outcome::Pending);
    eventually(|| {
        assert_echoes(&near, living);
        near.outcome(&ticket) == Outcome::NotDelivered
    });
    assert_echoes(&near, living);

    // Until the application has seen the error, nothing may follow the lost message.
    let far = bed.far.socket(PORT);
    let error: Error = failure(near.send_to(b"after a gap", absent));
    assert!(matches!(error, Error::Peer { cause: Cause::Unreachable(None), in_doubt: false, .. }));
    assert_mentions(&error, &[&absent.to_string(), "bound to that port", "RCP_INTERFACE"]);
    transfer(&near, &far, &[100]);
}

fn a_peer_that_never_reads_costs_bounded_memory_and_blocks_nobody(bed: &Bed) {
    let (deaf, _echo) = (bed.far.start(PORT, peers::deaf), bed.third.start(PORT + 1, peers::echo));
    let (near, idle_bytes) = (bed.near.socket(0), deaf.resident_bytes().unwrap());
    near.set_write_timeout(Some(4 * MOMENT)).unwrap();
    near.set_linger(Some(MOMENT)).unwrap();
    for (channel, len) in [(1, 500 * KIB), (2, 2 * KIB)] {
        let send = || near.send(vec![1; len], bed.far.addr(PORT), Channel::ordered(channel));
        let refusal = (0..64 * MIB / len).find_map(|_| send().err());
        assert_eq!(
            Error::of(&refusal.expect("the sender was never held back")),
            Some(&Error::Timeout)
        );
    }
    assert!(deaf.resident_bytes().unwrap() - idle_bytes < 32 * MIB as u64);
    assert_echoes(&near, bed.third.addr(PORT + 1));
    assert_eq!(lost_peer(near.close()), (bed.far.addr(PORT), Cause::Abandoned));
}
