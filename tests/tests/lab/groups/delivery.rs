//! What a group promises its members.

use std::io::IoSlice;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, poll};
use rcp_sys::lab::Direction::ToHost;
use rcp_sys::lab::Lab;
use rcp_sys::{Cause, Error, Hint, Key};

use super::*;
use crate::bed::Setup;

on_every_interface! {
    every_member_gets_every_length,
    gathered_and_unordered_messages_come_once,
    a_receiver_times_out_keeps_what_does_not_fit_and_can_be_polled,
    broadcast_reaches_every_listener_of_its_port,
    two_groups_do_not_mix,
    several_senders_each_keep_their_order,
}

fn every_member_gets_every_length(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    let lengths: Vec<_> = (0..40).chain(1380..1510).chain(mixed_lengths(MIB)).collect();
    fan_out(&sender, &members, &lengths);
    fan_out(&sender, &members, &[5 * MIB]);
    assert!(matches!(failure(sender.send(vec![0; 64 * MIB + 1])), Error::TooLong { .. }));
}

fn gathered_and_unordered_messages_come_once(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    let messages: Vec<_> = (0..60).map(|seed| payload(seed, 8 << (seed % 13))).collect();
    for message in &messages {
        sender.send_unordered(&[&message[..3], &message[3..]].map(IoSlice::new)).unwrap();
    }
    for member in &members {
        let receive = |_| member.recv_with(|view, origin| (origin.index, view.to_vec())).unwrap();
        let mut received: Vec<_> = messages.iter().map(receive).collect();
        received.sort();
        assert!(received.into_iter().eq((0..).zip(messages.clone())));
        assert_hears_nothing(member);
    }
}

fn a_receiver_times_out_keeps_what_does_not_fit_and_can_be_polled(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    let is_readable_within = |millis: u16| {
        let descriptor = members[0].descriptor().unwrap();
        poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], millis).unwrap() == 1
    };
    members[0].set_read_timeout(Some(MOMENT)).unwrap();
    assert_eq!(failure::<Error>(members[0].recv(&mut [0])), Error::Timeout);
    assert!(!is_readable_within(0));

    sender.send(b"tick").unwrap();
    assert!(is_readable_within(PATIENCE.as_millis() as u16));
    let too_short = Error::BufferTooShort { needed: 4, given: 3 };
    assert_eq!(failure::<Error>(members[0].recv(&mut [0; 3])), too_short);
    assert_eq!(members[0].recv(&mut [0; 4]).unwrap(), 4);
    assert!(!is_readable_within(0));

    thread::scope(|scope| {
        assert_eq!(members[1].recv(&mut [0; 4]).unwrap(), 4);
        scope.spawn(|| assert_eq!(failure::<Error>(members[1].recv_bytes()), Error::Closed));
        thread::sleep(MOMENT);
        members[1].close().unwrap();
    });
}

fn broadcast_reaches_every_listener_of_its_port(bed: &Bed) {
    let members = [&bed.far, &bed.far, &bed.third].map(|node| node.member(Group::broadcast(9)));
    let other_port = bed.third.member(Group::broadcast(10));
    let sender = bed.near.sender(Group::broadcast(9), Slow::Wait);
    sender.wait_for_count(3, PATIENCE).unwrap();
    fan_out(&sender, &members, &mixed_lengths(MIB));
    assert_hears_nothing(&other_port);
}

fn two_groups_do_not_mix(bed: &Bed) {
    // Broadcast groups share one MAC, as named ones do only by chance.
    for groups in [["red".into(), "blue".into()], [1, 2].map(Group::broadcast)] {
        thread::scope(|scope| {
            for (group, len) in groups.into_iter().zip([3000, 5000]) {
                let members = [&bed.far, &bed.third].map(|node| node.member(group.clone()));
                let sender = bed.near.sender(group, Slow::Wait);
                sender.wait_for_count(2, PATIENCE).unwrap();
                scope.spawn(move || fan_out(&sender, &members, &[len; 200]));
            }
        });
    }
}

fn several_senders_each_keep_their_order(bed: &Bed) {
    let member = bed.far.member(GROUP);
    let senders = [&bed.near, &bed.third].map(|node| node.sender(GROUP, Slow::Wait));
    thread::scope(|scope| {
        for (sender, len) in senders.iter().zip([3000, 5000]) {
            sender.wait_for_count(1, PATIENCE).unwrap();
            scope.spawn(move || send_all(sender, &[len; 200]));
        }
        let mut next = [0, 0];
        for _ in 0..400 {
            let (message, origin) = member.recv_bytes().unwrap();
            let from =
                senders.iter().position(|it| it.local_addr().unwrap() == origin.sender).unwrap();
            assert_eq!(origin.index, next[from]);
            assert_same(&message, &payload(origin.index, [3000, 5000][from]));
            next[from] += 1;
        }
    });
    assert_eq!(member.senders().len(), 2);
}

