//! Asking the link who has a name, or who sends to a group.
//!
//! With a key, an answer is signed over the question and the answering host's address, so a
//! stranger can neither make one up nor pass one off as its own.

use aws_lc_rs::{constant_time, digest, hmac};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::wire::{Flags, Header, Kind, SessionId, plain_frame, take};
use crate::{ClusterKey, Frame, Hint, Host, Port};

/// What is asked about: the hash of a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(transparent)]
pub struct Topic(pub(crate) [u8; 16]);

impl Topic {
    /// A node's name, in either case.
    pub fn node(name: &str) -> Self {
        Self::hash("node", name.to_lowercase().as_bytes())
    }

    /// One port of a node, on a link where ports can differ in their address.
    pub(crate) fn port(name: &str, port: Port) -> Self {
        Self::node(&format!("{name}:{port}"))
    }

    pub(crate) fn hash(kind: &str, name: &[u8]) -> Self {
        let digest =
            digest::digest(&digest::SHA256, &[b"rcp ", kind.as_bytes(), b" ", name].concat());
        Self(std::array::from_fn(|index| digest.as_ref()[index]))
    }
}

/// A question, which its answer repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Question {
    /// What is asked about.
    pub topic: Topic,
    /// Random, so that an old answer cannot be replayed.
    pub nonce: [u8; 8],
}

/// Who has answered, whichever of its addresses it has done so from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Origin {
    /// Names the host, or a group's sender. Zeros name nobody.
    pub id: [u8; 8],
    /// Which of its interfaces the answer has left by.
    pub interface: u8,
    /// Not zero if the host has several interfaces, so that its ports can differ in their address.
    pub multihomed: u8,
}

impl Origin {
    pub(crate) fn is_multihomed(self) -> bool {
        self.multihomed != 0
    }

    pub(crate) fn is_same_as(self, other: Self) -> bool {
        self.id == other.id && self.id != [0; 8]
    }
}

/// The body of both frames. A query leaves the rest zero, so that its answer is no longer.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Layout {
    question: Question,
    host: [u8; 16],
    origin: Origin,
    signature: [u8; 16],
}

/// A port as a frame's destination.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The one endpoint that owns it.
    Owned(Port),
    /// Everyone who listens to it.
    Shared(Port),
}

impl Target {
    pub(crate) fn header(self, kind: Kind, flags: Flags, from: Port) -> Header {
        let (flags, port) = match self {
            Self::Owned(port) => (flags, port),
            Self::Shared(port) => (flags | Flags::SHARED_PORT, port),
        };
        Header::new(kind, flags, from, port, SessionId::default())
    }
}

impl Question {
    /// A question with a fresh nonce.
    pub(crate) fn new(topic: Topic) -> Self {
        Self { topic, nonce: crate::unguessable().to_be_bytes() }
    }

    /// The question that a frame asks, if it is a query.
    pub fn asked_by(frame: &Frame<'_>) -> Option<Self> {
        body_of(frame, Kind::Query).map(|body| body.question)
    }

    /// The question that a frame claims to answer, if it is an answer.
    #[inline]
    pub fn answered_by(frame: &Frame<'_>) -> Option<Self> {
        body_of(frame, Kind::Answer).map(|body| body.question)
    }

    /// The frame that asks this.
    pub fn query(self, from: Port, to: Target) -> Vec<u8> {
        let body = Layout { question: self, ..Layout::new_zeroed() };
        plain_frame(to.header(Kind::Query, Flags::NONE, from), body.as_bytes())
    }

    /// The frame by which port `from` says "here", from this address or zeros.
    pub fn answer(
        self,
        from: Port,
        to: Target,
        (host, origin): ([u8; 16], Origin),
        key: Option<&ClusterKey>,
    ) -> Vec<u8> {
        let mut body = Layout { question: self, host, origin, signature: [0; 16] };
        if let Some(key) = key {
            body.signature = signature(&body, from, key);
        }
        plain_frame(
            to.header(Kind::Answer, Flags::KEYED.when(key.is_some()), from),
            body.as_bytes(),
        )
    }
}

/// Checks that an answer was made by the host that sent it, under this key if there is one.
pub fn verify(answer: &Frame<'_>, from: Host, key: Option<&ClusterKey>) -> Result<Origin, Hint> {
    let origin = body_of(answer, Kind::Answer).map(|body| body.origin).unwrap_or_default();
    let Some(key) = key else { return Ok(origin) };
    if !answer.is_keyed() {
        return Err(Hint::HasNoKey);
    }
    let is_genuine = body_of(answer, Kind::Answer).is_some_and(|body| {
        let expected = signature(body, answer.source(), key);
        from.matches(body.host)
            && constant_time::verify_slices_are_equal(&expected, &body.signature).is_ok()
    });
    if is_genuine { Ok(origin) } else { Err(Hint::OtherKey) }
}

#[inline]
fn body_of<'a>(frame: &Frame<'a>, kind: Kind) -> Option<&'a Layout> {
    take(&mut { frame.body }).ok().filter(|_| frame.kind == kind)
}

fn signature(body: &Layout, port: Port, key: &ClusterKey) -> [u8; 16] {
    sign(
        key,
        &[body.question.as_bytes(), &body.host, body.origin.as_bytes(), &port.0.to_be_bytes()],
    )
}

pub(crate) fn sign(key: &ClusterKey, parts: &[&[u8]]) -> [u8; 16] {
    let tag = hmac::sign(&key.answer_key(), &parts.concat());
    std::array::from_fn(|index| tag.as_ref()[index])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::addr;

    #[test]
    fn an_answer_counts_only_from_its_maker_and_under_the_same_key() {
        let (key, other_key) = (ClusterKey::generate(), ClusterKey::generate());
        let maker = (addr(1).host.bytes, Origin { id: [3; 8], interface: 1, multihomed: 1 });
        let question = Question { topic: Topic::node("Node1"), nonce: [7; 8] };
        assert_eq!(question.topic, Topic::node("node1"));
        let verified = |made_with, seen_from| {
            let answer = question.answer(Port(1), Target::Owned(Port(2)), maker, made_with);
            assert_eq!(answer.len(), question.query(Port(2), Target::Shared(Port(0))).len());
            verify(&Frame::parse(&answer).unwrap(), addr(seen_from).host, Some(&key))
        };
        assert_eq!(verified(Some(&key), 1), Ok(maker.1));
        assert_eq!(verified(Some(&key), 9), Err(Hint::OtherKey));
        assert_eq!(verified(Some(&other_key), 1), Err(Hint::OtherKey));
        assert_eq!(verified(None, 1), Err(Hint::HasNoKey));
    }
}
