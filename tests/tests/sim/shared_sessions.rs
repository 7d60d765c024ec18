//! Many streams in one session: what they share, and what each has for itself.

use std::collections::{HashMap, HashSet};
use std::io::IoSlice;

use bytes::Bytes;
use rcp_core::echo::{Addressee, Request, Responder};
use rcp_core::query::Topic;
use rcp_core::{Cause, Hint, Machine, Nanos, Role, SendError, SendMode, Settings};
use rcp_core::{ClusterKey, Frame, LinkProfile, Port, StreamEndpoint, StreamId};
use rcp_tests::sim::{Cable, Network, Node, for_seeds, keyed, log_uniform, open, payload};

const LONG: Nanos = Nanos::from_secs(60);
const MIB: usize = 1 << 20;

struct Pair {
    net: Network,
    client: Node<StreamEndpoint>,
    server: Node<StreamEndpoint>,
    /// The server's.
    link: LinkProfile,
}

impl Pair {
    fn on(mut net: Network, cables: [Cable; 2], settings: &Settings) -> Self {
        let client = net.add(cables[0], |site| site.streams(Role::Connector, settings));
        let mut link = None;
        let server = net.add(cables[1], |site| {
            link = Some(site.links[0].clone());
            site.streams(Role::Listener, settings)
        });
        Self { net, client, server, link: link.unwrap() }
    }

    fn new(settings: &Settings) -> Self {
        Self::on(Network::new(1), [Cable::default(); 2], settings)
    }

    fn start(&mut self) -> StreamId {
        self.net.connect(self.client, self.server)
    }

    fn try_connect(&mut self) -> Result<StreamId, Cause> {
        let (id, client) = (self.start(), self.client);
        self.net.run_until(LONG, |net| net[client].is_open(id) != Ok(false));
        self.net[client].is_open(id).map(|_| id)
    }

    /// The client's and the server's end of a new stream.
    fn connect(&mut self) -> (StreamId, StreamId) {
        let (near, server) = (self.try_connect().unwrap(), self.server);
        self.net.run_until(LONG, |net| net[server].can_accept());
        (near, self.net[server].accept().unwrap())
    }

    /// Writes until there is no room, and returns how much that is.
    fn fill(&mut self, id: StreamId) -> usize {
        let (bytes, endpoint) = (vec![7; 64 << 10], &mut self.net[self.client]);
        let write = || endpoint.write(id, &[IoSlice::new(&bytes)], SendMode::Now).ok();
        std::iter::from_fn(write).map(|(len, _)| len).sum()
    }

    /// Sends `len` bytes, and runs `meanwhile` until they have been read. Returns how long it took.
    fn deliver(
        &mut self,
        (near, far): (StreamId, StreamId),
        len: usize,
        mut meanwhile: impl FnMut(&mut Self),
    ) -> Nanos {
        let (sent, mut read) = (payload(&mut self.net.rng, len), Vec::new());
        let (started, mut rest) = (self.net.now(), &sent[..]);
        while read.len() < len {
            if let Ok((len, _)) =
                self.net[self.client].write(near, &[IoSlice::new(rest)], SendMode::Now)
            {
                rest = &rest[len..];
            }
            meanwhile(self);
            self.net.step(started + LONG).expect("the stream is held up");
            self.net[self.server].read(far, &mut read);
        }
        assert!(read == sent, "other bytes came");
        self.net.now() - started
    }

    fn frames_sent(&self) -> u64 {
        [self.client, self.server].map(|node| self.net[node].counters().frames_sent).iter().sum()
    }
}

/// One direction of a stream, whose ends know each other by the client's port.
struct Flow {
    writer: (Node<StreamEndpoint>, StreamId),
    reader: (Node<StreamEndpoint>, StreamId),
    bytes: Bytes,
    written: usize,
    read: usize,
}

