//! The default link, in each mix of privilege, addresses and firewall, and on several interfaces.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use pnet::ipnetwork::IpNetwork;
use pnet::util::MacAddr;
use rcp_sys::diagnosis::{self, PathStatus};
use rcp_sys::lab::{self, Direction, Host, Ip, Keep, Lab, Rate};
use rcp_sys::{
    Config, GroupReceiver, GroupSender, Key, LinkKind, RcpAddr, RcpListener, RcpSocket, RcpStream,
    Slow,
};

use crate::bed::{PATIENCE, SHORT_TIMEOUT};
use crate::support::{
    MIB, assert_mentions, assert_receives, assert_receives_nothing, eventually, payload,
};

const RAILS: &str = "eth0,eth1";

fn keyed() -> Config {
    Config::new().key("4b".repeat(32).parse::<Key>().unwrap()).peer_timeout(PATIENCE)
}

fn open() -> Config {
    Config::new().open().peer_timeout(PATIENCE)
}

fn with_privilege<T: Send>(host: &Host, keep: Keep, work: impl FnOnce() -> T + Send) -> T {
    host.run(|| {
        lab::drop_privileges(keep).unwrap();
        work()
    })
}

fn bind(host: &Host, keep: Keep, address: &str, config: &Config) -> RcpSocket {
    let socket = with_privilege(host, keep, || RcpSocket::bind_with(address, config)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_linger(Some(Duration::from_millis(100))).unwrap();
    socket
}

fn pair(lab: &Lab, config: &Config) -> [RcpSocket; 2] {
    [0, 1].map(|host| bind(&lab[host], Keep::NetRaw, ":7000", config))
}

/// Sends a short and a long message each way. Returns the one address that the server saw.
fn converse(client: &RcpSocket, server: &RcpSocket, to: RcpAddr) -> RcpAddr {
    let [first, second] = [64, MIB].map(|len| {
        let message = payload(fastrand::u64(..), len);
        client.send_to(&message, to).unwrap();
        let caller = assert_receives(server, &message);
        server.send_to(&message, caller).unwrap();
        assert_eq!(assert_receives(client, &message), to);
        caller
    });
    assert_eq!(first, second);
    first
}

fn paths(host: &Host) -> Vec<PathStatus> {
    let links = host.run(diagnosis::processes).unwrap().into_iter().map(|it| it.status.unwrap());
    let peers = links.flat_map(|link| link.endpoints).flat_map(|endpoint| endpoint.peers);
    peers.flat_map(|peer| peer.paths).collect()
}

/// Converses until the first host's paths that carry something are these.
#[track_caller]
fn assert_comes_to_use(
    lab: &Lab,
    [client, server]: &[RcpSocket; 2],
    to: RcpAddr,
    expected: &[&str],
) -> RcpAddr {
    let caller = converse(client, server, to);
    eventually(|| {
        assert_eq!(converse(client, server, to), caller);
        let used =
            paths(&lab[0]).into_iter().filter(|it| ["all", "short", "bulk"].contains(&&*it.usage));
        let mut used = Vec::from_iter(used.map(|it| format!("{}: {}", it.link, it.usage)));
        used.sort();
        used == expected
    });
    caller
}

fn by_name(lab: &Lab, client: &RcpSocket) -> RcpAddr {
    lab[0].run(|| client.resolve("h1:7000")).unwrap()
}

const BOTH: [&str; 2] = ["packet eth0: short", "udp eth0: bulk"];

#[test]
fn short_messages_go_raw_and_bulk_by_udp_whatever_the_addresses_are() {
    lab::test(|| {
        for (ip, config) in [(Ip::V4, keyed()), (Ip::V6, keyed()), (Ip::Both, open())] {
            let lab = Lab::switch(2).ip(ip).build().unwrap();
            let sockets = pair(&lab, &config);
            let to = by_name(&lab, &sockets[0]);
            assert_eq!(
                assert_comes_to_use(&lab, &sockets, to, &BOTH),
                sockets[0].local_addr().unwrap()
            );
            let sent = || paths(&lab[0]).iter().find(|it| it.usage == "bulk").unwrap().frames_sent;
            let before = sent();
            converse(&sockets[0], &sockets[1], to);
            assert!(sent() - before > 700);
        }
    });
}

#[test]
fn with_no_ip_address_all_goes_raw_until_there_is_one() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let sockets = pair(&lab, &keyed());
        let to = by_name(&lab, &sockets[0]);
        assert_comes_to_use(&lab, &sockets, to, &["packet eth0: all"]);
        for host in lab.hosts() {
            host.add_address(lab::INTERFACE, IpNetwork::new(host.ipv4().into(), 24).unwrap())
                .unwrap();
        }
        assert_comes_to_use(&lab, &sockets, to, &BOTH);
    });
}

