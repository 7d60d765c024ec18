//! The classic BPF program that keeps other processes' frames out of our ring.

use libc::{
    BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W,
    SKF_AD_IFINDEX, SKF_AD_OFF, SKF_AD_PKTTYPE, sock_filter,
};
use rcp_core::wire::{FLAGS_OFFSET, MAGIC, SHARED_PORT_FLAG, TO_PORT_OFFSET};

use crate::link::ethernet::HEADER_BYTES;
use crate::link::ports::{PortSpace, Ports};

/// How many ranges of ports each space may have. Jumps reach 255 instructions, at two a range.
pub(super) const MAX_RANGES: usize = 64;

const REJECT: sock_filter = instruction(BPF_RET, 0, 0, 0);
const ACCEPT: sock_filter = instruction(BPF_RET, u32::MAX, 0, 0);

/// Accepts RCP frames for this host and these ports. Binding has picked the EtherType.
pub(super) fn program(interface: u32, ports: &Ports) -> Vec<sock_filter> {
    let (owned, shared) = (port_test(ports, PortSpace::Owned), port_test(ports, PortSpace::Shared));
    let mut program = vec![
        // A promiscuous interface also passes up what is meant for other hosts.
        load_metadata(SKF_AD_PKTTYPE),
        jump(BPF_JGT, libc::PACKET_MULTICAST.into(), 4, 0),
        // A parent device also gets the frames of its VLAN and macvlan children.
        load_metadata(SKF_AD_IFINDEX),
        jump(BPF_JEQ, interface, 0, 2),
        load(BPF_B, 0),
        jump(BPF_JEQ, MAGIC.into(), 1, 0),
        REJECT,
        load(BPF_B, FLAGS_OFFSET),
        jump(BPF_JSET, SHARED_PORT_FLAG.into(), owned.len(), 0),
    ];
    program.extend(owned);
    program.extend(shared);
    program
}

fn port_test(ports: &Ports, space: PortSpace) -> Vec<sock_filter> {
    let ranges = ports.ranges(space, MAX_RANGES);
    let mut test = vec![load(BPF_H, TO_PORT_OFFSET)];
    for (done, range) in ranges.iter().enumerate() {
        let to_reject = 2 * (ranges.len() - done - 1);
        test.push(jump(BPF_JGT, (*range.end()).into(), 1, 0));
        test.push(jump(BPF_JGE, (*range.start()).into(), to_reject + 1, to_reject));
    }
    test.extend([REJECT, ACCEPT]);
    test
}

/// Loads from `offset` in the RCP frame.
fn load(size: u32, offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_ABS | size, (HEADER_BYTES + offset) as u32, 0, 0)
}

fn load_metadata(field: i32) -> sock_filter {
    instruction(BPF_LD | BPF_ABS | BPF_W, (SKF_AD_OFF + field) as u32, 0, 0)
}

fn jump(test: u32, operand: u32, skip_if_true: usize, skip_if_false: usize) -> sock_filter {
    instruction(BPF_JMP | test, operand, skip_if_true as u8, skip_if_false as u8)
}

const fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}
