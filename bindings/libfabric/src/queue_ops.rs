//! The calls on completion queues and counters.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::MutexGuard;
use rcp_cluster::Error;

use crate::abi::*;
use crate::completion::{Counter, Entry, Queue};
use crate::object::{
    AGAIN, Errno, Object, Result, UNSUPPORTED, always, call, complain, counting, table,
};

type QueueHandle = Object<Arc<Queue>>;
type CounterHandle = Object<Arc<Counter>>;

/// There is no descriptor or condition variable to hand out.
fn check_wait_object(kind: c_int) -> Result {
    matches!(kind, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD).then_some(()).ok_or(UNSUPPORTED)
}

fn timeout(millis: c_int) -> Option<Duration> {
    millis.try_into().ok().map(Duration::from_millis)
}

pub unsafe extern "C" fn open_queue(
    _domain: usize,
    attr: &fi_cq_attr,
    out: *mut *mut QueueHandle,
    context: usize,
) -> isize {
    let ops = table![read, read_from, read_error, wait, wait_from, signal, describe];
    let words = match attr.format {
        FI_CQ_FORMAT_MSG => 3,
        FI_CQ_FORMAT_DATA => 5,
        FI_CQ_FORMAT_TAGGED => 6,
        _ => 1,
    };
    call(|| {
        check_wait_object(attr.wait_obj)?;
        let queue = Arc::new(Queue { entry_bytes: words * size_of::<u64>(), ..Queue::default() });
        Object::create(out, (FI_CLASS_CQ, context, QueueHandle::plain_ops()), &[ops], queue)
    })
}

unsafe extern "C" fn read(queue: &QueueHandle, buffer: *mut u8, room: usize) -> isize {
    counting(|| {
        let (mut entries, mut count) = (queue.entries.lock(), 0);
        if entries.is_empty() {
            MutexGuard::unlocked(&mut entries, || queue.producers.poll());
        }
        while let Some(Entry { fields, error: None }) = entries.front().filter(|_| count < room) {
            buffer
                .add(count * queue.entry_bytes)
                .copy_from((&raw const *fields).cast(), queue.entry_bytes);
            entries.pop_front();
            count += 1;
        }
        match entries.front() {
            Some(Entry { error: Some(_), .. }) if count == 0 => Err(Errno(FI_EAVAIL)),
            None if count == 0 => Err(AGAIN),
            _ => Ok(count),
        }
    })
}

/// Without `FI_SOURCE`, no sender is told.
unsafe extern "C" fn read_from(
    queue: &QueueHandle,
    buffer: *mut u8,
    room: usize,
    senders: *mut u64,
) -> isize {
    let count = read(queue, buffer, room);
    if !senders.is_null() {
        (0..count).for_each(|at| *senders.offset(at) = FI_ADDR_UNSPEC);
    }
    count
}

unsafe extern "C" fn wait(
    queue: &QueueHandle,
    buffer: *mut u8,
    room: usize,
    condition: usize,
    millis: c_int,
) -> isize {
    wait_from(queue, buffer, room, std::ptr::null_mut(), condition, millis)
}

unsafe extern "C" fn wait_from(
    queue: &QueueHandle,
    buffer: *mut u8,
    room: usize,
    senders: *mut u64,
    _condition: usize,
    millis: c_int,
) -> isize {
    let is_over = || queue.is_signalled.load(SeqCst) || !queue.entries.lock().is_empty();
    always(|| _ = queue.producers.wait(timeout(millis), &is_over));
    queue.is_signalled.store(false, SeqCst);
    read_from(queue, buffer, room, senders)
}

extern "C" fn read_error(queue: &QueueHandle, out: &mut fi_cq_err_entry) -> isize {
    counting(|| {
        let mut entries = queue.entries.lock();
        let error = entries.front_mut().and_then(|it| it.error.take()).ok_or(AGAIN)?;
        let fi_cq_tagged_entry { op_context, flags, len, buf, data, tag } =
            entries.pop_front().ok_or(AGAIN)?.fields;
        let Errno(err) = Errno::from(&*error);
        let olen = match *error {
            Error::Truncated { len, room } => len - room,
            _ => 0,
        };
        // A probe that has found nothing has no flags.
        let err = if flags == 0 { libc::ENOMSG } else { err };
        if matches!(*error, Error::Lost { .. } | Error::Io(_)) {
            complain(&error);
        }
        *queue.last_error.lock() = format!("{error}\0").into();
        *out = fi_cq_err_entry {
            op_context,
            flags,
            len,
            buf,
            data,
            tag,
            olen,
            err,
            prov_errno: err,
            err_data_size: 0,
            ..*out
        };
        Ok(1)
    })
}

extern "C" fn signal(queue: &QueueHandle) -> isize {
    always(|| queue.is_signalled.store(true, SeqCst))
}

unsafe extern "C" fn describe(
    queue: &QueueHandle,
    _number: c_int,
    _data: usize,
    text: *mut u8,
    room: usize,
) -> *const u8 {
    let own = queue.last_error.lock();
    let own = if own.is_empty() { b"no error\0" } else { &own[..] };
    if text.is_null() || room == 0 {
        return own.as_ptr();
    }
    let len = own.len().min(room) - 1;
    text.copy_from(own.as_ptr(), len);
    *text.add(len) = 0;
    text
}

pub unsafe extern "C" fn open_counter(
    _domain: usize,
    attr: &fi_cntr_attr,
    out: *mut *mut CounterHandle,
    context: usize,
) -> isize {
    let ops = table![successes, errors, add, set, await_count, add_errors, set_errors];
    call(|| {
        check_wait_object(attr.wait_obj)?;
        Object::create(
            out,
            (FI_CLASS_CNTR, context, CounterHandle::plain_ops()),
            &[ops],
            Arc::default(),
        )
    })
}

extern "C" fn successes(counter: &CounterHandle) -> u64 {
    always(|| counter.producers.poll());
    counter.successes.load(SeqCst)
}

extern "C" fn errors(counter: &CounterHandle) -> u64 {
    successes(counter);
    counter.errors.load(SeqCst)
}

extern "C" fn add(counter: &CounterHandle, value: u64) -> isize {
    always(|| _ = counter.successes.fetch_add(value, SeqCst))
}

extern "C" fn set(counter: &CounterHandle, value: u64) -> isize {
    always(|| counter.successes.store(value, SeqCst))
}

extern "C" fn add_errors(counter: &CounterHandle, value: u64) -> isize {
    always(|| _ = counter.errors.fetch_add(value, SeqCst))
}

extern "C" fn set_errors(counter: &CounterHandle, value: u64) -> isize {
    always(|| counter.errors.store(value, SeqCst))
}

extern "C" fn await_count(counter: &CounterHandle, threshold: u64, millis: c_int) -> isize {
    let errors_before = counter.errors.load(SeqCst);
    let is_reached = || counter.successes.load(SeqCst) >= threshold;
    let is_over = || is_reached() || counter.errors.load(SeqCst) != errors_before;
    call(|| match counter.producers.wait(timeout(millis), &is_over) {
        true if is_reached() => Ok(()),
        true => Err(Errno(FI_EAVAIL)),
        false => Err(Errno(libc::ETIMEDOUT)),
    })
}
