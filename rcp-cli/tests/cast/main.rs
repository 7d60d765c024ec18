//! `rcp-cast` as real processes, on hosts of the lab that have no IP address.

mod devices;
mod failures;
mod files;
mod membership;
mod pipes;
mod push;
mod rack;
mod stragglers;
mod trees;
mod usage;
