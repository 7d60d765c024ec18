//! Opening a session: Noise NNpsk0 under the cluster key, or the same exchange in the clear.
//!
//! A hello can be replayed, so its answer only enters the bounded pool of [`HalfOpen`] sessions.
//! The dialler's first frame under the new id and key is what makes it a session.

mod dial;
mod exchange;
mod half_open;

pub(crate) use self::dial::{Dial, Reply};
pub(crate) use self::exchange::{Agreement, Caller, refusal};
pub(crate) use self::half_open::{HalfOpen, Offer};
use crate::limits::MAX_RECEIVE_QUEUE_FRAMES;
use crate::receive::ACK_DELAY;
use crate::wire::{SessionId, Terms};
use crate::{LinkProfile, Settings};

/// What this end offers on a link.
pub(crate) fn terms(session: SessionId, settings: &Settings, link: &LinkProfile) -> Terms {
    Terms {
        session: session.0.into(),
        max_message: (settings.max_message as u32).into(),
        max_frame: u16::try_from(link.max_frame).unwrap_or(u16::MAX).into(),
        // Half the link's queue, which other peers and acknowledgements need too.
        window_frames: ((link.receive_frames / 2).min(MAX_RECEIVE_QUEUE_FRAMES) as u16).into(),
        ack_delay_micros: ACK_DELAY.wire_micros().into(),
    }
}
