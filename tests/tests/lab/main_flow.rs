//! On the UDP link, the peer that gets nearly all sends has a connected socket, which nobody notices.

use std::net::IpAddr;
use std::{fs, process, thread};

use rcp_sys::lab::Ip;
use rcp_sys::{RcpAddr, RcpSocket};

use crate::bed::{Bed, PATIENCE, PORT, Setup};
use crate::peers;
use crate::support::*;

/// How many of the kernel's sockets on [`PORT`] are connected to `port`.
fn connected_to(port: u16) -> usize {
    let read = |table| fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap();
    let is_match = |line: &&str| {
        let ends = line.split_whitespace().skip(1);
        ends.zip([PORT, port]).all(|(end, port)| end.ends_with(&format!(":{port:04X}")))
    };
    ["udp", "udp6"].map(read).concat().lines().filter(is_match).count()
}

fn talk_until_connected(socket: &RcpSocket, to: RcpAddr) {
    eventually(|| {
        (0..100).for_each(|_| assert_echoes(socket, to));
        connected_to(to.port()) == 1
    });
}

fn follows_the_traffic(bed: &Bed, far: IpAddr) {
    let _echoes = [1, 2].map(|step| bed.far.start(PORT + step, peers::echo));
    let [first, second] = [1, 2].map(|step| RcpAddr::new(far, PORT + step));
    let near = bed.near.socket(PORT);
    talk_until_connected(&near, first);
    assert_echoes(&near, second);
    talk_until_connected(&near, second);
    assert_eq!(connected_to(first.port()), 0);
    assert_echoes(&near, first);

    near.close().unwrap();
    assert_eq!(connected_to(second.port()), 0);
    assert_echoes(&bed.near.socket(PORT), second);
}

#[test]
fn the_connected_socket_follows_the_traffic_and_goes_with_its_port() {
    Setup::UDP.test(|bed| follows_the_traffic(bed, bed.far.host.ipv4().into()));
}

#[test]
fn the_same_holds_for_ipv6() {
    Setup::UDP.test_on(&[|lab| lab.ip(Ip::V6)], |bed| {
        follows_the_traffic(bed, bed.far.host.ipv6().into())
    });
}

#[test]
fn a_forked_child_does_not_keep_a_former_main_peer_s_frames_away() {
    Setup::UDP.test(|bed| {
        let _echoes = [1, 2].map(|step| bed.far.start(PORT + step, peers::echo));
        let [first, second] = [1, 2].map(|step| bed.far.addr(PORT + step));
        let near = bed.near.socket(PORT);
        talk_until_connected(&near, first);
        let Ok(fork::Fork::Parent(_)) = fork::fork() else {
            thread::sleep(2 * PATIENCE);
            process::abort();
        };
        talk_until_connected(&near, second);
        assert_echoes(&near, first);
    });
}
