//! The lab does what it says, as seen through the kernel's own UDP.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, setsockopt, socket, sockopt};
use nix::unistd::gethostname;
use rcp_sys::lab::Direction::{FromHost, ToHost};
use rcp_sys::lab::{self, Faults, Host, Ip, Keep, Lab, Rate};

/// A UDP socket on each of two hosts, with the neighbours already known.
struct Path {
    sender: UdpSocket,
    receiver: UdpSocket,
}

impl Path {
    fn new(lab: &Lab) -> Self {
        Self::to(&lab[0], &lab[1], lab[1].ipv4().into())
    }

    fn to(from: &Host, to: &Host, address: IpAddr) -> Self {
        let receiver = to.run(|| UdpSocket::bind("[::]:0")).unwrap();
        let sender = from.run(|| UdpSocket::bind("[::]:0")).unwrap();
        sender.connect((address, receiver.local_addr().unwrap().port())).unwrap();
        sender.send(b"first").unwrap();
        assert_eq!(receiver.recv(&mut [0; 8]).unwrap(), 5);
        receiver.set_read_timeout(Some(Duration::from_millis(400))).unwrap();
        Self { sender, receiver }
    }

    /// How many of `count` datagrams of `size` bytes arrive.
    fn carried(&self, count: usize, size: usize) -> usize {
        for _ in 0..count {
            let _ = self.sender.send(&vec![0; size]);
        }
        (0..).take_while(|_| self.receiver.recv(&mut [0; 8]).is_ok()).count()
    }
}

#[test]
fn a_host_has_its_own_name_and_interfaces() {
    lab::test(|| {
        let lab = Lab::pair().names(["first"]).mtu(9000).build().unwrap();
        assert_eq!(lab[0].run(gethostname).unwrap(), "first");
        assert_eq!(lab[1].run(gethostname).unwrap(), "h1");
        assert_eq!(lab[1].run(|| fs::read_dir("/sys/class/net").unwrap().count()), 2);
        let files = ["/sys/class/net/eth0/address", "/sys/class/net/eth0/mtu"];
        let output = lab[1].command("cat").args(files).output().unwrap();
        assert_eq!(output.stdout, b"02:00:00:00:00:02\n9000\n");
        assert!(matches!(lab[0].set_loss(ToHost, 0.5), Err(lab::Error::NoPort)));
    });
}

#[test]
fn no_lab_is_built_outside_the_private_namespaces() {
    assert!(matches!(Lab::pair().build(), Err(lab::Error::NotEntered)));
}

#[test]
#[should_panic = "the test failed in the lab"]
fn a_failure_inside_fails_the_test() {
    lab::test(|| Lab::switch(lab::MAX_HOSTS + 1).build().map(drop));
}

#[test]
fn every_shape_carries_both_ip_versions() {
    lab::test(|| {
        let switch = Lab::switch(2);
        let relayed = switch.clone().macvlan().relays([0]);
        for plan in [Lab::pair(), switch, relayed, Lab::router(2), Lab::router(2).relays([1])] {
            let lab = plan.ip(Ip::Both).build().unwrap();
            Path::new(&lab);
            Path::to(&lab[0], &lab[1], lab[1].ipv6().into());
            assert!(lab[0].traffic().unwrap().frames_sent >= 2);
        }
    });
}

#[test]
fn a_hundred_hosts_share_a_switch() {
    lab::test(|| {
        let lab = Lab::switch(100).ip(Ip::V4).build().unwrap();
        Path::to(&lab[99], &lab[50], lab[50].ipv4().into());
        assert!(lab[0].traffic().unwrap().frames_received > 0, "the broadcast reached everyone");
    });
}

#[test]
fn wire_cuts_offloaded_segments_into_frames() {
    lab::test(|| {
        for (plan, frames) in [(Lab::pair(), 1), (Lab::pair().wire(), 10)] {
            let lab = plan.ip(Ip::V4).build().unwrap();
            let path = Path::new(&lab);
            setsockopt(&path.sender, sockopt::UdpGsoSegment, &1000).unwrap();
            let before = lab[0].traffic().unwrap().frames_sent;
            assert_eq!(path.carried(1, 10_000), 10);
            assert_eq!(lab[0].traffic().unwrap().frames_sent - before, frames);
        }
    });
}

#[test]
fn kernel_loss_takes_its_share_and_is_counted() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
        let path = Path::new(&lab);
        lab[1].set_loss(ToHost, 0.5).unwrap();
        let carried = path.carried(200, 1);
        assert!((50..150).contains(&carried), "{carried}");
        assert_eq!(lab[1].dropped_frames().unwrap(), 200 - carried as u64);
        lab[1].set_loss(ToHost, 0.0).unwrap();
        assert_eq!(path.carried(10, 1), 10);
        lab[0].set_loss(FromHost, 1.0).unwrap();
        assert_eq!(path.carried(10, 1), 0);
    });
}

