//! `rcp-cast` as real processes, on hosts of the lab that have no IP address.

mod bare_nodes;
mod compression;
mod deletion;
mod deltas;
mod devices;
mod disturbances;
mod failures;
mod files;
mod images;
mod links;
mod membership;
mod old_systems;
mod permissions;
mod pipes;
mod push;
mod rack;
mod relays;
mod selection;
mod service;
mod sources;
mod stragglers;
mod trees;
mod usage;
mod versions;
