//! Leaving a run too little CPU.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// Runs `work`, and all that it starts, on one core beside this many threads that never sleep.
pub fn beside_hogs<T>(hogs: usize, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if hogs == 0 {
        return work();
    }
    let (this_thread, mut one_core) = (Pid::from_raw(0), CpuSet::new());
    let before = sched_getaffinity(this_thread)?;
    one_core.set(sched_getcpu()?)?;
    sched_setaffinity(this_thread, &one_core)?;
    let is_over = AtomicBool::new(false);
    let result = thread::scope(|scope| {
        let _stop = Stop(&is_over);
        for _ in 0..hogs {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        work()
    });
    sched_setaffinity(this_thread, &before)?;
    result
}

/// Ends the hogs, also in a panic.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
