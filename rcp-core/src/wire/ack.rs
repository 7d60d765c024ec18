//! Selective acknowledgements, like TCP's SACK.

use bitvec::prelude::{BitSlice, Lsb0};
use bitvec::view::BitView;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Writer, take};
use crate::{DropReason, Nanos};

/// The bitmap's length is counted in words of this many bytes.
const WORD_LEN: usize = 4;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Layout {
    largest: U32,
    run: U16,
    delay_micros: U16,
    limit: U32,
    bitmap_words: u8,
}

/// Which recent frames have arrived: a run that ends at the newest, and a bitmap below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ack<'a> {
    pub largest: u32,
    /// How many frames in a row have arrived, counting down from `largest` and including it.
    pub run: u16,
    /// How long `largest` waited for this acknowledgement.
    pub delay: Nanos,
    /// How far the peer may send: a credit mark. A group's reports leave it zero.
    pub limit: u32,
    /// Bit `i` stands for frame `largest - run - i`.
    pub bitmap: &'a BitSlice<u8, Lsb0>,
}

impl<'a> Ack<'a> {
    #[inline(always)]
    pub fn parse(body: &mut &'a [u8]) -> Result<Self, DropReason> {
        let fixed: &Layout = take(body)?;
        let bitmap = body
            .split_off(..usize::from(fixed.bitmap_words) * WORD_LEN)
            .ok_or(DropReason::Malformed)?;
        Ok(Self {
            largest: fixed.largest.get(),
            run: fixed.run.get(),
            delay: Nanos::from_micros(fixed.delay_micros.get().into()),
            limit: fixed.limit.get(),
            bitmap: bitmap.view_bits(),
        })
    }

    /// The same acknowledgement without its borrow of the frame, if it has no bitmap.
    #[inline]
    pub fn without_gaps(&self) -> Option<Ack<'static>> {
        let Self { largest, run, delay, limit, bitmap } = *self;
        bitmap.is_empty().then(|| Ack { largest, run, delay, limit, bitmap: BitSlice::empty() })
    }

    /// How many frame numbers it tells of, counting down from the largest.
    #[inline]
    pub fn reach(&self) -> u64 {
        u64::from(self.run) + self.bitmap.len() as u64
    }

    /// Whether the frame that is `age` numbers below the largest has arrived.
    #[inline]
    pub fn covers(&self, age: u64) -> bool {
        match age.checked_sub(self.run.into()) {
            None => true,
            Some(bit) => self.bitmap.get(bit as usize).is_some_and(|bit| *bit),
        }
    }

    /// Writes everything but the bitmap, and returns at least `bits` cleared bits for it.
    #[inline(always)]
    pub fn write<'w>(&self, bits: usize, out: &'w mut Writer<'_>) -> &'w mut BitSlice<u8, Lsb0> {
        let words = bits.div_ceil(WORD_LEN * 8);
        out.put(&Layout {
            largest: self.largest.into(),
            run: self.run.into(),
            delay_micros: self.delay.wire_micros().into(),
            limit: self.limit.into(),
            bitmap_words: words as u8,
        });
        let bitmap = out.reserve(words * WORD_LEN);
        bitmap.fill(0);
        bitmap.view_bits_mut()
    }
}
