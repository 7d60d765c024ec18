//! Counters that are 64 bits wide in memory and 32 on the wire.
//!
//! Each starts just short of 2^32, so that every session, and every test, crosses the wrap.

use std::ops::{Add, Sub};

macro_rules! sequence {
    ($(#[$doc:meta])* $name:ident, starts $short_of_wrap:literal early) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) struct $name(pub u64);

        impl $name {
            pub const FIRST: Self = Self((1 << 32) - $short_of_wrap);

            pub fn wire(self) -> u32 {
                self.0 as u32
            }

            /// The value nearest to this one that ends in the bits `wire`.
            pub fn expand(self, wire: u32) -> Self {
                let distance = wire.wrapping_sub(self.wire()) as i32;
                Self(self.0.wrapping_add_signed(distance.into()))
            }
        }

        impl Add<u64> for $name {
            type Output = Self;

            fn add(self, steps: u64) -> Self {
                Self(self.0 + steps)
            }
        }

        impl Sub<u64> for $name {
            type Output = Self;

            fn sub(self, steps: u64) -> Self {
                Self(self.0 - steps)
            }
        }

        /// How far the left is ahead of the right; zero if it is behind.
        impl Sub for $name {
            type Output = u64;

            fn sub(self, earlier: Self) -> u64 {
                self.0.saturating_sub(earlier.0)
            }
        }
    };
}

sequence! {
    /// Names one transmission, and is its nonce. A resend takes a new number.
    FrameNumber, starts 256 early
}
sequence! {
    /// Names a chunk on its channel.
    ChunkNumber, starts 16 early
}
sequence! {
    /// A place in the running total of credit that a session has been given.
    CreditMark, starts 65_536 early
}

sequence! {
    /// Names one fragment of a group's data, however often it is sent.
    SegmentNumber, starts 256 early
}
sequence! {
    /// Names one of a group sender's messages.
    MessageIndex, starts 16 early
}

impl MessageIndex {
    /// The message that has `count` others before it.
    pub fn of(count: u64) -> Self {
        Self::FIRST + count
    }

    pub fn count(self) -> u64 {
        self - Self::FIRST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expansion_crosses_the_wrap_in_both_directions() {
        let (before, after) = (FrameNumber((1 << 32) - 3), FrameNumber((1 << 32) + 5));
        assert_eq!(before.expand(after.wire()), after);
        assert_eq!(after.expand(before.wire()), before);
    }
}
