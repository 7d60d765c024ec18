//! The protocol on the simulated network. `rcp_tests::sim` lists the variables that steer it.

mod bounds;
mod bulk;
mod controller;
mod frame_sizes;
mod fuzzing;
mod grid;
mod group_load;
mod group_promise;
mod ledger;
mod messages;
mod names;
mod outside_the_lock;
mod paths;
mod sessions;
mod shared_sessions;
mod short_path;
mod strangers;
mod streams;
mod upsets;
mod wire;

/// How many bytes of Rust's heap a value holds. Untouched pages count too.
fn heap_of<T>(value: T) -> usize {
    -allocation_counter::measure(|| drop(value)).bytes_current as usize
}