impl Flow {
    /// Returns whether it has been read to its end.
    fn advance(&mut self, net: &mut Network) -> bool {
        let len = 1 + log_uniform(&mut net.rng, 100_000) as usize;
        let piece = &self.bytes[self.written..(self.written + len).min(self.bytes.len())];
        let mode = net.rng.choice([SendMode::Cork, SendMode::Now]).unwrap();
        match net[self.writer.0].write(self.writer.1, &[IoSlice::new(piece)], mode) {
            Ok((0, _)) => net[self.writer.0].finish(self.writer.1),
            Ok((len, _)) => self.written += len,
            Err(error) => {
                assert!(matches!(error, SendError::Full | SendError::Closed), "{error:?}")
            }
        }
        let mut buffer = vec![0; 1 + log_uniform(&mut net.rng, 100_000) as usize];
        let (len, _) = net[self.reader.0].read(self.reader.1, &mut buffer[..]);
        assert!(self.bytes[self.read..self.written].starts_with(&buffer[..len]), "wrong bytes");
        self.read += len;
        let has_ended = net[self.reader.0].peek(self.reader.1).unwrap() == Some(&[]);
        assert!(!has_ended || self.read == self.bytes.len(), "a false end");
        has_ended
    }
}

#[test]
fn streams_of_all_sizes_share_a_faulty_link_and_never_mix() {
    for_seeds(60, |rng| {
        let cables = [(); 2].map(|()| Cable::random(rng));
        let mut pair = Pair::on(Network::random(rng), cables, &open());
        let nears = Vec::from_iter((0..rng.usize(2..20)).map(|_| pair.start()));
        let Pair { net, client, server, .. } = &mut pair;
        let (client, server) = (*client, *server);
        let mut fars = HashMap::new();
        while fars.len() < nears.len() {
            net.run_until(LONG, |net| net[server].can_accept());
            let far = net[server].accept().unwrap();
            assert!(fars.insert(net[server].addr_of(far).port, far).is_none());
        }
        let mut flows = Vec::new();
        for &near in &nears {
            let ends = [(client, near), (server, fars[&net[client].local_port(near)])];
            flows.extend([[0, 1], [1, 0]].map(|[from, to]| {
                let len = log_uniform(rng, 400_000) as usize;
                Flow {
                    writer: ends[from],
                    reader: ends[to],
                    bytes: payload(rng, len),
                    written: 0,
                    read: 0,
                }
            }));
        }
        let deadline = net.now() + LONG;
        while !flows.is_empty() {
            assert!(net.now() < deadline, "{} flows hang", flows.len());
            flows.retain_mut(|flow| !flow.advance(net));
            [client, server].into_iter().for_each(|node| net[node].uncork());
            net.run_for(Nanos::from_micros(log_uniform(rng, 3000)));
        }
        nears.into_iter().for_each(|near| net[client].release(near));
        fars.into_values().for_each(|far| net[server].release(far));
        net.run_until(LONG, |net| {
            [client, server]
                .iter()
                .all(|it| !net[*it].has_streams() && net[*it].flows().count() == 0)
        });
    });
}

#[test]
fn ten_thousand_idle_streams_cost_the_frames_of_one_and_little_memory() {
    let idle_frames = |pair: &mut Pair| {
        pair.net.run_for(Nanos::from_secs(2));
        let before = pair.frames_sent();
        pair.net.run_for(Nanos::from_secs(10));
        pair.frames_sent() - before
    };
    let mut pair = Pair::new(&keyed());
    pair.connect();
    let of_one = idle_frames(&mut pair);
    let heap = allocation_counter::measure(|| {
        for _ in 0..10_000 {
            let ends = pair.connect();
            pair.deliver(ends, 100, |_| {});
        }
        assert!(idle_frames(&mut pair) <= of_one + 4);
    });
    assert_eq!(pair.net[pair.server].flows().count(), 1);
    assert!(heap.bytes_current < 2 * 10_000 * 1024, "{heap:?}");
}

#[test]
fn a_stream_that_follows_another_closely_sends_at_once_and_a_later_one_asks_first() {
    let mut pair = Pair::new(&keyed());
    for _ in 0..2 {
        let ends = pair.connect();
        pair.deliver(ends, 1, |_| {});
    }
    let next = pair.start();
    assert_eq!(pair.net[pair.client].is_open(next), Ok(true));

    pair.net.run_for(Nanos::from_micros(20));
    let wait = pair.net[pair.server].leases_end() - pair.net.now();
    pair.net.run_for(wait);
    let later = pair.start();
    assert_eq!(pair.net[pair.client].is_open(later), Ok(false));
}

