//! Fixtures for the unit tests.

use crate::{Addr, Batch, Host, LinkId, LinkProfile, Medium, Port, Time};

pub fn addr(node: u8) -> Addr {
    Addr { host: Host::new(LinkId(0), &[node]), port: Port(node.into()) }
}

pub fn batch() -> Batch {
    Batch::new(LinkProfile {
        medium: Medium::Ethernet,
        interface: 0,
        lanes: 1,
        opens_sessions: true,
        address: None,
        everyone: None,
        aliases: Vec::new(),
        max_frame: 1500,
        usual_frame: 1500,
        receive_frames: 4096,
        batch_frames: 16,
        gathers: true,
    })
}

pub fn micros(micros: u64) -> Time {
    Time(micros * 1_000)
}
