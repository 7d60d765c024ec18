//! Opening a session: Noise NNpsk0 under the cluster key, or the same exchange in the clear.
//!
//! A hello can be replayed, so its answer only enters the bounded pool of [`HalfOpen`] sessions.
//! The initiator's first frame under the new id and key is what makes it a session.

mod exchange;
mod half_open;
mod initiator;
mod job;

pub(crate) use self::exchange::{Agreement, IncomingHello, refusal};
pub(crate) use self::half_open::{HalfOpen, Offer};
pub(crate) use self::initiator::{Initiator, Reply};
pub(crate) use self::job::Output;
pub use self::job::{Job, JobOutput};
use crate::limits::ACK_DELAY;
use crate::limits::MAX_RECEIVE_QUEUE_FRAMES;
use crate::wire::{Parameters, SessionId};
use crate::{LinkProfile, Settings};

/// What this end offers on a link.
pub(crate) fn parameters(
    session: SessionId,
    settings: &Settings,
    link: &LinkProfile,
) -> Parameters {
    Parameters {
        session: session.0.into(),
        max_message: (settings.max_message as u32).into(),
        max_frame: u16::try_from(link.max_frame).unwrap_or(u16::MAX).into(),
        // Half the link's queue, which other peers and acknowledgements need too.
        window_frames: ((link.receive_frames / 2).min(MAX_RECEIVE_QUEUE_FRAMES) as u16).into(),
        ack_delay_micros: ACK_DELAY.wire_micros().into(),
    }
}