#[test]
fn members_on_the_senders_host_and_on_others_get_the_same() {
    Setup::PACKET.test(|bed| {
        let (sender, mut members) = bed.group(Slow::Wait);
        members.push(bed.near.member(GROUP));
        sender.wait_for(&["h0", "h1", "h2"], PATIENCE).unwrap();
        fan_out(&sender, &members, &mixed_lengths(2 * MIB));
    });
}

#[test]
fn a_hundred_lossy_receivers_cost_only_a_few_copies() {
    Setup::PACKET.test_on(&[|_| Lab::switch(101)], |bed| {
        let (sender, members) = bed.group(Slow::Wait);
        bed.nodes[1..].iter().for_each(|node| node.host.set_loss(ToHost, 0.02).unwrap());
        let before = bed.near.host.traffic().unwrap().bytes_sent;
        fan_out(&sender, &members, &[64 * KIB; 16]);
        let sent = bed.near.host.traffic().unwrap().bytes_sent - before;
        assert!(bed.nodes[1..].iter().all(|node| node.host.dropped_frames().unwrap() > 0));
        // With a hundred threads on few cores, some may fall behind and get a copy of their own.
        assert!(sent < 10 * MIB as u64, "{sent} bytes");
        // Each link takes tens of milliseconds to close.
        thread::scope(|scope| {
            members.into_iter().for_each(|member| _ = scope.spawn(|| drop(member)))
        });
    });
}

#[test]
fn the_rate_cap_holds() {
    Setup::PACKET.test(|bed| {
        let (sender, members) = bed.group(Slow::Wait);
        sender.set_max_rate(Some(8 * 4 * MIB as u64)).unwrap();
        let start = Instant::now();
        fan_out(&sender, &members, &[MIB]);
        assert!(start.elapsed() >= 4 * MOMENT, "{:?}", start.elapsed());
    });
}

#[test]
fn a_host_without_the_key_is_not_admitted_and_reads_nothing() {
    Setup::PACKET.test_on(&[|plan| plan.relays([2])], |bed| {
        let outsiders = [None, Some(Key::generate())].map(|key| bed.third.with_key(key).member(GROUP));
        let (member, sender) = (bed.far.member(GROUP), bed.near.sender(GROUP, Slow::Wait));
        sender.wait_for(&["h1"], PATIENCE).unwrap();
        for (outsider, hint) in outsiders.iter().zip([Hint::NeedsKey, Hint::OtherKey]) {
            let expected = Cause::Unreachable(Some(hint));
            eventually(|| matches!(outsider.mismatch(), Some(Error::Peer { cause, .. }) if cause == expected));
        }

        let secret = payload(1, 16);
        bed.third.host.relay().start_capture();
        sender.send(secret.repeat(5000)).unwrap();
        assert_same(&member.recv_bytes().unwrap().0, &secret.repeat(5000));
        eventually(|| bed.third.host.relay().counts(ToHost).frames > 50);
        let flooded = bed.third.host.relay().take_capture(ToHost).concat();
        assert!(flooded.len() > 30_000 && !flooded.windows(8).any(|window| window == &secret[..8]));
        assert_eq!(sender.members().len(), 1);
        outsiders.iter().for_each(assert_hears_nothing);
    });
}

#[test]
fn replayed_group_frames_deliver_nothing() {
    Setup::PACKET.test_on(&[|plan| plan.relays([1])], |bed| {
        let relay = bed.far.host.relay();
        relay.start_capture();
        let (sender, members) = bed.group(Slow::Wait);
        fan_out(&sender, &members, &[10, 1000, 30_000]);
        let capture = relay.take_capture(ToHost);
        let newcomer = bed.far.member(GROUP);
        sender.wait_for_count(3, PATIENCE).unwrap();

        let heard = newcomer.counters().frames_received;
        capture.iter().for_each(|frame| relay.inject(ToHost, frame).unwrap());
        eventually(|| newcomer.counters().frames_received >= heard + 20);
        assert_hears_nothing(&newcomer);
        fan_out(&sender, &members, &[100]);
        assert_hears(&newcomer, 3, &[100]);
    });
}
