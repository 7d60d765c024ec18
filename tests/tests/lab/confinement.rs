//! A socket is never more open than what was asked for.
//!
//! The server is on two networks. The insider shares `eth0` with it, and the outsider `eth1`.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use pnet::ipnetwork::IpNetwork;
use rcp_sys::diagnosis::Prober;
use rcp_sys::lab::{self, Host, Ip, Keep, Lab, Refuse};
use rcp_sys::{
    Config, Error, GroupReceiver, GroupSender, Key, LinkKind, RcpListener, RcpSocket, RcpStream,
    Slow,
};

use crate::bed::{PATIENCE, PORT};
use crate::support::*;

/// How long a peer tries that must not get through.
const BRIEFLY: Duration = Duration::from_millis(300);

/// The server's addresses in one version of IP.
#[derive(Clone, Copy)]
struct Family {
    ip: Ip,
    first: &'static str,
    /// Another one on `eth0`.
    second: &'static str,
    /// The one on `eth1`.
    outer: &'static str,
    outsider: &'static str,
    prefix: u8,
}

const IPV4: Family = Family {
    ip: Ip::V4,
    first: "198.18.0.2",
    second: "198.18.0.77",
    outer: "198.18.1.2",
    outsider: "198.18.1.3",
    prefix: 24,
};
const IPV6: Family = Family {
    ip: Ip::V6,
    first: "fd00::2",
    second: "fd00::77",
    outer: "fd00:1::2",
    outsider: "fd00:1::3",
    prefix: 64,
};

impl Family {
    fn network(self, address: &str) -> IpNetwork {
        IpNetwork::new(ip(address), self.prefix).unwrap()
    }
}

fn ip(address: &str) -> IpAddr {
    address.parse().unwrap()
}

fn at(address: &str) -> SocketAddr {
    SocketAddr::new(ip(address), PORT)
}

struct Networks {
    family: Family,
    insider: Host,
    server: Host,
    outsider: Host,
    config: Config,
}

/// Runs `case` for both versions of IP, and again as under a kernel before 5.7.
fn on_two_networks(case: fn(&Networks)) {
    lab::test(|| {
        [IPV4, IPV6].into_iter().for_each(|family| case(&Networks::new(family, family.ip)));
        lab::refuse(Refuse::BindingToDevices).unwrap();
        [IPV4, IPV6].into_iter().for_each(|family| case(&Networks::new(family, family.ip)));
    });
}

impl Networks {
    fn new(family: Family, versions: Ip) -> Self {
        let lab = Lab::switch(3).ip(versions).build().unwrap();
        let [insider, server, outsider] = [0, 1, 2].map(|index| lab[index].clone());
        outsider.remove_interface().unwrap();
        server.add_cable(&outsider, "eth1").unwrap();
        server.add_address("eth0", family.network(family.second)).unwrap();
        server.add_address("eth1", family.network(family.outer)).unwrap();
        outsider.add_address("eth1", family.network(family.outsider)).unwrap();
        // Linux takes a packet for any of its addresses on any interface.
        outsider.add_route("eth1", family.network(family.first), ip(family.outer)).unwrap();
        insider.add_route("eth0", family.network(family.outer), ip(family.first)).unwrap();
        let config = Config::new().link(LinkKind::Udp).key(Key::generate());
        Self { family, insider, server, outsider, config: config.peer_timeout(PATIENCE) }
    }

    fn on_eth0(&self) -> Config {
        self.config.clone().interface("eth0")
    }

    fn impatient(&self) -> Config {
        self.config.clone().peer_timeout(BRIEFLY)
    }

    fn serve<T: Send>(&self, open: impl FnOnce() -> io::Result<T> + Send) -> T {
        self.server.run(|| {
            lab::drop_privileges(Keep::Nothing).unwrap();
            open().unwrap()
        })
    }

    #[track_caller]
    fn assert_reaches(&self, from: &Host, to: &str, server: &RcpSocket) {
        let client = socket(from, &self.config);
        let to = from.run(|| client.resolve(to)).unwrap();
        client.send_to(b"question", to).unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        self.server
            .run(|| server.send_to(b"answer", assert_receives(server, b"question")).unwrap());
        assert_eq!(assert_receives(&client, b"answer"), to);
    }

    /// Neither a message nor an echo draws anything.
    #[track_caller]
    fn assert_shut_out(&self, from: &Host, to: &str) {
        let sent = socket(from, &self.impatient()).send_to_sync(b"let me in", at(to));
        assert_eq!(sent.unwrap_err().kind(), io::ErrorKind::TimedOut, "{to}");
        assert!(!self.has_echo(from, &at(to).to_string(), BRIEFLY), "{to}");
    }

