//! A short request is answered before its bookkeeping is done, and the frames are the same for it.

use std::io::IoSlice;

use fastrand::Rng;
use rcp_core::{Addr, Batch, Channel, Machine, MessageEndpoint, Nanos, Outcome, Role};
use rcp_core::{SendMode, StreamEndpoint, StreamId};
use rcp_tests::sim::{Bookkeeping, Cable, Network, Node, chance, for_seeds, log_uniform};
use rcp_tests::sim::{open, payload, random_span};

/// One end's application.
trait Talker {
    type Machine: Machine + 'static;

    /// Reads all that has come, and returns whether there was any.
    fn listen(&mut self, machine: &mut Self::Machine) -> bool;

    fn say(&mut self, machine: &mut Self::Machine, bytes: &[u8], mode: SendMode);
}

impl Talker for Addr {
    type Machine = MessageEndpoint;

    fn listen(&mut self, machine: &mut MessageEndpoint) -> bool {
        std::iter::from_fn(|| machine.receive(|_, _, _| ())).count() > 0
    }

    fn say(&mut self, machine: &mut MessageEndpoint, bytes: &[u8], mode: SendMode) {
        let channel = Channel::ordered(u8::from(bytes.len().is_multiple_of(7)));
        machine.send(*self, channel, &bytes.into(), mode).unwrap();
    }
}

impl Talker for Option<StreamId> {
    type Machine = StreamEndpoint;

    fn listen(&mut self, machine: &mut StreamEndpoint) -> bool {
        *self = self.or_else(|| machine.accept());
        self.is_some_and(|id| machine.read(id, Vec::new()).0 > 0)
    }

    fn say(&mut self, machine: &mut StreamEndpoint, bytes: &[u8], mode: SendMode) {
        if let Some(id) = *self {
            machine.write(id, &[IoSlice::new(bytes)], mode).unwrap();
        }
    }
}

type Pair<T> = [(Node<<T as Talker>::Machine>, T); 2];

/// The frames of a conversation in which most messages are answered at once.
/// With [`Bookkeeping::AtOnce`] nothing is ever put off, so no frame takes the short path.
fn converse<T: Talker>(
    seed: u64,
    bookkeeping: Bookkeeping,
    connect: fn(&mut Network, [Cable; 2]) -> Pair<T>,
) -> Vec<Vec<u8>> {
    let (mut rng, mut net) = (Rng::with_seed(seed), Network::new(seed));
    let cables =
        [(); 2].map(|()| if rng.bool() { Cable::default() } else { Cable::random(&mut rng) });
    net.bookkeeping = bookkeeping;
    net.capture();
    let mut ends = connect(&mut net, cables);
    let mut until = net.now();
    for _ in 0..300 {
        let woken = net.step(until);
        if woken.is_none() {
            until = net.now() + random_span(&mut rng, Nanos::from_millis(200));
        }
        let (node, talker) = &mut ends[woken.unwrap_or(0)];
        let machine = &mut net[*node];
        let mut speaks = (talker.listen(machine) && chance(&mut rng, 0.9)) || woken.is_none();
        while speaks {
            let longest = if chance(&mut rng, 0.9) { 1_600 } else { 40_000 };
            let len = log_uniform(&mut rng, longest) as usize;
            let modes = [SendMode::Now, SendMode::Now, SendMode::AckNow, SendMode::Cork];
            talker.say(machine, &payload(&mut rng, len), rng.choice(modes).unwrap());
            speaks = chance(&mut rng, 0.1);
        }
        machine.uncork();
        if bookkeeping == Bookkeeping::AtOnce {
            machine.catch_up();
        }
    }
    net.capture().iter().map(|packet| packet.bytes.to_vec()).collect()
}

fn assert_same_frames<T: Talker>(connect: fn(&mut Network, [Cable; 2]) -> Pair<T>) {
    for_seeds(200, |rng| {
        let seed = rng.u64(..);
        let [general, short] = [Bookkeeping::AtOnce, Bookkeeping::AfterAnswering]
            .map(|bookkeeping| converse(seed, bookkeeping, connect));
        let differing = general.iter().zip(&short).position(|(one, other)| one != other);
        assert_eq!((differing, general.len()), (None, short.len()));
    });
}

#[test]
fn messages_have_the_same_frames_on_the_short_path() {
    assert_same_frames(|net, cables| {
        let [a, b] = cables.map(|cable| net.socket(cable, &open()));
        [(a, b.addr()), (b, a.addr())]
    });
}

#[test]
fn streams_have_the_same_frames_on_the_short_path() {
    assert_same_frames(|net, cables| {
        let client = net.add(cables[0], |site| site.streams(Role::Connector, &open()));
        let server = net.add(cables[1], |site| site.streams(Role::Listener, &open()));
        [(client, Some(net.connect(client, server))), (server, None)]
    });
}

#[test]
fn an_answer_leaves_before_the_acknowledgement_that_came_with_its_request_is_processed() {
    let (mut net, mut batches) = (Network::new(1), Vec::new());
    let [a, b] = [(); 2].map(|()| {
        net.add(Cable::default(), |site| {
            batches = vec![Batch::new(site.links[0].clone())];
            site.messages(&open())
        })
    });
    net.deliver(a, b, 64);
    net.run_for(Nanos::from_millis(1));
    net.bookkeeping = Bookkeeping::AfterAnswering;
    let answer = |net: &mut Network, from: Node<MessageEndpoint>, to: Node<_>| {
        net.receive(from);
        net[from].send(to.addr(), Channel::DEFAULT, &b"ping".into(), SendMode::Now).unwrap();
        net[from].ticket(to.addr(), Channel::DEFAULT).unwrap()
    };
    let first = answer(&mut net, a, b);
    for (from, to) in [(b, a), (a, b)] {
        net.run_until(Nanos::from_millis(1), |net| net[from].next_len().is_some());
        answer(&mut net, from, to);
    }

    let now = net.now();
    net[a].poll_transmit(now, &mut batches);
    assert_eq!((batches[0].len(), net[a].outcome(&first)), (1, Outcome::Pending));
    assert!(net[a].deadline() <= now, "a driver that forgot to catch up would never be reminded");
    net[a].catch_up();
    assert_eq!(net[a].outcome(&first), Outcome::Acknowledged);
    assert!(net[a].deadline() > now);
}
