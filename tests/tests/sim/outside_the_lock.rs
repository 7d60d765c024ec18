//! What machines leave to their driver: the application's destructors, and key agreement.

use std::sync::Arc;

use bytes::Bytes;
use rcp_core::group::Slow;
use rcp_core::{Channel, DeferQueue, Machine, Message, Nanos, Outcome, SendMode, Settings};
use rcp_tests::sim::{Cable, Network, addr_of, keyed, open};

const SECOND: Nanos = Nanos::from_secs(1);
/// Copied into a bundle, sent on credit, and sent by rendezvous.
const LENGTHS: [usize; 3] = [100, 20_000, 1 << 20];

struct Owner {
    memory: Vec<u8>,
    _alive: Arc<()>,
}

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.memory
    }
}

/// A driver's queue that is run only when the test says so, and a count of the living owners.
#[derive(Default)]
struct Application {
    queue: DeferQueue,
    owners: Arc<()>,
}

impl Application {
    /// Lends `send` a message of each length, and then drops its own handle.
    fn send_each(&self, mut send: impl FnMut(&Message<'_>)) {
        for len in LENGTHS {
            let before = self.living_owners();
            let owner = Owner { memory: vec![7; len], _alive: self.owners.clone() };
            let message = Bytes::from_owner(owner).into();
            send(&message);
            assert_eq!(self.living_owners(), before + 1);
        }
    }

    fn living_owners(&self) -> usize {
        Arc::strong_count(&self.owners) - 1
    }

    /// The machine has done with the long messages, which it had kept.
    #[track_caller]
    fn assert_handed_back(&self) {
        assert_eq!(self.living_owners(), 2, "a machine has dropped the application's bytes");
        self.queue.run();
        assert_eq!(self.living_owners(), 0, "a machine still has the application's bytes");
    }
}

#[derive(Clone, Copy)]
enum Ending {
    Delivered,
    PeerDied,
    Abandoned,
    /// With frames that point into the messages still in its batch.
    MachineDropped,
}

const ENDINGS: [Ending; 4] =
    [Ending::Delivered, Ending::PeerDied, Ending::Abandoned, Ending::MachineDropped];

fn slow_cable() -> Cable {
    Cable { gathers: true, ..Cable::megabits(100) }
}

#[test]
fn a_socket_hands_kept_bytes_back_however_they_end() {
    for ending in ENDINGS {
        let (mut net, app) = (Network::new(1), Application::default());
        let a = net.add(slow_cable(), |site| site.deferring_to(&app.queue).messages(&open()));
        let [b] = net.sockets(&open());
        app.send_each(|it| _ = net[a].send(b.addr(), Channel::DEFAULT, it, SendMode::Now).unwrap());
        net.run_for(Nanos::from_millis(1));
        match ending {
            Ending::Delivered => {}
            Ending::PeerDied => drop(net.kill(b)),
            Ending::Abandoned => net[a].abandon(),
            Ending::MachineDropped => drop(net.kill(a)),
        }
        net.run_for(SECOND * 11);
        app.assert_handed_back();
    }
}

#[test]
fn a_group_hands_kept_bytes_back_however_they_end() {
    for ending in ENDINGS {
        let (mut net, app) = (Network::new(1), Application::default());
        let sender = net.sender(slow_cable(), Slow::Wait, &open());
        net.restart(sender, |site| site.deferring_to(&app.queue).sender(Slow::Wait, &open()));
        let member = net.member(Cable::default(), &open());
        net.run_for(SECOND);
        app.send_each(|it| _ = net[sender].send(Channel::DEFAULT, it, SendMode::Now).unwrap());
        net.run_for(Nanos::from_millis(1));
        match ending {
            Ending::Delivered => net[sender].close_when_flushed(),
            Ending::PeerDied => drop(net.kill(member)),
            Ending::Abandoned => net[sender].close(),
            Ending::MachineDropped => drop(net.kill(sender)),
        }
        net.run_for(SECOND * 15);
        app.assert_handed_back();
    }
}

#[test]
fn bytes_over_the_limit_of_a_peer_that_was_not_known_yet_are_handed_back() {
    let (mut net, app) = (Network::new(1), Application::default());
    let a = net.add(Cable::default(), |site| site.deferring_to(&app.queue).messages(&open()));
    let b = net.socket(Cable::default(), &Settings { max_message: 32 << 10, ..open() });
    app.send_each(|it| _ = net[a].send(b.addr(), Channel::DEFAULT, it, SendMode::Now).unwrap());
    net.run_for(SECOND);
    assert!(net[a].take_failure().is_some());
    app.assert_handed_back();
}

#[test]
fn a_keyed_handshake_waits_for_its_job() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&keyed());
    let (_, ticket) = net.send(a, b.addr(), 10);
    let job = net[a].poll_job().unwrap();
    net.run_for(Nanos::from_millis(50));
    assert_eq!((net.traffic(a).frames_sent, net[a].outcome(&ticket)), (0, Outcome::Pending));
    let (now, output) = (net.now(), std::thread::spawn(|| job.run()).join().unwrap());
    net[a].handle_job(now, output);
    assert_eq!(net.settle(a, &ticket), Ok(()));
}

#[test]
fn the_job_of_a_handshake_that_was_given_up_does_nothing() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&keyed());
    net.send(a, addr_of(9), 10);
    let job = net[a].poll_job().unwrap();
    net[a].abandon();
    let (now, (_, ticket)) = (net.now(), net.send(a, b.addr(), 10));
    net.capture();
    net[a].handle_job(now, job.run());
    assert_eq!(net.settle(a, &ticket), Ok(()));
    assert!(net.capture().iter().all(|packet| packet.to != addr_of(9)));
}
