//! Reads and writes of a peer's memory. All complete once they have taken effect there.

use std::sync::Arc;

use rcp_cluster::endpoint::Location;

use crate::abi::*;
use crate::buffers::{self, total_len};
use crate::object::{INVALID, Object, array, call, table};
use crate::port::{Flags, Operation, Port};

type Handle = Object<Arc<Port>>;

/// `direction` is `FI_READ` or `FI_WRITE`.
unsafe fn start(port: &Port, direction: u64, message: &fi_msg_rma, flags: Flags) -> isize {
    call(|| {
        let (mut engine, mut state) = (port.endpoint.lock(), port.state.lock());
        let ((flags, report), parts) =
            (state.transmit.resolve(flags), array(message.msg_iov, message.iov_count));
        let at = match array(message.rma_iov, message.rma_iov_count) {
            &[fi_rma_iov { addr, len, key }] if len >= total_len(parts) => {
                Location { key, address: addr }
            }
            _ => return Err(INVALID),
        };
        let (peer, context) = (state.peer(&mut engine, message.addr)?, message.context);
        let operation = Operation {
            context,
            flags: FI_RMA | direction,
            report,
            len: total_len(parts),
            ..Operation::default()
        };
        if direction == FI_READ {
            let (target, bounce) = buffers::target(parts)?;
            return Ok(engine.get(peer, at, target, Operation { bounce, ..operation })?);
        }
        let (source, bounce) = buffers::source(parts, flags & FI_INJECT != 0)?;
        let notice = (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data);
        Ok(engine.put(peer, at, source, notice, Operation { bounce, ..operation })?)
    })
}

/// The calls that name the peer's memory by an address and a key.
unsafe fn start_at(
    port: &Port,
    (direction, flags): (u64, Flags),
    parts: &[iovec],
    (peer, addr, key): (u64, u64, u64),
    (context, data): (usize, u64),
) -> isize {
    let (msg_iov, iov_count, rma_iov) =
        (parts.as_ptr(), parts.len(), &fi_rma_iov { addr, len: usize::MAX, key });
    let message = fi_msg_rma {
        msg_iov,
        desc: 0,
        iov_count,
        addr: peer,
        rma_iov,
        rma_iov_count: 1,
        context,
        data,
    };
    start(port, direction, &message, flags)
}

pub fn ops() -> usize {
    unsafe extern "C" fn one<const DIRECTION: u64>(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        desc: usize,
        peer: u64,
        addr: u64,
        key: u64,
        context: usize,
    ) -> isize {
        vector::<DIRECTION>(port, &iovec { iov_base, iov_len }, desc, 1, peer, addr, key, context)
    }
    unsafe extern "C" fn vector<const DIRECTION: u64>(
        port: &Handle,
        iov: *const iovec,
        _desc: usize,
        count: usize,
        peer: u64,
        addr: u64,
        key: u64,
        context: usize,
    ) -> isize {
        start_at(
            port,
            (DIRECTION, Flags::Usual(0)),
            array(iov, count),
            (peer, addr, key),
            (context, 0),
        )
    }
    unsafe extern "C" fn message<const DIRECTION: u64>(
        port: &Handle,
        message: &fi_msg_rma,
        flags: u64,
    ) -> isize {
        start(port, DIRECTION, message, Flags::Given(flags))
    }
    unsafe extern "C" fn inject(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        peer: u64,
        addr: u64,
        key: u64,
    ) -> isize {
        start_at(
            port,
            (FI_WRITE, Flags::Injected(0)),
            &[iovec { iov_base, iov_len }],
            (peer, addr, key),
            (0, 0),
        )
    }
    unsafe extern "C" fn writedata(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        _desc: usize,
        data: u64,
        peer: u64,
        addr: u64,
        key: u64,
        context: usize,
    ) -> isize {
        let how = (FI_WRITE, Flags::Usual(FI_REMOTE_CQ_DATA));
        start_at(port, how, &[iovec { iov_base, iov_len }], (peer, addr, key), (context, data))
    }
    unsafe extern "C" fn injectdata(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        data: u64,
        peer: u64,
        addr: u64,
        key: u64,
    ) -> isize {
        let how = (FI_WRITE, Flags::Injected(FI_REMOTE_CQ_DATA));
        start_at(port, how, &[iovec { iov_base, iov_len }], (peer, addr, key), (0, data))
    }
    table![
        one::<FI_READ>,
        vector::<FI_READ>,
        message::<FI_READ>,
        one::<FI_WRITE>,
        vector::<FI_WRITE>,
        message::<FI_WRITE>,
        inject,
        writedata,
        injectdata,
    ]
}