#[test]
fn a_bottleneck_drops_what_its_queue_cannot_hold() {
    lab::test(|| {
        const RATE: Rate = Rate { bits_per_second: 100_000, queue_bytes: 2000 };
        let limits: [fn(&Lab) -> _; 3] = [
            |lab| lab[0].limit_transmit_queue(RATE),
            |lab| lab[0].limit(FromHost, RATE),
            |lab| lab[1].limit(ToHost, RATE),
        ];
        for limit in limits {
            let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
            let path = Path::new(&lab);
            limit(&lab).unwrap();
            let carried = path.carried(80, 1000) as u64;
            let dropped: u64 = lab.hosts().iter().map(|host| host.dropped_frames().unwrap()).sum();
            assert!(carried >= 30 && dropped > 0 && carried + dropped <= 80, "{carried} {dropped}");
        }
    });
}

#[test]
fn a_port_can_filter_multicast_and_pass_broadcast() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
        let path = Path::new(&lab);
        let port = path.receiver.local_addr().unwrap().port();
        path.sender.set_broadcast(true).unwrap();
        lab[1].set_multicast_filtered(true).unwrap();
        path.sender.connect((Ipv4Addr::new(224, 0, 0, 1), port)).unwrap();
        assert_eq!((path.carried(3, 1), lab[1].dropped_frames().unwrap()), (0, 3));
        path.sender.connect((Ipv4Addr::new(198, 18, 0, 255), port)).unwrap();
        assert_eq!(path.carried(3, 1), 3);
    });
}

#[test]
fn links_go_down_and_come_back() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).build().unwrap();
        let path = Path::new(&lab);
        for set in [Host::set_link_up, Host::set_carrier] {
            set(&lab[1], false).unwrap();
            assert_eq!(path.carried(1, 1), 0);
            set(&lab[1], true).unwrap();
            assert_eq!(path.carried(1, 1), 1);
        }
        lab[1].set_port_mtu(1000).unwrap();
        assert_eq!((path.carried(1, 900), path.carried(1, 1100)), (1, 0));
        lab[1].remove_interface().unwrap();
        assert!(lab[1].traffic().is_err());
    });
}

#[test]
fn a_relay_does_what_it_counts_and_repeats_it_for_a_seed() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).relays([1]).build().unwrap();
        let (path, relay) = (Path::new(&lab), lab[1].relay());
        let faults =
            Faults { seed: 7, loss: 0.1, burst: 0.05, burst_frames: 4, ..Faults::default() };
        let faults = Faults { duplication: 0.1, reordering: 0.2, padding: true, ..faults };
        relay.set_faults(ToHost, faults);
        let carried = path.carried(100, 1) as u64;
        let counts = relay.counts(ToHost);
        assert_eq!(carried, 100 - counts.lost + counts.duplicated);
        assert!(counts.bursts > 0 && counts.duplicated > 0 && counts.padded > 0, "{counts:?}");
        relay.set_faults(ToHost, faults);
        assert_eq!(path.carried(100, 1) as u64, carried);
        assert!(relay.counts(ToHost).reordered > 0);

        relay.set_faults(ToHost, Faults { damage: 1.0, ..Faults::default() });
        assert_eq!((path.carried(20, 500), relay.counts(ToHost).damaged), (0, 20));
    });
}

#[test]
fn a_relay_delays_captures_and_injects() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::V4).relays([1]).build().unwrap();
        let (path, relay) = (Path::new(&lab), lab[1].relay());
        let delay = Duration::from_millis(30);
        relay.set_faults(ToHost, Faults { delay, ..Faults::default() });
        relay.start_capture();
        let start = Instant::now();
        path.sender.send(b"again").unwrap();
        path.receiver.set_read_timeout(None).unwrap();
        path.receiver.recv(&mut [0; 8]).unwrap();
        assert!(start.elapsed() >= delay);

        let captured = relay.take_capture(ToHost);
        assert!(captured[0].ends_with(b"again"));
        relay.inject(ToHost, &captured[0]).unwrap();
        assert_eq!(path.receiver.recv(&mut [0; 8]).unwrap(), 5);
    });
}

#[test]
fn a_function_runs_as_a_process_that_can_be_stopped_and_killed() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let greet = |greeting: String, mut parent: lab::Pipe| {
            parent.send(&format!("{greeting} {}", gethostname().unwrap().display())).unwrap();
            thread::sleep(Duration::MAX);
        };
        let mut process = lab[1].process("from".to_owned(), greet).unwrap();
        assert_eq!(process.recv::<String>().unwrap(), "from h1");
        assert!(process.resident_bytes().unwrap() > 0);
        process.stop().unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
        assert!(status.contains("stopped"), "{status}");
        process.resume().unwrap();
        process.kill().unwrap();
        assert_eq!(process.recv::<()>().unwrap_err().kind(), ErrorKind::UnexpectedEof);

        assert!(lab[0].process((), |(), _| {}).unwrap().wait().unwrap().success());
        assert!(!lab[0].process((), |(), _| panic!("meant")).unwrap().wait().unwrap().success());
    });
}

#[test]
fn dropped_privileges_stay_on_their_thread() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        for (keep, allowed) in [(Keep::Nothing, false), (Keep::NetRaw, true)] {
            let raw_socket = lab[0].run(|| {
                lab::drop_privileges(keep).unwrap();
                socket(AddressFamily::Packet, SockType::Raw, SockFlag::empty(), None)
            });
            assert_eq!(raw_socket.is_ok(), allowed);
        }
    });
}
