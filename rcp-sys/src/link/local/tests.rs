use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{MsgFlags, connect, recv, send};
use rcp_core::Addr;

use super::events::MAX_CONNECTIONS;
use super::*;
use crate::link::Listen;

/// A link with one port.
struct Peer {
    link: LocalLink,
    port: Port,
}

/// A scope that no interface and no other test has.
fn private_scope() -> Scope {
    Scope(fastrand::u32(1 << 31..u32::MAX))
}

impl Peer {
    fn new(scope: Scope) -> Self {
        loop {
            let peer = Self::try_on(scope, Port(fastrand::u16(1024..)));
            if let Ok(peer) = peer
                && peer.link.owned.contains_key(&(Scope::LOCALHOST, peer.port))
            {
                return peer;
            }
        }
    }

    fn try_on(scope: Scope, port: Port) -> io::Result<Self> {
        let mut link = LocalLink::open(scope)?;
        link.open_port(port)?;
        Ok(Self { link, port })
    }

    fn addr(&self) -> Addr {
        Addr { host: self.link.scope.host(), port: self.port }
    }

    fn send(&mut self, to: Addr, frame: &[u8]) {
        let mut batch = Batch::new(self.link.profile());
        assert!(batch.push(self.port, to, frame));
        self.link.send(&mut batch);
        assert!(batch.is_empty());
    }

    fn poll(&mut self) -> Vec<(Host, Vec<u8>)> {
        let mut frames = Vec::new();
        self.link.receive(usize::MAX, &mut |from, frame, _| frames.push((from, frame.to_vec())));
        frames
    }

    fn receive(&mut self) -> Vec<(Host, Vec<u8>)> {
        self.link.maintain().unwrap();
        self.poll()
    }

    fn is_readable(&self) -> bool {
        let descriptor = PollFd::new(self.link.descriptor(), PollFlags::POLLIN);
        poll(&mut [descriptor], PollTimeout::ZERO).unwrap() == 1
    }
}

/// A process that another test forks holds our sockets open until it executes its program.
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline);
        std::thread::yield_now();
    }
}

#[test]
fn a_port_has_one_owner_in_each_scope() {
    let scope = private_scope();
    let mut owner = Peer::new(scope);
    assert_eq!(Peer::try_on(scope, owner.port).err().unwrap().kind(), io::ErrorKind::AddrInUse);
    assert!(Peer::try_on(private_scope(), owner.port).is_ok());
    owner.link.close_port(owner.port);
    eventually(|| Peer::try_on(scope, owner.port).ok());
}

#[test]
fn answers_come_from_the_address_that_was_sent_to() {
    let mut server = Peer::new(private_scope());
    let neighbour = Peer::new(server.link.scope);
    let mut elsewhere = Peer::new(private_scope());
    let mut shadowed = Peer::try_on(private_scope(), neighbour.port).unwrap();
    for client in [&mut elsewhere, &mut shadowed] {
        for host in [Scope::LOCALHOST.host(), server.addr().host] {
            client.send(Addr { host, port: server.port }, b"question");
            let [(from, _)] = server.receive()[..] else { panic!("no question") };
            server.send(Addr { host: from, port: client.port }, b"answer");
            assert_eq!(client.receive(), [(host, b"answer".to_vec())]);
        }
    }
}

#[test]
fn a_wakeup_is_sent_only_while_the_link_is_watched() {
    let scope = private_scope();
    let (mut writer, mut reader) = (Peer::new(scope), Peer::new(scope));
    writer.send(reader.addr(), b"first");
    assert_eq!(reader.receive().len(), 1);
    writer.send(reader.addr(), b"polled");
    assert!(!reader.is_readable());
    assert_eq!(reader.poll().len(), 1);

    reader.link.set_watched(true);
    for frame in [b"one", b"two"] {
        writer.send(reader.addr(), frame);
        assert!(reader.is_readable());
        reader.link.maintain().unwrap();
        assert!(reader.is_readable(), "the frame still waits");
        assert_eq!(reader.poll().len(), 1);
        reader.link.maintain().unwrap();
        assert!(!reader.is_readable());
    }
}

