//! Groups over links that lose, filter and differ.

use rcp_sys::lab::Direction::{FromHost, ToHost};
use rcp_sys::lab::{Ip, Lab, Rate};

use super::*;
use crate::bed::Setup;
use crate::cables::every_fault;

between_hosts! {
    a_group_survives_every_fault_at_once: |plan| plan.relays([0, 1]),
    heavy_loss_at_one_member_is_repaired_and_shown,
    members_program_the_multicast_filter: |plan| plan.macvlan(),
    a_member_behind_a_multicast_filter_is_served_by_unicast,
    the_smallest_member_sets_the_frame_size: |plan| plan.mtu(9000).wire(),
    a_narrow_port_and_a_lowered_mtu_lose_nothing: |plan| plan.mtu(9000).wire(),
    a_tiny_queue_and_a_link_flap_lose_nothing,
}

fn a_group_survives_every_fault_at_once(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    let lanes = [(&bed.near, ToHost), (&bed.far, ToHost), (&bed.far, FromHost)];
    for (seed, (node, direction)) in (1..).zip(lanes) {
        node.host.relay().set_faults(direction, every_fault(seed));
    }
    fan_out(&sender, &members, &mixed_lengths(3 * MIB));
    let counts = bed.far.host.relay().counts(ToHost);
    assert!(![counts.lost, counts.duplicated, counts.reordered, counts.damaged].contains(&0));
}

fn heavy_loss_at_one_member_is_repaired_and_shown(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    bed.third.host.set_loss(ToHost, 0.1).unwrap();
    // The share is of the last few hundred frames, which UDP's offload makes a handful of packets.
    // So they may all have arrived.
    let is_shown = (0..20).any(|_| {
        fan_out(&sender, &members, &mixed_lengths(3 * MIB));
        let lossiest =
            sender.members().into_iter().max_by(|a, b| a.loss.total_cmp(&b.loss)).unwrap();
        lossiest.name == "h2" && lossiest.loss > 0.02
    });
    assert!(is_shown, "{:?}", sender.members());
    assert!(bed.third.host.dropped_frames().unwrap() > 0);
}

fn members_program_the_multicast_filter(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    // A member that heard no multicast would get this too, but by unicast.
    let senders_copies = || {
        let before = bed.near.host.traffic().unwrap().bytes_sent;
        fan_out(&sender, &members, &[MIB]);
        (bed.near.host.traffic().unwrap().bytes_sent - before) as f64 / MIB as f64
    };
    eventually(|| senders_copies() < 1.5);
}

fn a_member_behind_a_multicast_filter_is_served_by_unicast(bed: &Bed) {
    bed.third.host.set_multicast_filtered(true).unwrap();
    let (sender, members) = bed.group(Slow::Wait);
    fan_out(&sender, &members, &mixed_lengths(2 * MIB));
    await_event(
        &sender,
        |event| matches!(event, GroupEvent::ServedByUnicast { name, .. } if name == "h2"),
    );
    assert!(sender.members().iter().any(|member| member.name == "h2" && member.by_unicast));
    assert!(bed.third.host.dropped_frames().unwrap() > 0);
}

#[test]
fn invited_members_are_served_across_a_router() {
    Setup::UDP.test_on(&[|_| Lab::router(3).ip(Ip::V4)], |bed| {
        let members = [&bed.far, &bed.third].map(|node| node.member(GROUP));
        let sender = bed.near.sender(GROUP, Slow::Wait);
        for node in [&bed.far, &bed.third] {
            sender.invite(&node.host.ipv4().to_string()).unwrap();
        }
        sender.wait_for(&["h1", "h2"], PATIENCE).unwrap();
        fan_out(&sender, &members, &mixed_lengths(2 * MIB));
        assert!(sender.members().iter().all(|member| member.by_unicast));
    });
}

fn the_smallest_member_sets_the_frame_size(bed: &Bed) {
    bed.third.host.set_mtu(1500).unwrap();
    bed.third.host.set_port_mtu(1500).unwrap();
    let (sender, members) = bed.group(Slow::Wait);
    fan_out(&sender, &members, &mixed_lengths(2 * MIB));
    assert!(sender.peers()[0].frame_size <= 1500, "{:?}", sender.peers());
}

fn a_narrow_port_and_a_lowered_mtu_lose_nothing(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    eventually(|| {
        fan_out(&sender, &members, &[MIB]);
        sender.peers()[0].frame_size > 8000
    });
    bed.third.host.set_port_mtu(1500).unwrap();
    fan_out(&sender, &members, &mixed_lengths(2 * MIB));
    bed.near.host.set_mtu(1280).unwrap();
    fan_out(&sender, &members, &mixed_lengths(2 * MIB));
}

fn a_tiny_queue_and_a_link_flap_lose_nothing(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    bed.far.host.set_link_up(false).unwrap();
    send_all(&sender, &[MIB]);
    thread::sleep(MOMENT);
    assert_hears_nothing(&members[0]);
    bed.far.host.set_link_up(true).unwrap();
    members.iter().for_each(|member| assert_hears(member, 0, &[MIB]));

    let rate = Rate { bits_per_second: 100_000_000, queue_bytes: 4000 };
    bed.near.host.limit_transmit_queue(rate).unwrap();
    bed.near.host.limit(FromHost, rate).unwrap();
    fan_out(&sender, &members, &mixed_lengths(MIB));
    assert!(bed.near.host.dropped_frames().unwrap() > 0);
}
