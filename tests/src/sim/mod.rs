//! A seeded network in virtual time, on which the protocol machines run without a driver.
//!
//! | Variable | Effect |
//! |---|---|
//! | `RCP_SIM_SCALE=100` | Runs that many times the usual number of seeds |
//! | `RCP_SIM_SEED=7` | Runs that seed alone |
//! | `RCP_SIM_TRACE=1` | Prints every frame as it is sent and as it is received |

mod cable;
mod card;
mod cubic;
mod faults;
pub mod frames;
pub mod fuzz;
pub mod fuzz_segments;
mod group;
mod impostor;
mod network;
mod seeds;
mod station;
mod unicast;

pub use self::cable::Cable;
pub use self::card::{Card, Wiring, addr_of, index_of, multicast_host};
pub use self::cubic::Cubic;
pub use self::faults::{Faults, Tally};
pub use self::impostor::Impostor;
pub use self::network::{Network, Node, Packet};
pub use self::seeds::{chance, for_seeds, log_uniform, payload, random_span};
pub use self::station::{Bookkeeping, Site, Traffic};
pub use self::unicast::{keyed, open};
