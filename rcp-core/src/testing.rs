//! Fixtures for the unit tests.

use crate::{Addr, Batch, Host, LinkId, LinkProfile, Port, Time};

pub fn addr(node: u8) -> Addr {
    Addr { host: Host::new(LinkId(0), &[node]), port: Port(node.into()) }
}

pub fn batch() -> Batch {
    Batch::new(LinkProfile {
        max_frame: 1500,
        usual_frame: 1500,
        receive_frames: 4096,
        batch_frames: 16,
        gathers: true,
        may_damage: true,
        own_hosts: Vec::new(),
    })
}

pub fn micros(micros: u64) -> Time {
    Time(micros * 1_000)
}
