//! Sends and receives, with tags and without. Each call is a short form of [`send`] or [`receive`].

use std::sync::Arc;

use rcp_cluster::Error;
use rcp_cluster::endpoint::{Label, Pattern, Space, Target, Until};

use crate::abi::*;
use crate::buffers::{self, total_len};
use crate::object::{INVALID, Object, array, call, table};
use crate::port::{Flags, MultiReceive, Operation, Port, Report, fields};

type Handle = Object<Arc<Port>>;

/// The kind that an entry has, and the space that keeps the two kinds apart.
type Kind = (u64, Space);
const TAGGED: Kind = (FI_TAGGED, Space::Tagged);
const UNTAGGED: Kind = (FI_MSG, Space::Untagged);

#[inline]
unsafe fn send(port: &Port, (kind, space): Kind, message: &fi_msg_tagged, flags: Flags) -> isize {
    call(|| {
        let (mut engine, mut state) = (port.endpoint.lock(), port.state.lock());
        let ((flags, report), parts) =
            (state.transmit.resolve(flags), array(message.msg_iov, message.iov_count));
        let (source, bounce) = buffers::source(parts, flags & FI_INJECT != 0)?;
        let until = match flags {
            _ if flags & FI_MATCH_COMPLETE != 0 => Until::Matched,
            _ if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0 => Until::Arrived,
            _ => Until::Queued,
        };
        let label = Label {
            space,
            tag: message.tag,
            data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data),
        };
        let context = message.context;
        let operation =
            Operation { context, flags: kind | FI_SEND, report, bounce, ..Operation::default() };
        let to = state.peer(&mut engine, message.addr)?;
        Ok(engine.send(to, label, source, until, operation)?)
    })
}

#[inline]
unsafe fn inject(port: &Port, label: Label, (start, len): (*const u8, usize), to: u64) -> isize {
    call(|| {
        let (mut engine, mut state) = (port.endpoint.lock(), port.state.lock());
        let to = state.peer(&mut engine, to)?;
        buffers::check(&[iovec { iov_base: start.cast_mut(), iov_len: len }])?;
        engine.inject(to, label, array(start, len))?;
        state.count(FI_SEND, true);
        Ok(())
    })
}

#[inline]
unsafe fn receive(
    port: &Port,
    (kind, space): Kind,
    message: &fi_msg_tagged,
    flags: Flags,
) -> isize {
    call(|| {
        let (mut engine, mut state) = (port.endpoint.lock(), port.state.lock());
        let ((flags, report), context) = (state.receive.resolve(flags), message.context);
        let is_directed = state.is_directed
            && message.addr != FI_ADDR_UNSPEC
            && flags & (FI_PEEK | FI_CLAIM) != FI_CLAIM;
        let from = is_directed.then(|| state.peer(&mut engine, message.addr)).transpose()?;
        let pattern = Pattern { space, from, tag: message.tag, ignore: message.ignore };
        let mut operation =
            Operation { context, flags: kind | FI_RECV, report, ..Operation::default() };

        if flags & FI_PEEK != 0 {
            let found = engine.probe(&pattern).or_else(|| {
                engine.progress();
                engine.probe(&pattern)
            });
            let Some(envelope) = found else {
                from.map(|peer| engine.watch(peer)).transpose()?;
                state.enter(fields(context, 0, (0, 0), None), Some(Error::Cancelled));
                return Ok(());
            };
            match (flags & (FI_CLAIM | FI_DISCARD) != 0).then(|| engine.claim(&pattern)).flatten() {
                Some(claimed) if flags & FI_DISCARD != 0 => {
                    let operation =
                        Operation { report: Report::Discard, len: envelope.len, ..operation };
                    engine.receive_claimed(claimed, Target::none(), operation);
                    return Ok(());
                }
                claimed => state.claimed.extend(claimed.map(|it| (context, it))),
            }
            state.enter(fields(context, operation.flags, (0, envelope.len), Some(envelope)), None);
            return Ok(());
        }

        let parts =
            if flags & FI_DISCARD == 0 { array(message.msg_iov, message.iov_count) } else { &[] };
        let target;
        (target, operation.bounce) = buffers::target(parts)?;
        (operation.buffer, operation.len) =
            (parts.first().map_or(0, |it| it.iov_base as usize), total_len(parts));
        if flags & FI_CLAIM != 0 {
            operation.report =
                if flags & FI_DISCARD == 0 { operation.report } else { Report::Discard };
            engine.receive_claimed(
                state.claimed.remove(&context).ok_or(INVALID)?,
                target,
                operation,
            );
        } else if flags & FI_MULTI_RECV != 0 && space == Space::Untagged {
            operation.lease = Some((parts.len() == 1).then(Arc::default).ok_or(INVALID)?);
            state.multi_receives.push_back(MultiReceive { pattern, operation });
        } else {
            engine.receive(pattern, target, operation);
        }
        Ok(())
    })
}

#[inline]
fn message(
    msg_iov: *const iovec,
    iov_count: usize,
    addr: u64,
    tag: u64,
    context: usize,
) -> fi_msg_tagged {
    fi_msg_tagged { msg_iov, iov_count, addr, tag, context, ..Default::default() }
}

