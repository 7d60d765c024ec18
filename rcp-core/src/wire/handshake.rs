//! The bodies of the frames that open a session, or decline to.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{Address, AddressList};
use crate::LinkProfile;
use crate::limits::MAX_RECEIVE_QUEUE_FRAMES;

/// What a session is used for. Both ends must mean the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Service {
    Messages = 1,
    Stream = 2,
    Group = 3,
}

/// What an end can receive on one of its links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct LinkTerms {
    pub max_frame: U16,
    pub window_frames: U16,
}

impl LinkTerms {
    pub fn of(link: &LinkProfile) -> Self {
        Self {
            max_frame: u16::try_from(link.max_frame).unwrap_or(u16::MAX).into(),
            // Half the link's queue, which other peers and acknowledgements need too.
            window_frames: ((link.receive_frames / 2).min(MAX_RECEIVE_QUEUE_FRAMES) as u16).into(),
        }
    }
}

/// What one end tells the other about itself, like QUIC's transport parameters.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Parameters {
    /// The id to put on the frames for this end.
    pub session: U32,
    pub max_message: U32,
    pub link: LinkTerms,
    pub ack_delay_micros: U16,
    /// Random, and the same in all the sessions of one endpoint.
    pub instance: U64,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    pub parameters: Parameters,
    pub addresses: AddressList,
    pub service: Service,
    /// The responder's id of a session that the initiator still holds, or zero.
    pub previous: U32,
    pub destination: Address,
    /// Whether the initiator keeps a session with this responder under another address.
    pub is_further: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Verdict {
    Accepted = 0,
    /// The port is used for something else, or accepts no sessions.
    OtherService = 1,
    /// The port has all the peers it may have. Try again.
    Busy = 2,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Welcome {
    pub parameters: Parameters,
    pub addresses: AddressList,
    pub verdict: Verdict,
}

/// Why a frame got no proper answer. Anyone can forge this, so it is only ever a hint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Refusal {
    UnknownSession = 1,
    OtherVersion = 2,
    OtherKey = 3,
    NeedsKey = 4,
    HasNoKey = 5,
}
