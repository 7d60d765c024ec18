//! Socket buffers as large as this process may have.
//!
//! Without `CAP_NET_ADMIN`, the kernel grants no more than `net.core.wmem_max` and `rmem_max`.

use std::os::fd::AsFd;

use nix::sys::socket::{setsockopt, sockopt};

/// Enough that frames queued towards one slow peer leave room for the others.
const SEND_BYTES: usize = 4 << 20;
/// About as many frames as the packet link's ring holds.
const RECEIVE_BYTES: usize = 8 << 20;

pub(super) fn grow_for_sending(socket: &impl AsFd) {
    let _ = setsockopt(socket, sockopt::SndBufForce, &SEND_BYTES)
        .or_else(|_| setsockopt(socket, sockopt::SndBuf, &SEND_BYTES));
}

pub(super) fn grow_for_receiving(socket: &impl AsFd) {
    let _ = setsockopt(socket, sockopt::RcvBufForce, &RECEIVE_BYTES)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &RECEIVE_BYTES));
}
