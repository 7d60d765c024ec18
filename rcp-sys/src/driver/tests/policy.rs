//! The progress policy, in virtual time.

use rcp_core::{Nanos, Time};

use super::at;
use crate::driver::policy::{Actions, Deadlines, Policy, Wake};
use crate::driver::sleeps::WokenBy;

const IDLE: Deadlines = Deadlines {
    next: Time::NEVER,
    corked_since: None,
    last_sent: Time(0),
    has_sleeping_tasks: false,
};
const ASLEEP: Deadlines = Deadlines { has_sleeping_tasks: true, ..IDLE };
const NOTHING: Actions = Actions { timer: None, wake: None };

fn with_background() -> Policy {
    let mut policy = Policy::new();
    policy.on_background_started();
    policy
}

fn due(micros: u64) -> Deadlines {
    Deadlines { next: at(micros), ..IDLE }
}

fn timer(at: Time) -> Actions {
    Actions { timer: Some(at), wake: None }
}

#[test]
fn the_background_thread_takes_over_a_millisecond_after_the_last_call() {
    let mut policy = with_background();
    assert_eq!(policy.on_return(at(0), IDLE), timer(at(1000)));
    assert!(!policy.is_timer_due(at(999)) && policy.is_timer_due(at(1000)));
    assert_eq!(policy.on_timer(at(1000), IDLE), timer(Time::NEVER));
    assert!(policy.is_background_polling());
    assert_eq!(policy.on_return(at(5000), IDLE), timer(at(6000)));
    assert!(!policy.is_background_polling());
}

#[test]
fn an_active_application_keeps_the_timer_away_and_seldom_sets_it() {
    let mut policy = with_background();
    let mut times_set = 0;
    for micros in (0..100_000).step_by(5) {
        assert!(!policy.is_timer_due(at(micros)));
        times_set += usize::from(policy.on_return(at(micros), IDLE).timer.is_some());
    }
    assert_eq!(times_set, 150);
}

#[test]
fn a_corked_message_is_never_put_off_by_further_calls() {
    let (mut policy, corked) = (with_background(), Deadlines { corked_since: Some(at(0)), ..IDLE });
    assert_eq!(policy.on_return(at(0), corked), timer(at(170)));
    assert_eq!(policy.on_return(at(160), corked), NOTHING);

    assert_eq!(policy.on_sleep(at(165), Time::NEVER, IDLE).1, NOTHING);
    policy.on_woken(at(166), WokenBy::Link);
    _ = policy.on_timer(at(170), IDLE);
    _ = policy.on_sleep(at(200), Time::NEVER, IDLE);
    let corked = Deadlines { corked_since: Some(at(300)), ..IDLE };
    assert_eq!(policy.on_return(at(300), corked), timer(at(470)), "a sleeper does not uncork");
}

#[test]
fn unsent_frames_wait_longer_only_for_a_caller_that_has_long_kept_coming_back() {
    let delay_after = |streak: u64| {
        let mut policy = with_background();
        (0..=streak).step_by(500).for_each(|micros| policy.on_backlog(at(micros)));
        (policy.on_return(at(streak), IDLE).timer.unwrap() - at(streak)).0 / 1000
    };
    assert_eq!([0, 8000, 800_000].map(delay_after), [170, 500, 1000]);
}

#[test]
fn only_one_thread_sleeps_on_the_links() {
    let mut policy = with_background();
    assert!(policy.needs_sleeper(at(0), false));
    _ = policy.on_sleep(at(0), Time::NEVER, IDLE);
    assert!(!policy.needs_sleeper(at(1), false));
    assert_eq!(policy.on_park(at(1), IDLE), NOTHING);
}

#[test]
fn the_sleeper_is_woken_once_for_a_deadline_that_it_would_miss() {
    let mut policy = with_background();
    _ = policy.on_sleep(at(0), at(500), IDLE);
    assert_eq!(policy.on_return(at(10), due(600)), NOTHING);
    assert_eq!(policy.on_return(at(20), due(400)).wake, Some(Wake::Sleeper));
    assert_eq!(policy.on_return(at(21), due(300)), NOTHING);
}

