//! The numbers on which a sender and its members must agree.

/// A segment must fit one control message, for the members that get it by unicast.
pub(super) const MAX_SEGMENT_LEN: usize = 12 << 10;
/// How many segments may be sent to a new member before its first report.
pub(super) const INITIAL_CREDIT: u64 = 1024;
/// The members together send one periodic report for this many frames, whatever their number.
pub(super) const FRAMES_PER_REPORT: u64 = 8;
