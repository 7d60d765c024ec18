//! The libfabric provider `rcp`: reliable unconnected endpoints with messages, tags, RMA and atomics.
//! It only translates; the protocol is in `rcp-cluster`. `docs/mpi.md` says how to use it.
#![allow(unsafe_code, reason = "every function here is called from C")]
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "all rest on one thing: that the caller keeps libfabric's contract"
)]

#[doc(hidden)]
pub mod abi;
mod address_vector;
mod atomic;
mod buffers;
mod completion;
mod domain;
mod endpoint;
mod fabric;
mod info;
mod messages;
mod object;
mod port;
mod queue_ops;
mod rma;

use std::cell::UnsafeCell;

use self::abi::fi_provider;

struct Provider(UnsafeCell<fi_provider>);

// SAFETY: only libfabric's core writes it, under its own lock.
unsafe impl Sync for Provider {}

static PROVIDER: Provider = Provider(UnsafeCell::new(fi_provider {
    version: info::PROVIDER_VERSION,
    // The core passes over a provider that is older than what the program asks for.
    fi_version: abi::version(2, 99),
    context: [0; 4],
    name: info::NAME.as_ptr(),
    getinfo: info::getinfo as *const (),
    fabric: fabric::open as *const (),
    cleanup: cleanup as *const (),
}));

/// What libfabric calls when it has loaded the library.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut fi_provider {
    PROVIDER.0.get()
}

extern "C" fn cleanup() {}