#[test]
fn a_thread_that_was_woken_in_vain_leaves_the_links_to_a_busy_one() {
    let mut policy = with_background();
    policy.on_busy(at(0));
    assert!(!policy.needs_sleeper(at(50), true));
    assert!(policy.needs_sleeper(at(150), true));
}

#[test]
fn a_follower_takes_over_soon_after_the_poller_has_left() {
    let mut policy = with_background();
    _ = policy.on_sleep(at(0), Time::NEVER, IDLE);
    _ = policy.on_park(at(1), IDLE);
    policy.on_woken(at(100), WokenBy::Link);
    assert_eq!(policy.on_return(at(100), IDLE), timer(at(270)));
    assert_eq!(policy.on_timer(at(270), IDLE).wake, Some(Wake::Follower));
    assert!(policy.is_background_polling(), "it polls until the follower does");
}

#[test]
fn without_a_background_thread_a_follower_takes_over_at_once() {
    let mut policy = Policy::new();
    _ = policy.on_sleep(at(0), Time::NEVER, IDLE);
    assert_eq!(policy.on_park(at(1), IDLE), NOTHING);
    policy.on_woken(at(100), WokenBy::Link);
    assert_eq!(
        policy.on_return(at(100), IDLE),
        Actions { timer: None, wake: Some(Wake::Follower) }
    );
}

#[test]
fn the_background_thread_leaves_the_links_to_a_spinner_that_has_lost_its_core() {
    let mut policy = with_background();
    _ = policy.on_pause(at(0), at(0), IDLE);
    _ = policy.on_timer(at(1000), IDLE);
    assert!(!policy.is_background_polling());
    policy.on_resume();
    assert_eq!(policy.on_return(at(3000), IDLE), timer(at(4000)));
}

#[test]
fn it_takes_them_from_a_spinner_that_is_starved() {
    let mut policy = with_background();
    _ = policy.on_pause(at(0), at(0), IDLE);
    assert_eq!(policy.on_timer(at(1000), IDLE), timer(at(10_100)));
    _ = policy.on_timer(at(10_100), IDLE);
    assert!(policy.is_background_polling());
}

#[test]
fn the_background_thread_goes_on_polling_for_descriptors_and_tasks() {
    let mut policy = with_background();
    assert_eq!(policy.on_idle(), timer(Time(0)));
    _ = policy.on_timer(at(0), IDLE);
    policy.on_background_sleep(at(900));
    assert_eq!(policy.on_return(at(10), due(950)), NOTHING);
    assert_eq!(policy.on_return(at(20), due(200)), timer(at(200)));
    assert!(policy.is_background_polling());
}

#[test]
fn the_timer_is_stopped_only_for_a_sleep_that_is_likely_to_outlast_it() {
    let action_after_sleeping = |micros| {
        let mut policy = with_background();
        _ = policy.on_sleep(at(0), Time::NEVER, IDLE);
        policy.on_woken(at(micros), WokenBy::Link);
        _ = policy.on_return(at(micros), IDLE);
        policy.on_sleep(at(micros + 5), Time::NEVER, IDLE).1
    };
    assert_eq!([100, 3000].map(action_after_sleeping), [NOTHING, timer(Time::NEVER)]);
}

/// Answers a request every `period` microseconds. Returns how many timers that has set.
fn serve(policy: &mut Policy, period: u64, requests: std::ops::Range<u64>) -> usize {
    let mut timers = 0;
    for now in requests.map(|request| request * period) {
        assert!(!policy.is_timer_due(at(now)));
        policy.on_woken(at(now), WokenBy::Link);
        let replied = Deadlines { last_sent: at(now + 5), ..due(now + 2 * period) };
        timers += usize::from(policy.on_return(at(now + 5), replied).timer.is_some());
        let (until, actions) = policy.on_sleep(at(now + 6), Time::NEVER, replied);
        timers += usize::from(until != Time::NEVER) + usize::from(actions.timer.is_some());
    }
    timers
}

#[test]
fn a_server_that_sleeps_between_requests_seldom_sets_a_timer() {
    for period in [50, 200, 1000] {
        let mut policy = with_background();
        _ = policy.on_sleep(at(0) - Nanos::from_micros(period), Time::NEVER, IDLE);
        assert!(serve(&mut policy, period, 0..10) >= 10);
        serve(&mut policy, period, 10..20);
        assert!(serve(&mut policy, period, 20..120) <= 25, "with a request every {period} us");
    }
}

