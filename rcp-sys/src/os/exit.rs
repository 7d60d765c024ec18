//! Running code when `main` returns or the program calls `exit`.

use std::sync::OnceLock;

/// How the process ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExitStatus {
    Success,
    Failure,
}

static HANDLER: OnceLock<fn(ExitStatus)> = OnceLock::new();

/// Has `handler` run once at exit, also in a forked child. Only the first call has an effect.
///
/// By then the exiting thread's own variables have been dropped, and other threads still run.
pub(crate) fn at_exit(handler: fn(ExitStatus)) {
    if HANDLER.set(handler).is_ok() {
        register();
    }
}

fn run(status: ExitStatus) {
    if let Some(handler) = HANDLER.get() {
        handler(status);
    }
}

#[cfg(target_env = "gnu")]
fn register() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        run(if status == 0 { ExitStatus::Success } else { ExitStatus::Failure });
    }
    // SAFETY: this is glibc's signature, and the function ignores its argument.
    unsafe { on_exit(exiting, std::ptr::null_mut()) };
}

/// Other C libraries do not tell the status.
#[cfg(not(target_env = "gnu"))]
fn register() {
    extern "C" fn exiting() {
        run(ExitStatus::Success);
    }
    // SAFETY: the function takes no arguments, and may run on any thread.
    unsafe { libc::atexit(exiting) };
}
