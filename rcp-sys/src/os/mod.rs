//! Safe types over the kernel interfaces that need `unsafe`. No other folder has any.
#![allow(unsafe_code)]

#[cfg(feature = "lab")]
pub(crate) mod lab;