#[test]
fn a_firewall_costs_only_speed_even_if_the_peer_is_given_by_its_ip_address() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).wire().relays([1]).build().unwrap();
        let block = |is_on: bool| {
            lab[1]
                .relay()
                .set_filter(Direction::ToHost, move |frame| !is_on || frame[12..14] != [8, 0])
        };
        block(true);
        let sockets = pair(&lab, &keyed());
        let to = RcpAddr::from(SocketAddr::from((lab[1].ipv4(), 7000)));
        let caller = assert_comes_to_use(&lab, &sockets, to, &["packet eth0: all"]);
        assert_eq!(caller.to_string(), format!("{}:7000", lab[0].ipv4()));
        block(false);
        assert_comes_to_use(&lab, &sockets, to, &BOTH);
        block(true);
        assert_comes_to_use(&lab, &sockets, to, &["packet eth0: all"]);
    });
}

#[test]
fn privileged_and_unprivileged_hosts_find_each_other_by_name() {
    lab::test(|| {
        for keep in
            [[Keep::Nothing; 2], [Keep::NetRaw, Keep::Nothing], [Keep::Nothing, Keep::NetRaw]]
        {
            let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
            let sockets = [0, 1].map(|host| bind(&lab[host], keep[host], ":7000", &keyed()));
            let caller =
                assert_comes_to_use(&lab, &sockets, by_name(&lab, &sockets[0]), &["udp eth0: all"]);
            assert_eq!(lab[1].run(|| sockets[1].resolve("h0:7000")).unwrap(), caller);
        }
    });
}

#[test]
fn an_unprivileged_program_is_reached_beside_a_privileged_one() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
        let server = bind(&lab[1], Keep::Nothing, ":7000", &keyed());
        let neighbour = bind(&lab[1], Keep::NetRaw, ":7001", &keyed().worker(1));
        let sockets = [bind(&lab[0], Keep::NetRaw, ":7000", &keyed()), server];
        assert_comes_to_use(&lab, &sockets, by_name(&lab, &sockets[0]), &["udp eth0: all"]);
        lab[1].run(|| converse(&neighbour, &sockets[1], neighbour.resolve("h1:7000").unwrap()));
    });
}

#[test]
fn a_router_is_crossed_with_privilege_or_without() {
    lab::test(|| {
        for keep in [Keep::Nothing, Keep::NetRaw] {
            let lab = Lab::router(2).build().unwrap();
            let sockets = [0, 1].map(|host| bind(&lab[host], keep, ":7000", &keyed()));
            let to = RcpAddr::from(SocketAddr::from((lab[1].ipv4(), 7000)));
            assert_comes_to_use(&lab, &sockets, to, &["udp eth0: all"]);
        }
    });
}

#[test]
fn a_group_has_members_of_either_privilege() {
    lab::test(|| {
        for keep in [Keep::NetRaw, Keep::Nothing] {
            let lab = Lab::switch(3).ip(Ip::V4).build().unwrap();
            let sender = with_privilege(&lab[0], keep, || {
                GroupSender::bind_with("news", Slow::Wait, &keyed())
            })
            .unwrap();
            let members = [(1, Keep::NetRaw), (2, Keep::Nothing)].map(|(host, keep)| {
                with_privilege(&lab[host], keep, || GroupReceiver::join_with("news", &keyed()))
                    .unwrap()
            });
            eventually(|| sender.members().len() == 2);
            let messages = [payload(1, MIB), payload(2, 64)];
            messages.iter().for_each(|message| _ = sender.send(message).unwrap());
            for member in &members {
                member.set_read_timeout(Some(PATIENCE)).unwrap();
                assert!(messages.iter().all(|message| member.recv_bytes().unwrap().0 == *message));
            }
            assert_eq!(sender.members().len(), 2);
        }
    });
}

#[test]
fn a_udp_port_that_is_taken_or_privileged_fails_no_bind_and_costs_no_speed() {
    lab::test(|| {
        let lab = Lab::switch(3).ip(Ip::V4).build().unwrap();
        let _taken = [0, 1].map(|host| lab[host].run(|| UdpSocket::bind("0.0.0.0:7000")).unwrap());
        let sockets = pair(&lab, &keyed());
        assert_comes_to_use(&lab, &sockets, by_name(&lab, &sockets[0]), &BOTH);
        let unprivileged = bind(&lab[2], Keep::Nothing, ":0", &keyed());
        for (port, server) in
            [(7000, &sockets[1]), (80, &bind(&lab[1], Keep::NetRaw, ":80", &keyed()))]
        {
            converse(&unprivileged, server, SocketAddr::from((lab[1].ipv4(), port)).into());
        }
    });
}

