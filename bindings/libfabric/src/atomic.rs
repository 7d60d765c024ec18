//! Atomic operations. Every call comes down to the message form of one that compares.

use std::ffi::c_int;
use std::sync::Arc;

use rcp_cluster::endpoint::{Atomic, Location, MAX_ATOMIC_BYTES};
use rcp_cluster::{AtomicOp, Comparison, Datatype, Op};

use crate::abi::*;
use crate::buffers::{self, gather};
use crate::object::{Errno, INVALID, Object, Result, array, call, table};
use crate::port::{Flags, Operation, Port};

type Handle = Object<Arc<Port>>;

/// In the order of `enum fi_datatype`, and of `enum fi_op`.
const DATATYPES: [Datatype; 10] = {
    use Datatype::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64]
};
const OPS: [AtomicOp; 19] = {
    use AtomicOp::*;
    use Comparison::*;
    use Op::*;
    [
        Reduce(Min),
        Reduce(Max),
        Reduce(Sum),
        Reduce(Product),
        Reduce(LogicalOr),
        Reduce(LogicalAnd),
        Reduce(BitOr),
        Reduce(BitAnd),
        Reduce(LogicalXor),
        Reduce(BitXor),
        Read,
        Write,
        SwapIf(Equal),
        SwapIf(NotEqual),
        SwapIf(LessOrEqual),
        SwapIf(Less),
        SwapIf(GreaterOrEqual),
        SwapIf(Greater),
        MaskedSwap,
    ]
};
/// The three families of calls, as the flags of `fi_query_atomic` name them.
const PLAIN: u64 = 0;

fn translate(datatype: c_int, op: c_int, family: u64) -> Result<(Datatype, AtomicOp)> {
    let is_of_family = |op: AtomicOp| match op {
        AtomicOp::SwapIf(_) | AtomicOp::MaskedSwap => family == FI_COMPARE_ATOMIC,
        AtomicOp::Read => family == FI_FETCH_ATOMIC,
        _ => family != FI_COMPARE_ATOMIC,
    };
    let found = DATATYPES.get(datatype as usize).copied().zip(OPS.get(op as usize).copied());
    found
        .filter(|&(datatype, op)| op.suits(datatype) && is_of_family(op))
        .ok_or(Errno(libc::EOPNOTSUPP))
}

pub extern "C" fn query(
    _domain: usize,
    datatype: c_int,
    op: c_int,
    out: &mut fi_atomic_attr,
    flags: u64,
) -> isize {
    call(|| {
        let size = translate(datatype, op, flags)?.0.size();
        *out = fi_atomic_attr { count: MAX_ATOMIC_BYTES / size, size };
        Ok(())
    })
}

extern "C" fn is_valid<const FAMILY: u64>(
    _port: usize,
    datatype: c_int,
    op: c_int,
    count: &mut usize,
) -> isize {
    call(|| {
        translate(datatype, op, FAMILY)
            .map(|(datatype, _)| *count = MAX_ATOMIC_BYTES / datatype.size())
    })
}

unsafe fn start(
    port: &Port,
    message: &fi_msg_atomic,
    compared: &[fi_ioc],
    results: &[fi_ioc],
    flags: Flags,
) -> isize {
    call(|| {
        let family = match (compared, results) {
            ([], []) => PLAIN,
            ([], _) => FI_FETCH_ATOMIC,
            _ => FI_COMPARE_ATOMIC,
        };
        let (datatype, op) = translate(message.datatype, message.op, family)?;
        let in_bytes = |list: &[fi_ioc]| {
            Vec::from_iter(
                list.iter()
                    .map(|it| iovec { iov_base: it.addr, iov_len: it.count * datatype.size() }),
            )
        };
        let &[fi_rma_ioc { addr, count, key }] = array(message.rma_iov, message.rma_iov_count)
        else {
            return Err(INVALID);
        };
        let own =
            if op == AtomicOp::Read { &[] } else { array(message.msg_iov, message.iov_count) };
        let (operands, len) =
            (&gather(&[in_bytes(own), in_bytes(compared)].concat()), count * datatype.size());
        let (fetched, bounce) =
            (family != PLAIN).then(|| buffers::target(&in_bytes(results))).transpose()?.unzip();

        let (mut engine, mut state) = (port.endpoint.lock(), port.state.lock());
        let (peer, (_, report)) =
            (state.peer(&mut engine, message.addr)?, state.transmit.resolve(flags));
        let (context, flags) =
            (message.context, FI_ATOMIC | if family == PLAIN { FI_WRITE } else { FI_READ });
        let operation = Operation {
            context,
            flags,
            report,
            len,
            bounce: bounce.flatten(),
            ..Operation::default()
        };
        let atomic = Atomic { op, datatype, len, operands, fetched };
        Ok(engine.atomic(peer, Location { key, address: addr }, atomic, operation)?)
    })
}

/// The calls that name the peer's memory by an address and a key.
unsafe fn start_at(
    port: &Port,
    [own, compared, results]: [&[fi_ioc]; 3],
    (peer, addr, key): (u64, u64, u64),
    (datatype, op): (c_int, c_int),
    (context, flags): (usize, Flags),
) -> isize {
    let count = if results.is_empty() { own } else { results }.iter().map(|it| it.count).sum();
    let (msg_iov, iov_count, rma_iov) = (own.as_ptr(), own.len(), &fi_rma_ioc { addr, count, key });
    let message = fi_msg_atomic {
        msg_iov,
        desc: 0,
        iov_count,
        addr: peer,
        rma_iov,
        rma_iov_count: 1,
        datatype,
        op,
        context,
        data: 0,
    };
    start(port, &message, compared, results, flags)
}

