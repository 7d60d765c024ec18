//! Ranks, tagged messages, put/get and collectives on RCP.
//!
//! ```no_run
//! use rcp_cluster::{Communicator, Op};
//!
//! // Under srun, mpirun or torchrun.
//! let world = Communicator::from_env()?;
//! let mut sums = [world.rank() as f64, 1.0];
//! world.all_reduce(&mut sums, Op::Sum)?;
//! # Ok::<(), rcp_cluster::Error>(())
//! ```
//!
//! [`Communicator`] is for programs. Beneath it, [`endpoint`] has operations on raw memory and a
//! queue of completions, for layers such as the libfabric provider.

mod communicator;
pub mod endpoint;
mod error;
mod launch;
#[allow(unsafe_code)]
mod memory;
mod reduction;

pub use self::communicator::{
    Communicator, Filter, Incoming, Network, Outgoing, Scope, Status, Window,
};
pub use self::error::{Error, Refusal, Result};
pub use self::launch::Job;
pub use self::reduction::{AtomicOp, Comparison, Datatype, Element, Op};
