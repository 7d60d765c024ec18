//! Private networks of hosts, for tests and demonstrations. They need neither root nor outside
//! programs, have no link to a real interface, and vanish with the process that made them.
//!
//! Call [`test()`] first in a test, or [`enter`] first in a program. Then build a [`Lab`], run
//! code on its [`Host`]s, and break their links.
//!
//! ```
//! use std::net::UdpSocket;
//! use rcp_sys::lab::{self, Direction, Ip, Lab};
//!
//! lab::enter()?;
//! let lab = Lab::switch(2).ip(Ip::V4).build()?;
//! let server = lab[1].run(|| UdpSocket::bind("0.0.0.0:7000"))?;
//! let client = lab[0].run(|| UdpSocket::bind("0.0.0.0:0"))?;
//!
//! client.send_to(b"hello", (lab[1].ipv4(), 7000))?;
//! assert_eq!(server.recv(&mut [0; 16])?, 5);
//!
//! lab[1].set_loss(Direction::ToHost, 1.0)?;
//! client.send_to(b"lost", (lab[1].ipv4(), 7000))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod addresses;
mod devices;
mod direction;
mod error;
mod faults;
mod host;
mod network;
mod offload;
mod pipe;
mod process;
mod relay;
mod sandbox;
mod shaping;
mod topology;

pub use addresses::Ip;
pub use devices::Traffic;
pub use direction::Direction;
pub use error::Error;
pub use faults::{FaultCounts, Faults};
pub use host::Host;
pub use pipe::Pipe;
pub use process::{Process, resident_bytes};
pub use relay::Relay;
pub use sandbox::{Keep, Refuse, drop_privileges, enter, enter_without_processes, refuse, test};
pub use shaping::Rate;
pub use topology::{Builder, Lab};

/// The name of every host's network interface.
pub const INTERFACE: &str = "eth0";

/// The most hosts that one lab can have.
pub const MAX_HOSTS: usize = 250;
