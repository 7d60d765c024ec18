//! The ways to receive a message, for every socket that has messages.

use std::cell::Cell;
use std::io;

use bytes::Bytes;
use rcp_core::{Body, Buffer, Work};

use super::close::Close;
use crate::Error;
use crate::driver::{Call, Length, WaitMode};

pub(crate) trait Receive: Close {
    /// What is known about a message besides its payload.
    type Envelope;

    /// The length of the next message, once the handle is readable; or the error that is due.
    fn next_len(&self, call: &mut Call<'_>) -> io::Result<usize>;

    /// Hands over the message that [`Receive::next_len`] has just measured.
    fn pop(&self, call: &mut Call<'_>, take: impl FnOnce(Body<'_>, Self::Envelope)) -> Work;

    #[inline(always)]
    fn take<T>(
        &self,
        wait: &WaitMode<'_>,
        room: usize,
        take: impl FnOnce(Body<'_>) -> T,
    ) -> io::Result<(T, Self::Envelope)> {
        /// Reading this much takes about as long as an iteration.
        const LONG: usize = 4096;
        // Written in place: handing it up through each layer costs more than all the rest.
        let mut taken = None;
        self.handle().receive(wait, |call| {
            let needed = self.next_len(call)?;
            if needed > room {
                return Err(Error::BufferTooShort { needed, given: room }.into());
            }
            let work = self.pop(call, |body, envelope| taken = Some((take(body), envelope)));
            call.after_receive(work, if needed < LONG { Length::Short } else { Length::Long });
            Ok(())
        })?;
        Ok(taken.expect("the message has just been measured"))
    }

    #[inline]
    fn take_into(
        &self,
        wait: &WaitMode<'_>,
        buffer: &mut [u8],
    ) -> io::Result<(usize, Self::Envelope)> {
        let ((len, long), envelope) = self.take(wait, buffer.len(), |body| match body {
            Body::Bundled(bytes) => {
                buffer[..bytes.len()].copy_from_slice(bytes);
                (bytes.len(), None)
            }
            Body::Whole(long) => (long.len(), Some(long)),
        })?;
        // Without the lock, so that the protocol goes on during a long copy.
        if let Some(long) = long {
            buffer[..len].copy_from_slice(&long);
        }
        Ok((len, envelope))
    }

    #[inline]
    fn take_bytes(&self, wait: &WaitMode<'_>) -> io::Result<(Bytes, Self::Envelope)> {
        self.take(wait, usize::MAX, |body| body.into())
    }

    #[inline(always)]
    fn take_to_view(&self, wait: &WaitMode<'_>) -> io::Result<(Taken, Self::Envelope)> {
        self.take(wait, usize::MAX, Taken::new)
    }

    #[inline]
    fn take_viewed<T>(
        &self,
        wait: &WaitMode<'_>,
        look: impl FnOnce(&[u8], Self::Envelope) -> T,
    ) -> io::Result<T> {
        let (taken, envelope) = self.take_to_view(wait)?;
        Ok(taken.view(|payload| look(payload, envelope)))
    }
}

/// A message that has been taken from its inbox, to be looked at without the lock.
pub(crate) enum Taken {
    Short(Vec<u8>),
    Long(Buffer),
}

thread_local! {
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

impl Taken {
    #[inline]
    pub fn new(body: Body<'_>) -> Self {
        match body {
            Body::Whole(buffer) => Self::Long(buffer),
            Body::Bundled(bytes) => {
                let mut copy = SPARE.take();
                bytes.clone_into(&mut copy);
                Self::Short(copy)
            }
        }
    }

    #[inline]
    pub fn view<T>(self, look: impl FnOnce(&[u8]) -> T) -> T {
        match self {
            Self::Long(buffer) => look(&buffer),
            Self::Short(copy) => {
                let seen = look(&copy);
                SPARE.set(copy);
                seen
            }
        }
    }
}
