//! Workers need no thread, clock or device, so these tests turn two of them by hand.

use std::sync::Arc;

use bytes::Bytes;
use rcp_core::{Channel, ClusterKey, Message, Nanos, SendMode, Time};

use super::testing::{BATCH_FRAMES, Cable, bind, peer};
use super::{Interest, Job, Source, Worker};

const NEAR: u16 = 1;
const FAR: u16 = 2;

struct End {
    worker: Worker,
    source: Source,
}

impl End {
    fn send(&mut self, now: Time, to: u16, message: Message<'_>, mode: SendMode) {
        let messages = self.worker.protocol(self.source.port).messages_mut();
        let work = messages.send(peer(to), Channel::DEFAULT, &message, mode).unwrap();
        if mode == SendMode::Cork {
            self.worker.on_corked(now, self.source.port, work);
        }
        self.worker.transmit(now, self.source.port);
    }

    fn take(&mut self) -> Option<Vec<u8>> {
        let messages = self.worker.protocol(self.source.port).messages_mut();
        messages.receive(|body, _, _| body.to_vec()).map(|(message, _)| message)
    }

    fn jobs(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        self.worker.take_jobs(&mut jobs);
        jobs
    }

    fn run_jobs(&mut self, now: Time) {
        while let Some(jobs) = Some(self.jobs()).filter(|jobs| !jobs.is_empty()) {
            jobs.into_iter().filter_map(Job::run).for_each(|done| self.worker.complete(now, done));
        }
    }

    fn events(&mut self) -> Vec<Source> {
        std::iter::from_fn(|| self.worker.next_event()).collect()
    }
}

struct Pair {
    cable: Cable,
    near: End,
    far: End,
    now: Time,
}

impl Pair {
    fn new(key: Option<ClusterKey>) -> Self {
        let cable = Cable::new(|| ());
        let end = |mut worker, port| End { source: bind(&mut worker, port, key.clone()), worker };
        let (near, far) = (end(cable.near_worker(), NEAR), end(cable.far_worker(), FAR));
        Self { cable, near, far, now: Time(1) }
    }

    fn connected() -> Self {
        let mut pair = Self::new(None);
        pair.near.send(pair.now, FAR, b"hello".into(), SendMode::Now);
        pair.settle();
        assert_eq!(pair.far.take().unwrap(), b"hello");
        _ = (pair.near.events(), pair.far.events());
        pair
    }

    /// Runs both ends for two milliseconds.
    fn settle(&mut self) {
        for _ in 0..200 {
            self.now = self.now + Nanos::from_micros(10);
            for end in [&mut self.near, &mut self.far] {
                end.worker.progress(self.now);
                end.run_jobs(self.now);
            }
        }
    }
}

#[test]
fn a_message_yields_one_event_at_its_own_port() {
    let Pair { mut near, mut far, now, .. } = Pair::connected();
    let other = bind(&mut far.worker, FAR + 1, None);
    for message in [b"one", b"two"] {
        near.send(now, FAR, message.into(), SendMode::Now);
    }
    assert!(far.worker.progress(now));
    assert_eq!(far.events(), [far.source]);
    assert!(far.worker.is_ready(far.source, &Interest::Readable));
    assert!(!far.worker.is_ready(other, &Interest::Readable));
    assert!(!far.worker.progress(now) && far.events().is_empty());
}

#[test]
fn a_lost_frame_is_sent_again_from_the_deadline_on() {
    let mut pair = Pair::connected();
    pair.near.send(pair.now, FAR, b"lost".into(), SendMode::Now);
    pair.cable.far.clear();
    let deadline = pair.near.worker.deadline();
    assert!(!pair.near.worker.progress(deadline - Nanos(1)));
    assert!(pair.near.worker.progress(deadline));
    pair.now = deadline;
    pair.settle();
    assert_eq!(pair.far.take().unwrap(), b"lost");
}

#[test]
fn an_iteration_sends_one_batch_of_a_long_message() {
    let mut pair = Pair::connected();
    pair.near.send(pair.now, FAR, (&[7; 20_000]).into(), SendMode::Now);
    assert_eq!(pair.cable.far.len(), BATCH_FRAMES);
    assert!(pair.near.worker.has_backlog() && pair.near.worker.deadline() <= pair.now);
}

#[test]
fn corked_messages_leave_in_one_frame() {
    let mut pair = Pair::connected();
    (0..10).for_each(|_| pair.near.send(pair.now, FAR, b"short".into(), SendMode::Cork));
    assert_eq!((pair.cable.far.len(), pair.near.worker.corked_since()), (0, Some(pair.now)));
    pair.near.worker.uncork();
    pair.near.worker.progress(pair.now);
    assert_eq!(pair.cable.far.len(), 1);
}

#[test]
fn a_lone_request_needs_no_response_before_its_reply() {
    let Pair { mut near, mut far, now, .. } = Pair::connected();
    near.send(now, FAR, b"request".into(), SendMode::Now);
    assert!(far.worker.receive(now) && far.worker.can_defer_rest(now, far.source.port));
    near.send(now, FAR, b"urgent".into(), SendMode::AckNow);
    assert!(far.worker.receive(now) && !far.worker.can_defer_rest(now, far.source.port));
}

#[test]
fn key_agreement_is_left_to_the_owner() {
    let mut pair = Pair::new(Some(ClusterKey::new([7; 32])));
    pair.near.send(pair.now, FAR, b"hello".into(), SendMode::Now);
    assert_eq!(pair.cable.far.len(), 0);
    pair.near.run_jobs(pair.now);
    pair.far.worker.progress(pair.now);
    assert!(pair.far.jobs().iter().any(|job| matches!(job, Job::KeyAgreement(..))));
    assert_eq!(pair.cable.near.len(), 0);
}

#[test]
fn the_applications_memory_is_dropped_only_by_a_job() {
    let (mut pair, memory) = (Pair::connected(), Arc::<[u8]>::from([7; 20_000]));
    pair.near.send(pair.now, FAR, Bytes::from_owner(Arc::clone(&memory)).into(), SendMode::Now);
    for _ in 0..100 {
        pair.now = pair.now + Nanos::from_micros(10);
        _ = (pair.far.worker.progress(pair.now), pair.near.worker.progress(pair.now));
    }
    assert_eq!((pair.far.take().unwrap().len(), Arc::strong_count(&memory)), (20_000, 2));
    pair.near.run_jobs(pair.now);
    assert_eq!(Arc::strong_count(&memory), 1);
}

#[test]
fn a_port_is_closed_only_once_its_sockets_are_and_stays_until_it_is_released() {
    let Pair { mut near, now, .. } = Pair::connected();
    near.worker.unbind(near.source.port);
    assert!(!near.worker.is_ready(near.source, &Interest::Closed));
    near.run_jobs(now);
    assert_eq!(near.events(), [near.source]);
    assert!(near.worker.is_ready(near.source, &Interest::Closed) && near.worker.has_ports());
    near.worker.release(near.source.port);
    assert!(!near.worker.has_ports());
}
