//! The hand-over between threads, checked by `shuttle` over many schedules.
//!
//! These are the driver's own files, built a second time on a simulated [`platform`]. Clients
//! exchange messages with a peer and go away in between. Time only jumps when every thread is
//! blocked, so a lost wake-up shows as a jump that is longer than the policy allows.
#![allow(clippy::duplicate_mod, dead_code, reason = "the driver is built twice")]

#[path = "../../background.rs"]
mod background;
#[path = "../../blocking.rs"]
mod blocking;
#[path = "../../call.rs"]
mod call;
#[path = "../../deferred.rs"]
mod deferred;
#[path = "../../exit.rs"]
mod exit;
#[path = "../../flood.rs"]
mod flood;
#[path = "../../lock.rs"]
mod lock;
#[path = "../../mode.rs"]
mod mode;
#[path = "../../policy.rs"]
mod policy;
#[path = "../../reactor.rs"]
mod reactor;
#[path = "../../reactor_choice.rs"]
mod reactor_choice;
#[path = "../../readiness.rs"]
mod readiness;
#[path = "../../shared_worker.rs"]
mod shared_worker;
#[path = "../../sleeps.rs"]
mod sleeps;
#[path = "../../spin.rs"]
mod spin;
#[path = "../../state.rs"]
mod state;
#[path = "../../task.rs"]
mod task;
#[path = "../../waiters.rs"]
mod waiters;

mod client;
mod peer;
mod platform;
mod world;

use std::sync::Arc;

use rcp_core::{Nanos, Time};
use shuttle::scheduler::{RandomScheduler, RoundRobinScheduler};
use shuttle::{Config, MaxSteps, Runner};

use self::client::{Client, Style};
use self::lock::Lock;
use self::platform::{CABLE, Flag};
use self::shared_worker::SharedWorker;
use crate::Wait;
use crate::worker::testing::bind;

/// For each case, unless `RCP_MODEL_SCHEDULES` asks for more.
const SCHEDULES: usize = 400;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Background {
    On,
    Off,
}

/// Each client has a port, which it shares with those that have the same number.
fn check(background: Background, clients: &'static [(u16, Style)]) {
    let mut config = Config::new();
    (config.max_steps, config.stack_size) = (MaxSteps::FailAfter(2_000_000), 1 << 20);
    let schedules =
        std::env::var("RCP_MODEL_SCHEDULES").map_or(SCHEDULES, |it| it.parse().unwrap());
    Runner::new(RandomScheduler::new_from_seed(1, schedules), config).run(move || {
        let mut worker = CABLE.near_worker();
        let ports: Vec<_> = (1..=3).map(|port| bind(&mut worker, port, None)).collect();
        let shared = Arc::new(SharedWorker::new(worker).unwrap());
        let is_over = Arc::new(Flag::default());

        world::spawn(move || {
            if background == Background::On {
                let epoch = background::begin_epoch(&mut shared.lock()).unwrap();
                let shared = Arc::clone(&shared);
                world::spawn(move || background::run(&shared, epoch, Nanos::ZERO));
            }
            let peer_is_over = Arc::clone(&is_over);
            world::spawn(move || peer::run(background, &peer_is_over));
            let start = |&(port, style): &(u16, Style)| {
                let (shared, source) = (Arc::clone(&shared), ports[usize::from(port) - 1]);
                let done = Arc::new(Flag::default());
                let client_is_done = Arc::clone(&done);
                world::spawn(move || {
                    Client::new(&shared, source, style, background).run();
                    client_is_done.raise();
                });
                done
            };
            Vec::from_iter(clients.iter().map(start)).iter().for_each(|it| it.wait(Time::NEVER));

            // The background thread must end by itself once the last port has gone.
            is_over.raise();
            for source in ports {
                let mut locked = shared.lock();
                locked.worker.unbind(source.port);
                locked.worker.release(source.port);
            }
        });
    });
}

const ADAPTIVE: Style = Style::Blocking(Wait::Adaptive);
const SLEEPING: Style = Style::Blocking(Wait::Sleep);

#[test]
fn one_thread_and_the_background_take_turns() {
    check(Background::On, &[(1, ADAPTIVE)]);
}

#[test]
fn threads_with_their_own_ports_poll_for_each_other() {
    check(Background::On, &[(1, ADAPTIVE), (2, SLEEPING), (3, SLEEPING)]);
}

#[test]
fn threads_that_share_a_port_each_get_their_turn() {
    check(Background::On, &[(1, SLEEPING), (1, SLEEPING), (1, ADAPTIVE)]);
}

#[test]
fn threads_hand_over_without_a_background_thread() {
    check(Background::Off, &[(1, ADAPTIVE), (2, SLEEPING), (2, SLEEPING)]);
}

#[test]
fn tasks_and_descriptors_are_woken_beside_a_thread() {
    check(Background::On, &[(1, Style::Task), (2, Style::Descriptor), (3, ADAPTIVE)]);
}

#[test]
fn tasks_share_their_spinning() {
    check(Background::On, &[(1, Style::Task), (1, Style::Task), (2, Style::Task)]);
}

#[test]
fn a_reactor_polls_for_its_task() {
    check(Background::On, &[(1, Style::TaskWithReactor)]);
}

#[test]
fn a_reactor_whose_runtime_is_blocked_holds_up_nobody() {
    check(Background::On, &[(1, Style::TaskWithReactor), (2, Style::Descriptor), (3, ADAPTIVE)]);
}

/// A thread that yields lets each other one run, as on a core that they share.
#[test]
fn a_thread_in_bulk_lets_a_waiting_call_in_after_its_batch() {
    Runner::new(RoundRobinScheduler::new(1), Config::new()).run(|| {
        let lock = Arc::new(Lock::new(Vec::new()));
        let mut in_bulk = lock.lock();
        let other = Arc::clone(&lock);
        let caller = shuttle::thread::spawn(move || other.lock().push("call"));
        while !lock.is_wanted() {
            shuttle::thread::yield_now();
        }
        in_bulk.push("batch");
        drop(in_bulk);
        lock.make_way();
        lock.lock().push("next batch");
        caller.join().unwrap();
        assert_eq!(*lock.lock(), ["batch", "call", "next batch"]);
    });
}
