//! The ways to receive a message, for every socket that has messages.

use std::cell::Cell;
use std::io;

use bytes::Bytes;
use rcp_core::{Body, Buffer, Work};

use super::close::Close;
use crate::Error;
use crate::driver::{Call, Length, WaitMode};
use crate::worker::Interest;

pub(crate) trait Receive: Close {
    /// What is known about a message besides its payload.
    type Envelope;

    /// What a receive into a buffer of `room` bytes waits for.
    #[inline(always)]
    fn interest(_room: usize) -> Interest {
        Interest::Readable
    }

    /// The length of the next message, once that interest is met; or the error that is due.
    fn next_len(&self, call: &mut Call<'_>, wait: &WaitMode<'_>, room: usize) -> io::Result<usize>;

    /// That message does not fit the buffer.
    fn on_too_long(&self, _: &mut Call<'_>, _room: usize) {}

    /// Hands over the message that [`Receive::next_len`] has just measured.
    fn pop(&self, call: &mut Call<'_>, take: impl FnOnce(Body<'_>, Self::Envelope)) -> Work;

    #[inline(always)]
    fn take<T>(
        &self,
        wait: &WaitMode<'_>,
        room: usize,
        take: impl FnOnce(Body<'_>) -> T,
    ) -> io::Result<(T, Self::Envelope)> {
        // Written in place: handing it up through each layer costs more than all the rest.
        let mut taken = None;
        self.handle().call()?.receive_when(wait, &Self::interest(room), |call| {
            self.take_next(call, wait, room, |body, envelope| taken = Some((take(body), envelope)))
        })?;
        Ok(taken.expect("the message has just been measured"))
    }

    /// Hands the next message to `take`, once the interest is met.
    #[inline(always)]
    fn take_next(
        &self,
        call: &mut Call<'_>,
        wait: &WaitMode<'_>,
        room: usize,
        take: impl FnOnce(Body<'_>, Self::Envelope),
    ) -> io::Result<()> {
        /// Reading this much takes about as long as an iteration.
        const LONG: usize = 4096;
        let needed = self.next_len(call, wait, room)?;
        if needed > room {
            self.on_too_long(call, room);
            return Err(Error::BufferTooShort { needed, given: room }.into());
        }
        let work = self.pop(call, take);
        call.after_receive(work, if needed < LONG { Length::Short } else { Length::Long });
        Ok(())
    }

    /// Appends a message to a buffer, whose code runs without the lock.
    #[cfg(feature = "tokio")]
    fn take_into_buf(
        &self,
        wait: &WaitMode<'_>,
        buffer: &mut impl bytes::BufMut,
    ) -> io::Result<(usize, Self::Envelope)> {
        let (taken, envelope) = self.take(wait, buffer.remaining_mut(), Taken::new)?;
        taken.view(|payload| {
            buffer.put_slice(payload);
            Ok((payload.len(), envelope))
        })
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
