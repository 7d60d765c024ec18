//! The RCP commands. Each binary is one call into this library, which uses only the public API
//! of [`rcp_sys`].

pub mod command;
pub mod output;
pub mod units;
