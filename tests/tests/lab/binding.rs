//! Ports, interfaces and privileges.

use rcp_sys::lab::{self, Keep};
use rcp_sys::{Error, LinkError, LinkKind, RcpListener, RcpSocket};

use crate::bed::{Bed, PORT, Setup};
use crate::peers;
use crate::support::*;

#[test]
fn processes_share_an_interface_and_hear_each_other() {
    Setup::PACKET.test(processes_share_a_host);
}

#[test]
fn processes_share_the_udp_link_and_hear_each_other() {
    Setup::UDP.test(processes_share_a_host);
}

fn processes_share_a_host(bed: &Bed) {
    let ports = PORT..PORT + 8;
    let _echoes: Vec<_> = ports.clone().map(|port| bed.near.start(port, peers::echo)).collect();
    let (neighbour, remote) = (bed.near.socket(0), bed.far.socket(0));
    ports.clone().for_each(|port| assert_echoes(&remote, bed.near.addr(port)));
    bed.near.host.set_carrier(false).unwrap();
    ports.for_each(|port| assert_echoes(&neighbour, bed.near.addr(port)));
    for host in ["h0", "localhost"] {
        neighbour.send_to(host.as_bytes(), (host, PORT)).unwrap();
        assert_receives(&neighbour, host.as_bytes());
    }
}

#[test]
fn a_port_has_one_owner_until_that_dies() {
    Setup::PACKET.test(|bed| {
        let (mut owner, config) = (bed.near.start(PORT, peers::deaf), bed.near.settings.config());
        for address in [":7000", "0.0.0.0:7000"] {
            let error: Error = failure(RcpSocket::bind_with(address, &config));
            assert_eq!(error, Error::PortInUse(PORT));
            assert_mentions(&error, &["7000", "choose another"]);
        }
        let _elsewhere = bed.far.socket(PORT);
        owner.kill().unwrap();

        let socket = bed.near.socket(PORT);
        assert_eq!(
            failure::<Error>(RcpListener::bind_with(":7000", &config)),
            Error::PortInUse(PORT)
        );
        socket.close().unwrap();
        assert_eq!(bed.near.listener().local_addr().unwrap(), bed.near.addr(PORT));
    });
}

#[test]
fn another_ether_type_is_another_network() {
    Setup::PACKET.test(|bed| {
        let bed = bed.impatient();
        let [near, far] =
            [&bed.near, &bed.far].map(|node| node.socket_with(0, |c| c.ether_type(0x88B6)));
        transfer(&near, &far, &[100]);
        let to = far.local_addr().unwrap();
        assert_eq!(lost_peer(bed.third.socket(0).send_to_sync(b"hello", to)).0, to);
    });
}

#[test]
fn the_packet_link_needs_cap_net_raw_and_nothing_else() {
    Setup::PACKET.test(|bed| {
        let (_echo, config) = (bed.far.start(PORT, peers::echo), bed.near.settings.config());
        let bind_with = |keep| {
            bed.near.host.run(|| {
                lab::drop_privileges(keep).unwrap();
                RcpSocket::bind_with(":0", &config)
            })
        };
        let error: LinkError = failure(bind_with(Keep::Nothing));
        assert_mentions(&error, &["bounding set", "sudo setcap cap_net_raw+ep", "RCP_LINK=udp"]);
        assert_echoes(&bind_with(Keep::NetRaw).unwrap(), bed.far.addr(PORT));
    });
}

#[test]
fn the_udp_link_needs_no_privilege() {
    Setup::UDP.test(|bed| {
        let _echo = bed.far.start(PORT, peers::echo);
        lab::drop_privileges(Keep::Nothing).unwrap();
        assert_echoes(&bed.near.settings.socket(0), bed.far.addr(PORT));
    });
}

#[test]
fn localhost_needs_no_privilege_and_no_interface() {
    Setup::LOCALHOST.test(|bed| {
        bed.near.host.remove_interface().unwrap();
        let _echo = bed.far.start(PORT, peers::echo);
        lab::drop_privileges(Keep::Nothing).unwrap();
        let socket = RcpSocket::bind_for(&bed.near.settings.config(), "localhost:7000").unwrap();
        assert_echoes(&socket, bed.far.addr(PORT));
    });
}

#[test]
fn the_xdp_link_says_what_it_lacks_and_never_switches() {
    Setup::PACKET.test(|bed| {
        lab::drop_privileges(Keep::NetRaw).unwrap();
        let config = bed.near.settings.config().link(LinkKind::Xdp);
        let error: LinkError = failure(RcpSocket::bind_with(":0", &config));
        assert!(matches!(error, LinkError::MissingPrivilege { link: "xdp", .. }), "{error}");
    });
}

#[test]
fn a_wrong_interface_is_an_error_that_lists_the_right_ones() {
    Setup::PACKET.test_on(&[|plan| plan.ip(lab::Ip::V4)], |bed| {
        let bind = |name| RcpSocket::bind_with(":0", &bed.near.settings.config().interface(name));
        assert_mentions(
            &failure::<LinkError>(bind("eth9")),
            &["\"eth9\"", "RCP_INTERFACE", "eth0"],
        );
        assert_eq!(bind("198.18.0.0/16").unwrap().link().interface.unwrap(), "eth0");
        bed.near.host.set_link_up(false).unwrap();
        assert_mentions(&failure::<LinkError>(bind("eth0")), &["ip link set eth0 up"]);
    });
}

#[test]
fn a_full_port_turns_new_peers_away_and_serves_the_old() {
    Setup::PACKET.test(|bed| {
        let far = bed.far.socket_with(PORT, |config| config.max_peers(1));
        let (first, second) = (bed.near.socket(0), bed.third.impatient().socket(0));
        transfer(&first, &far, &[100]);
        let error: Error = failure(second.send_to_sync(b"hello", bed.far.addr(PORT)));
        assert_mentions(&error, &["as many peers"]);
        transfer(&first, &far, &[100]);
    });
}
