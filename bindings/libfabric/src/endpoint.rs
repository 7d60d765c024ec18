//! Opening an endpoint, binding it, and its settings.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;
use rcp_cluster::Error;
use rcp_cluster::endpoint::{Completion, Endpoint};
use rcp_sys::Config;

use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::completion::{Counter, Queue};
use crate::domain::Domain;
use crate::info::Attributes;
use crate::object::{
    Errno, INVALID, Object, Result, UNSUPPORTED, call, copy_out, table, unsupported,
};
use crate::port::{Port, Side, State};
use crate::{atomic, messages, rma};

type Handle = Object<Arc<Port>>;

const MIN_MULTI_RECEIVE_BYTES: usize = 16 << 10;
const NO_OPTION: Errno = Errno(libc::ENOPROTOOPT);

pub unsafe extern "C" fn open(
    domain: &Object<Domain>,
    info: *const fi_info,
    out: *mut *mut Handle,
    context: usize,
) -> isize {
    let head = (FI_CLASS_EP, context, table![Handle::close, bind, control, unsupported]);
    let tables = [
        table![cancel, get_option, set_option, unsupported, unsupported, unsupported, unsupported],
        table![
            unsupported,
            name,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported
        ],
        messages::untagged_ops(),
        rma::ops(),
        messages::tagged_ops(),
        atomic::ops(),
    ];
    call(|| {
        let Attributes { info, tx, rx, .. } = Attributes::read(info);
        let state = State {
            transmit: Side { flags: tx.op_flags, ..Side::default() },
            receive: Side { flags: rx.op_flags, ..Side::default() },
            is_directed: info.caps & FI_DIRECTED_RECV != 0,
            min_multi_receive: MIN_MULTI_RECEIVE_BYTES,
            ..State::default()
        };
        let endpoint = Endpoint::bind(":0", &Config::new(), Arc::clone(&domain.regions))?;
        Object::create(out, head, &tables, Arc::new(Port { endpoint, state: Mutex::new(state) }))
    })
}

unsafe extern "C" fn bind(port: &Handle, object: *const fid, flags: u64) -> isize {
    call(|| {
        let producer = Arc::downgrade(port);
        if let Some(vector) = Object::<Arc<AddressVector>>::cast(object, FI_CLASS_AV) {
            port.state.lock().vector = Some(Arc::clone(vector));
        } else if let Some(counter) = Object::<Arc<Counter>>::cast(object, FI_CLASS_CNTR) {
            if flags & !(FI_SEND | FI_RECV | FI_READ | FI_WRITE) != 0 {
                return Err(Errno(FI_EBADFLAGS));
            }
            counter.producers.add(producer);
            port.state.lock().counters.push((flags, Arc::clone(counter)));
        } else if let Some(queue) = Object::<Arc<Queue>>::cast(object, FI_CLASS_CQ) {
            queue.producers.add(producer);
            let State { transmit, receive, .. } = &mut *port.state.lock();
            for (_, side) in
                [(FI_SEND, transmit), (FI_RECV, receive)].into_iter().filter(|it| flags & it.0 != 0)
            {
                (side.queue, side.is_selective) =
                    (Some(Arc::clone(queue)), flags & FI_SELECTIVE_COMPLETION != 0);
            }
        } else {
            Object::<()>::cast(object, FI_CLASS_EQ).ok_or(INVALID)?;
        }
        Ok(())
    })
}

unsafe extern "C" fn control(port: &Handle, command: c_int, argument: *mut u64) -> isize {
    call(|| {
        let state = &mut *port.state.lock();
        match command {
            FI_ENABLE => state.vector.as_ref().map(drop).ok_or(Errno(FI_ENOAV)),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                let given = argument.as_mut().ok_or(INVALID)?;
                let side = match *given & (FI_SEND | FI_RECV) {
                    FI_SEND => &mut state.transmit,
                    FI_RECV => &mut state.receive,
                    _ => return Err(INVALID),
                };
                if command == FI_GETOPSFLAG {
                    *given = side.flags
                } else {
                    side.flags = *given & !(FI_SEND | FI_RECV)
                }
                Ok(())
            }
            _ => Err(UNSUPPORTED),
        }
    })
}

/// Only receives are withdrawn: MPI expects no error from a send that it has tried to cancel.
extern "C" fn cancel(port: &Handle, context: usize) -> isize {
    call(|| {
        let (mut engine, mut state) = (port.endpoint.lock(), port.state.lock());
        let place = state.multi_receives.iter().position(|it| it.operation.context == context);
        match place.and_then(|place| state.multi_receives.remove(place)) {
            Some(it) => state.complete(Completion {
                context: it.operation,
                envelope: None,
                result: Err(Error::Cancelled),
            }),
            None => _ = engine.cancel(|it| it.context == context && it.flags & FI_RECV != 0),
        }
        Ok(())
    })
}

fn check_option(level: c_int, name: c_int) -> Result {
    (level == 0 && name == FI_OPT_MIN_MULTI_RECV).then_some(()).ok_or(NO_OPTION)
}

unsafe extern "C" fn get_option(
    port: &Handle,
    level: c_int,
    name: c_int,
    value: *mut u8,
    room: &mut usize,
) -> isize {
    call(|| {
        check_option(level, name)?;
        let bytes = port.state.lock().min_multi_receive.to_ne_bytes();
        copy_out(&bytes, value, room).then_some(()).ok_or(Errno(FI_ETOOSMALL))
    })
}

unsafe extern "C" fn set_option(
    port: &Handle,
    level: c_int,
    name: c_int,
    value: *const usize,
    len: usize,
) -> isize {
    call(|| {
        check_option(level, name)?;
        (len == size_of::<usize>())
            .then(|| port.state.lock().min_multi_receive = value.read_unaligned())
            .ok_or(INVALID)
    })
}

unsafe extern "C" fn name(port: &Handle, name: *mut u8, room: &mut usize) -> isize {
    call(|| copy_out(&port.endpoint.name().0, name, room).then_some(()).ok_or(Errno(FI_ETOOSMALL)))
}