pub fn tagged_ops() -> usize {
    unsafe extern "C" fn recv(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        desc: usize,
        from: u64,
        tag: u64,
        ignore: u64,
        context: usize,
    ) -> isize {
        recvv(port, &iovec { iov_base, iov_len }, desc, 1, from, tag, ignore, context)
    }
    unsafe extern "C" fn recvv(
        port: &Handle,
        iov: *const iovec,
        _desc: usize,
        count: usize,
        from: u64,
        tag: u64,
        ignore: u64,
        context: usize,
    ) -> isize {
        receive(
            port,
            TAGGED,
            &fi_msg_tagged { ignore, ..message(iov, count, from, tag, context) },
            Flags::Usual(0),
        )
    }
    unsafe extern "C" fn recvmsg(port: &Handle, message: &fi_msg_tagged, flags: u64) -> isize {
        receive(port, TAGGED, message, Flags::Given(flags))
    }
    unsafe extern "C" fn send_one(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        desc: usize,
        to: u64,
        tag: u64,
        context: usize,
    ) -> isize {
        sendv(port, &iovec { iov_base, iov_len }, desc, 1, to, tag, context)
    }
    unsafe extern "C" fn sendv(
        port: &Handle,
        iov: *const iovec,
        _desc: usize,
        count: usize,
        to: u64,
        tag: u64,
        context: usize,
    ) -> isize {
        send(port, TAGGED, &message(iov, count, to, tag, context), Flags::Usual(0))
    }
    unsafe extern "C" fn sendmsg(port: &Handle, message: &fi_msg_tagged, flags: u64) -> isize {
        send(port, TAGGED, message, Flags::Given(flags))
    }
    unsafe extern "C" fn inject_one(
        port: &Handle,
        start: *const u8,
        len: usize,
        to: u64,
        tag: u64,
    ) -> isize {
        inject(port, Label { space: Space::Tagged, tag, data: None }, (start, len), to)
    }
    unsafe extern "C" fn senddata(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        _desc: usize,
        data: u64,
        to: u64,
        tag: u64,
        context: usize,
    ) -> isize {
        let only = iovec { iov_base, iov_len };
        send(
            port,
            TAGGED,
            &fi_msg_tagged { data, ..message(&only, 1, to, tag, context) },
            Flags::Usual(FI_REMOTE_CQ_DATA),
        )
    }
    unsafe extern "C" fn injectdata(
        port: &Handle,
        start: *const u8,
        len: usize,
        data: u64,
        to: u64,
        tag: u64,
    ) -> isize {
        inject(port, Label { space: Space::Tagged, tag, data: Some(data) }, (start, len), to)
    }
    table![recv, recvv, recvmsg, send_one, sendv, sendmsg, inject_one, senddata, injectdata]
}

pub fn untagged_ops() -> usize {
    fn widened(&fi_msg { msg_iov, iov_count, addr, context, data, .. }: &fi_msg) -> fi_msg_tagged {
        fi_msg_tagged { data, ..message(msg_iov, iov_count, addr, 0, context) }
    }
    unsafe extern "C" fn recv(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        desc: usize,
        from: u64,
        context: usize,
    ) -> isize {
        recvv(port, &iovec { iov_base, iov_len }, desc, 1, from, context)
    }
    unsafe extern "C" fn recvv(
        port: &Handle,
        iov: *const iovec,
        _desc: usize,
        count: usize,
        from: u64,
        context: usize,
    ) -> isize {
        receive(port, UNTAGGED, &message(iov, count, from, 0, context), Flags::Usual(0))
    }
    unsafe extern "C" fn recvmsg(port: &Handle, message: &fi_msg, flags: u64) -> isize {
        receive(port, UNTAGGED, &widened(message), Flags::Given(flags))
    }
    unsafe extern "C" fn send_one(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        desc: usize,
        to: u64,
        context: usize,
    ) -> isize {
        sendv(port, &iovec { iov_base, iov_len }, desc, 1, to, context)
    }
    unsafe extern "C" fn sendv(
        port: &Handle,
        iov: *const iovec,
        _desc: usize,
        count: usize,
        to: u64,
        context: usize,
    ) -> isize {
        send(port, UNTAGGED, &message(iov, count, to, 0, context), Flags::Usual(0))
    }
    unsafe extern "C" fn sendmsg(port: &Handle, message: &fi_msg, flags: u64) -> isize {
        send(port, UNTAGGED, &widened(message), Flags::Given(flags))
    }
    unsafe extern "C" fn inject_one(port: &Handle, start: *const u8, len: usize, to: u64) -> isize {
        inject(port, Label { space: Space::Untagged, tag: 0, data: None }, (start, len), to)
    }
    unsafe extern "C" fn senddata(
        port: &Handle,
        iov_base: *mut u8,
        iov_len: usize,
        _desc: usize,
        data: u64,
        to: u64,
        context: usize,
    ) -> isize {
        let only = iovec { iov_base, iov_len };
        send(
            port,
            UNTAGGED,
            &fi_msg_tagged { data, ..message(&only, 1, to, 0, context) },
            Flags::Usual(FI_REMOTE_CQ_DATA),
        )
    }
    unsafe extern "C" fn injectdata(
        port: &Handle,
        start: *const u8,
        len: usize,
        data: u64,
        to: u64,
    ) -> isize {
        inject(port, Label { space: Space::Untagged, tag: 0, data: Some(data) }, (start, len), to)
    }
    table![recv, recvv, recvmsg, send_one, sendv, sendmsg, inject_one, senddata, injectdata]
}
