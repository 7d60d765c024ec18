//! Outages, and the passing of time, for the scenarios that are drawn from a seed.

use fastrand::Rng;
use rcp_core::Nanos;
use rcp_tests::sim::{Network, Node, chance, random_span};

/// How bad things get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    /// Link faults and short outages, none of which an application should notice.
    Rough,
    /// Also long outages, deaths, restarts and closes.
    Deadly,
}

/// The time between two things that applications do: mostly short, and now and then long
/// enough for sessions to go stale or be forgotten.
pub fn pause(rng: &mut Rng) -> Nanos {
    match rng.u8(..40) {
        0 => Nanos::from_millis(rng.u64(..80_000)),
        1 => rng.choice([20, 60]).map(Nanos::from_secs).unwrap() - Nanos(rng.u64(..2_000_000)),
        2..6 => random_span(rng, Nanos::from_secs(1)),
        6..20 => Nanos::ZERO,
        _ => random_span(rng, Nanos::from_millis(2)),
    }
}

/// Stops a host, cuts it off from another, or changes its MTU. Returns how long that lasts;
/// the caller heals the network then.
pub fn outage<A, B>(net: &mut Network, weather: Weather, host: Node<A>, other: Node<B>) -> Nanos {
    let span = match weather {
        Weather::Deadly if net.rng.bool() => Nanos::from_millis(net.rng.u64(9_000..70_000)),
        _ => random_span(&mut net.rng, Nanos::from_secs(2)),
    };
    let what = net.rng.u8(..4);
    net.trace(format_args!("outage {what} of {}, {} for {span:?}", host.index(), other.index()));
    match what {
        0 => net.stop(host, span),
        1 => {
            let mtu = net.rng.choice([576, 1400, 1500, 9000]).unwrap();
            net.set_mtu(host, mtu);
        }
        _ => {
            net.cut(host, other);
            if chance(&mut net.rng, 0.5) {
                net.cut(other, host);
            }
        }
    }
    span
}
