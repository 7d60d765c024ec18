//! Echoes: asking a process about itself, outside any session, to find out why nothing arrives.
//!
//! A reply is exactly as long as its request, so a padded one proves a frame size both ways.
//! The layout is the same in every wire version, so that versions can be compared.

use aws_lc_rs::constant_time;
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::query::{Target, Topic, sign};
use crate::wire::{CHECKSUM_LEN, Flags, HEADER_LEN, Kind, plain_frame, take};
use crate::{ClusterKey, Frame, Hint, Host, LinkProfile, Medium, Port};

/// The length of an echo without padding.
pub const MIN_LEN: usize = HEADER_LEN + size_of::<Layout>() + CHECKSUM_LEN;

/// What a request has in place of the longest frame, for [`Addressee::HostWithoutPort`].
const ONLY_IF_VACANT: u16 = 1;

/// The body of both frames.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Layout {
    facts: Facts,
    signature: [u8; 16],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Facts {
    nonce: [u8; 8],
    topic: Topic,
    host: [u8; 16],
    port: U16,
    max_frame: U16,
}

/// Who is to reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    /// The node with this name.
    Name(Topic),
    /// The host with this address.
    Host([u8; 16]),
    /// The same, but only if none of its processes has the port. The reply then names port 0.
    HostWithoutPort([u8; 16]),
}

/// A request for a [`Reply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Random, so that an old reply cannot be replayed.
    pub nonce: [u8; 8],
    /// Who is to reply.
    pub addressee: Addressee,
    /// The port that is asked about, or zero for any.
    pub port: Port,
    /// The length of the frame, at least [`MIN_LEN`].
    pub len: usize,
}

impl Request {
    /// The request that a frame makes, if it is one.
    pub fn made_by(frame: &Frame<'_>) -> Option<Self> {
        let Facts { nonce, topic, host, port, max_frame } = body_of(frame, Kind::Echo)?.facts;
        let is_named = topic != Topic::new_zeroed();
        let addressee = match max_frame.get() {
            _ if is_named => Addressee::Name(topic),
            ONLY_IF_VACANT => Addressee::HostWithoutPort(host),
            _ => Addressee::Host(host),
        };
        Some(Self { nonce, addressee, port: Port(port.get()), len: frame.header.len.get().into() })
    }

    /// The frame that makes this request.
    pub fn frame(&self, from: Port, to: Target) -> Vec<u8> {
        let mut body = Layout::new_zeroed();
        (body.facts.nonce, body.facts.port) = (self.nonce, self.port.0.into());
        match self.addressee {
            Addressee::Name(topic) => body.facts.topic = topic,
            Addressee::Host(host) => body.facts.host = host,
            Addressee::HostWithoutPort(host) => {
                (body.facts.host, body.facts.max_frame) = (host, ONLY_IF_VACANT.into());
            }
        }
        plain_frame(to.header(Kind::Echo, Flags::NONE, from), &self.padded(&body))
    }

    /// The frame by which `responder` replies, unless the request is for another host.
    pub fn reply(
        &self,
        responder: &Responder,
        (from, to): (Port, Port),
        link: &LinkProfile,
    ) -> Option<Vec<u8>> {
        let is_other = |host| link.medium == Medium::Ethernet && host != link.source_address();
        if matches!(self.addressee, Addressee::Host(host) | Addressee::HostWithoutPort(host) if is_other(host))
        {
            return None;
        }
        let facts = Facts {
            nonce: self.nonce,
            topic: responder.name,
            host: link.source_address(),
            port: responder.port.0.into(),
            max_frame: u16::try_from(link.max_frame).unwrap_or(u16::MAX).into(),
        };
        let key = responder.key.as_ref();
        let body = Layout { facts, signature: key.map_or([0; 16], |key| facts.signature(key)) };
        let header =
            Target::Owned(to).header(Kind::EchoReply, Flags::KEYED.when(key.is_some()), from);
        Some(plain_frame(header, &self.padded(&body)))
    }

    fn padded(&self, body: &Layout) -> Vec<u8> {
        let mut padded = body.as_bytes().to_vec();
        padded.resize(padded.len() + self.len.saturating_sub(MIN_LEN), 0);
        padded
    }
}

/// The socket that replies for its process.
#[derive(Clone, Debug)]
pub struct Responder {
    /// The name that it answers to.
    pub name: Topic,
    /// Its port: the one that was asked about, if the process has that.
    pub port: Port,
    /// Its key, unless it is open.
    pub key: Option<ClusterKey>,
}