#[test]
fn a_stream_that_is_not_read_holds_up_no_other_and_takes_bounded_memory() {
    let mut pair = Pair::new(&open());
    let unread = Vec::from_iter((0..120).map(|_| pair.connect().0));
    let mut accepted = 0;
    for _ in 0..4 {
        accepted += unread.iter().map(|id| pair.fill(*id)).sum::<usize>();
        pair.net.run_for(Nanos::from_millis(40));
    }
    // The sender's queues, the receiver's budget, and for each stream its base and one more write.
    assert!(accepted < (256 + 64) * MIB + unread.len() * (128 << 10), "{accepted}");
    let ends = pair.connect();
    pair.deliver(ends, MIB, |_| {});
}

#[test]
fn a_stream_in_bulk_holds_up_no_other() {
    // A request waits for the path's queue, and a longer reply also for a few of the bulk's chunks.
    for (len, most_millis) in [(100, 3), (100_000, 8)] {
        let mut pair = Pair::on(Network::new(1), [Cable::megabits(1000); 2], &open());
        let ((bulk, drain), ends) = (pair.connect(), pair.connect());
        let flood = |pair: &mut Pair| {
            pair.fill(bulk);
            pair.net[pair.server].read(drain, &mut [0; 64 << 10][..]);
        };
        pair.deliver(ends, 2 * MIB, flood);
        for _ in 0..20 {
            // The 4 MiB that the other stream has queued take 34 ms.
            let took = pair.deliver(ends, len, flood);
            assert!(took < Nanos::from_millis(most_millis), "{len} bytes took {took:?}");
        }
    }
}

#[test]
fn idle_streams_give_their_credit_back_for_the_next() {
    let far = Cable { delay: Nanos::from_micros(500), ..Cable::megabits(1000) };
    let mut pair = Pair::on(Network::new(1), [far; 2], &open());
    let (busy, mut times) = (pair.connect(), Vec::new());
    for _ in 0..60 {
        let ends = pair.connect();
        times.push(pair.deliver(ends, MIB / 2, |_| {}));
        // The session never goes quiet.
        for _ in 0..5 {
            pair.deliver(busy, 1, |_| {});
            pair.net.run_for(Nanos::from_millis(50));
        }
    }
    assert!(times[59] < times[5] * 2, "{times:?}");
}

#[test]
fn a_session_lingers_after_its_last_stream_and_then_ends() {
    let mut pair = Pair::new(&keyed());
    let (client, server) = (pair.client, pair.server);
    let (near, far) = pair.connect();
    pair.net[client].release(near);
    pair.net[server].release(far);
    pair.net.run_for(Nanos::from_secs(1));
    let before = pair.frames_sent();
    let (near, far) = pair.connect();
    assert!(pair.frames_sent() - before <= 3, "there was another handshake");

    pair.net[client].release(near);
    pair.net[server].release(far);
    pair.net.run_for(Nanos::from_millis(2100));
    assert_eq!([client, server].map(|node| pair.net[node].flows().count()), [0, 0]);
}

#[test]
fn the_streams_of_a_listener_have_distinct_addresses_whatever_is_proposed() {
    let mut pair = Pair::new(&open());
    let (client, server) = (pair.client, pair.server);
    let mut addrs = HashSet::new();
    for _ in 0..3 {
        // The restarted client proposes the same ports, while the old streams are still held.
        pair.net.restart(client, |site| site.streams(Role::Connector, &open()));
        for _ in 0..50 {
            let (near, far) = pair.connect();
            pair.net.run_for(Nanos::from_millis(1));
            let addr = pair.net[server].addr_of(far);
            assert_eq!(addr.port, pair.net[client].local_port(near));
            assert!(addrs.insert(addr));
        }
    }
}

#[test]
fn a_listener_that_is_full_or_closed_refuses_a_stream_and_keeps_the_others() {
    let mut pair = Pair::new(&Settings { max_peers: 2, ..keyed() });
    let server = pair.server;
    let (kept, (_, second)) = (pair.connect(), pair.connect());
    pair.net.run_for(Nanos::from_millis(1));
    assert_eq!(pair.try_connect(), Err(Cause::Unreachable(Some(Hint::Busy))));

    pair.net[server].release(second);
    pair.net.run_for(Nanos::from_millis(1));
    pair.connect();
    pair.net[server].close();
    assert_eq!(pair.try_connect(), Err(Cause::OtherService));
    pair.deliver(kept, 100_000, |_| {});
}

