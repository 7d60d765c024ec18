//! Opening a session: Noise NNpsk0 under the cluster key, or the same exchange in the clear.
//!
//! A hello can be replayed, so its answer only enters the bounded pool of [`HalfOpen`] sessions.
//! The initiator's first frame under the new id and key is what makes it a session.

mod exchange;
mod half_open;
mod identity;
mod initiator;
mod job;

pub(crate) use self::exchange::{Agreement, IncomingHello, refusal};
pub(crate) use self::half_open::{HalfOpen, Offer, digest_of};
pub(crate) use self::identity::Identities;
pub(crate) use self::initiator::{Initiator, Reply};
pub(crate) use self::job::Output;
pub use self::job::{Job, JobOutput};
use crate::limits::ACK_DELAY;
use crate::wire::{LinkTerms, Parameters, SessionId};
use crate::{LinkProfile, Settings};

/// What an endpoint offers on one of its links.
pub(crate) fn parameters(
    session: SessionId,
    instance: u64,
    settings: &Settings,
    link: &LinkProfile,
) -> Parameters {
    Parameters {
        session: session.0.into(),
        max_message: (settings.max_message as u32).into(),
        link: LinkTerms::of(link),
        ack_delay_micros: ACK_DELAY.wire_micros().into(),
        instance: instance.into(),
    }
}
