use std::net::UdpSocket;
use std::process::Command;

use nix::sys::resource::{Resource, setrlimit};

use super::*;
use crate::lab::{Ip, Keep, Lab};
use crate::link::{PacketLink, XdpLink};
use crate::os::bpf::Hook;
use crate::os::lab::keep_capabilities;
use crate::os::xdp::{Layout, XdpSocket};

fn try_open(host: &lab::Host) -> std::io::Result<XdpLink> {
    host.run(|| XdpLink::open(&interface(), ETHER_TYPE))
}

fn open_at(interface: &Interface, hook: Hook) -> End<XdpLink> {
    End::new(
        XdpLink::beside(PacketLink::open(interface, ETHER_TYPE).unwrap(), Some(hook)).unwrap(),
        PORT,
    )
}

fn ip(arguments: &str) -> String {
    let output =
        Command::new("ip").args(arguments.split(' ')).output().expect("iproute2 is needed");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs root"]
fn frames_pass_the_kernel_by_and_are_those_of_the_packet_link() {
    lab::test(|| {
        for (hook, mode) in
            [(Hook::Driver, "copy mode"), (Hook::Generic, "copy mode, generic hook")]
        {
            for mtu in [1500, 9000] {
                let lab = Lab::pair().mtu(mtu).build().unwrap();
                let mut xdp = lab[0].run(|| open_at(&interface(), hook));
                let mut kernel = packet::open(&lab[0], PORT);
                let mut peer = packet::open(&lab[1], PORT);
                assert_eq!(xdp.link.mode(), mode);
                exchange(&mut xdp, &mut peer, mac_of(&lab[1]));
                exchange(&mut peer, &mut xdp, mac_of(&lab[0]));
                overflow(&mut peer, &mut xdp, mac_of(&lab[0]));
                assert_eq!(kernel.poll(), []);
            }
        }
    });
}

#[test]
#[ignore = "needs root"]
fn ip_and_other_processes_keep_their_frames() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        let mut xdp = End::new(try_open(&lab[0]).unwrap(), PORT);
        let (mut other, mut peer) = (packet::open(&lab[0], Port(1)), packet::open(&lab[1], PORT));
        xdp.link.open_port(other.port).unwrap();
        xdp.link.close_port(other.port);
        other.expect(&[peer.send(mac_of(&lab[0]), other.port, 100)]);

        let set = Multicast { port: PORT, ..SET };
        xdp.link.join(set).unwrap();
        other.link.join(set).unwrap();
        let frames = [peer.multicast(set), frame_for_set(set)];
        peer.send_all(Addr { host: mac_of(&lab[0]), port: PORT }, &frames[1..]);
        xdp.expect(&frames);
        other.expect(&frames);

        let [server, client] =
            [0, 1].map(|n| lab[n].run(|| UdpSocket::bind("0.0.0.0:7000")).unwrap());
        client.send_to(b"over IP", (lab[0].ipv4(), 7000)).unwrap();
        server.set_read_timeout(Some(TIMEOUT)).unwrap();
        assert_eq!(server.recv(&mut [0; 16]).unwrap(), 7);
    });
}

#[test]
#[ignore = "needs root"]
fn every_receive_queue_is_served() {
    const QUEUES: u32 = 4;
    lab::test(|| {
        let queues = format!("numtxqueues {QUEUES} numrxqueues {QUEUES}");
        ip(&format!("link add near up {queues} type veth peer name far {queues}"));
        ip("link set far up");
        let [near, far] = ["near", "far"].map(|name| Interface::choose(Some(name)).unwrap());
        let mut xdp = open_at(&near, Hook::Driver);
        let mut kernel = End::new(PacketLink::open(&near, ETHER_TYPE).unwrap(), PORT);
        for queue in 0..QUEUES {
            // On a veth, a frame arrives on the queue by which it left.
            let layout =
                Layout { frame_bytes: 1514, waiting_chunks: 8, send_chunks: 8, nic_chunks: None };
            let mut sender = XdpSocket::open(layout).unwrap();
            sender.bind(far.index, queue).unwrap();
            let frame = frame(PORT, 100);
            assert!(sender.push([&near.mac, &far.mac, &ETHER_TYPE.to_be_bytes(), &frame]));
            sender.flush().unwrap();
            xdp.expect(&[frame]);
        }
        assert_eq!(kernel.poll(), []);
    });
}

#[test]
#[ignore = "needs root"]
fn a_second_process_is_refused_until_the_first_is_killed() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let is_attached = || lab[0].run(|| ip("link show eth0")).contains("xdp");
        let first = lab[0].process((), |(), mut parent| {
            let _link = XdpLink::open(&interface(), ETHER_TYPE).unwrap();
            parent.send(&()).unwrap();
            parent.recv::<()>().unwrap();
        });
        let mut first = first.unwrap();
        first.recv::<()>().unwrap();
        assert!(try_open(&lab[0]).unwrap_err().to_string().contains("RCP_LINK=packet"));
        assert!(is_attached());
        first.kill().unwrap();
        assert!(!is_attached());

        let mut peer = packet::open(&lab[1], PORT);
        for _ in 0..5 {
            let mut xdp = End::new(try_open(&lab[0]).unwrap(), PORT);
            xdp.expect(&[peer.send(mac_of(&lab[0]), PORT, 100)]);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn an_outage_heals_and_removal_ends_the_link() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        packet::outage_heals_and_removal_ends(&lab, End::new(try_open(&lab[0]).unwrap(), PORT));
    });
}

#[test]
#[ignore = "needs root"]
fn the_named_capabilities_are_enough_and_locked_memory_follows_the_limit() {
    const NET_ADMIN_NET_RAW_BPF: u64 = 1 << 12 | 1 << 13 | 1 << 39;
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let open_within = |bytes| {
            setrlimit(Resource::RLIMIT_MEMLOCK, bytes, bytes).unwrap();
            lab[0].run(|| {
                keep_capabilities(NET_ADMIN_NET_RAW_BPF).unwrap();
                XdpLink::open(&interface(), ETHER_TYPE)
            })
        };
        let mut xdp = End::new(open_within(2 << 20).unwrap(), PORT);
        assert_eq!(xdp.link.profile().receive_frames, 512);
        exchange(&mut packet::open(&lab[1], PORT), &mut xdp, mac_of(&lab[0]));
        drop(xdp);
        assert!(open_within(64 << 10).unwrap_err().to_string().contains("ulimit -l"));
    });
}

#[test]
fn a_missing_privilege_names_all_that_is_needed() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        for keep in [Keep::Nothing, Keep::NetRaw] {
            let error = lab[0].run(|| {
                lab::drop_privileges(keep).unwrap();
                XdpLink::open(&interface(), ETHER_TYPE).unwrap_err()
            });
            assert!(error.to_string().contains("cap_net_raw,cap_net_admin,cap_bpf+ep"), "{error}");
        }
    });
}
