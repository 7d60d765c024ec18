//! Finding nodes by name.

use std::sync::LazyLock;

use rcp_core::names::{Addressing, Identity, LookupError, NameServer, Request, Resolver};
use rcp_core::{Addr, ClusterKey, Job, JobOutput, PathStats, Time};
use rcp_core::{Batch, Frame, Hint, Host, LinkProfile, Machine, Multicast, Nanos, Port};
use rcp_tests::sim::{Cable, Network, Node, addr_of, for_seeds, keyed, multicast_host};

const MILLISECOND: Nanos = Nanos::from_millis(1);
const TIMEOUT: Nanos = Nanos::from_secs(3);
const PORT: Port = Port(7000);

static EVERYONE: LazyLock<[Host; 1]> = LazyLock::new(|| [multicast_host(Multicast::EVERYONE)]);

/// The part of a driver that deals with names.
struct Names {
    host: Host,
    host_id: [u8; 8],
    resolver: Resolver,
    server: NameServer,
}

impl Machine for Names {
    fn handle_frame(&mut self, _: Time, host: Host, frame: &Frame<'_>) {
        if !self.resolver.handle_frame(host, frame) {
            self.server.handle_frame(host, frame);
        }
    }

    fn handle_timeout(&mut self, _: Time) {}

    fn handle_links(&mut self, _: &[LinkProfile]) {}

    fn handle_job(&mut self, _: Time, _: JobOutput) {}

    fn poll_job(&mut self) -> Option<Job> {
        None
    }

    fn catch_up(&mut self) {}

    fn uncork(&mut self) {}

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.resolver.poll_transmit(now, batches);
        while let Some(answer) = self.server.poll_answer() {
            answer.transmit(self.host, self.host_id, &mut batches[0]);
        }
        false
    }

    fn is_quiet(&self, _: Time) -> bool {
        false
    }

    fn deadline(&self) -> Time {
        self.resolver.deadline()
    }

    fn is_finished(&self) -> bool {
        false
    }

    fn identify(&mut self, addr: Addr) -> Addr {
        addr
    }

    fn paths(&self) -> Vec<(Addr, PathStats)> {
        Vec::new()
    }
}

fn identity(port: u16, key: Option<ClusterKey>, addressing: Addressing) -> Identity {
    Identity::new(["node.example", "node"], Port(port), key, addressing)
}

fn host(net: &mut Network, sockets: &[Identity]) -> Node<Names> {
    let mut server = NameServer::default();
    sockets.iter().for_each(|socket| server.add(socket));
    let node = net.add(Cable::default(), |site| Names {
        host: site.links[0].address.unwrap(),
        host_id: [0; 8],
        resolver: Resolver::default(),
        server,
    });
    net.listen(node, Multicast::EVERYONE);
    node
}

/// A network with a host that asks, and `N` open hosts that are all called "node".
fn network<const N: usize>() -> (Network, Node<Names>, [Node<Names>; N]) {
    let mut net = Network::new(1);
    let asker = host(&mut net, &[]);
    let nodes = [(); N].map(|()| host(&mut net, &[identity(7000, None, Addressing::Node)]));
    (net, asker, nodes)
}

fn request() -> Request<'static> {
    Request {
        name: "NODE",
        port: PORT,
        from: addr_of(0).port,
        key: None,
        timeout: TIMEOUT,
        node_query_hosts: &*EVERYONE,
        port_query_hosts: &[],
    }
}

/// The result, and how many whole milliseconds it took. `meanwhile` runs after the first query.
fn look_up_while(
    net: &mut Network,
    asker: Node<Names>,
    request: Request<'_>,
    meanwhile: impl FnOnce(&mut Network),
) -> (Result<Host, LookupError>, u64) {
    let started = net.now();
    let id = net[asker].resolver.start(started, &request);
    meanwhile(net);
    while net[asker].resolver.result(id).is_none() {
        assert!(net.now() - started < TIMEOUT * 3, "the look-up hangs");
        net.run_for(Nanos::from_micros(100));
    }
    (net[asker].resolver.result(id).unwrap(), (net.now() - started).0 / MILLISECOND.0)
}

fn look_up(
    net: &mut Network,
    asker: Node<Names>,
    request: Request<'_>,
) -> (Result<Host, LookupError>, u64) {
    look_up_while(net, asker, request, |_| {})
}

#[test]
fn a_name_is_confirmed_three_times_and_then_cached_until_its_host_is_forgotten() {
    let (mut net, asker, [node]) = network();
    let host = node.addr().host;
    assert_eq!(look_up(&mut net, asker, request()), (Ok(host), 14));
    assert_eq!(look_up(&mut net, asker, request()), (Ok(host), 0));
    assert_eq!(net.traffic(asker).frames_sent, 4);
    net[asker].resolver.forget_host(host);
    assert_eq!(look_up(&mut net, asker, request()), (Ok(host), 14));
}

