//! Transfers complete, with exact lengths, over links that lose, damage and differ.

use std::time::Duration;

use rcp_sys::RcpSocket;
use rcp_sys::lab::Direction::{FromHost, ToHost};
use rcp_sys::lab::{Direction, Faults, Rate};

use crate::bed::Bed;
use crate::support::*;
use crate::{messages, streams};

between_hosts! {
    messages_and_streams_survive_every_fault_at_once: |plan| plan.relays([1]),
    only_what_was_lost_is_sent_again,
    padding_is_not_payload: |plan| plan.relays([1]),
    jumbo_frames_are_used_where_the_whole_path_has_them: |plan| plan.mtu(9000).wire(),
    a_jumbo_host_and_a_plain_one_agree: |plan| plan.mtu(9000).wire(),
    a_narrow_port_between_jumbo_hosts_is_found: |plan| plan.mtu(9000).wire(),
    an_mtu_that_is_lowered_midway_is_followed: |plan| plan.mtu(9000).wire(),
    a_tiny_transmit_queue_only_slows_the_sender,
}

/// Every fault of a relay, each rare enough for a transfer to be quick.
pub fn every_fault(seed: u64) -> Faults {
    Faults {
        seed,
        loss: 0.05,
        burst: 0.005,
        burst_frames: 8,
        duplication: 0.03,
        reordering: 0.03,
        damage: 0.03,
        delay: Duration::from_micros(100),
        padding: true,
    }
}

fn frame_size(socket: &RcpSocket) -> usize {
    socket.peers()[0].frame_size
}

fn messages_and_streams_survive_every_fault_at_once(bed: &Bed) {
    let relay = bed.far.host.relay();
    relay.set_faults(ToHost, every_fault(1));
    relay.set_faults(FromHost, every_fault(2));
    messages::channels_keep_their_order_and_unordered_messages_come_once(bed);
    streams::bytes_flow_both_ways_at_once(bed);
    for counts in Direction::BOTH.map(|direction| relay.counts(direction)) {
        let faults =
            [counts.lost, counts.bursts, counts.duplicated, counts.reordered, counts.damaged];
        assert!(!faults.contains(&0), "{counts:?}");
    }
}

fn only_what_was_lost_is_sent_again(bed: &Bed) {
    let (near, far, _) = bed.sockets();
    bed.far.host.set_loss(ToHost, 0.05).unwrap();
    transfer(&near, &far, &mixed_lengths(8 * MIB));
    let counters = near.counters();
    assert!(bed.far.host.dropped_frames().unwrap() > 0 && counters.frames_resent > 0);
    // Going back to the first gap would send most frames again.
    assert!(counters.frames_resent < counters.frames_sent / 3, "{counters:?}");
}

fn padding_is_not_payload(bed: &Bed) {
    let relay = bed.far.host.relay();
    for direction in Direction::BOTH {
        // A keyed frame, or one over UDP, is never so short that a NIC would pad it.
        relay.set_filter(direction, |frame| {
            frame.resize(frame.len().max(200), 0xAA);
            true
        });
    }
    let (near, far, _) = bed.sockets();
    near.set_nodelay(true).unwrap();
    transfer(&near, &far, &Vec::from_iter(0..100));
    let traffic = bed.far.host.traffic().unwrap();
    assert!(traffic.bytes_received >= 200 * traffic.frames_received, "{traffic:?}");
    assert_eq!(far.counters().drops.of(rcp_sys::DropReason::Malformed), 0);
}

fn jumbo_frames_are_used_where_the_whole_path_has_them(bed: &Bed) {
    let (near, far, _) = bed.sockets();
    eventually(|| {
        transfer(&near, &far, &mixed_lengths(MIB));
        frame_size(&near) > 8900
    });
    transfer(&near, &far, &mixed_lengths(MIB));
}

fn a_jumbo_host_and_a_plain_one_agree(bed: &Bed) {
    bed.far.host.set_mtu(1500).unwrap();
    bed.far.host.set_port_mtu(1500).unwrap();
    assert_plain_frames_do(bed);
}

fn a_narrow_port_between_jumbo_hosts_is_found(bed: &Bed) {
    bed.far.host.set_port_mtu(1500).unwrap();
    assert_plain_frames_do(bed);
}

fn assert_plain_frames_do(bed: &Bed) {
    let (near, far, _) = bed.sockets();
    transfer(&near, &far, &mixed_lengths(2 * MIB));
    transfer(&far, &near, &mixed_lengths(2 * MIB));
    assert!(frame_size(&near) <= 1504 && frame_size(&far) <= 1504);
}

fn an_mtu_that_is_lowered_midway_is_followed(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    eventually(|| {
        transfer(&near, &far, &[MIB]);
        frame_size(&near) > 8900
    });
    // The sender is told of the first change by its kernel, and of the others by nobody.
    let changes: [(&dyn Fn(u32) -> _, u32); 3] = [
        (&|mtu| bed.near.host.set_mtu(mtu), 4000),
        (&|mtu| bed.far.host.set_port_mtu(mtu), 1500),
        (&|mtu| bed.far.host.set_mtu(mtu), 1280),
    ];
    for (lower, mtu) in changes {
        let message = payload(mtu.into(), 2 * MIB);
        // The cut keeps the message in flight, in frames that will be too long.
        bed.far.host.set_loss(ToHost, 1.0).unwrap();
        let dropped = bed.far.host.dropped_frames().unwrap();
        near.send_to(&message, to).unwrap();
        eventually(|| bed.far.host.dropped_frames().unwrap() > dropped);
        lower(mtu).unwrap();
        bed.far.host.set_loss(ToHost, 0.0).unwrap();
        assert_receives(&far, &message);
        assert!(frame_size(&near) <= mtu as usize + 4, "{} at {mtu}", frame_size(&near));
    }
}

fn a_tiny_transmit_queue_only_slows_the_sender(bed: &Bed) {
    let rate = Rate { bits_per_second: 100_000_000, queue_bytes: 4000 };
    bed.near.host.limit_transmit_queue(rate).unwrap();
    // The xdp link passes the host's queue by, and meets this one.
    bed.near.host.limit(FromHost, rate).unwrap();
    let (near, far, _) = bed.sockets();
    transfer(&near, &far, &mixed_lengths(MIB));
    assert!(bed.near.host.dropped_frames().unwrap() > 0);
    let given_up = near.link().counters.send_failures;
    assert!(given_up < 10, "{given_up} frames were given up, and not offered again");
}
