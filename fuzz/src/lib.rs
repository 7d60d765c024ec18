//! The simulator alone, so that a fuzz build need not instrument the rest of the tests' support.

#[path = "../../tests/src/sim/mod.rs"]
pub mod sim;
