//! Support for the tests of RCP.

mod payload;
pub mod sim;
pub mod soak;

pub use payload::payload;