/// What a process says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply {
    /// That of the request.
    pub nonce: [u8; 8],
    /// The name that it answers to.
    pub name: Topic,
    /// The port that was asked about if it has that, and else another.
    pub port: Port,
    /// Its wire version.
    pub version: u8,
    /// The longest frame that its link takes.
    pub max_frame: usize,
    /// Why no session could be opened with it. Without that, and with a key, the reply is genuine.
    pub mismatch: Option<Hint>,
}

impl Reply {
    /// The reply that a frame is, if it is one, as an end with this key sees it.
    pub fn given_by(frame: &Frame<'_>, from: Host, key: Option<&ClusterKey>) -> Option<Self> {
        let Layout { facts, signature } = body_of(frame, Kind::EchoReply)?;
        let is_genuine = |key| {
            from.matches(facts.host)
                && constant_time::verify_slices_are_equal(&facts.signature(key), signature).is_ok()
        };
        let mismatch = match (key, frame.is_keyed()) {
            _ if frame.check_version().is_err() => Some(Hint::OtherVersion),
            (None, false) => None,
            (None, true) => Some(Hint::NeedsKey),
            (Some(_), false) => Some(Hint::HasNoKey),
            (Some(key), true) => (!is_genuine(key)).then_some(Hint::OtherKey),
        };
        Some(Self {
            nonce: facts.nonce,
            name: facts.topic,
            port: Port(facts.port.get()),
            version: frame.header.version,
            max_frame: facts.max_frame.get().into(),
            mismatch,
        })
    }
}

impl Facts {
    /// The prefix keeps it apart from the signature of an answer to a query.
    fn signature(&self, key: &ClusterKey) -> [u8; 16] {
        sign(key, &[b"echo", self.as_bytes()])
    }
}

fn body_of<'a>(frame: &Frame<'a>, kind: Kind) -> Option<&'a Layout> {
    take(&mut { frame.body }).ok().filter(|_| frame.kind == kind)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{addr, batch};

    fn request(addressee: Addressee, len: usize) -> Request {
        Request { nonce: [7; 8], addressee, port: Port(7000), len }
    }

    fn reply_of_host_1(request: Request, key: Option<&ClusterKey>) -> Option<Vec<u8>> {
        let link = LinkProfile { address: Some(addr(1).host), ..batch().profile().clone() };
        let responder = Responder { name: Topic::node("n1"), port: Port(9), key: key.cloned() };
        request.reply(&responder, (Port(0), Port(2)), &link)
    }

    #[test]
    fn a_reply_is_as_long_as_its_request() {
        for len in [MIN_LEN, MIN_LEN + 1, 1500] {
            let sent = request(Addressee::Name(Topic::node("n1")), len);
            let frame = sent.frame(Port(2), Target::Shared(Port(0)));
            assert_eq!(Request::made_by(&Frame::parse(&frame).unwrap()), Some(sent));
            assert_eq!((frame.len(), reply_of_host_1(sent, None).unwrap().len()), (len, len));
        }
    }

    #[test]
    fn a_request_for_another_host_draws_nothing() {
        let reply =
            |host| reply_of_host_1(request(Addressee::Host(addr(host).host.bytes), 0), None);
        assert!(reply(1).is_some() && reply(3).is_none());
    }

    #[test]
    fn a_reply_is_genuine_only_from_its_maker_and_under_the_same_key() {
        let (key, other_key) = (ClusterKey::generate(), ClusterKey::generate());
        let mismatch = |made_with, seen_from, seen_with| {
            let asked = request(Addressee::Name(Topic::node("n1")), MIN_LEN);
            let frame = reply_of_host_1(asked, made_with).unwrap();
            let frame = Frame::parse(&frame).unwrap();
            Reply::given_by(&frame, addr(seen_from).host, seen_with).unwrap().mismatch
        };
        assert_eq!(mismatch(Some(&key), 1, Some(&key)), None);
        assert_eq!(mismatch(None, 1, None), None);
        assert_eq!(mismatch(Some(&key), 9, Some(&key)), Some(Hint::OtherKey));
        assert_eq!(mismatch(Some(&other_key), 1, Some(&key)), Some(Hint::OtherKey));
        assert_eq!(mismatch(None, 1, Some(&key)), Some(Hint::HasNoKey));
        assert_eq!(mismatch(Some(&key), 1, None), Some(Hint::NeedsKey));
    }
}
