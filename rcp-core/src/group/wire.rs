//! The bytes of group frames, and of what a sender and a member tell each other in their session.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::group::sessions::Sessions;
use crate::query::Topic;
use crate::wire::take;
use crate::{DropReason, PeerId};

/// The longest name of a member.
pub(super) const MAX_NAME_LEN: usize = 253;

/// Starts the body of every group frame.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct GroupHead {
    pub kind: u8,
    /// The member whose acknowledgements clock the window.
    pub acker: U16,
    /// Every other member reports once in this many frames.
    pub report_interval: U16,
    pub segment: U32,
}

impl GroupHead {
    /// A fragment follows, which is this segment.
    pub const DATA: u8 = 1;
    /// The same, and the sender has nothing more for now: report a gap at once.
    pub const LAST_DATA: u8 = 2;
    /// A row number and a row of parity follow, for the block that starts with this segment.
    pub const PARITY: u8 = 3;
    /// Every segment below this one has been sent: report if any is missing.
    pub const POLL: u8 = 4;
    /// The same, but report in any case.
    pub const POLL_ALL: u8 = 5;
}

/// What parity adds to the longest segment of its block: the row number and a length.
pub(super) const PARITY_OVERHEAD: usize = 3;

/// A member's status, sent as a datagram in its session. The acker appends an acknowledgement.
/// Then come the member's gaps, which are its negative acknowledgements.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Report {
    pub member: U16,
    pub flags: u8,
    /// It has every segment below this one.
    pub next: U32,
    /// Its flow-control credit: it can store the segments below this one.
    pub limit: U32,
    /// One past the highest segment that has reached it by multicast.
    pub multicast_end: U32,
    /// One past the highest frame that it knows of. Those below have arrived or count as lost.
    pub frame_end: U32,
    /// The recent share of frames lost, in 65,535ths.
    pub loss: U16,
    /// What waits for its application, apart from the newest chunk.
    pub unread_bytes: U32,
}

impl Report {
    pub const HAS_ACK: u8 = 1;
    /// A unicast poll has told it of new frames, and no multicast frame has come since its last report.
    pub const NO_MULTICAST: u8 = 2;
    /// It has heard the sender announce itself by UDP, and can take its data that way.
    pub const HEARS_UDP: u8 = 4;
}

/// What a member lacks of one block.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Gap {
    pub block: U32,
    /// Bit `i` stands for the block's segment `i`.
    pub missing: U64,
    pub parity_rows: u8,
}

/// Asks one member for a report. It is a datagram in the session, so it needs no multicast.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct UnicastPoll {
    /// The first segment and the first frame that have not been sent.
    pub segment: U32,
    pub frame: U32,
}

/// The sender's answer to a join: where the member begins, and the key to the group's frames.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Start {
    pub member: U16,
    /// What the sender's group frames have in place of a session id.
    pub flow_id: U32,
    pub frame: U64,
    pub segment: U64,
    pub message: U64,
    /// Zeros in an open group.
    pub secret: [u8; 32],
}

/// A reliable message in the session between a sender and a member.
#[derive(Clone, Copy)]
pub(super) enum ControlMessage<'a> {
    /// From a member that wants to begin, or begin again.
    Join(&'a Topic, &'a str),
    Start(&'a Start),
    /// A segment, for a member that multicast does not serve.
    Segment(u32, &'a [u8]),
    Dropped,
    /// The member has everything, and the sender is closing.
    End,
}

impl<'a> ControlMessage<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Result<Self, DropReason> {
        Ok(match take::<u8>(&mut bytes)? {
            1 => {
                let topic = take(&mut bytes)?;
                let name = str::from_utf8(bytes).ok().filter(|name| name.len() <= MAX_NAME_LEN);
                Self::Join(topic, name.ok_or(DropReason::Malformed)?)
            }
            2 => Self::Start(take(&mut bytes)?),
            3 => Self::Segment(take::<U32>(&mut bytes)?.get(), bytes),
            4 => Self::Dropped,
            5 => Self::End,
            _ => return Err(DropReason::Malformed),
        })
    }

    pub fn send(self, sessions: &mut Sessions, peer: PeerId) {
        self.send_with(&[], sessions, peer);
    }

    /// Sends the message with `rest` behind it, which saves joining the two first.
    pub fn send_with(self, rest: &[u8], sessions: &mut Sessions, peer: PeerId) {
        let parts: [&[u8]; 4] = match self {
            Self::Join(topic, name) => [&[1], topic.as_bytes(), name.as_bytes(), rest],
            Self::Start(start) => [&[2], start.as_bytes(), &[], rest],
            Self::Segment(number, fragment) => [&[3], &number.to_be_bytes(), fragment, rest],
            Self::Dropped => [&[4], &[], &[], rest],
            Self::End => [&[5], &[], &[], rest],
        };
        sessions.send_control(peer, parts);
    }
}
