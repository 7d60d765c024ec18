//! Scheduling, for an endpoint's peers, a group's members or a driver's ports.
//!
//! Both structures are keyed by small indices, and cost the same for one entry as for thousands.

mod run_queue;
mod timers;

pub use self::run_queue::RunQueue;
pub use self::timers::Timers;
