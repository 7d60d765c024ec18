//! Virtual time for threads that `shuttle` schedules.
//!
//! The clock ticks whenever it is read, and jumps when every thread is blocked. Those jumps are
//! counted as *idle* time: nobody was running, so whatever was waiting had been left to wait.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rcp_core::{Nanos, Time};
use shuttle::sync::{Condvar, Mutex};

use super::client::QUICK_TAKEOVER;
use super::platform::CABLE;

const TICK: Nanos = Nanos::from_micros(2);

#[derive(Default)]
struct Threads {
    alive: usize,
    /// The deadlines of those that have blocked since anything last changed.
    blocked: Vec<Time>,
    /// How many wait for a message.
    receivers: usize,
    /// The frame that was left in the link meanwhile, and for how long.
    left: Option<(usize, Nanos)>,
}

impl Threads {
    fn on_idle(&mut self, length: Nanos) {
        let before = |frame| self.left.filter(|it| it.0 == frame).map_or(Nanos::ZERO, |it| it.1);
        let frame = CABLE.near.oldest().filter(|_| self.receivers > 0);
        self.left = frame.map(|frame| (frame, before(frame) + length));
        let left_for = self.left.map_or(Nanos::ZERO, |it| it.1);
        assert!(left_for <= QUICK_TAKEOVER, "a frame was left in the link for {left_for:?}");
    }
}

#[derive(Default)]
struct World {
    now: AtomicU64,
    idle: AtomicU64,
    threads: Mutex<Threads>,
    changed: Condvar,
}

shuttle::lazy_static! {
    static ref WORLD: World = World::default();
}

pub fn now() -> Time {
    Time(WORLD.now.fetch_add(TICK.0, Relaxed)) + Nanos::from_secs(1)
}

pub fn idle() -> Nanos {
    Nanos(WORLD.idle.load(Relaxed))
}

/// Starts a thread. The test's own thread starts one, and does nothing more.
pub fn spawn(work: impl FnOnce() + Send + 'static) {
    WORLD.threads.lock().unwrap().alive += 1;
    shuttle::thread::spawn(|| {
        work();
        WORLD.threads.lock().unwrap().alive -= 1;
        on_change();
    });
}

/// While `receive` runs, the driver must poll for it.
pub fn receiving<T>(receive: impl FnOnce() -> T) -> T {
    WORLD.threads.lock().unwrap().receivers += 1;
    let received = receive();
    WORLD.threads.lock().unwrap().receivers -= 1;
    received
}

/// Has the blocked threads look again at what they wait for.
pub fn on_change() {
    let mut threads = WORLD.threads.lock().unwrap();
    threads.blocked.clear();
    WORLD.changed.notify_all();
}

/// Blocks until the time that `until` gives, which is asked again after every change.
pub fn block_until(until: impl Fn() -> Time) {
    let mut threads = WORLD.threads.lock().unwrap();
    loop {
        let (now, until) = (Time(WORLD.now.load(Relaxed)) + Nanos::from_secs(1), until());
        if until <= now {
            return;
        }
        threads.blocked.push(until);
        if threads.blocked.len() < threads.alive {
            threads = WORLD.changed.wait(threads).unwrap();
            continue;
        }
        let earliest = threads.blocked.drain(..).min().unwrap();
        assert_ne!(earliest, Time::NEVER, "every thread sleeps for ever");
        threads.on_idle(earliest - now);
        WORLD.now.fetch_add((earliest - now).0, Relaxed);
        WORLD.idle.fetch_add((earliest - now).0, Relaxed);
        WORLD.changed.notify_all();
    }
}

/// `until`, or at once if `is_met`.
pub fn unless(is_met: bool, until: Time) -> Time {
    if is_met { Time(0) } else { until }
}
