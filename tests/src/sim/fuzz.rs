//! The bodies of the fuzz targets. Each takes arbitrary bytes, and must neither panic nor hang.
//!
//! The live targets read the bytes as a script for two or three machines without a key, their
//! applications, and a meddler. The meddler alters frames that it has overheard and gives them
//! good checksums, so that they carry real ids and numbers and get past the first checks.

use std::io::IoSlice;

use bytes::Buf;
use rcp_core::group::{Next, Slow};
use rcp_core::query::{self, Question};
use rcp_core::{Channel, Frame, Machine, Medium, Nanos, Role, SendMode, Settings};

use super::frames::{HEADER_LEN, Header};
use super::{Bookkeeping, Cable, Network, Packet, Wiring, addr_of, keyed, open, payload};

/// Forged frames can keep two machines busy with each other, so a pause has only so many turns.
const TURNS_PER_PAUSE: usize = 150;
const FRAMES_REMEMBERED: usize = 64;

/// Parses the bytes as they are, and as the header and body of a frame with a good checksum.
pub fn parser(bytes: &[u8]) {
    let with_checksum = bytes.get(HEADER_LEN..).map(|body| Header::of(bytes).frame(body));
    for bytes in [bytes].into_iter().chain(with_checksum.as_deref()) {
        let Ok(frame) = Frame::parse(bytes) else { continue };
        let header = Header::of(bytes);
        assert_eq!((frame.source().0, frame.destination().0), (header.from, header.to));
        assert!(Frame::parse(&[bytes, &[0; 46]].concat()).is_ok(), "padding matters");
        assert!(Question::asked_by(&frame).is_none() || Question::answered_by(&frame).is_none());
        assert!(query::verify(&frame, addr_of(0).host, keyed().key.as_ref()).is_err());
    }
}

/// Meddles between two message sockets, or between a listener and a port with several streams to it.
pub fn endpoint(bytes: &[u8]) {
    let mut script = Script::new(bytes);
    let byte = script.byte();
    script.net.bookkeeping = [Bookkeeping::AtOnce, Bookkeeping::AfterAnswering][byte / 4 % 2];
    if byte.is_multiple_of(4) { streams(script) } else { messages(script) }
}

fn messages(mut script: Script<'_>) {
    let wirings = [(); 2].map(|()| script.wiring());
    let nodes = wirings.map(|wiring| script.net.add(wiring, |site| site.messages(&settings())));
    while let Some(action) = script.next_action() {
        let (side, channel, mode, message) =
            (script.byte() % 2, script.channel(), script.mode(), script.message());
        let (endpoint, other) = (&mut script.net[nodes[side]], nodes[1 - side].addr());
        match action {
            0..10 => _ = endpoint.send(other, channel, &message.into(), mode),
            10..13 => while endpoint.receive(|_, _, _| ()).is_some() {},
            13 => endpoint.uncork(),
            14 => _ = endpoint.start_flush(),
            _ if message.is_empty() => endpoint.close(),
            _ if message.len() % 2 == 1 => script.net.change_addresses(nodes[side], 0),
            _ => script.net.card(nodes[side], 0).is_plugged ^= true,
        }
    }
    for node in nodes {
        script.net[node].close();
        script.net[node].abandon();
    }
    script.wind_down(|net| nodes.iter().all(|node| net[*node].is_finished()));
}

fn streams(mut script: Script<'_>) {
    let nodes = [Role::Connector, Role::Listener].map(|role| {
        let wiring = script.wiring();
        script.net.add(wiring, |site| site.streams(role, &settings()))
    });
    let mut streams = [vec![script.net.connect(nodes[0], nodes[1])], Vec::new()];
    while let Some(action) = script.next_action() {
        let (byte, mode, message) = (script.byte(), script.mode(), script.message());
        let (side, now) = (byte % 2, script.net.now());
        let (endpoint, streams) = (&mut script.net[nodes[side]], &mut streams[side]);
        streams.extend(endpoint.accept());
        match (action, streams.iter().nth_back(byte / 2 % 3 % streams.len().max(1))) {
            (0..7, Some(&id)) => _ = endpoint.write(id, &[IoSlice::new(&message)], mode),
            (7, _) if side == 0 => streams.extend(endpoint.connect(now, nodes[1].addr())),
            (8, Some(&id)) if mode == SendMode::Now => endpoint.reset(id),
            (8, Some(&id)) => endpoint.stop_reading(id),
            (9, Some(&id)) => endpoint.finish(id),
            (10..13, Some(&id)) => _ = endpoint.read(id, &mut [0; 30_000][..]),
            (13, _) => endpoint.uncork(),
            (14, Some(&id)) if mode == SendMode::Now => endpoint.release(id),
            (14, Some(&id)) => endpoint.disconnect(id),
            _ if message.is_empty() => endpoint.close(),
            _ => _ = endpoint.flows().count(),
        }
    }
    for (node, streams) in nodes.into_iter().zip(streams) {
        script.net[node].close();
        streams.into_iter().for_each(|id| script.net[node].release(id));
        script.net[node].abandon();
    }
    script.wind_down(|net| nodes.iter().all(|node| net[*node].is_finished()));
}

