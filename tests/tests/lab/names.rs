//! Nodes are found by table and by asking the link.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pnet::packet::MutablePacket;
use pnet::packet::ethernet::{EtherTypes, MutableEthernetPacket};
use pnet::packet::ipv4::{self, MutableIpv4Packet};
use pnet::util::MacAddr;
use rcp_sys::lab::Direction::{FromHost, ToHost};
use rcp_sys::{Cause, Error, Hint, Key};

use crate::bed::{Bed, PORT, Setup};
use crate::peers;
use crate::support::*;

between_hosts! {
    a_node_answers_to_its_host_name: |plan| plan.names(["near", "Far.example.org"]).macvlan(),
}

const NEW_MAC: MacAddr = MacAddr(2, 0, 0, 0, 0, 0x77);

fn a_node_answers_to_its_host_name(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    near.send_to(b"hello", ("far", PORT)).unwrap();
    assert_receives(&far, b"hello");
    assert_eq!(near.resolve("FAR.example.org:7000").unwrap(), to);
    assert_eq!(near.resolve("near:1").unwrap(), bed.near.addr(1));

    let _renamed = bed.third.socket_with(PORT, |config| config.name("alias"));
    assert_eq!(near.resolve("alias:7000").unwrap(), bed.third.addr(PORT));
}

#[test]
fn a_node_whose_mac_changed_while_it_slept_answers_with_the_new_one_alone() {
    Setup::PACKET.test_on(&[|plan| plan.relays([1])], |bed| {
        let echo = bed.far.start(PORT, peers::echo);
        assert_falls_asleep(&[echo.id()]);
        bed.far.host.set_mac(NEW_MAC).unwrap();
        bed.far.host.relay().set_filter(FromHost, |frame| frame[6..12] == NEW_MAC.octets());
        let near = bed.near.socket(0);
        let found = near.resolve("h1:7000").unwrap();
        assert_eq!(found.to_string(), format!("[{NEW_MAC}]:7000"));
        assert_eq!(bed.far.host.relay().counts(FromHost).lost, 0);
        assert_echoes(&near, found);
    });
}

#[test]
fn a_mac_that_changes_during_a_look_up_is_no_second_node() {
    Setup::PACKET_OPEN.test_on(&[|plan| plan.relays([1])], |bed| {
        let (near, _far, to) = bed.sockets();
        let is_first = AtomicBool::new(true);
        bed.far.host.relay().set_filter(FromHost, move |frame| {
            if is_first.swap(false, Relaxed) {
                frame[6..12].copy_from_slice(&[2, 0, 0, 0, 0, 0x66]);
            }
            true
        });
        assert_eq!(near.resolve("h1:7000").unwrap(), to);
    });
}

#[test]
fn an_unknown_name_is_an_error_with_its_remedy() {
    Setup::PACKET.test(|bed| {
        let (near, _far, _) = bed.impatient().sockets();
        let error: Error = failure(near.send_to(b"hello", "h9:7000"));
        assert!(matches!(error, Error::UnknownName { hint: None, .. }));
        assert_mentions(&error, &["\"h9\"", "eth0", "RCP_HOSTS"]);
    });
}

#[test]
fn two_nodes_that_claim_one_name_are_an_error() {
    Setup::PACKET.test_on(&[|plan| plan.names(["near", "twin", "twin"])], |bed| {
        let _twins = [&bed.far, &bed.third].map(|node| node.socket(PORT));
        // A claimant that is not scheduled within milliseconds of the other goes unseen.
        let mut error = None;
        eventually(|| {
            error = bed
                .near
                .start((), |(settings, ()), mut parent| {
                    parent.send(&()).unwrap();
                    let found = settings.socket(0).resolve("twin:7000");
                    parent.send(&found.err().map(|error| error.to_string())).unwrap();
                })
                .recv::<Option<String>>()
                .unwrap();
            error.is_some()
        });
        assert_mentions(
            &error.unwrap(),
            &["[02:00:00:00:00:02]", "[02:00:00:00:00:03]", "RCP_NAME"],
        );
    });
}

#[test]
fn an_answer_from_a_node_without_the_key_is_not_believed() {
    Setup::PACKET.test_on(&[|plan| plan.names(["near", "server", "server"])], |bed| {
        let near = bed.near.impatient().socket(0);
        for (key, expected) in [(None, Hint::HasNoKey), (Some(Key::generate()), Hint::OtherKey)] {
            let _impostor = bed.third.with_key(key).socket(PORT);
            let error: Error = failure(near.resolve("server:7000"));
            assert!(matches!(error, Error::UnknownName { hint, .. } if hint == Some(expected)));
        }
        let impostor = bed.third.with_key(None).socket(PORT);
        let _echo = bed.far.start(PORT, peers::echo);
        assert_eq!(near.resolve("server:7000").unwrap(), bed.far.addr(PORT));
        assert_receives_nothing(&impostor);
    });
}

#[test]
fn a_true_answer_from_the_wrong_address_is_not_believed() {
    Setup::PACKET.test_on(&[|plan| plan.relays([1])], |bed| {
        let (near, _far, _) = bed.impatient().sockets();
        let other = bed.third.host.mac().octets();
        bed.far.host.relay().set_filter(FromHost, move |frame| {
            frame[6..12].copy_from_slice(&other);
            true
        });
        assert!(matches!(failure(near.resolve("h1:7000")), Error::UnknownName { .. }));
        assert!(bed.far.host.relay().counts(FromHost).frames > 0);
    });
}

#[test]
fn an_answer_that_is_relayed_over_udp_is_not_believed() {
    Setup::UDP.test_on(&[|plan| plan.relays([1]).names(["near", "server", "other"])], |bed| {
        const UDP_CHECKSUM: std::ops::Range<usize> = 6..8;
        let (near, _far, _) = bed.impatient().sockets();
        let other = bed.third.host.ipv4();
        bed.far.host.relay().set_filter(FromHost, move |frame| {
            let mut ethernet = MutableEthernetPacket::new(frame).unwrap();
            if ethernet.get_ethertype() == EtherTypes::Ipv4 {
                let mut ip = MutableIpv4Packet::new(ethernet.payload_mut()).unwrap();
                ip.set_source(other);
                ip.set_checksum(ipv4::checksum(&ip.to_immutable()));
                ip.payload_mut()[UDP_CHECKSUM].fill(0);
            }
            true
        });
        let error = failure(near.resolve("server:7000"));
        assert!(matches!(error, Error::UnknownName { hint: Some(Hint::OtherKey), .. }), "{error}");
    });
}

#[test]
fn frames_that_are_diverted_to_another_member_of_the_cluster_deliver_nothing() {
    Setup::PACKET.test_on(&[|plan| plan.relays([0])], |bed| {
        let (near, wrong) = (bed.near.impatient().socket(0), bed.third.socket(PORT));
        let [meant, other] = [&bed.far, &bed.third].map(|node| node.host.mac().octets());
        for (direction, place, mac) in [(FromHost, 0, other), (ToHost, 6, meant)] {
            bed.near.host.relay().set_filter(direction, move |frame| {
                frame[place..][..6].copy_from_slice(&mac);
                true
            });
        }
        let (_, cause) = lost_peer(near.send_to_sync(b"for h1", bed.far.addr(PORT)));
        assert!(matches!(cause, Cause::Unreachable(_)));
        assert!(wrong.counters().drops.total() > 0);
        assert_receives_nothing(&wrong);
    });
}