#[test]
fn without_a_key_nothing_opens_a_session_over_ip() {
    lab::test(|| {
        let lab = Lab::switch(3).ip(Ip::V4).build().unwrap();
        let sockets = pair(&lab, &open());
        assert_comes_to_use(&lab, &sockets, by_name(&lab, &sockets[0]), &BOTH);
        let used: SocketAddr =
            paths(&lab[0]).iter().find(|it| it.usage == "bulk").unwrap().address.parse().unwrap();
        let stranger = bind(
            &lab[2],
            Keep::Nothing,
            ":0",
            &open().link(LinkKind::Udp).peer_timeout(SHORT_TIMEOUT),
        );
        let _same_number = bind(&lab[1], Keep::NetRaw, &format!(":{}", used.port()), &open());
        for to in [used, (lab[1].ipv4(), 7000).into()] {
            assert!(stranger.send_to_sync(b"hello", to).is_err());
        }
        assert_receives_nothing(&sockets[1]);
        assert_mentions(
            &sockets[0].send_to(b"hello", used).unwrap_err(),
            &["without a key", "RCP_LINK=udp"],
        );
        let refused =
            with_privilege(&lab[2], Keep::Nothing, || RcpSocket::bind_with(":0", &open()));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::PermissionDenied);
    });
}

#[test]
fn a_connect_by_ip_address_that_lacks_a_key_or_the_udp_link_fails_at_once_and_says_which() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
        let _listener = lab[1].run(|| RcpListener::bind_with(":7000", &open())).unwrap();
        let to = SocketAddr::from((lab[1].ipv4(), 7000));
        for (config, kind, cause) in [
            (open(), ErrorKind::InvalidInput, "without a key, give"),
            (open().link(LinkKind::Udp), ErrorKind::ConnectionRefused, "A server with no key"),
            (keyed(), ErrorKind::ConnectionRefused, "A server with no key"),
        ] {
            let error = lab[0].run(|| RcpStream::connect_with(to, &config)).unwrap_err();
            assert_eq!(error.kind(), kind, "{error}");
            assert_mentions(&error, &[cause, "RCP_LINK=udp"]);
        }
        let socket = bind(&lab[0], Keep::NetRaw, ":0", &open());
        assert_mentions(&socket.connect(to).unwrap_err(), &["without a key, give"]);
    });
}

#[test]
fn bulk_that_meets_a_queue_beyond_a_router_has_further_source_ports_proved() {
    lab::test(|| {
        let lab = Lab::router(2).build().unwrap();
        lab[1]
            .limit(Direction::ToHost, Rate { bits_per_second: 200_000_000, queue_bytes: 256 << 10 })
            .unwrap();
        let [client, server] =
            [0, 1].map(|host| bind(&lab[host], Keep::Nothing, ":7000", &keyed()));
        let to = RcpAddr::from(SocketAddr::from((lab[1].ipv4(), 7000)));
        lab[0].run(|| {
            eventually(|| {
                converse(&client, &server, to);
                let proved = paths(&lab[1]).into_iter().filter(|it| it.usage != "unproved");
                HashSet::<String>::from_iter(proved.map(|it| it.address)).len() >= 8
            });
        });
    });
}

/// Two hosts with two cables, each with a subnet.
fn rails() -> Lab {
    let lab = Lab::pair().ip(Ip::V4).build().unwrap();
    lab[0].add_cable(&lab[1], "eth1").unwrap();
    for (host, address) in lab.hosts().iter().zip(["10.1.0.1/24", "10.1.0.2/24"]) {
        host.add_address("eth1", address.parse().unwrap()).unwrap();
    }
    lab
}

#[test]
fn a_key_holder_gains_reach_only_through_the_chosen_interface() {
    lab::test(|| {
        let lab = rails();
        let server = bind(&lab[1], Keep::NetRaw, ":7000", &keyed().interface("eth0"));
        let client = bind(
            &lab[0],
            Keep::NetRaw,
            ":0",
            &keyed().interface("eth1").peer_timeout(SHORT_TIMEOUT),
        );
        for to in ["10.1.0.2:7000".into(), format!("{}:7000", lab[1].ipv4())] {
            assert!(client.send_to_sync(b"hello", to).is_err());
        }
        assert_receives_nothing(&server);
    });
}

