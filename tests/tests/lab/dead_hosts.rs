//! On the UDP link, datagrams that wait for ARP or NDP hold up no others.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rcp_sys::RcpSocket;
use rcp_sys::lab::{self, Direction, INTERFACE, Ip, Refuse};

use crate::bed::{Bed, PORT, Setup};
use crate::support::*;

fn ipv4(number: u8) -> IpAddr {
    Ipv4Addr::new(198, 18, 0, number).into()
}

fn ipv6(number: u8) -> IpAddr {
    Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, number.into()).into()
}

/// A socket with a small send buffer. Its host waits an hour for a neighbour
/// in place of 3 s, so that a stall is a failure however fast the machine is.
fn sender(bed: &Bed) -> RcpSocket {
    bed.near.host.run(|| {
        for family in ["ipv4", "ipv6"] {
            let setting = format!("/proc/sys/net/{family}/neigh/{INTERFACE}/mcast_solicit");
            fs::write(setting, "3600").unwrap();
        }
    });
    lab::refuse(Refuse::LargerSendBuffers).unwrap();
    let socket = bed.near.socket(0);
    socket.set_linger(Some(MOMENT)).unwrap();
    socket
}

/// Sends more than the send buffer holds to a live peer, and hears its answer.
fn assert_serves_the_living(near: &RcpSocket, far: &RcpSocket, to: SocketAddr) {
    for seed in 0..4 {
        let message = payload(seed, MIB);
        near.send_to(&message, to).unwrap();
        let from = assert_receives(far, &message);
        far.send_to(b"thanks", from).unwrap();
        assert_receives(near, b"thanks");
    }
}

fn hosts_that_were_never_there(bed: &Bed, address: fn(u8) -> IpAddr) {
    let (far, near) = (bed.far.socket(PORT), sender(bed));
    for (number, port) in (10..250).flat_map(|number| [1, 2, 3].map(|port| (number, port))) {
        near.send_to(b"anyone?", SocketAddr::new(address(number), port)).unwrap();
    }
    assert_serves_the_living(&near, &far, SocketAddr::new(address(2), PORT));
}

#[test]
fn hundreds_of_hosts_that_were_never_there_stall_no_others() {
    Setup::UDP.test(|bed| hosts_that_were_never_there(bed, ipv4));
}

#[test]
fn hundreds_of_ipv6_hosts_that_were_never_there_stall_no_others() {
    Setup::UDP.test_on(&[|plan| plan.ip(Ip::V6)], |bed| hosts_that_were_never_there(bed, ipv6));
}

/// The third host plays them all, under an address for each.
fn hosts_that_die_with_open_windows(bed: &Bed, count: u8, bytes: usize) {
    let doomed: Vec<_> = (10..10 + count)
        .map(ipv4)
        .map(|address| {
            bed.third.host.add_address(INTERFACE, address.into()).unwrap();
            let config = bed.third.settings.config();
            let socket = bed.third.host.run(|| RcpSocket::bind_with(":0", &config)).unwrap();
            socket.set_linger(Some(MOMENT)).unwrap();
            (SocketAddr::new(address, socket.local_addr().unwrap().port()), socket)
        })
        .collect();
    let (far, near, message) = (bed.far.socket(PORT), sender(bed), payload(0, bytes));
    // Short messages need no leave from the receiver.
    let pieces = || message.chunks(8 * KIB);
    for (address, socket) in &doomed {
        pieces().for_each(|piece| _ = near.send_to(piece, address).unwrap());
        pieces().for_each(|piece| _ = assert_receives(socket, piece));
    }
    near.flush().unwrap();

    for direction in Direction::BOTH {
        bed.third.host.set_loss(direction, 1.0).unwrap();
    }
    for (address, _) in &doomed {
        bed.near.host.forget_neighbour(address.ip()).unwrap();
        pieces().for_each(|piece| _ = near.send_to(piece, address).unwrap());
    }
    assert_serves_the_living(&near, &far, SocketAddr::new(ipv4(2), PORT));
}

#[test]
fn a_few_hosts_that_die_in_mid_bulk_stall_no_others() {
    Setup::UDP.test(|bed| hosts_that_die_with_open_windows(bed, 8, 2 * MIB));
}

#[test]
fn hundreds_of_hosts_that_die_in_mid_bulk_stall_no_others() {
    Setup::UDP.test(|bed| hosts_that_die_with_open_windows(bed, 200, 64 * KIB));
}