#[test]
fn an_unknown_name_is_asked_for_ever_more_rarely_until_the_timeout() {
    let (mut net, asker, [_]) = network();
    let (result, millis) = look_up(&mut net, asker, Request { name: "other", ..request() });
    assert_eq!((result, millis), (Err(LookupError::Unknown(None)), 3026));
    assert_eq!(net.traffic(asker).frames_sent, 35);
}

#[test]
fn a_name_is_found_through_heavy_loss() {
    for_seeds(50, |rng| {
        let (mut net, asker, [node]) = network();
        net.rng.seed(rng.u64(..));
        [asker, node].into_iter().for_each(|it| *net.cable(it) = Cable::default().with_loss(0.3));
        assert_eq!(look_up(&mut net, asker, request()).0, Ok(node.addr().host));
    });
}

#[test]
fn a_second_host_with_the_name_is_an_error_even_if_it_is_slow() {
    let (mut net, asker, [quick, slow]) = network();
    net.stop(slow, MILLISECOND * 12);
    let (result, _) = look_up(&mut net, asker, request());
    assert_eq!(result, Err(LookupError::Ambiguous([quick, slow].map(|node| node.addr().host))));
}

#[test]
fn a_node_that_has_just_moved_is_not_taken_for_two() {
    let (mut net, asker, [old, new]) = network();
    net.stop(new, MILLISECOND);
    let found = look_up_while(&mut net, asker, request(), |net| {
        net.run_for(MILLISECOND / 2);
        net.kill(old);
    });
    assert_eq!(found, (Ok(new.addr().host), 127));
}

#[test]
fn a_keyed_look_up_takes_only_signed_answers_and_nothing_from_an_open_one() {
    let (mut net, asker, [open_node]) = network();
    let key = keyed().key;
    let keyed_request = Request { key: key.as_ref(), ..request() };
    assert_eq!(look_up(&mut net, asker, request()).0, Ok(open_node.addr().host));
    let (result, _) = look_up(&mut net, asker, keyed_request);
    assert_eq!(result, Err(LookupError::Unknown(Some(Hint::HasNoKey))));
    let keyed_node = host(&mut net, &[identity(7000, key.clone(), Addressing::Node)]);
    assert_eq!(look_up(&mut net, asker, keyed_request).0, Ok(keyed_node.addr().host));
}

#[test]
fn the_answer_for_a_port_is_waited_for_and_beats_that_for_its_node() {
    let (mut net, asker, []) = network();
    let node = host(&mut net, &[identity(1, None, Addressing::Node)]);
    let bound = host(&mut net, &[identity(PORT.0, None, Addressing::Bound)]);
    net.stop(bound, MILLISECOND * 100);
    let request = Request { node_query_hosts: &[], port_query_hosts: &*EVERYONE, ..request() };
    assert_eq!(look_up(&mut net, asker, request).0, Ok(bound.addr().host));
    let unbound = Request { port: Port(2), ..request };
    assert_eq!(look_up(&mut net, asker, unbound), (Ok(node.addr().host), 126));
}

#[test]
fn a_slow_process_on_a_second_interface_is_waited_for_and_each_port_is_cached_by_itself() {
    let (mut net, asker, []) = network();
    let [quick, slow] = [1, PORT.0].map(|port| {
        let node = host(&mut net, &[identity(port, None, Addressing::Multihomed)]);
        net[node].host_id = [1; 8];
        node
    });
    net.stop(slow, MILLISECOND * 50);
    let for_quick = Request { port: Port(1), ..request() };
    assert_eq!(look_up(&mut net, asker, for_quick), (Ok(quick.addr().host), 14));
    assert_eq!(look_up(&mut net, asker, request()).0, Ok(slow.addr().host));
    assert_eq!(look_up(&mut net, asker, request()), (Ok(slow.addr().host), 0));
}

#[test]
fn a_node_answers_once_for_all_its_sockets_until_the_last_has_gone() {
    let (mut net, asker, []) = network();
    let sockets = [1, 2].map(|port| identity(port, None, Addressing::Node));
    let node = host(&mut net, &sockets);
    let answers = [0, 1].map(|gone| {
        let is_found = look_up(&mut net, asker, request()).0.is_ok();
        net[asker].resolver.forget_host(node.addr().host);
        net[node].server.remove(&sockets[gone]);
        (is_found, net.traffic(node).frames_sent)
    });
    assert_eq!(answers, [(true, 4), (true, 8)]);
    assert!(look_up(&mut net, asker, request()).0.is_err());
}

#[test]
fn a_removed_look_up_sends_no_more() {
    let (mut net, asker, []) = network();
    let now = net.now();
    let id = net[asker].resolver.start(now, &request());
    net.run_for(MILLISECOND);
    net[asker].resolver.remove(id);
    net.run_for(TIMEOUT * 2);
    assert_eq!((net.traffic(asker).frames_sent, net[asker].resolver.result(id)), (1, None));
}
