//! Time as the driver tells it. The protocol reads no clock.

use std::ops::{Add, AddAssign, Div, Mul, Sub};
use std::time::Duration;

/// An instant, in nanoseconds on the driver's monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Time {
    /// Later than every real instant: the deadline of a timer that is not set.
    pub const NEVER: Self = Self(u64::MAX);
}

/// A length of time. Its arithmetic saturates, and is cheaper than that of [`Duration`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nanos(pub u64);

impl Nanos {
    /// No time at all.
    pub const ZERO: Self = Self(0);

    /// That many microseconds.
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros * 1_000)
    }

    /// That many milliseconds.
    pub const fn from_millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    /// That many seconds.
    pub const fn from_secs(secs: u64) -> Self {
        Self(secs * 1_000_000_000)
    }

    /// Whole microseconds as the wire has them, saturating.
    pub(crate) fn wire_micros(self) -> u16 {
        u16::try_from(self.0 / 1_000).unwrap_or(u16::MAX)
    }
}

impl From<Duration> for Nanos {
    fn from(duration: Duration) -> Self {
        Self(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX))
    }
}

impl From<Nanos> for Duration {
    fn from(nanos: Nanos) -> Self {
        Self::from_nanos(nanos.0)
    }
}

macro_rules! operator {
    ($left:ident, $trait:ident::$method:ident, $right:ident => $result:ident by $saturating:ident) => {
        impl $trait<$right> for $left {
            type Output = $result;

            #[inline]
            fn $method(self, right: $right) -> $result {
                $result(self.0.$saturating(right.0))
            }
        }
    };
}

operator!(Time, Add::add, Nanos => Time by saturating_add);
operator!(Time, Sub::sub, Nanos => Time by saturating_sub);
operator!(Time, Sub::sub, Time => Nanos by saturating_sub);
operator!(Nanos, Add::add, Nanos => Nanos by saturating_add);
operator!(Nanos, Sub::sub, Nanos => Nanos by saturating_sub);

impl AddAssign for Nanos {
    fn add_assign(&mut self, more: Self) {
        *self = *self + more;
    }
}

impl Mul<u64> for Nanos {
    type Output = Self;

    #[inline]
    fn mul(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl Div<u64> for Nanos {
    type Output = Self;

    #[inline]
    fn div(self, divisor: u64) -> Self {
        Self(self.0 / divisor)
    }
}
