//! On the UDP link, datagrams that wait for ARP or NDP hold up no others.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use rcp_sys::lab::{self, Direction, INTERFACE, Ip, Keep, Rate, Refuse};
use rcp_sys::{Config, RcpSocket};

use crate::bed::{Bed, PATIENCE, PORT, Setup};
use crate::support::*;

fn ipv4(number: u8) -> IpAddr {
    Ipv4Addr::new(198, 18, 0, number).into()
}

fn ipv6(number: u8) -> IpAddr {
    Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, number.into()).into()
}

/// A socket with a small send buffer. Its host waits an hour for a neighbour
/// in place of 3 s, so that a stall is a failure however fast the machine is.
fn sender(bed: &Bed, address: &str, config: Config) -> RcpSocket {
    bed.near.host.run(|| {
        for family in ["ipv4", "ipv6"] {
            let setting = format!("/proc/sys/net/{family}/neigh/{INTERFACE}/mcast_solicit");
            fs::write(setting, "3600").unwrap();
        }
    });
    lab::refuse(Refuse::LargerSendBuffers).unwrap();
    let socket = RcpSocket::bind_with(address, &config).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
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
    let (far, near) = (bed.far.socket(PORT), sender(bed, ":0", bed.near.settings.config()));
    call_hundreds_in_vain(&near, address);
    assert_serves_the_living(&near, &far, SocketAddr::new(address(2), PORT));
}

fn call_hundreds_in_vain(near: &RcpSocket, address: fn(u8) -> IpAddr) {
    for (number, port) in (10..250).flat_map(|number| [1, 2, 3].map(|port| (number, port))) {
        near.send_to(b"anyone?", SocketAddr::new(address(number), port)).unwrap();
    }
}

/// How many of the kernel's sockets have the port of `socket`.
fn kernel_sockets(socket: &RcpSocket) -> usize {
    let port = format!(":{:04X} ", socket.local_addr().unwrap().port());
    let read = |table| fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap();
    ["udp", "udp6"].map(read).concat().matches(&port).count()
}

#[test]
fn hundreds_of_hosts_that_were_never_there_stall_no_others() {
    Setup::UDP.test(|bed| hosts_that_were_never_there(bed, ipv4));
}

#[test]
fn hundreds_of_ipv6_hosts_that_were_never_there_stall_no_others() {
    Setup::UDP.test_on(&[|plan| plan.ip(Ip::V6)], |bed| hosts_that_were_never_there(bed, ipv6));
}

#[test]
fn the_new_buffer_needs_no_privilege_and_keeps_the_address() {
    Setup::UDP.test(|bed| {
        bed.near.host.add_address(INTERFACE, "198.18.0.5/24".parse().unwrap()).unwrap();
        let far = bed.far.socket(PORT);
        lab::refuse(Refuse::BindingToDevices).unwrap();
        let near = sender(bed, "198.18.0.5:7000", bed.near.settings.config().interface(INTERFACE));
        lab::drop_privileges(Keep::Nothing).unwrap();
        call_hundreds_in_vain(&near, ipv4);
        assert_serves_the_living(&near, &far, SocketAddr::new(ipv4(2), PORT));
        assert_eq!(far.peers()[0].addr, near.local_addr().unwrap());
        assert_eq!(kernel_sockets(&near), 2);

        near.close().unwrap_err();
        drop(near);
        eventually(|| UdpSocket::bind("198.18.0.5:7000").is_ok());
    });
}

#[test]
fn a_buffer_that_a_slow_link_has_filled_is_waited_for() {
    Setup::UDP.test(|bed| {
        let rate = Rate { bits_per_second: 50_000_000, queue_bytes: 16 << 20 };
        bed.near.host.limit_transmit_queue(rate).unwrap();
        let near = sender(bed, ":0", bed.near.settings.config());
        // Together their first windows are more than the buffer holds.
        let peers: Vec<_> = (0..32).map(|_| bed.far.socket(0)).collect();
        let message = payload(0, 32 * KIB);
        for peer in &peers {
            near.send_to(&message, peer.local_addr().unwrap()).unwrap();
        }
        peers.iter().for_each(|peer| _ = assert_receives(peer, &message));
        assert_eq!(kernel_sockets(&near), 1);
    });
}

/// The third host plays them all, under an address for each.
fn hosts_that_die_with_open_windows(bed: &Bed, count: u8, bytes: usize) {
    let doomed: Vec<_> = (10..10 + count)
        .map(ipv4)
        .map(|address| {
            bed.third.host.add_address(INTERFACE, address.into()).unwrap();
            let config = bed.third.settings.config();
            let socket = bed.third.host.run(|| RcpSocket::bind_with(":0", &config)).unwrap();
            socket.set_linger(Some(Duration::ZERO)).unwrap();
            (SocketAddr::new(address, socket.local_addr().unwrap().port()), socket)
        })
        .collect();
    let (far, near, message) =
        (bed.far.socket(PORT), sender(bed, ":0", bed.near.settings.config()), payload(0, bytes));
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