const ON_BOTH_RAILS: [&str; 3] = ["packet eth0: short", "udp eth0: bulk", "udp eth1: bulk"];
const ON_THE_SECOND: [&str; 2] = ["packet eth1: short", "udp eth1: bulk"];

#[test]
fn one_session_uses_every_interface_and_outlives_any_one() {
    lab::test(|| {
        let lab = rails();
        let sockets = pair(&lab, &keyed().interface(RAILS));
        let to = by_name(&lab, &sockets[0]);
        let caller = assert_comes_to_use(&lab, &sockets, to, &ON_BOTH_RAILS);
        let check =
            |expected| assert_eq!(assert_comes_to_use(&lab, &sockets, to, expected), caller);
        lab[1].set_link_up(false).unwrap();
        check(&ON_THE_SECOND);
        lab[1].set_link_up(true).unwrap();
        check(&ON_BOTH_RAILS);
        lab[1].remove_interface().unwrap();
        check(&ON_THE_SECOND);
    });
}

/// Removes the first cable of [`rails`], has `check` see to the rest, and lays it anew.
fn replace_first_cable(lab: &Lab, check: impl FnOnce()) {
    lab[1].remove_interface().unwrap();
    check();
    lab[0].add_cable(&lab[1], lab::INTERFACE).unwrap();
    for host in lab.hosts() {
        host.add_address(lab::INTERFACE, IpNetwork::new(host.ipv4().into(), 24).unwrap()).unwrap();
    }
}

fn assert_uses_an_interface_again(link: LinkKind, keep: Keep, both: &[&str], second: &[&str]) {
    let (lab, config) = (rails(), keyed().interface(RAILS).link(link));
    let sockets = [0, 1].map(|host| bind(&lab[host], keep, ":7000", &config));
    let to = by_name(&lab, &sockets[0]);
    let caller = assert_comes_to_use(&lab, &sockets, to, both);
    let check = |expected| assert_eq!(assert_comes_to_use(&lab, &sockets, to, expected), caller);
    for _ in 0..2 {
        replace_first_cable(&lab, || check(second));
        check(both);
    }
}

#[test]
fn an_interface_that_is_removed_and_created_anew_is_used_again() {
    lab::test(|| {
        assert_uses_an_interface_again(
            LinkKind::Auto,
            Keep::NetRaw,
            &ON_BOTH_RAILS,
            &ON_THE_SECOND,
        );
        for (link, keep) in [(LinkKind::Packet, Keep::NetRaw), (LinkKind::Udp, Keep::Nothing)] {
            let uses = ["eth0: all", "eth1: bulk", "eth1: all"].map(|it| format!("{link} {it}"));
            assert_uses_an_interface_again(link, keep, &[&uses[0], &uses[1]], &[&uses[2]]);
        }
    });
}

#[test]
fn a_member_hears_its_group_on_an_interface_that_has_been_created_anew() {
    lab::test(|| {
        for (link, keep) in [(LinkKind::Packet, Keep::NetRaw), (LinkKind::Udp, Keep::Nothing)] {
            let (lab, config) = (rails(), keyed().link(link));
            let both = config.clone().interface(RAILS);
            let member = with_privilege(&lab[1], keep, || GroupReceiver::join_with("news", &both));
            replace_first_cable(&lab, || {});
            let first = config.interface(lab::INTERFACE);
            let sender = lab[0].run(|| GroupSender::bind_with("news", Slow::Wait, &first)).unwrap();
            let member = member.unwrap();
            eventually(|| sender.members().len() == 1);
            let message = payload(1, MIB);
            sender.send(&message).unwrap();
            assert_eq!(member.recv_bytes().unwrap().0, message);
            assert!(!sender.members()[0].by_unicast, "{link}");
        }
    });
}

#[test]
fn every_link_that_is_named_takes_several_interfaces_and_stays_alone() {
    lab::test(|| {
        for link in [LinkKind::Packet, LinkKind::Udp] {
            let lab = rails();
            let sockets = pair(&lab, &keyed().interface(RAILS).link(link));
            let expected = [format!("{link} eth0: all"), format!("{link} eth1: bulk")];
            assert_comes_to_use(
                &lab,
                &sockets,
                by_name(&lab, &sockets[0]),
                &expected.each_ref().map(|it| &**it),
            );
        }
    });
}

#[test]
fn a_host_that_answers_on_two_interfaces_of_one_segment_is_one_host() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
        lab[1].add_macvlan("eth1").unwrap();
        let sockets = [
            bind(&lab[0], Keep::NetRaw, ":7000", &keyed()),
            bind(&lab[1], Keep::NetRaw, ":7000", &keyed().interface(RAILS)),
        ];
        assert_eq!(by_name(&lab, &sockets[0]), sockets[1].local_addr().unwrap());
    });
}