#[test]
fn a_writers_last_frames_outlive_it() {
    let scope = private_scope();
    let (mut writer, mut reader) = (Peer::new(scope), Peer::new(scope));
    writer.send(reader.addr(), b"goodbye");
    drop(writer);
    (0..3).for_each(|_| _ = reader.link.maintain().unwrap());
    assert_eq!(reader.poll(), [(scope.host(), b"goodbye".to_vec())]);
}

#[test]
fn a_restarted_owner_is_found_again() {
    let scope = private_scope();
    let (mut writer, mut reader) = (Peer::new(scope), Peer::new(scope));
    let addr = reader.addr();
    writer.send(addr, b"old");
    assert_eq!(reader.receive().len(), 1);
    drop(reader);
    let mut reader = eventually(|| Peer::try_on(scope, addr.port).ok());
    let frame = eventually(|| {
        writer.link.maintain().unwrap();
        writer.send(addr, b"new");
        reader.receive().pop()
    });
    assert_eq!(frame.1, b"new");
}

#[test]
fn frames_for_nobody_or_for_a_stopped_reader_are_counted_and_dropped() {
    let scope = private_scope();
    let (mut writer, stopped) = (Peer::new(scope), Peer::new(scope));
    writer.send(Addr { host: scope.host(), port: Port(1) }, b"nobody");
    (0..SLOTS + 2).for_each(|number| writer.send(stopped.addr(), &number.to_be_bytes()));
    assert_eq!(writer.link.counters().send_failures, 3);
}

#[test]
fn a_parked_ring_is_heard_again() {
    let scope = private_scope();
    let mut reader = Peer::new(scope);
    let mut writers: Vec<_> = (0..40).map(|_| Peer::new(scope)).collect();
    for ticks in [b"one", b"two"] {
        writers.iter_mut().for_each(|writer| writer.send(reader.addr(), ticks));
        let polled = reader.poll().len();
        assert!(polled < writers.len(), "no ring was parked");
        let woken: usize = (0..50).map(|_| reader.receive().len()).sum();
        assert_eq!(polled + woken, writers.len());
    }
}

#[test]
fn a_set_reaches_its_listeners_and_nobody_else() {
    let scope = private_scope();
    let set = Multicast { selector: Some([1, 2, 3, 4]), port: Port(9) };
    let [mut sender, mut left, mut member, mut other] = [(); 4].map(|()| Peer::new(scope));
    left.link.join(set).unwrap();
    member.link.join(set).unwrap();
    other.link.join(Multicast { selector: None, ..set }).unwrap();
    left.link.leave(set);
    sender.send(Addr { host: sender.link.multicast_host(set), port: set.port }, b"who is there");
    assert_eq!(member.receive(), [(scope.host(), b"who is there".to_vec())]);
    assert_eq!((left.receive(), other.receive()), (vec![], vec![]));
}

/// A connection that does nothing by itself.
fn bare_connection(to: &Peer) -> OwnedFd {
    let socket = unix_socket(SockType::SeqPacket).unwrap();
    connect(socket.as_raw_fd(), &to.link.scope.port_name(to.port).unwrap()).unwrap();
    socket
}

fn has_ended(socket: &OwnedFd) -> bool {
    recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty()) != Err(Errno::EAGAIN)
}

#[test]
fn a_connection_that_brings_no_ring_is_ended() {
    let mut reader = Peer::new(private_scope());
    let socket = bare_connection(&reader);
    send(socket.as_raw_fd(), &[0; 16], MsgFlags::empty()).unwrap();
    assert_eq!(reader.receive(), []);
    eventually(|| has_ended(&socket).then_some(()));
}

#[test]
fn silent_connections_are_bounded_and_displace_no_peer() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let scope = private_scope();
    let (mut writer, mut reader) = (Peer::new(scope), Peer::new(scope));
    writer.send(reader.addr(), b"before");
    assert_eq!(reader.receive().len(), 1);
    let mut silent = Vec::new();
    for _ in 0..MAX_CONNECTIONS + 10 {
        silent.push(bare_connection(&reader));
        reader.link.maintain().unwrap();
    }
    eventually(|| (silent.iter().filter(|socket| has_ended(socket)).count() == 11).then_some(()));
    writer.send(reader.addr(), b"after");
    assert_eq!(reader.poll().len(), 1);
}
