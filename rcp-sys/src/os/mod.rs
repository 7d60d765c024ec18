//! Safe types over the kernel interfaces that need `unsafe`. No other folder has any.
#![allow(unsafe_code)]

#[cfg(feature = "lab")]
pub(crate) mod lab;
mod mapping;
pub(crate) mod packet;
pub(crate) mod shared_ring;
pub(crate) mod socket;
