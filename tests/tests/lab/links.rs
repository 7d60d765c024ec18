//! What is particular to each link, seen through sockets.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rcp_sys::lab::{self, Host, Ip, Keep, Lab, Pipe};
use rcp_sys::{Config, LinkKind, RcpAddr, RcpSocket, ToRcpAddr};

use crate::bed::PATIENCE;
use crate::support::{MIB, eventually, payload};

fn bind(address: &str, link: LinkKind) -> RcpSocket {
    let socket = RcpSocket::bind_with(address, &Config::new().open().link(link)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_linger(Some(Duration::from_millis(100))).unwrap();
    socket
}

fn bind_on(host: &Host, address: &str, link: LinkKind) -> RcpSocket {
    host.run(|| bind(address, link))
}

/// Sends a short and a long message each way. Returns whom the server saw.
fn converse(client: &RcpSocket, server: &RcpSocket, address: impl ToRcpAddr) -> RcpAddr {
    let to = client.resolve(address).unwrap();
    let exchange = |len| {
        let message = payload(fastrand::u64(..), len);
        client.send_to(&message, to).unwrap();
        let (question, caller) = server.recv_bytes().unwrap();
        server.send_to(&question, caller).unwrap();
        let (answer, source) = client.recv_bytes().unwrap();
        assert!(answer == message && source == to);
        caller
    };
    exchange(64);
    exchange(MIB)
}

#[test]
fn udp_crosses_a_router_with_no_privilege() {
    lab::test(|| {
        let lab = Lab::router(2).ip(Ip::Both).wire().build().unwrap();
        let [client, server] = [0, 1].map(|host| {
            lab[host].run(|| {
                lab::drop_privileges(Keep::Nothing).unwrap();
                bind(":7000", LinkKind::Udp)
            })
        });
        let seen = converse(&client, &server, format!("{}:7000", lab[1].ipv4()));
        assert_eq!(seen.to_string(), format!("{}:7000", lab[0].ipv4()));
        let seen = converse(&client, &server, format!("[{}]:7000", lab[1].ipv6()));
        assert_eq!(seen.to_string(), format!("[{}]:7000", lab[0].ipv6()));
    });
}

#[test]
fn udp_finds_a_path_whose_mtu_is_below_that_of_both_hosts() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).wire().build().unwrap();
        lab[1].set_port_mtu(1300).unwrap();
        let [client, server] = [0, 1].map(|host| bind_on(&lab[host], ":7000", LinkKind::Udp));
        converse(&client, &server, format!("{}:7000", lab[1].ipv4()));
        assert!(client.peers()[0].frame_size < 1300);
    });
}

#[test]
fn peers_on_one_host_put_nothing_on_the_wire() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        // The UDP link joins a group, and the kernel reports a join and a leave twice each.
        for (link, own_address, igmp_reports) in [
            (LinkKind::Packet, format!("[{}]:7000", lab[0].mac()), 0),
            (LinkKind::Udp, format!("{}:7000", lab[0].ipv4()), 4),
        ] {
            lab[0].run(|| {
                let (client, server) = (bind(":0", link), bind(":7000", link));
                for address in [&own_address, "h0:7000", "localhost:7000"] {
                    converse(&client, &server, address);
                }
            });
            assert!(lab[0].traffic().unwrap().frames_sent <= igmp_reports);
        }
    });
}

/// Overwrites the control words and first slots of every ring that this process has mapped.
fn scribble_on_rings() -> usize {
    let memory = File::options().write(true).open("/proc/self/mem").unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let rings = maps.lines().filter(|line| line.contains("rcp-ring"));
    let starts =
        rings.map(|line| u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap());
    // Small words often pass for a stamp or a count, which wholly random ones never would.
    let word = |_| if fastrand::bool() { fastrand::u32(..16) } else { fastrand::u32(..) };
    let noise = || (0..4 << 10).map(word).flat_map(u32::to_ne_bytes).collect::<Vec<_>>();
    starts.filter(|&start| memory.write_all_at(&noise(), start).is_ok()).count()
}

fn scribbler((): (), mut parent: Pipe) {
    let socket = bind("localhost:7001", LinkKind::Packet);
    socket.send_to_sync(b"hello", "localhost:7000").unwrap();
    parent.send(&scribble_on_rings()).unwrap();
    loop {
        scribble_on_rings();
    }
}