#[test]
fn a_name_leads_to_the_interface_on_which_the_port_is_bound() {
    lab::test(|| {
        let lab = Lab::switch(2).build().unwrap();
        lab[1].add_macvlan("eth1").unwrap();
        let client = bind(&lab[0], Keep::NetRaw, ":0", &keyed());
        let servers = [(7000, "eth0"), (7001, "eth1")].map(|(port, name)| {
            bind(&lab[1], Keep::NetRaw, &format!(":{port}"), &keyed().interface(name))
        });
        for address in servers.iter().map(|server| server.local_addr().unwrap()) {
            assert_eq!(client.resolve(("h1", address.port())).unwrap(), address);
        }
    });
}

#[test]
fn an_ip_address_leads_to_a_peer_on_raw_frames_alone_and_to_this_host() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
        let client = bind(&lab[0], Keep::NetRaw, ":0", &keyed());
        for (host, config) in [(&lab[1], keyed().link(LinkKind::Packet)), (&lab[0], keyed())] {
            let server = bind(host, Keep::NetRaw, ":7000", &config);
            lab[0].run(|| converse(&client, &server, SocketAddr::from((host.ipv4(), 7000)).into()));
            let _listener = host.run(|| RcpListener::bind_with(":7001", &config)).unwrap();
            lab[0].run(|| RcpStream::connect_with((host.ipv4(), 7001), &keyed())).unwrap();
        }
    });
}

#[test]
fn a_session_follows_a_new_mac_and_a_new_ip_address() {
    lab::test(|| {
        for mover in [0, 1] {
            let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
            let sockets = pair(&lab, &keyed());
            let to = by_name(&lab, &sockets[0]);
            let caller = assert_comes_to_use(&lab, &sockets, to, &BOTH);
            let has_path_to = |address: &str| {
                assert_eq!(assert_comes_to_use(&lab, &sockets, to, &BOTH), caller);
                paths(&lab[1 - mover]).iter().any(|it| it.address.contains(address))
            };
            lab[mover].set_mac(MacAddr::new(2, 0, 0, 0, 0, 0x77)).unwrap();
            lab[1 - mover].forget_neighbour(lab[mover].ipv4().into()).unwrap();
            eventually(|| has_path_to("02:00:00:00:00:77"));
            lab[mover]
                .remove_address(
                    lab::INTERFACE,
                    IpNetwork::new(lab[mover].ipv4().into(), 24).unwrap(),
                )
                .unwrap();
            lab[mover].add_address(lab::INTERFACE, "198.18.0.77/24".parse().unwrap()).unwrap();
            eventually(|| has_path_to("198.18.0.77"));
        }
    });
}

/// Passes datagrams between one client and `server` under a port of its own, until it is stopped.
fn translate(host: &Host, front: &UdpSocket, server: SocketAddr, is_stopped: &AtomicBool) {
    let (back, mut buffer) = (host.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap(), [0; 2048]);
    [front, &back].into_iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let (mut client, started) = (None, std::time::Instant::now());
    while !is_stopped.load(Relaxed) && started.elapsed() < PATIENCE {
        while let Ok((len, from)) = front.recv_from(&mut buffer) {
            client = Some(from);
            _ = back.send_to(&buffer[..len], server);
        }
        while let (Ok(len), Some(client)) = (back.recv(&mut buffer), client) {
            _ = front.send_to(&buffer[..len], client);
        }
        thread::sleep(Duration::from_micros(100));
    }
}

#[test]
fn a_translator_may_rewrite_ports_and_change_them() {
    lab::test(|| {
        let lab = Lab::router(3).build().unwrap();
        let [client, server] =
            [0, 1].map(|host| bind(&lab[host], Keep::Nothing, ":7000", &keyed()));
        let front = lab[2].run(|| UdpSocket::bind("0.0.0.0:7000")).unwrap();
        let callers = [(); 2].map(|()| {
            let is_stopped = AtomicBool::new(false);
            thread::scope(|scope| {
                scope.spawn(|| {
                    translate(&lab[2], &front, (lab[1].ipv4(), 7000).into(), &is_stopped)
                });
                let caller =
                    converse(&client, &server, SocketAddr::from((lab[2].ipv4(), 7000)).into());
                is_stopped.store(true, Relaxed);
                caller
            })
        });
        assert_eq!(callers[0], callers[1]);
    });
}
