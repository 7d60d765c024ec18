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
        self.handle().call()?.receive_when(
            wait,
            &Self::interest(room),
            #[inline(always)]
            |call| {
                self.take_next(
                    call,
                    wait,
                    room,
                    #[inline(always)]
                    |body, envelope| taken = Some((take(body), envelope)),
                )
            },
        )?;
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
        let mut taken = Taken::NOTHING;
        let ((), envelope) = self.take(wait, buffer.remaining_mut(), |body| taken.set(body))?;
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

    /// The same as [`Receive::take_viewed`] in two steps, so that a task need not repeat `look`.
    #[cfg(feature = "tokio")]
    fn take_to_view(&self, wait: &WaitMode<'_>) -> io::Result<(Taken, Self::Envelope)> {
        let mut taken = Taken::NOTHING;
        self.take(wait, usize::MAX, |body| taken.set(body)).map(|((), envelope)| (taken, envelope))
    }

    #[inline]
    fn take_viewed<T>(
        &self,
        wait: &WaitMode<'_>,
        look: impl FnOnce(&[u8], Self::Envelope) -> T,
    ) -> io::Result<T> {
        let mut taken = Taken::NOTHING;
        let ((), envelope) = self.take(
            wait,
            usize::MAX,
            #[inline(always)]
            |body| taken.set(body),
        )?;
        Ok(taken.view(
            #[inline(always)]
            |payload| look(payload, envelope),
        ))
    }
}

/// A message that has been taken from its inbox, to be looked at without the lock.
pub(crate) struct Taken {
    short: Option<Box<ShortCopy>>,
    long: Option<Buffer>,
}

/// It is kept in a box, since moving a vector that has just been filled would stall.
#[derive(Default)]
struct ShortCopy(Vec<u8>);

thread_local! {
    static SPARE: Cell<Option<Box<ShortCopy>>> = const { Cell::new(None) };
}

impl Taken {
    const NOTHING: Self = Self { short: None, long: None };

    #[inline(always)]
    fn set(&mut self, body: Body<'_>) {
        match body {
            Body::Whole(buffer) => self.long = Some(buffer),
            Body::Bundled(bytes) => {
                let ShortCopy(copy) = &mut **self.short.insert(SPARE.take().unwrap_or_default());
                copy.clear();
                copy.extend_from_slice(bytes);
            }
        }
    }

    #[inline(always)]
    pub fn view<T>(&self, look: impl FnOnce(&[u8]) -> T) -> T {
        look(self.short.as_ref().map_or_else(|| self.long.as_deref().unwrap_or(&[]), |it| &it.0))
    }
}

impl Drop for Taken {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(copy) = self.short.take() {
            _ = SPARE.try_with(|spare| spare.set(Some(copy)));
        }
    }
}
