use super::*;

const BASE_MILLIS: u64 = 20;

/// A flow that sends one window in each round trip.
struct Flow {
    controller: Controller,
    now: Time,
    next: FrameNumber,
}

impl Flow {
    fn with_window_of_128() -> Self {
        let controller = Controller::new(AckProfile::of_session(2048, Nanos::ZERO));
        let mut flow = Self { controller, now: Time(0), next: FrameNumber::FIRST };
        assert_eq!([(); 3].map(|()| flow.round(BASE_MILLIS)), [32, 64, 128]);
        flow
    }

    /// Delivers a window after so many milliseconds, and returns the new window.
    fn round(&mut self, millis: u64) -> u32 {
        self.deliver(millis, true)
    }

    fn deliver(&mut self, millis: u64, is_window_limited: bool) -> u32 {
        let (frames, delay) = (self.controller.window(), Nanos::from_millis(millis));
        (self.now, self.next) = (self.now + delay, self.next + u64::from(frames));
        (0..4).for_each(|_| self.controller.on_round_trip(delay, delay));
        let delivery = Delivery { frames, newest: self.next - 1, is_window_limited };
        self.controller.on_delivered(self.now, delivery, self.next);
        self.controller.window()
    }

    /// Sends a window, of which the first `count` frames are lost. Returns the first.
    fn lose(&mut self, count: u64) -> FrameNumber {
        let first = self.next;
        self.next = first + u64::from(self.controller.window());
        (0..count).for_each(|index| self.controller.on_lost(first + index, self.next));
        first
    }

    /// Ends slow start with a queue, which leaves a window of 128 and no surplus.
    fn behind_a_queue() -> Self {
        let mut flow = Self::with_window_of_128();
        assert_eq!(flow.round(2 * BASE_MILLIS), 128);
        flow
    }

    /// Has random loss cut CUBIC's part to a few frames, which leaves nearly all as surplus.
    fn with_surplus() -> Self {
        let mut flow = Self::with_window_of_128();
        (0..8).for_each(|_| _ = flow.lose(1));
        assert_eq!(flow.controller.window(), 128);
        flow
    }
}

#[test]
fn an_unused_window_does_not_grow() {
    assert_eq!(Flow::with_window_of_128().deliver(BASE_MILLIS, false), 128);
}

#[test]
fn loss_behind_a_queue_cuts_hard_and_once_a_round_and_recovery_is_slow() {
    let mut flow = Flow::behind_a_queue();
    flow.lose(3);
    assert_eq!(flow.controller.window(), 87);
    assert_eq!(flow.round(2 * BASE_MILLIS), 88);
}

#[test]
fn light_loss_without_a_queue_neither_cuts_nor_ends_slow_start() {
    let mut flow = Flow::with_window_of_128();
    flow.lose(3);
    assert_eq!(flow.round(BASE_MILLIS), 256);
}

#[test]
fn heavy_loss_cuts_without_a_queue() {
    let mut flow = Flow::with_window_of_128();
    flow.lose(32);
    assert_eq!(flow.controller.window(), 84);
}

#[test]
fn a_cut_is_undone_when_all_its_losses_prove_spurious() {
    let mut flow = Flow::behind_a_queue();
    let first = flow.lose(2);
    flow.controller.on_spurious_loss(first);
    assert_eq!(flow.controller.window(), 88);
    flow.controller.on_spurious_loss(first + 1);
    assert_eq!(flow.controller.window(), 128);
}

#[test]
fn a_late_frame_from_before_a_cut_does_not_undo_it() {
    let mut flow = Flow::behind_a_queue();
    let earlier = flow.lose(1);
    flow.lose(1);
    let window = flow.controller.window();
    flow.controller.on_spurious_loss(earlier);
    assert_eq!((window, flow.controller.window()), (61, 61));
}

#[test]
fn a_surplus_that_only_queues_is_declared_lost() {
    let mut flow = Flow::with_surplus();
    assert_eq!([40, 20].map(|millis| flow.round(millis)), [64, 81]);
}

#[test]
fn a_delay_that_a_smaller_window_does_not_shorten_is_the_paths_own() {
    let mut flow = Flow::with_surplus();
    assert_eq!([40, 40, 40].map(|millis| flow.round(millis)), [64, 32, 128]);
    assert!(!flow.controller.is_queueing());
}

#[test]
fn a_doubtful_sample_neither_lowers_the_base_nor_shows_a_queue() {
    let (mut flow, millis) = (Flow::with_window_of_128(), Nanos::from_millis);
    (0..4).for_each(|_| flow.controller.on_round_trip(millis(0), millis(40)));
    assert!(!flow.controller.is_queueing());
    flow.round(BASE_MILLIS + 1);
    assert!(!flow.controller.is_queueing());
}
