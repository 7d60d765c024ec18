//! What follows from all the members' reports together.

use super::link_choice::Reach;
use crate::PeerId;
use crate::sequence::SegmentNumber;

#[derive(Clone, Copy, Debug)]
pub(super) struct Summary {
    /// Every member has the segments below this.
    pub acked_end: SegmentNumber,
    /// Segments from this one on must wait for credit. There is none if no member is waited for.
    pub send_limit: Option<SegmentNumber>,
    /// There is none if multicast serves no member.
    pub acker: Option<PeerId>,
    pub report_interval: u16,
    /// The longest frame and the longest message that every member takes.
    pub frame_size: usize,
    pub max_message: usize,
    pub has_unicast_members: bool,
    pub reach: Reach,
}

impl Summary {
    /// That of a group with no members.
    pub fn empty(frame_size: usize, max_message: usize) -> Self {
        Self {
            acked_end: SegmentNumber::FIRST,
            send_limit: None,
            acker: None,
            report_interval: 1,
            frame_size,
            max_message,
            has_unicast_members: false,
            reach: Reach::default(),
        }
    }

    #[inline]
    pub fn has_credit_for(&self, segment: SegmentNumber) -> bool {
        self.send_limit.is_none_or(|limit| segment < limit)
    }
}
