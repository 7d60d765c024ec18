//! The collectives of `rcp-cluster` as `rcp_mpi.c` calls them. A failure is printed, and is then
//! false or null.
#![allow(unsafe_code, reason = "every function here is called from C")]
#![allow(clippy::missing_safety_doc, reason = "rcp_mpi.c is the only caller")]

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::Arc;

use rcp_cluster::endpoint::Name;
use rcp_cluster::{Communicator, Datatype, Error, Network, Op, Result};
use rcp_sys::Config;

/// What each rank tells the others.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Card {
    context: u64,
    name: [u8; Name::LEN],
}

fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    let complain = |error| _ = io::stderr().write_all(format!("rcp: {error}\n").as_bytes());
    catch_unwind(AssertUnwindSafe(body)).ok()?.map_err(complain).ok()
}

/// `idle` is called while a collective waits.
#[unsafe(no_mangle)]
pub extern "C" fn rcp_mpi_open(idle: extern "C" fn()) -> Option<Box<Arc<Network>>> {
    guarded(|| Ok(Box::new(Arc::new(Network::bind(&Config::new())?.on_idle(move || idle())))))
}

/// The communicators must have gone first.
#[unsafe(no_mangle)]
pub extern "C" fn rcp_mpi_close(network: Option<Box<Arc<Network>>>) {
    _ = catch_unwind(AssertUnwindSafe(|| drop(network)));
}

/// Each call proposes another context.
#[unsafe(no_mangle)]
pub extern "C" fn rcp_mpi_card(network: &Arc<Network>, card: &mut Card) {
    *card = Card { context: fastrand::u64(..), name: network.name().0 };
}

/// Makes a communicator of the ranks with these cards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcp_mpi_join(
    network: &Arc<Network>,
    cards: *const Card,
    count: usize,
) -> Option<Box<Communicator>> {
    // SAFETY: there are so many.
    let cards = unsafe { slice::from_raw_parts(cards, count) };
    let names = Vec::from_iter(cards.iter().map(|card| Name(card.name)));
    guarded(|| Communicator::new(Arc::clone(network), &names, cards[0].context).map(Box::new))
}

/// Frees a communicator.
#[unsafe(no_mangle)]
pub extern "C" fn rcp_mpi_leave(communicator: Option<Box<Communicator>>) {
    _ = catch_unwind(AssertUnwindSafe(|| drop(communicator)));
}

/// A barrier.
#[unsafe(no_mangle)]
pub extern "C" fn rcp_mpi_barrier(communicator: &Communicator) -> bool {
    guarded(|| communicator.barrier()).is_some()
}

/// A broadcast of at least one byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcp_mpi_broadcast(
    communicator: &Communicator,
    root: usize,
    data: *mut u8,
    len: usize,
) -> bool {
    // SAFETY: MPI's caller has lent so much.
    guarded(|| communicator.broadcast(root, unsafe { slice::from_raw_parts_mut(data, len) }))
        .is_some()
}

/// An all-reduce in place, of at least one element. `datatype` and `op` count as the lists of `rcp_mpi.c` do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcp_mpi_all_reduce(
    communicator: &Communicator,
    data: *mut u8,
    len: usize,
    datatype: usize,
    op: usize,
) -> bool {
    use {Datatype::*, Op::*};
    let datatype = [I8, I16, I32, I64, U8, U16, U32, U64, F32, F64].get(datatype).copied();
    let op = [Sum, Product, Min, Max, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor]
        .get(op)
        .copied();
    let reduce = || {
        let (datatype, op) =
            datatype.zip(op).ok_or_else(|| Error::Invalid("rebuild librcp_mpi.so".into()))?;
        // SAFETY: MPI's caller has lent so much.
        communicator.all_reduce_bytes(unsafe { slice::from_raw_parts_mut(data, len) }, datatype, op)
    };
    guarded(reduce).is_some()
}
