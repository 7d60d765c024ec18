use super::*;
use crate::lab::{Keep, Lab, Rate};
use crate::link::PacketLink;

pub(super) fn open(host: &lab::Host, port: Port) -> End<PacketLink> {
    End::new(host.run(|| PacketLink::open(&interface(), ETHER_TYPE)).unwrap(), port)
}

#[test]
fn frames_of_every_size_arrive_whole() {
    lab::test(|| {
        for mtu in [1500, 9000] {
            let lab = Lab::pair().mtu(mtu).build().unwrap();
            let (mut from, mut to) = (open(&lab[0], PORT), open(&lab[1], PORT));
            assert_eq!(from.link.profile().max_frame, mtu as usize);
            exchange(&mut from, &mut to, mac_of(&lab[1]));
            overflow(&mut from, &mut to, mac_of(&lab[1]));
        }
    });
}

#[test]
fn frames_for_others_do_not_even_wake_the_link() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let (mut from, mut to) = (open(&lab[0], PORT), open(&lab[1], PORT));
        let host = mac_of(&lab[1]);
        to.link.open_port(Port(7002)).unwrap();
        to.link.open_port(Port(7003)).unwrap();
        to.link.close_port(Port(7003));
        for port in [6999, 7001, 7003] {
            from.send(host, Port(port), 100);
        }
        from.send(Host::new(NETWORK, &[2, 0, 0, 0, 0, 99]), PORT, 100);
        from.multicast(Multicast { selector: None, port: PORT });
        let mut foreign = frame(PORT, 100);
        foreign[0] ^= 1;
        from.send_all(Addr { host, port: PORT }, &[foreign]);
        assert!(!to.is_readable_within(Duration::from_millis(100)));
        assert!(lab[1].traffic().unwrap().frames_received >= 6);
        to.expect(&[from.send(host, Port(7002), 100), from.multicast(Multicast::EVERYONE)]);
    });
}

#[test]
fn thousands_of_ports_are_told_apart() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let (mut from, mut to) = (open(&lab[0], PORT), open(&lab[1], Port(1)));
        let is_open = |port: &u16| port.is_multiple_of(3);
        for port in (2..6000).filter(is_open).map(Port) {
            to.link.open_port(port).unwrap();
            to.link.join(Multicast { selector: None, port }).unwrap();
        }
        let mut wanted = Vec::new();
        for port in (2..6000).step_by(7) {
            let frame = from.send(mac_of(&lab[1]), Port(port), 64);
            wanted.extend(is_open(&port).then_some(frame));
        }
        to.expect(&wanted);
    });
}

#[test]
fn joining_opens_the_filter_of_the_interface() {
    lab::test(|| {
        let lab = Lab::switch(2).macvlan().build().unwrap();
        let (mut from, mut to) = (open(&lab[0], PORT), open(&lab[1], PORT));
        // With the port open, only the interface can keep the set's frames out.
        let broadcast = Multicast { selector: None, ..SET };
        to.link.join(broadcast).unwrap();
        // A macvlan filters by a hash with a random salt, so about one set in 60 passes by chance.
        let mut sets = (1..=8).map(|last| Multicast { selector: Some([1, 2, 3, last]), ..SET });
        let is_kept_out = |set: &Multicast| {
            from.multicast(*set);
            from.multicast(broadcast);
            let heard = to.receive_from(1).len();
            std::thread::sleep(Duration::from_millis(50));
            heard + to.poll().len() == 1
        };
        let set = sets.find(is_kept_out).expect("the interface filters nothing");

        to.link.join(set).unwrap();
        // The kernel may update an interface's filter a moment after it is told to.
        let deadline = Instant::now() + TIMEOUT;
        while !to.is_readable_within(Duration::from_millis(10)) {
            from.multicast(set);
            assert!(Instant::now() < deadline, "the set is not heard");
        }
    });
}

#[test]
fn a_tiny_transmit_queue_holds_frames_back_and_loses_none() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        lab[0]
            .limit_transmit_queue(Rate { bits_per_second: 50_000_000, queue_bytes: 5000 })
            .unwrap();
        let (mut from, mut to) = (open(&lab[0], PORT), open(&lab[1], PORT));
        let frames: Vec<_> = (0..500).map(|_| frame(PORT, 1500)).collect();
        from.send_all(Addr { host: mac_of(&lab[1]), port: PORT }, &frames);
        to.expect(&frames);
        assert!(lab[0].dropped_frames().unwrap() > 0, "the queue never refused a frame");
    });
}

#[test]
fn a_frame_that_cannot_go_does_not_hold_up_the_next() {
    lab::test(|| {
        let lab = Lab::pair().mtu(9000).build().unwrap();
        lab[1].set_mtu(1500).unwrap();
        let (mut from, mut to) = (open(&lab[0], PORT), open(&lab[1], PORT));
        let frames = [frame(PORT, 9000), frame(PORT, 1500)];
        from.send_all(Addr { host: mac_of(&lab[1]), port: PORT }, &frames);
        to.expect(&frames[1..]);
        assert_eq!(from.link.counters().send_failures, 1);
    });
}

#[test]
fn a_new_mtu_changes_the_profile() {
    lab::test(|| {
        let lab = Lab::pair().mtu(9000).build().unwrap();
        let mut link = open(&lab[0], PORT).link;
        assert!(!link.maintain().unwrap());
        lab[0].set_mtu(1400).unwrap();
        assert!(link.maintain().unwrap());
        assert_eq!((link.profile().max_frame, link.profile().usual_frame), (1400, 1400));
    });
}

/// Takes the first host's interface down and up, and then away.
pub(super) fn outage_heals_and_removal_ends(lab: &Lab, mut end: End<impl Link>) {
    let mut peer = open(&lab[1], PORT);
    lab[0].set_link_up(false).unwrap();
    assert!(end.is_readable_within(TIMEOUT));
    end.link.maintain().unwrap();
    assert!(!end.is_readable_within(Duration::ZERO), "a sleeper would spin");
    end.send(mac_of(&lab[1]), PORT, 100);
    assert_eq!(end.link.counters().send_failures, 1);

    lab[0].set_link_up(true).unwrap();
    end.link.maintain().unwrap();
    peer.expect(&[end.send(mac_of(&lab[1]), PORT, 100)]);
    end.expect(&[peer.send(mac_of(&lab[0]), PORT, 100)]);

    lab[0].remove_interface().unwrap();
    assert!(end.is_readable_within(TIMEOUT));
    let error = end.link.maintain().unwrap_err();
    assert!(matches!(cause(&error), LinkError::InterfaceRemoved { .. }), "{error}");
}

#[test]
fn an_outage_heals_and_removal_ends_the_link() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        outage_heals_and_removal_ends(&lab, open(&lab[0], PORT));
    });
}

#[test]
fn cap_net_raw_is_needed_and_enough() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let open_with = |keep| {
            lab[0].run(|| {
                lab::drop_privileges(keep).unwrap();
                PacketLink::open(&interface(), ETHER_TYPE)?.join(SET)
            })
        };
        open_with(Keep::NetRaw).unwrap();
        let message = open_with(Keep::Nothing).unwrap_err().to_string();
        assert!(message.contains("setcap cap_net_raw+ep") && message.contains("RCP_LINK=udp"));
    });
}
