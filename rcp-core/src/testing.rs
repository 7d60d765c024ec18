//! Fixtures for the unit tests.

use crate::{Addr, Batch, Host, LinkId, LinkProfile, Medium, Port, Time};

pub fn addr(node: u8) -> Addr {
    Addr { host: Host::new(LinkId(0), &[node]), port: Port(node.into()) }
}

pub fn batch() -> Batch {
    Batch::new(LinkProfile::new(Medium::Ethernet, 1500, 4096, 16))
}

pub fn micros(micros: u64) -> Time {
    Time(micros * 1_000)
}
