//! The RCP commands. Each binary is one call into this library, which uses only the public API
//! of [`rcp_sys`]. The library is not meant for other programs, and may change in any release.
#![doc(hidden)]

mod addresses;
pub mod bench;
pub mod cast;
pub mod cat;
pub mod command;
pub mod ctl;
mod host_list;
mod open_files;
mod output;
mod peek;
mod settings;
mod units;