#[test]
fn a_peer_that_scribbles_and_dies_harms_only_itself() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let config = Config::new().open().peer_timeout(Duration::from_secs(2));
        lab[0].run(|| {
            let server = RcpSocket::bind_with("localhost:7000", &config).unwrap();
            let mut peer = lab[0].process((), scribbler).unwrap();
            assert_eq!(peer.recv::<usize>().unwrap(), 2, "there is a ring each way");
            let (hello, scribbler) = server.recv_bytes().unwrap();
            assert_eq!(hello, &b"hello"[..]);
            let client = bind("localhost:0", LinkKind::Packet);
            eventually(|| {
                converse(&client, &server, "localhost:7000");
                server.counters().drops.total() >= 3
            });

            peer.kill().unwrap();
            let error = server.send_to_sync(b"still there?", scribbler).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            converse(&bind("localhost:7001", LinkKind::Packet), &server, "localhost:7000");
        });
    });
}

#[test]
fn a_stopped_local_peer_holds_up_nobody_and_loses_nothing() {
    const MESSAGES: u32 = 2000;
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let peer = lab[0].process((), |(), mut parent| {
            let socket = bind("localhost:7001", LinkKind::Packet);
            parent.send(&()).unwrap();
            for number in 0..=MESSAGES {
                assert_eq!(socket.recv_bytes().unwrap().0, &number.to_be_bytes()[..]);
            }
        });
        let mut peer = peer.unwrap();
        peer.recv::<()>().unwrap();
        lab[0].run(|| {
            let [socket, other] =
                [7002, 7000].map(|port| bind(&format!("localhost:{port}"), LinkKind::Packet));
            socket.set_nodelay(true).unwrap();
            socket.send_to_sync(&0u32.to_be_bytes(), "localhost:7001").unwrap();
            peer.stop().unwrap();
            for number in 1..=MESSAGES {
                socket.send_to(&number.to_be_bytes(), "localhost:7001").unwrap();
            }
            converse(&socket, &other, "localhost:7000");
            peer.resume().unwrap();
            socket.flush().unwrap();
        });
        assert!(peer.wait().unwrap().success());
    });
}

#[test]
#[ignore = "needs root"]
fn xdp_shares_its_interface_with_tcp_and_with_the_packet_link() {
    lab::test(|| {
        for mtu in [1500, 9000] {
            let lab = Lab::pair().ip(Ip::V4).mtu(mtu).build().unwrap();
            let xdp = bind_on(&lab[0], ":7000", LinkKind::Xdp);
            let neighbour = bind_on(&lab[0], ":7001", LinkKind::Packet);
            let remote = bind_on(&lab[1], ":7000", LinkKind::Packet);
            assert!(xdp.link().description.contains("copy mode"));
            converse(&xdp, &remote, "h1:7000");
            converse(&remote, &xdp, "h0:7000");
            converse(&remote, &neighbour, "h0:7001");
            lab[0].run(|| converse(&neighbour, &xdp, "h0:7000"));
            assert_eq!(xdp.peers().iter().map(|peer| peer.frame_size).min(), Some(mtu as usize));

            let listener = lab[0].run(|| TcpListener::bind("0.0.0.0:7000")).unwrap();
            let mut stream = lab[1].run(|| TcpStream::connect((lab[0].ipv4(), 7000))).unwrap();
            let writer = thread::spawn(move || stream.write_all(&[7; 1 << 20]).unwrap());
            assert_eq!(listener.accept().unwrap().0.read_to_end(&mut Vec::new()).unwrap(), 1 << 20);
            writer.join().unwrap();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn closing_the_last_xdp_socket_frees_the_interface_at_once() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let is_attached = || {
            let listing = lab[0].run(|| Command::new("ip").args(["link", "show", "eth0"]).output());
            String::from_utf8(listing.expect("iproute2 is needed").stdout).unwrap().contains("xdp")
        };
        let remote = bind_on(&lab[1], ":7000", LinkKind::Xdp);
        for _ in 0..3 {
            let socket = bind_on(&lab[0], ":0", LinkKind::Xdp);
            converse(&socket, &remote, "h1:7000");
            assert!(is_attached());
            drop(socket);
            assert!(!is_attached());
        }
    });
}
