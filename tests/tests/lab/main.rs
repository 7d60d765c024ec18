//! Tests on real processes and kernel devices, each in a lab of its own.

mod links;
mod the_lab;