    fn has_echo(&self, from: &Host, to: &str, patience: Duration) -> bool {
        from.run(|| {
            let mut prober = Prober::open(&self.config, patience).unwrap();
            let sought = prober.locate(to).unwrap();
            !prober.find(&[&sought]).unwrap()[0].is_empty()
        })
    }

    #[track_caller]
    fn assert_nameless_to(&self, asker: &Host) {
        let found = asker.run(|| socket(asker, &self.impatient()).resolve("h1:7000"));
        assert!(matches!(failure(found), Error::UnknownName { .. }));
        assert!(!self.has_echo(asker, "h1", BRIEFLY));
    }
}

fn socket(host: &Host, config: &Config) -> RcpSocket {
    let socket = host.run(|| RcpSocket::bind_with(":0", config)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_linger(Some(MOMENT)).unwrap();
    socket
}

#[test]
fn a_socket_that_names_nothing_is_reached_in_every_way() {
    on_two_networks(|net| {
        let Family { first, second, outer, .. } = net.family;
        let server = net.serve(|| RcpSocket::bind_with(":7000", &net.config));
        for from in [&net.insider, &net.outsider] {
            for to in [first, second, outer] {
                net.assert_reaches(from, &at(to).to_string(), &server);
                assert!(net.has_echo(from, &at(to).to_string(), PATIENCE));
            }
        }
    });
}

#[test]
fn a_socket_that_is_bound_to_an_address_has_no_other() {
    on_two_networks(|net| {
        let Family { first, second, outer, .. } = net.family;
        let server = net.serve(|| RcpSocket::bind_with(at(second), &net.config));
        net.assert_shut_out(&net.insider, first);
        net.assert_shut_out(&net.outsider, outer);
        net.assert_nameless_to(&net.outsider);

        assert_eq!(server.local_addr().unwrap().to_string(), at(second).to_string());
        net.assert_reaches(&net.insider, "h1:7000", &server);
        assert!(net.has_echo(&net.insider, "h1", PATIENCE));
        // As with any UDP socket, the address counts and not the way to it.
        net.assert_reaches(&net.outsider, &at(second).to_string(), &server);
        net.assert_reaches(&net.server, "h1:7000", &server);
        net.server.run(|| UdpSocket::bind(at(first))).unwrap();

        let stranger = socket(&net.insider, &net.config);
        server.send_to(b"unasked", stranger.local_addr().unwrap()).unwrap();
        assert_eq!(assert_receives(&stranger, b"unasked"), server.local_addr().unwrap());
    });
}

#[test]
fn a_socket_on_a_named_interface_has_no_other() {
    on_two_networks(|net| {
        let Family { first, second, outer, .. } = net.family;
        let subnet = net.config.clone().interface(net.family.network(first).to_string());
        for config in [net.on_eth0(), subnet] {
            let server = net.serve(|| RcpSocket::bind_with(":7000", &config));
            net.assert_shut_out(&net.outsider, outer);
            net.assert_shut_out(&net.outsider, first);
            net.assert_shut_out(&net.insider, outer);
            net.assert_nameless_to(&net.outsider);
            for to in [&at(first).to_string(), &at(second).to_string(), "h1:7000"] {
                net.assert_reaches(&net.insider, to, &server);
            }
            net.assert_reaches(&net.server, "h1:7000", &server);
        }
    });
}

#[test]
fn a_socket_on_a_named_interface_sends_through_no_other() {
    on_two_networks(|net| {
        let listener = net.outsider.run(|| UdpSocket::bind(at(net.family.outsider))).unwrap();
        let config = net.impatient().interface("eth0");
        let server = net.serve(|| RcpSocket::bind_with(":0", &config));
        lost_peer(server.send_to_sync(b"secret", at(net.family.outsider)));
        listener.set_nonblocking(true).unwrap();
        assert_would_block(listener.recv(&mut [0; 1]));
    });
}

#[test]
fn a_named_interface_serves_the_addresses_that_it_gets_later() {
    on_two_networks(|net| {
        let server = net.serve(|| RcpSocket::bind_with(":7000", &net.on_eth0()));
        let later = net.family.second.replace("77", "78");
        net.server.add_address("eth0", net.family.network(&later)).unwrap();
        net.assert_reaches(&net.insider, &at(&later).to_string(), &server);
    });
}

#[test]
fn a_confined_socket_is_not_opened_up_by_another_of_its_process() {
    on_two_networks(|net| {
        let _open = net.serve(|| RcpSocket::bind_with(":7001", &net.config));
        let _confined = net.serve(|| RcpSocket::bind_with(":7000", &net.on_eth0()));
        let client = socket(&net.outsider, &net.impatient());
        lost_peer(client.send_to_sync(b"let me in", at(net.family.outer)));
    });
}

#[test]
fn listeners_are_confined() {
    on_two_networks(|net| {
        let Family { first, outer, .. } = net.family;
        for (address, config) in
            [(at(first).to_string(), net.config.clone()), (":7000".into(), net.on_eth0())]
        {
            let listener = net.serve(|| RcpListener::bind_with(&address, &config));
            lost_peer(net.outsider.run(|| RcpStream::connect_with(at(outer), &net.impatient())));
            let stream = net.insider.run(|| RcpStream::connect_with("h1:7000", &net.config));
            pour(&stream.unwrap(), &listener.accept().unwrap().0, 100 * KIB);
        }
    });
}

#[test]
fn a_member_on_a_named_interface_follows_no_sender_beyond_it() {
    on_two_networks(|net| {
        let member = net.serve(|| GroupReceiver::join_with("prices", &net.on_eth0()));
        let [inner, outer] = [&net.insider, &net.outsider].map(|host| {
            host.run(|| GroupSender::bind_with("prices", Slow::Wait, &net.config)).unwrap()
        });
        net.outsider.run(|| outer.invite(net.family.outer)).unwrap();
        inner.wait_for_count(1, PATIENCE).unwrap();
        assert!(matches!(failure(outer.wait_for_count(1, BRIEFLY)), Error::MembersAbsent { .. }));
        inner.send(b"tick").unwrap();
        assert_eq!(member.recv_bytes().unwrap().0, &b"tick"[..]);
        assert!(!inner.members()[0].by_unicast);
    });
}

#[test]
fn a_name_leads_to_the_address_that_its_port_is_bound_to() {
    lab::test(|| {
        let net = Networks::new(IPV4, Ip::Both);
        let addresses = [":7000", "198.18.0.77:7001", "[fd00::2]:7002"];
        let servers = addresses.map(|it| net.serve(|| RcpSocket::bind_with(it, &net.config)));
        // It keeps the insider's link open, and with it the names that have been found.
        let _client = socket(&net.insider, &net.config);
        for (port, server) in (PORT..).zip(&servers) {
            net.assert_reaches(&net.insider, &format!("h1:{port}"), server);
        }
    });
}

#[test]
fn two_nodes_with_one_name_are_an_error_however_they_are_bound() {
    lab::test(|| {
        let lab = Lab::switch(3).ip(Ip::V4).names(["near", "twin", "twin"]).build().unwrap();
        let config = Config::new().link(LinkKind::Udp).open();
        for first in [":7000", "198.18.0.2:7000"] {
            let _twins = [(1, first), (2, "198.18.0.3:7000")]
                .map(|(host, it)| lab[host].run(|| RcpSocket::bind_with(it, &config)).unwrap());
            // A claimant that is not scheduled within milliseconds of the other goes unseen.
            eventually(|| {
                let found = lab[0].run(|| socket(&lab[0], &config).resolve("twin:7000"));
                found.is_err_and(|it| matches!(Error::of(&it), Some(Error::AmbiguousName { .. })))
            });
        }
    });
}

#[test]
fn what_a_bound_address_rules_out_is_refused_at_once() {
    lab::test(|| {
        let net = Networks::new(IPV4, Ip::Both);
        let bind =
            |address, config: Config| net.server.run(|| RcpSocket::bind_with(address, &config));
        let error: Error = failure(bind(at(IPV4.outer), net.on_eth0()));
        assert_mentions(&error, &[IPV4.outer, "RCP_INTERFACE"]);
        let error: Error = failure(bind(at(IPV4.outsider), net.config.clone()));
        assert_mentions(&error, &[IPV4.outsider, "not this node's"]);
        let server = bind(at(IPV4.first), net.config.clone()).unwrap();
        let error: Error = failure(server.send_to(b"hello", "[fd00::1]:7000"));
        assert_mentions(&error, &["version of IP"]);
    });
}

#[test]
fn a_socket_on_localhost_is_on_no_network() {
    lab::test(|| {
        let net = Networks::new(IPV4, Ip::Both);
        for link in [LinkKind::Udp, LinkKind::Packet] {
            for address in ["localhost:7000", "127.0.0.1:7000", "[::1]:7000"] {
                let server = net.serve(|| RcpSocket::bind_with(address, &net.on_eth0().link(link)));
                let client = socket(&net.insider, &net.impatient().link(link));
                let to = match link {
                    LinkKind::Udp => at(IPV4.first).to_string(),
                    _ => format!("[{}]:7000", net.server.mac()),
                };
                lost_peer(client.send_to_sync(b"let me in", to));
                assert!(matches!(failure(client.resolve("h1:7000")), Error::UnknownName { .. }));
                net.assert_reaches(&net.server, address, &server);
            }
        }
    });
}
