//! Paths whose ends, or whose middle, differ in the longest frame that they carry.

use rcp_core::{Frame, Medium, MessageEndpoint, Nanos};
use rcp_tests::sim::{Cable, Network, Node, Wiring, keyed};

const LEN: usize = 4 << 20;

fn jumbo() -> Cable {
    Cable { mtu: 9000, ..Cable::default() }
}

fn pair(one: Cable, other: Cable) -> (Network, [Node<MessageEndpoint>; 2]) {
    let mut net = Network::new(1);
    let nodes = [one, other].map(|cable| net.socket(cable, &keyed()));
    (net, nodes)
}

fn frame_size(net: &Network, node: Node<MessageEndpoint>) -> usize {
    net[node].flows().next().unwrap().frame_size
}

#[test]
fn two_jumbo_hosts_use_jumbo_frames() {
    let (mut net, [a, b]) = pair(jumbo(), jumbo());
    net.deliver(a, b, LEN);
    assert_eq!(frame_size(&net, a), 9000);
}

#[test]
fn a_jumbo_host_sends_a_standard_one_nothing_too_long() {
    let (mut net, [a, b]) = pair(jumbo(), Cable::default());
    net.deliver(a, b, LEN);
    net.deliver(b, a, LEN);
    assert_eq!((frame_size(&net, a), net.tally.too_long), (1500, 0));
}

#[test]
fn a_standard_port_between_jumbo_hosts_costs_only_trials() {
    let (mut net, [a, b]) = pair(jumbo(), Cable { port_mtu: 1500, ..jumbo() });
    net.deliver(a, b, LEN);
    assert!(net.tally.too_long > 0);
    assert_eq!((frame_size(&net, a), net[a].counters().frames_resent), (1500, 0));
}

#[test]
fn a_transfer_survives_an_mtu_that_is_lowered_midway() {
    type Change = fn(&mut Network, [Node<MessageEndpoint>; 2]);
    let changes: [Change; 3] = [
        |net, [sender, _]| net.set_mtu(sender, 1300),
        |net, [_, receiver]| net.set_mtu(receiver, 1300),
        |net, [_, receiver]| net.cable(receiver).port_mtu = 1300,
    ];
    for (change, is_silent) in changes.into_iter().zip([false, true, true]) {
        let (mut net, [a, b]) = pair(jumbo(), jumbo());
        let (started, (bytes, ticket)) = (net.now(), net.send(a, b.addr(), LEN));
        net.run_for(Nanos::from_millis(1));
        assert_eq!(frame_size(&net, a), 9000);
        change(&mut net, [a, b]);
        net.settle(a, &ticket).unwrap();
        assert!(net.receive(b) == Some((bytes, a.addr())));
        assert_eq!(net.tally.too_long > 0, is_silent);
        assert!(net.now() - started < Nanos::from_millis(100));
    }
}

#[test]
fn a_message_s_last_frame_is_padded_only_where_a_system_call_costs_more() {
    let (both, raw) = (&[Medium::Ethernet, Medium::Ip][..], &[Medium::Ethernet][..]);
    let is_padded = [(both, 100_000), (both, 1_000), (raw, 100_000)].map(|(media, megabits)| {
        let wiring = Wiring { cables: vec![Cable::megabits(megabits)], media: media.into() };
        let mut net = Network::new(1);
        let [from, to] = [(); 2].map(|()| net.add(wiring.clone(), |site| site.messages(&keyed())));
        let sent = [(); 20].map(|()| net.send(from, to.addr(), 200_000).0);
        net.capture();
        for message in sent {
            net.run_until(Nanos::from_secs(1), |net| net[to].next_len().is_some());
            assert_eq!(net.receive(to).unwrap().0, message);
        }
        net.capture().iter().any(|it| Frame::parse(&it.bytes).unwrap().size() < it.bytes.len())
    });
    assert_eq!(is_padded, [true, false, false]);
}
