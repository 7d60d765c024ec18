//! Frames from a host that has no key and follows no rules. It is written with pnet, so that
//! it shares no code with the links under test.

use std::time::Duration;

use fastrand::Rng;
use pnet::datalink::{self, DataLinkReceiver, DataLinkSender};
use pnet::packet::ethernet::{EtherType, EthernetPacket, MutableEthernetPacket};
use pnet::util::MacAddr;
use rcp_core::wire::{FROM_PORT_OFFSET, MAGIC, TO_PORT_OFFSET, VERSION};
use rcp_sys::DropReason;
use rcp_sys::lab::Direction::ToHost;
use rcp_sys::lab::INTERFACE;
use rcp_tests::sim::frames::kind::{HELLO, SESSION};

use crate::bed::{Bed, PORT, Setup};
use crate::peers;
use crate::support::*;

/// Where the RCP frame starts in an Ethernet frame.
pub const RCP_OFFSET: usize = EthernetPacket::minimum_packet_size();
const ETHER_TYPE: EtherType = EtherType(0x88B5);
const KIND_OFFSET: usize = 2;
const LENGTH_OFFSET: usize = 8;
const NUMBER_OFFSET: usize = 14;
const SHORTEST_FRAME: usize = 22;

/// Gives an Ethernet frame that has been altered the right checksum.
pub fn mend_checksum(frame: &mut [u8]) {
    let (covered, checksum) = frame[RCP_OFFSET..].split_last_chunk_mut().unwrap();
    *checksum = crc_fast::crc32_iscsi(covered).to_be_bytes();
}

struct Stranger {
    sender: Box<dyn DataLinkSender>,
    receiver: Box<dyn DataLinkReceiver>,
}

impl Stranger {
    /// One on the third host.
    fn new(bed: &Bed) -> Self {
        bed.third.host.run(|| {
            let interface = datalink::interfaces().into_iter().find(|it| it.name == INTERFACE);
            let read_timeout = Some(Duration::from_millis(200));
            let config = datalink::Config { read_timeout, ..Default::default() };
            match datalink::channel(&interface.unwrap(), config).unwrap() {
                datalink::Channel::Ethernet(sender, receiver) => Self { sender, receiver },
                _ => unreachable!("the interface is Ethernet"),
            }
        })
    }

    fn send(&mut self, frame: &[u8]) {
        self.sender.send_to(frame, None).unwrap().unwrap();
    }
}

fn ethernet_frame(from: MacAddr, to: MacAddr, payload: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; RCP_OFFSET + payload.len()];
    let mut frame = MutableEthernetPacket::new(&mut bytes).unwrap();
    frame.set_source(from);
    frame.set_destination(to);
    frame.set_ethertype(ETHER_TYPE);
    frame.set_payload(payload);
    bytes
}

/// Random bytes for `PORT`, which pass the kernel's filter. Half of them have a right length and
/// checksum too, so that they get further.
fn random_frame(rng: &mut Rng, from: MacAddr, to: MacAddr) -> Vec<u8> {
    let longest = if rng.bool() { 120 } else { 1500 };
    let mut bytes = payload(rng.u64(..), rng.usize(6..=longest));
    bytes[..4].copy_from_slice(&[MAGIC, VERSION, rng.u8(..9), rng.u8(..16)]);
    bytes[TO_PORT_OFFSET..][..2].copy_from_slice(&PORT.to_be_bytes());
    if bytes.len() < SHORTEST_FRAME || rng.bool() {
        return ethernet_frame(from, to, &bytes);
    }
    let len = bytes.len() as u16;
    bytes[LENGTH_OFFSET..][..2].copy_from_slice(&len.to_be_bytes());
    let mut frame = ethernet_frame(from, to, &bytes);
    mend_checksum(&mut frame);
    frame
}

fn random_frames_are_counted_and_harmless(bed: &Bed) {
    let (near, far, _) = bed.sockets();
    let (mut stranger, mut rng) = (Stranger::new(bed), Rng::with_seed(1));
    for round in 1..=20 {
        for _ in 0..100 {
            stranger.send(&random_frame(&mut rng, bed.third.host.mac(), bed.far.host.mac()));
        }
        eventually(|| far.counters().drops.total() >= round * 90);
        transfer(&near, &far, &[10, 5000]);
    }
    assert_eq!(far.peers().len(), 1);
    let drops = far.counters().drops;
    assert!(drops.of(DropReason::Malformed) > 0 && drops.of(DropReason::UnknownSession) > 0);
}

mod random_frames_are_counted_and_harmless {
    link_test!(packet, PACKET, random_frames_are_counted_and_harmless);
    link_test!(packet_open, PACKET_OPEN, random_frames_are_counted_and_harmless);
    link_test!(
        #[ignore = "needs root"]
        xdp,
        XDP,
        random_frames_are_counted_and_harmless
    );
}

