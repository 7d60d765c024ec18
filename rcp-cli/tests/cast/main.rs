//! `rcp-cast` as real processes, on hosts of the lab that have no IP address.

mod compression;
mod deltas;
mod devices;
mod disturbances;
mod failures;
mod files;
mod images;
mod membership;
mod old_systems;
mod permissions;
mod pipes;
mod push;
mod rack;
mod relays;
mod service;
mod sources;
mod stragglers;
mod trees;
mod usage;
