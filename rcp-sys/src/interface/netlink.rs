//! Requests to the kernel, in the message types of `neli`.
//!
//! Netlink answers for the namespace in which the socket was opened. `/sys` may show another.

use std::io::{self, Cursor};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use neli::consts::nl::{NlType, NlmF};
use neli::consts::rtnl::RtaType;
use neli::nl::{NlPayload, NlmsghdrBuilder};
use neli::rtnl::{Rtattr, RtattrBuilder};
use neli::types::{Buffer, NlBuffer, RtBuffer};
use neli::{FromBytesWithInput, Size, ToBytes};
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, send,
    socket,
};

/// The longest datagram that the kernel makes of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;

/// The body of a request, and of the answers to it.
pub(crate) trait Payload: Size + ToBytes + FromBytesWithInput<Input = usize> {}

impl<P: Size + ToBytes + FromBytesWithInput<Input = usize>> Payload for P {}

/// A netlink socket. It never blocks, since the kernel answers within the call that asks.
#[derive(Debug)]
pub(crate) struct Netlink {
    /// Not one of `neli`'s, which lack `AsFd`.
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Netlink {
    /// `groups` is a bit mask of the notifications to receive.
    pub(crate) fn open(protocol: SockProtocol, groups: u32) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self { socket, buffer: vec![0; DATAGRAM_BYTES] })
    }

    pub(crate) fn routing() -> io::Result<Self> {
        Self::open(SockProtocol::NetlinkRoute, 0)
    }

    /// Makes a request, and returns what `parse` makes of each answer, up to the acknowledgement
    /// or the end of a dump.
    pub(crate) fn request<P: Payload, T>(
        &mut self,
        kind: impl NlType,
        flags: NlmF,
        payload: P,
        parse: impl Fn(&P) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        self.send(kind, flags | NlmF::ACK, payload)?;
        let mut answers = Vec::new();
        loop {
            for message in self.receive()? {
                let status = match message.nl_payload() {
                    NlPayload::Payload(answer) => {
                        answers.extend(parse(answer));
                        continue;
                    }
                    NlPayload::Err(failure) => *failure.error(),
                    NlPayload::DumpExtAck(end) => *end.error(),
                    NlPayload::Ack(_) | NlPayload::Empty => 0,
                };
                return match status {
                    0 => Ok(answers),
                    _ => Err(io::Error::from_raw_os_error(-status)),
                };
            }
        }
    }

    pub(super) fn send(
        &self,
        kind: impl NlType,
        flags: NlmF,
        payload: impl Payload,
    ) -> io::Result<()> {
        let message = NlmsghdrBuilder::default()
            .nl_type(kind)
            .nl_flags(flags | NlmF::REQUEST)
            .nl_payload(NlPayload::Payload(payload));
        let mut bytes = Cursor::new(Vec::new());
        complete(message.build()).to_bytes(&mut bytes).map_err(io::Error::other)?;
        send(self.socket.as_raw_fd(), bytes.get_ref(), MsgFlags::empty())?;
        Ok(())
    }

    /// The messages of the next datagram.
    pub(super) fn receive<P: Payload>(&mut self) -> io::Result<NlBuffer<u16, P>> {
        let len = recv(self.socket.as_raw_fd(), &mut self.buffer, MsgFlags::empty())?;
        NlBuffer::from_bytes_with_input(&mut Cursor::new(&self.buffer[..len]), len)
            .map_err(io::Error::other)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Unwraps what a builder of `neli` gives, which fails only for a field that was left out.
#[track_caller]
pub(crate) fn complete<T>(built: Result<T, impl std::fmt::Debug>) -> T {
    built.expect("the message has every field")
}

pub(crate) fn attribute<T: RtaType>(kind: T, value: impl Size + ToBytes) -> Rtattr<T, Buffer> {
    complete(RtattrBuilder::default().rta_type(kind).rta_payload(value).build())
}

/// The value of the first attribute of this kind.
pub(crate) fn find<T: RtaType>(attributes: &RtBuffer<T, Buffer>, kind: T) -> Option<&[u8]> {
    attributes.iter().find(|it| *it.rta_type() == kind).map(|it| it.rta_payload().as_ref())
}

pub(crate) fn find_ip<T: RtaType>(attributes: &RtBuffer<T, Buffer>, kind: T) -> Option<IpAddr> {
    let octets = find(attributes, kind)?;
    let ipv6 = <[u8; 16]>::try_from(octets).map(IpAddr::from);
    ipv6.or_else(|_| <[u8; 4]>::try_from(octets).map(IpAddr::from)).ok()
}