#[test]
fn frames_forged_in_a_peers_name_neither_close_nor_stall_its_session() {
    Setup::PACKET.test_on(&[|plan| plan.relays([1])], |bed| {
        let (relay, (near, far, _)) = (bed.far.host.relay(), bed.sockets());
        relay.start_capture();
        transfer(&near, &far, &[3000]);
        let (overheard, mut rng) = (relay.take_capture(ToHost), Rng::with_seed(1));
        let inject = |frame: &[u8]| relay.inject(ToHost, frame).unwrap();
        for _ in 0..50 {
            for frame in &overheard {
                inject(&frame[..rng.usize(RCP_OFFSET..frame.len())]);
                // The true addresses, ports and session, as every kind of frame and with no key.
                let mut forged = frame.clone();
                forged[RCP_OFFSET + KIND_OFFSET..][..2]
                    .copy_from_slice(&[rng.u8(1..8), rng.u8(..16)]);
                forged[RCP_OFFSET + SHORTEST_FRAME - 4] = rng.u8(..8);
                mend_checksum(&mut forged);
                inject(&forged);
            }
            // If this were believed, the true frames would look too old.
            let mut far_ahead = overheard.last().unwrap()[..RCP_OFFSET + SHORTEST_FRAME].to_vec();
            far_ahead[RCP_OFFSET + KIND_OFFSET..][..2].copy_from_slice(&[SESSION, 0]);
            far_ahead[RCP_OFFSET + LENGTH_OFFSET..][..2]
                .copy_from_slice(&[0, SHORTEST_FRAME as u8]);
            let top_of_number = &mut far_ahead[RCP_OFFSET + NUMBER_OFFSET];
            *top_of_number = top_of_number.wrapping_add(0x10);
            mend_checksum(&mut far_ahead);
            inject(&far_ahead);
            transfer(&near, &far, &[3000]);
            transfer(&far, &near, &[3000]);
        }
        let drops = far.counters().drops;
        assert!(drops.of(DropReason::NotAuthentic) >= 50, "{drops:?}");
    });
}

mod a_flood_of_first_frames_is_bounded_and_not_amplified {
    link_test!(packet, PACKET, a_flood_of_first_frames_is_bounded_and_not_amplified, |plan| plan
        .relays([1]));
    link_test!(
        packet_open,
        PACKET_OPEN,
        a_flood_of_first_frames_is_bounded_and_not_amplified,
        |plan| plan.relays([1])
    );
}

fn a_flood_of_first_frames_is_bounded_and_not_amplified(bed: &Bed) {
    let (echo, near) = (bed.far.start(PORT, peers::echo), bed.near.socket(0));
    bed.far.host.relay().start_capture();
    assert_echoes(&near, bed.far.addr(PORT));
    let mut hello = bed.far.host.relay().take_capture(ToHost).swap_remove(0);
    assert_eq!(hello[RCP_OFFSET + KIND_OFFSET], HELLO);
    let (before, idle_bytes) = (bed.far.host.traffic().unwrap(), echo.resident_bytes().unwrap());

    // To an open port each of these is a new caller; to a keyed one, a forgery.
    for port in 1..=30_000u16 {
        hello[RCP_OFFSET + FROM_PORT_OFFSET..][..2].copy_from_slice(&port.to_be_bytes());
        mend_checksum(&mut hello);
        bed.far.host.relay().inject(ToHost, &hello).unwrap();
        if port % 1000 == 0 {
            assert_echoes(&near, bed.far.addr(PORT));
        }
    }
    assert_echoes(&bed.third.socket(0), bed.far.addr(PORT));
    let after = bed.far.host.traffic().unwrap();
    assert!(after.frames_sent - before.frames_sent > 10_000, "the flood was answered");
    assert!(after.bytes_sent - before.bytes_sent <= after.bytes_received - before.bytes_received);
    assert!(echo.resident_bytes().unwrap() < idle_bytes + 3 * MIB as u64);
}

#[test]
fn frames_on_the_wire_have_the_published_header() {
    Setup::PACKET_OPEN.test(|bed| {
        let (mut stranger, near) = (Stranger::new(bed), bed.near.socket(PORT + 1));
        near.set_linger(Some(Duration::ZERO)).unwrap();
        near.send_to(b"hello", bed.third.addr(PORT)).unwrap();
        let mut heard = Vec::new();
        eventually(|| stranger.receiver.next().map(|frame| heard = frame.to_vec()).is_ok());

        let length = ((heard.len() - RCP_OFFSET) as u16).to_be_bytes();
        let header = [&[0xC9, 2, HELLO, 0, 0x1B, 0x58, 0x1B, 0x59][..], &length].concat();
        assert!(heard.starts_with(&ethernet_frame(
            bed.near.host.mac(),
            bed.third.host.mac(),
            &header
        )));
        let mut mended = heard.clone();
        mend_checksum(&mut mended);
        assert_eq!(mended, heard);
    });
}
