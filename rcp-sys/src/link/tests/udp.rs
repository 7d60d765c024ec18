use std::io::ErrorKind;
use std::net::Ipv4Addr;

use super::*;
use crate::lab::{Ip, Keep, Lab};
use crate::link::{Confinement, Purpose, UdpLink, host_of};

fn open(host: &lab::Host, port: Port, sets: &[Multicast]) -> End<UdpLink> {
    host.run(|| {
        lab::drop_privileges(Keep::Nothing).unwrap();
        let mut link =
            UdpLink::open(Some(&interface()), Confinement::default(), Purpose::Primary).unwrap();
        sets.iter().for_each(|&set| link.join(set).unwrap());
        End::new(link, port)
    })
}

fn ip_of(host: &lab::Host, ip: Ip) -> Host {
    host_of(if ip == Ip::V4 { host.ipv4().into() } else { host.ipv6().into() })
}

#[test]
fn frames_of_every_size_cross_a_router_in_both_versions_of_ip() {
    lab::test(|| {
        for (ip, mtu, longest) in [(Ip::V4, 1500, 1472), (Ip::V6, 1500, 1452), (Ip::V4, 9000, 8972)]
        {
            let lab = Lab::router(2).ip(ip).mtu(mtu).build().unwrap();
            let (mut from, mut to) = (open(&lab[0], PORT, &[]), open(&lab[1], PORT, &[]));
            assert_eq!(from.link.profile().max_frame, longest);
            exchange(&mut from, &mut to, ip_of(&lab[1], ip));
            overflow(&mut from, &mut to, ip_of(&lab[1], ip));
        }
    });
}

#[test]
fn a_batch_of_equal_frames_is_one_packet_to_the_kernel() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        let (mut from, mut to) = (open(&lab[0], PORT, &[]), open(&lab[1], PORT, &[]));
        let frames: Vec<_> = (0..40).map(|_| frame(PORT, 1472)).chain([frame(PORT, 99)]).collect();
        from.send_all(Addr { host: ip_of(&lab[1], Ip::V4), port: PORT }, &frames);
        to.expect(&frames);
        assert!(lab[0].traffic().unwrap().frames_sent < 5);
    });
}

#[test]
fn a_frame_over_the_mtu_is_dropped_and_never_fragmented() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        let (mut from, mut to) = (open(&lab[0], PORT, &[]), open(&lab[1], PORT, &[]));
        lab[0].set_mtu(1400).unwrap();
        let frames = [frame(PORT, 1472), frame(PORT, 1472), frame(PORT, 1000)];
        from.send_all(Addr { host: ip_of(&lab[1], Ip::V4), port: PORT }, &frames);
        to.expect(&frames[2..]);
        assert_eq!(from.link.counters().send_failures, 2);
        assert!(from.link.maintain().unwrap());
        assert_eq!(from.link.profile().max_frame, 1372);
    });
}

#[test]
fn answers_come_from_the_address_that_was_sent_to() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let open = |port| {
            lab[0].run(|| {
                End::new(
                    UdpLink::open(None, Confinement::default(), Purpose::Primary).unwrap(),
                    Port(port),
                )
            })
        };
        let (mut client, mut server) = (open(1), open(2));
        let second_address = host_of(Ipv4Addr::new(127, 0, 0, 2).into());
        client.send(second_address, server.port, 100);
        let source = server.receive_from(1)[0].0;
        let answer = server.send(source, client.port, 100);
        assert_eq!(client.receive_from(1), [(second_address, answer)]);
    });
}

#[test]
fn a_set_reaches_every_listening_process_of_other_hosts() {
    lab::test(|| {
        for ip in [Ip::V4, Ip::V6] {
            let lab = Lab::switch(2).ip(ip).build().unwrap();
            let sets = [SET, Multicast { selector: None, port: Port(10) }];
            let mut from = open(&lab[0], PORT, &sets);
            let mut members = [7001, 7002].map(|port| open(&lab[1], Port(port), &sets));
            let mut outsider = open(&lab[1], Port(7003), &[]);
            let frames = [sets[0], sets[1], Multicast::EVERYONE].map(|set| from.multicast(set));
            members.iter_mut().for_each(|member| member.expect(&frames));
            outsider.expect(&frames[2..]);
            assert_eq!(from.poll(), []);
        }
    });
}

#[test]
fn a_set_is_reached_by_unicast_at_its_own_port_or_at_a_members() {
    lab::test(|| {
        let lab = Lab::router(2).ip(Ip::V4).build().unwrap();
        let (mut from, mut to) = (open(&lab[0], PORT, &[]), open(&lab[1], PORT, &[SET]));
        for port in [SET.port, PORT] {
            let frames = [frame_for_set(SET)];
            from.send_all(Addr { host: ip_of(&lab[1], Ip::V4), port }, &frames);
            to.expect(&frames);
        }
    });
}

#[test]
fn a_privileged_port_is_refused_with_its_remedy() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let error = lab[0].run(|| {
            lab::drop_privileges(Keep::Nothing).unwrap();
            UdpLink::open(None, Confinement::default(), Purpose::Primary)
                .unwrap()
                .open_port(Port(80))
                .unwrap_err()
        });
        assert_eq!(cause(&error), &LinkError::PrivilegedPort { port: 80 });
    });
}

#[test]
fn ports_of_other_programs_and_of_sets_are_in_use() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        lab[0].run(|| {
            let _other = std::net::UdpSocket::bind("0.0.0.0:53").unwrap();
            let mut link = UdpLink::open(None, Confinement::default(), Purpose::Primary).unwrap();
            for port in [53, 61500] {
                assert_eq!(link.open_port(Port(port)).unwrap_err().kind(), ErrorKind::AddrInUse);
            }
        });
    });
}
