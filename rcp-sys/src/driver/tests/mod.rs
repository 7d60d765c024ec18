mod model;
mod policy;
mod reactor_choice;
mod spin;

use rcp_core::{Nanos, Time};

fn at(micros: u64) -> Time {
    Time(0) + Nanos::from_secs(1) + Nanos::from_micros(micros)
}
