//! The fabric, and its event queue, in which nothing ever happens.

use std::ffi::{c_char, c_int};
use std::thread;
use std::time::Duration;

use crate::abi::{FI_CLASS_EQ, FI_CLASS_FABRIC};
use crate::domain;
use crate::object::{AGAIN, Object, call, table, unsupported};

type Plain = Object<()>;

pub unsafe extern "C" fn open(_attr: usize, out: *mut *mut Plain, context: usize) -> isize {
    let ops = table![domain::open, unsupported, open_event_queue, unsupported, unsupported];
    call(|| Plain::create(out, (FI_CLASS_FABRIC, context, Plain::plain_ops()), &[ops], ()))
}

unsafe extern "C" fn open_event_queue(
    _: &Plain,
    _attr: usize,
    out: *mut *mut Plain,
    context: usize,
) -> isize {
    let ops = table![no_event, no_event, unsupported, await_event, no_text];
    call(|| Plain::create(out, (FI_CLASS_EQ, context, Plain::plain_ops()), &[ops], ()))
}

extern "C" fn no_event() -> isize {
    call(|| Err(AGAIN))
}

extern "C" fn await_event(
    _: &Plain,
    _event: usize,
    _buffer: usize,
    _len: usize,
    millis: c_int,
) -> isize {
    thread::sleep(millis.try_into().map_or(Duration::MAX, Duration::from_millis));
    no_event()
}

extern "C" fn no_text() -> *const c_char {
    c"no further detail".as_ptr()
}