#[test]
fn such_a_server_meets_its_deadline_late_only_once() {
    let mut policy = with_background();
    serve(&mut policy, 100, 0..21);
    assert!(policy.is_timer_due(at(3006)));
    assert_eq!(policy.on_timer(at(3006), due(3400)).wake, Some(Wake::Sleeper));
    policy.on_woken(at(3010), WokenBy::Other);
    assert_eq!(policy.on_sleep(at(3011), Time::NEVER, due(3400)).0, at(3400));
}

#[test]
fn a_call_listens_for_the_waiters_whenever_it_pushes_the_timer_back() {
    let mut policy = with_background();
    _ = policy.on_return(at(0), ASLEEP);
    for micros in 1..1000 {
        let listens = policy.would_postpone_takeover(at(micros), ASLEEP);
        assert_eq!(listens, policy.on_return(at(micros), ASLEEP).timer.is_some());
    }
}

#[test]
fn a_reactor_relieves_the_background_thread_unless_the_worker_is_due() {
    let background_polls = |deadline| {
        let mut policy = with_background();
        policy.set_reactor(true);
        _ = policy.on_timer(at(0), ASLEEP);
        _ = policy.on_reactor_waiting(at(10), Deadlines { next: at(deadline), ..ASLEEP });
        policy.is_background_polling()
    };
    assert_eq!([10, 100].map(background_polls), [true, false]);
}

/// A policy with a reactor, whose tasks have answered 16 requests a millisecond apart.
fn with_regular_requests() -> (Policy, u64) {
    let mut policy = with_background();
    policy.set_reactor(true);
    for now in (1000..=16_000).step_by(1000) {
        _ = policy.on_timer(at(now - 100), ASLEEP);
        policy.on_task_woken(at(now), at(now - 990));
    }
    _ = policy.on_reactor_waiting(at(16_000), ASLEEP);
    assert_eq!(policy.on_return(at(16_000), ASLEEP), timer(at(21_000)));
    (policy, 16_000)
}

#[test]
fn a_reactor_spares_the_background_thread_until_the_requests_stop() {
    let (mut policy, now) = with_regular_requests();
    assert_eq!(policy.on_return(at(now + 10), due(now + 100)), NOTHING);
    assert_eq!(policy.on_idle(), NOTHING);
    assert!(!policy.needs_sleeper(at(now + 500), true), "each request would wake that thread too");
    assert_eq!(policy.on_park(at(now + 500), IDLE), NOTHING);

    assert_eq!(policy.on_timer(at(now + 5000), IDLE).wake, Some(Wake::Follower));
    assert!(policy.is_background_polling());
    _ = policy.on_reactor_waiting(at(now + 6000), ASLEEP);
    assert_eq!(policy.on_return(at(now + 6000), ASLEEP), timer(at(now + 6170)));
}

#[test]
fn there_is_no_slack_for_tasks_that_do_not_answer_or_send_bulk() {
    let (mut policy, now) = with_regular_requests();
    policy.on_task_woken(at(now + 1000), at(now - 990));
    assert_eq!(policy.on_idle(), timer(Time(0)));

    let (mut policy, now) = with_regular_requests();
    policy.on_backlog(at(now));
    assert_eq!(policy.on_return(at(now), IDLE), timer(at(now + 170)));
}

#[test]
fn a_busy_runtime_is_left_alone_until_it_falls_silent_or_a_thread_waits() {
    let mut policy = with_background();
    policy.set_reactor(true);
    for now in (0..=20_000).step_by(500) {
        policy.on_task_woken(at(now + 100), at(now));
        policy.on_backlog(at(now + 100));
    }
    assert_eq!(policy.on_return(at(20_100), ASLEEP), timer(at(23_100)));
    assert_eq!(policy.clone().on_park(at(20_100), ASLEEP), timer(at(20_270)));
    assert_eq!(policy.on_return(at(30_000), ASLEEP), timer(at(30_170)));
}
