//! The spin policy, in virtual time.

use rcp_core::Time;

use super::at;
use crate::Wait;
use crate::driver::spin::Spinner;

/// A thread that waits for one frame after another. Times are in microseconds.
struct Waiter {
    spinner: Spinner,
    now: u64,
    wake_up: u64,
}

impl Waiter {
    fn new(wake_up: u64) -> Self {
        Self { spinner: Spinner::new(), now: 0, wake_up }
    }

    fn spins(&self) -> bool {
        let mut spinner = self.spinner;
        spinner.begin(at(self.now + 1));
        spinner.should_spin(Wait::Adaptive, at(self.now + 1))
    }

    /// Waits for a frame that comes after `delay`. Returns how long it spun, and how late it saw it.
    fn wait(&mut self, delay: u64) -> (u64, u64) {
        let start = self.now + 1;
        self.spinner.begin(at(start));
        let spinning = |micros: &u64| self.spinner.should_spin(Wait::Adaptive, at(start + micros));
        let spun = (0..delay).take_while(spinning).count() as u64;
        let late = if spun == delay { 0 } else { self.wake_up };
        self.now = start + delay + late;
        self.spinner.on_frames(at(self.now), 1, at(start + delay));
        (spun, late)
    }
}

#[test]
fn a_server_with_paced_requests_hardly_spins() {
    for period in [50, 100, 200, 1000] {
        let (mut server, mut late, mut spun) = (Waiter::new(20), 0, 0);
        for _ in 0..10_000 {
            let waited = server.wait(period - late);
            (spun, late) = (spun + waited.0, waited.1);
        }
        assert!(spun < 15_000, "{spun} us for 10,000 requests, one every {period} us");
    }
}

#[test]
fn an_occasional_long_wait_does_not_stop_the_spinning() {
    let mut waiter = Waiter::new(20);
    for delay in [[4; 9].as_slice(), &[5000]].concat().repeat(100) {
        assert!(waiter.spins());
        waiter.wait(delay);
    }
}

#[test]
fn two_sleepers_that_begin_a_ping_pong_find_each_other() {
    for wake_up in [10, 25, 60] {
        let mut ends = [Waiter::new(wake_up), Waiter::new(wake_up)];
        (0..10).for_each(|_| ends.iter_mut().for_each(|end| _ = end.wait(5000)));
        assert!(!ends.iter().any(Waiter::spins));
        // Their counts towards a trial are out of step.
        (0..100).for_each(|_| _ = ends[0].wait(50));
        let mut late = 0;
        for turn in 0..800 {
            late = ends[turn % 2].wait(4 + late).1;
        }
        assert!(late == 0 && ends.iter().all(Waiter::spins), "with wake-ups of {wake_up} us");
    }
}

#[test]
fn a_core_is_left_to_a_thread_that_computes_and_shared_with_one_that_sends() {
    let spins_after_a_long_yield_that_brought = |frames| {
        let mut spinner = Spinner::new();
        spinner.begin(at(0));
        spinner.on_yielded(at(0), at(3000));
        spinner.on_frames(at(3000), frames, Time(0));
        spinner.should_spin(Wait::Adaptive, at(3000))
    };
    assert_eq!([70, 1000].map(spins_after_a_long_yield_that_brought), [false, true]);
}

#[test]
fn bursts_are_spun_for_where_lone_frames_are_not() {
    let spins_with_one_every_80_us = |frames| {
        let mut spinner = Spinner::new();
        (1..=20).for_each(|burst| spinner.on_frames(at(burst * 80), frames, at(burst * 80)));
        spinner.should_spin(Wait::Adaptive, at(1601))
    };
    assert_eq!([1, 44].map(spins_with_one_every_80_us), [false, true]);
}

#[test]
fn an_overloaded_core_is_left_alone_for_longer() {
    let spins_a_second_after_a_yield_of = |micros| {
        let mut spinner = Spinner::new();
        spinner.on_yielded(at(0), at(micros));
        spinner.begin(at(micros + 1_000_000));
        spinner.should_spin(Wait::Adaptive, at(micros + 1_000_000))
    };
    assert_eq!([3000, 300_000].map(spins_a_second_after_a_yield_of), [true, false]);
}
