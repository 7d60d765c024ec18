//! Tests on real processes and kernel devices, each in a lab of its own.
//!
//! A case that is listed in `on_every_link!` or `between_hosts!` runs once for each link.

#[macro_use]
mod bed;
mod paths;
mod peers;
mod support;

mod binding;
mod cables;
mod clients;
mod confinement;
mod costs;
mod dead_hosts;
mod dissector;
mod events;
mod examples;
mod exits;
mod groups;
mod host_table;
mod keys;
mod links;
mod listeners;
mod main_flow;
mod messages;
mod names;
mod outages;
mod porting;
mod programs;
mod readiness;
mod reentry;
mod remedies;
mod soak;
mod strangers;
mod streams;
mod tasks;
mod the_lab;
mod workers;