pub fn ops() -> usize {
    const USUAL: Flags = Flags::Usual(0);
    unsafe extern "C" fn write(
        port: &Handle,
        addr: *mut u8,
        count: usize,
        _desc: usize,
        peer: u64,
        at: u64,
        key: u64,
        datatype: c_int,
        op: c_int,
        context: usize,
    ) -> isize {
        start_at(
            port,
            [&[fi_ioc { addr, count }], &[], &[]],
            (peer, at, key),
            (datatype, op),
            (context, USUAL),
        )
    }
    unsafe extern "C" fn writev(
        port: &Handle,
        iov: *const fi_ioc,
        _desc: usize,
        count: usize,
        peer: u64,
        at: u64,
        key: u64,
        datatype: c_int,
        op: c_int,
        context: usize,
    ) -> isize {
        start_at(
            port,
            [array(iov, count), &[], &[]],
            (peer, at, key),
            (datatype, op),
            (context, USUAL),
        )
    }
    unsafe extern "C" fn writemsg(port: &Handle, message: &fi_msg_atomic, flags: u64) -> isize {
        start(port, message, &[], &[], Flags::Given(flags))
    }
    unsafe extern "C" fn inject(
        port: &Handle,
        addr: *mut u8,
        count: usize,
        peer: u64,
        at: u64,
        key: u64,
        datatype: c_int,
        op: c_int,
    ) -> isize {
        start_at(
            port,
            [&[fi_ioc { addr, count }], &[], &[]],
            (peer, at, key),
            (datatype, op),
            (0, Flags::Injected(0)),
        )
    }
    unsafe extern "C" fn fetch(
        port: &Handle,
        own: *mut u8,
        count: usize,
        _desc: usize,
        result: *mut u8,
        _result_desc: usize,
        peer: u64,
        at: u64,
        key: u64,
        datatype: c_int,
        op: c_int,
        context: usize,
    ) -> isize {
        let [own, result] = [own, result].map(|addr| [fi_ioc { addr, count }]);
        start_at(port, [&own, &[], &result], (peer, at, key), (datatype, op), (context, USUAL))
    }
    unsafe extern "C" fn fetchv(
        port: &Handle,
        own: *const fi_ioc,
        _desc: usize,
        count: usize,
        results: *const fi_ioc,
        _result_desc: usize,
        result_count: usize,
        peer: u64,
        at: u64,
        key: u64,
        datatype: c_int,
        op: c_int,
        context: usize,
    ) -> isize {
        start_at(
            port,
            [array(own, count), &[], array(results, result_count)],
            (peer, at, key),
            (datatype, op),
            (context, USUAL),
        )
    }
    unsafe extern "C" fn fetchmsg(
        port: &Handle,
        message: &fi_msg_atomic,
        results: *const fi_ioc,
        _desc: usize,
        count: usize,
        flags: u64,
    ) -> isize {
        start(port, message, &[], array(results, count), Flags::Given(flags))
    }
    unsafe extern "C" fn compare(
        port: &Handle,
        own: *mut u8,
        count: usize,
        _desc: usize,
        compared: *mut u8,
        _compared_desc: usize,
        result: *mut u8,
        _result_desc: usize,
        peer: u64,
        at: u64,
        key: u64,
        datatype: c_int,
        op: c_int,
        context: usize,
    ) -> isize {
        let [own, compared, result] = [own, compared, result].map(|addr| [fi_ioc { addr, count }]);
        start_at(
            port,
            [&own, &compared, &result],
            (peer, at, key),
            (datatype, op),
            (context, USUAL),
        )
    }
    unsafe extern "C" fn comparev(
        port: &Handle,
        own: *const fi_ioc,
        _desc: usize,
        count: usize,
        compared: *const fi_ioc,
        _compared_desc: usize,
        compared_count: usize,
        results: *const fi_ioc,
        _result_desc: usize,
        result_count: usize,
        peer: u64,
        at: u64,
        key: u64,
        datatype: c_int,
        op: c_int,
        context: usize,
    ) -> isize {
        let lists =
            [array(own, count), array(compared, compared_count), array(results, result_count)];
        start_at(port, lists, (peer, at, key), (datatype, op), (context, USUAL))
    }
    unsafe extern "C" fn comparemsg(
        port: &Handle,
        message: &fi_msg_atomic,
        compared: *const fi_ioc,
        _compared_desc: usize,
        compared_count: usize,
        results: *const fi_ioc,
        _result_desc: usize,
        result_count: usize,
        flags: u64,
    ) -> isize {
        start(
            port,
            message,
            array(compared, compared_count),
            array(results, result_count),
            Flags::Given(flags),
        )
    }
    table![
        write,
        writev,
        writemsg,
        inject,
        fetch,
        fetchv,
        fetchmsg,
        compare,
        comparev,
        comparemsg,
        is_valid::<PLAIN>,
        is_valid::<FI_FETCH_ATOMIC>,
        is_valid::<FI_COMPARE_ATOMIC>,
    ]
}