/// Meddles between a group's sender and two members.
pub fn group(bytes: &[u8]) {
    let mut script = Script::new(bytes);
    let slow = [Slow::Wait, Slow::Drop(20_000)][script.byte() % 2];
    let [own, wirings @ ..] = [(); 3].map(|()| script.wiring());
    let sender = script.net.sender(own, slow, &settings());
    let members = wirings.map(|wiring| script.net.member(wiring, &settings()));
    script.pause(Nanos::from_millis(20));
    while let Some(action) = script.next_action() {
        let (member, mode, message) = (members[script.byte() % 2], script.mode(), script.message());
        let channel = [Channel::DEFAULT, Channel::UNORDERED][script.byte() % 2];
        let net = &mut script.net;
        match action {
            0..10 => _ = net[sender].send(channel, &message.into(), mode),
            10..13 => {
                while let Some(Next::Message(_)) = net[member].peek() {
                    net[member].receive(|_, _| ());
                }
                net[member].skip_interruption();
                net[member].rejoin();
            }
            13 => _ = (net[sender].start_flush(), net[sender].members().count()),
            14 => net[sender].evict(member.addr()),
            _ if message.is_empty() => net[member].close(),
            _ => _ = net[sender].flows().count(),
        }
    }
    script.net[sender].close();
    script.net[sender].abandon();
    members.into_iter().for_each(|member| script.net[member].close());
    script.wind_down(|net| {
        net[sender].is_finished() && members.iter().all(|member| net[*member].is_finished())
    });
}

fn settings() -> Settings {
    Settings { max_message: 1 << 20, max_peers: 8, ..open() }
}

struct Script<'a> {
    bytes: &'a [u8],
    net: Network,
    overheard: Vec<Packet>,
}

impl<'a> Script<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        let mut net = Network::new(0);
        Self { bytes, overheard: net.capture(), net }
    }

    fn byte(&mut self) -> usize {
        self.bytes.try_get_u8().unwrap_or(0).into()
    }

    fn some_bytes(&mut self, most: usize) -> &'a [u8] {
        let len = (self.byte() % (most + 1)).min(self.bytes.len());
        self.bytes.split_off(..len).unwrap()
    }

    /// A number from 0 to about 500,000, of any order of magnitude.
    fn magnitude(&mut self) -> usize {
        let byte = self.byte();
        (byte % 16) << (byte / 16)
    }

    /// Every other host has two cards, each with both media, so that sessions open further paths.
    /// Half of those are beyond routers.
    fn wiring(&mut self) -> Wiring {
        let byte = self.byte();
        let cable = Cable::megabits(1000).with_loss([0.0, 0.0, 0.03, 0.2][byte % 4]);
        let mtu = [1500, 1500, 512, 9000][byte / 4 % 4];
        let routes = (byte / 32 % 2 == 1).then_some(2);
        let cable = Cable { mtu, routes, hears_multicast: byte < 224, ..cable };
        match byte / 16 % 2 {
            0 => cable.into(),
            _ => Wiring { cables: vec![cable; 2], media: vec![Medium::Ethernet, Medium::Ip] },
        }
    }

    fn channel(&mut self) -> Channel {
        [Channel::DEFAULT, Channel::ordered(1), Channel::UNORDERED][self.byte() % 3]
    }

    fn mode(&mut self) -> SendMode {
        [SendMode::Now, SendMode::Cork, SendMode::AckNow][self.byte() % 3]
    }

    fn message(&mut self) -> bytes::Bytes {
        let len = self.magnitude();
        payload(&mut self.net.rng, len)
    }

    /// Plays the network's and the meddler's parts until an application has one, from 0 to 15.
    fn next_action(&mut self) -> Option<usize> {
        loop {
            match self.bytes.try_get_u8().ok()? % 64 {
                action @ 0..16 => return Some(action.into()),
                16..30 => {
                    let span = Nanos::from_micros(self.magnitude() as u64);
                    self.pause(span);
                }
                30 => self.pause(Nanos::from_secs(70)),
                _ => self.meddle(),
            }
        }
    }

    fn pause(&mut self, span: Nanos) {
        let until = self.net.now() + span;
        std::iter::from_fn(|| self.net.step(until)).take(TURNS_PER_PAUSE).for_each(drop);
        self.overheard.extend(self.net.capture());
        self.overheard.drain(..self.overheard.len().saturating_sub(FRAMES_REMEMBERED));
    }

    fn meddle(&mut self) {
        let age = self.byte() % self.overheard.len().max(1);
        let Some(genuine) = self.overheard.iter().nth_back(age).cloned() else { return };
        let mut frame = genuine.bytes[..genuine.bytes.len() - 4].to_vec();
        let (how, place) = (self.byte(), self.byte() % 96 % frame.len());
        let new = self.some_bytes(if how % 4 == 0 { 80 } else { 4 });
        match how % 4 {
            0 => _ = frame.splice(place.max(HEADER_LEN).., new.iter().copied()),
            1 => frame[place..].iter_mut().zip(new).for_each(|(old, new)| *old = *new),
            _ => frame[place..].iter_mut().zip(new).for_each(|(old, new)| *old ^= 1 << (new % 8)),
        }
        let mut header = Header::of(&frame);
        header.number = header.number.wrapping_add(self.magnitude() as u32 % 3000);
        let bytes = header.frame(&frame[HEADER_LEN..]).into();
        self.net.inject(Packet { bytes, ..genuine });
        self.pause(Nanos::from_micros(3));
    }

    /// Whatever has happened, machines that are told to give up do so within their grace.
    fn wind_down(&mut self, is_done: impl Fn(&Network) -> bool) {
        self.net.run_until(Nanos::from_secs(1), |net| is_done(net));
    }
}
