//! The RCP commands. Each binary is one call into this library, which uses only the public API
//! of [`rcp_sys`].

mod addresses;
pub mod bench;
pub mod cast;
pub mod cat;
pub mod command;
pub mod ctl;
mod host_list;
mod open_files;
pub mod output;
mod peek;
pub mod settings;
pub mod units;
