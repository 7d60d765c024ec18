//! A peer that opens a session properly, and then says whatever it likes.

use bytes::Buf;
use rcp_core::{Addr, Nanos};

use super::frames::{self, FIRST_FRAME, Header, kind};
use super::{Network, Packet};

/// One end of an open session, with no machine behind it.
#[derive(Debug)]
pub struct Impostor {
    addr: Addr,
    target: Addr,
    header: Header,
}

impl Impostor {
    /// Connects to `target` from an address that no host has. It uses the network's capture.
    pub fn connect(net: &mut Network, addr: Addr, target: Addr) -> Self {
        Self::call(net, addr, target, frames::MESSAGES).expect("the hello is answered")
    }

    /// The same for any service. Returns `None` if no answer comes.
    pub fn call(net: &mut Network, addr: Addr, target: Addr, service: u8) -> Option<Self> {
        let id = net.rng.u32(1..);
        let hello = Header::new(kind::HELLO, id).frame(&frames::hello(id, service, addr, target));
        net.capture();
        net.inject(Packet { from: addr, to: target, bytes: hello.into() });
        net.run_for(Nanos::from_micros(20));
        let is_welcome = |it: &Packet| it.to == addr && Header::of(&it.bytes).kind == kind::WELCOME;
        let session = frames::body(&net.capture().into_iter().find(is_welcome)?.bytes).get_u32();
        let header = Header { number: FIRST_FRAME, ..Header::new(kind::SESSION, session) };
        let mut impostor = Self { addr, target, header };
        impostor.send(net, frames::PING);
        Some(impostor)
    }

    /// Sends a frame with this record, and lets the target handle it.
    pub fn send(&mut self, net: &mut Network, record: &[u8]) {
        let bytes = self.header.frame(record).into();
        self.header.number = self.header.number.wrapping_add(1);
        net.inject(Packet { from: self.addr, to: self.target, bytes });
        net.run_for(Nanos::from_micros(3));
    }
}