#[test]
fn a_connect_that_is_given_up_is_not_accepted() {
    let mut pair = Pair::new(&open());
    pair.connect();
    pair.net.run_for(Nanos::from_millis(1));
    let (id, server) = (pair.start(), pair.server);
    pair.net.run_until(LONG, |net| net[server].can_accept());
    pair.net[pair.client].release(id);
    pair.net.run_for(Nanos::from_millis(1));
    assert!(!pair.net[server].can_accept());
}

#[test]
fn only_the_streams_that_had_bytes_under_way_report_a_loss() {
    let mut pair = Pair::new(&open());
    let (client, (settled, unsettled)) = (pair.client, (pair.connect(), pair.connect()));
    pair.deliver(settled, 100_000, |_| {});
    pair.net.run_for(Nanos::from_millis(1));
    pair.net.kill(pair.server);
    pair.net[client].write(unsettled.0, &[IoSlice::new(b"late")], SendMode::Now).unwrap();
    pair.net.run_until(LONG, |net| net[client].has_ended(settled.0));
    let losses = [settled.0, unsettled.0].map(|id| pair.net[client].loss_of(id));
    assert_eq!(
        losses.map(|it| it.map(|it| (it.cause, it.in_doubt))),
        [None, Some((Cause::Silent, true))]
    );
    assert_eq!(pair.net[client].peek(settled.0), Err(Cause::Silent));
}

#[test]
fn streams_follow_a_listener_that_moves_to_another_port() {
    for_seeds(40, |rng| {
        let cables = [(); 2].map(|()| Cable::random(rng));
        let mut pair = Pair::on(Network::random(rng), cables, &keyed());
        let (ends, server, mut steps) = (pair.connect(), pair.server, rng.u32(1..200));
        pair.net[server].close();
        let mut move_when_due = |pair: &mut Pair| {
            steps = steps.wrapping_sub(1);
            if steps == 0 {
                pair.net[server].move_to(Port(40_000));
                pair.net.set_port(server, Port(40_000));
            }
        };
        while pair.net[pair.client].flows().all(|flow| flow.addr.port != Port(40_000)) {
            pair.deliver(ends, 100_000, &mut move_when_due);
        }
        pair.deliver(ends, 100_000, |_| {});
        assert_eq!(pair.net[pair.client].addr_of(ends.0), server.addr());
    });
}

#[test]
fn only_a_reply_with_the_key_and_the_nonce_says_that_nobody_listens() {
    let mut pair = Pair::new(&keyed());
    let (client, server) = (pair.client, pair.server);
    pair.net.kill(server);
    pair.net[client].heed_refusals();
    pair.net.capture();
    let id = pair.start();
    pair.net.run_for(Nanos::from_millis(2));
    let requests = pair.net.capture();
    let request =
        requests.iter().find_map(|it| Request::made_by(&Frame::parse(&it.bytes).unwrap()));
    let request = request.expect("it has asked");
    assert_eq!(request.addressee, Addressee::HostWithoutPort(server.addr().host.bytes));

    let replayed = Request { nonce: [0; 8], ..request };
    let other_key = Some(ClusterKey::generate());
    let replies =
        [(request, None), (request, other_key), (replayed, keyed().key), (request, keyed().key)];
    let outcomes = replies.map(|(request, key)| {
        let responder = Responder { name: Topic::node("h"), port: Port(0), key };
        let reply = request.reply(&responder, (Port(0), client.addr().port), &pair.link).unwrap();
        let now = pair.net.now();
        pair.net[client].handle_frame(now, server.addr().host, &Frame::parse(&reply).unwrap());
        pair.net[client].is_open(id)
    });
    let refused = Err(Cause::Unreachable(Some(Hint::NotListening)));
    assert_eq!(outcomes, [Ok(false), Ok(false), Ok(false), refused]);
}

#[test]
fn a_connect_that_crosses_the_move_is_told_to_try_again() {
    let mut pair = Pair::new(&open());
    let server = pair.server;
    pair.connect();
    pair.net[server].close();
    pair.net.run_for(Nanos::from_millis(1));
    pair.net[server].move_to(Port(40_000));
    pair.net.set_port(server, Port(40_000));
    assert_eq!(pair.try_connect(), Err(Cause::Closed));
}
