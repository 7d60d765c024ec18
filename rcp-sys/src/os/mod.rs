//! Safe types over the kernel interfaces that need `unsafe`. No other folder has any.
#![allow(unsafe_code)]

pub(crate) mod bpf;
pub(crate) mod capabilities;
pub(crate) mod ethtool;
pub(crate) mod exit;
pub(crate) mod fork;
#[cfg(feature = "lab")]
pub(crate) mod lab;
mod mapping;
pub(crate) mod packet;
pub(crate) mod shared_ring;
pub(crate) mod socket;
pub(crate) mod xdp;
