//! The monotonic clock, as the protocol and the kernel's timers count it.

use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime};
use rcp_core::{Nanos, Time};

#[inline]
pub(crate) fn now() -> Time {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Time(0) + Nanos::from_secs(now.tv_sec() as u64) + Nanos(now.tv_nsec() as u64)
}

pub(crate) fn timespec(span: Nanos) -> TimeSpec {
    TimeSpec::from_duration(span.into())
}

/// What turns the time of day, in which the kernel stamps frames, into monotonic time.
pub(crate) fn epoch_offset() -> Nanos {
    Nanos::from(std::time::UNIX_EPOCH.elapsed().unwrap_or_default()) - (now() - Time(0))
}
