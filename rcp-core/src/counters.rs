//! What an endpoint has done, and what it has dropped.

/// Why a received frame was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(usize)] // As one byte, it would split the frame in each `Result` at an odd offset, and stall.
pub enum DropReason {
    /// It is not an RCP frame, or its fields do not parse.
    Malformed,
    /// Its checksum is wrong.
    Damaged,
    /// It is of another wire version.
    OtherVersion,
    /// It is not sealed with our key: damaged, forged or from another cluster.
    NotAuthentic,
    /// It belongs to no session or group that is known here.
    UnknownSession,
    /// It has been received before, or is too old to tell.
    Duplicate,
    /// It was meant for another host or port.
    Misdirected,
    /// It belongs to a long message whose room the receiver has taken back.
    NotAdmitted,
    /// A bounded queue or table had no room for it.
    NoRoom,
    /// It is authentic, but breaks the protocol.
    Violation,
}

impl DropReason {
    const NAMES: [&str; 10] = [
        "malformed",
        "damaged",
        "other_version",
        "not_authentic",
        "unknown_session",
        "duplicate",
        "misdirected",
        "not_admitted",
        "no_room",
        "violation",
    ];
}

/// Dropped frames by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drops([u64; DropReason::NAMES.len()]);

impl Drops {
    /// Counts one drop.
    pub fn count(&mut self, reason: DropReason) {
        self.0[reason as usize] += 1;
    }

    /// Adds the drops of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum += more);
    }

    /// How many frames were dropped for this reason.
    pub fn of(&self, reason: DropReason) -> u64 {
        self.0[reason as usize]
    }

    /// How many frames were dropped in all.
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Each reason's name, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        DropReason::NAMES.into_iter().zip(self.0)
    }
}

/// Running totals of one endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages accepted for sending.
    pub messages_sent: u64,
    /// Messages handed to the application.
    pub messages_received: u64,
    /// Payload bytes accepted for sending.
    pub bytes_sent: u64,
    /// Payload bytes handed to the application.
    pub bytes_received: u64,
    /// Frames of every kind that were sent.
    pub frames_sent: u64,
    /// Frames of every kind that arrived, dropped ones included.
    pub frames_received: u64,
    /// Frames that made up for a lost one, by a resend or by parity.
    pub frames_resent: u64,
    /// Messages sent to a group that had no members.
    pub messages_unheard: u64,
    /// Frames that arrived and were dropped.
    pub drops: Drops,
}

impl Counters {
    #[inline]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.messages_sent += 1;
        self.bytes_sent += len as u64;
    }

    #[inline]
    pub(crate) fn count_received(&mut self, len: usize) {
        self.messages_received += 1;
        self.bytes_received += len as u64;
    }

    /// These counts of messages, with the counts of frames from the sessions that carry them.
    pub(crate) fn with_frames_of(self, sessions: Self) -> Self {
        let Self { frames_sent, frames_received, frames_resent, drops, .. } = sessions;
        Self { frames_sent, frames_received, frames_resent, drops, ..self }
    }
}
