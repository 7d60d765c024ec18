//! The events that the workers have reported, and the checks on them.

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::Report;
use super::event::{Event, Id, Incarnation, Service, now};
use super::worker::PEER_TIMEOUT;

/// For how long after a host is back its sessions may still be found broken.
const AFTERMATH: Duration = PEER_TIMEOUT.saturating_mul(2);

#[derive(Debug, Default)]
struct Entry {
    sending: Option<Sending>,
    result: SendResult,
    receivers: Vec<Incarnation>,
}

#[derive(Clone, Copy, Debug)]
struct Sending {
    to: usize,
    service: Service,
    bytes: usize,
    at: Duration,
}

/// What the sender was told.
#[derive(Clone, Copy, Debug, Default)]
enum SendResult {
    /// Nothing, before it died.
    #[default]
    Unknown,
    Acknowledged(Duration),
    NotDelivered,
    InDoubt,
}

#[derive(Debug, Default)]
pub struct Ledger {
    entries: HashMap<Id, Entry>,
    /// By receiver, sender's incarnation and channel.
    latest_in_order: HashMap<(Incarnation, u32, u8), u32>,
    drained: HashMap<(Incarnation, Service), Duration>,
    deaths: Vec<(Incarnation, Duration)>,
    /// When each host has run undisturbed. The last of a host's may have no end yet.
    presences: Vec<(usize, Range<Duration>)>,
    /// The two hosts, when it may have happened, and the error.
    stream_failures: Vec<([usize; 2], Range<Duration>, String)>,
    /// The most lasting streams that each host has had working to each other.
    streams_held: HashMap<[usize; 2], usize>,
    replies: u64,
    violations: Vec<String>,
}

impl Ledger {
    pub fn record(&mut self, reporter: Incarnation, event: Event) {
        match event {
            Event::Sending { id, to, service, bytes, at } => {
                self.entry(id).sending = Some(Sending { to, service, bytes, at });
            }
            Event::Acknowledged { id, at } => self.entry(id).result = SendResult::Acknowledged(at),
            Event::NotDelivered(id) => self.entry(id).result = SendResult::NotDelivered,
            Event::InDoubt(id) => self.entry(id).result = SendResult::InDoubt,
            Event::Received { id, channel } => {
                self.entry(id).receivers.push(reporter);
                let previous = channel.and_then(|channel| {
                    self.latest_in_order.insert((reporter, id.incarnation, channel), id.number)
                });
                if previous > Some(id.number) {
                    self.violations.push(format!("{id:?} reached {reporter:?} out of order"));
                }
            }
            Event::Altered { bytes } => {
                self.violations
                    .push(format!("{reporter:?} received {bytes} bytes that nobody sent"));
            }
            Event::Drained { service, at } => _ = self.drained.insert((reporter, service), at),
            Event::StreamsUsed { to, open } => {
                let most = self.streams_held.entry([reporter.host, to]).or_default();
                *most = open.max(*most);
            }
            Event::StreamsFailed { to, since, error } => {
                self.stream_failures.push(([reporter.host, to], since..now(), error));
            }
            Event::Replied { is_own: true } => self.replies += 1,
            Event::Replied { is_own: false } => {
                self.violations.push(format!("{reporter:?} got a reply that was not meant for it"));
            }
        }
    }

    /// A host is about to be killed or stopped.
    pub fn begin_absence(&mut self, host: usize) {
        for (_, span) in self.presences.iter_mut().filter(|(other, _)| *other == host) {
            span.end = span.end.min(now());
        }
    }

    pub fn end_absence(&mut self, host: usize) {
        self.presences.push((host, now()..Duration::MAX));
    }

    /// Records a worker's death, which is a violation unless the test killed it.
    pub fn end(&mut self, incarnation: Incarnation, status: ExitStatus) {
        self.deaths.push((incarnation, now()));
        if status.signal() != Some(Signal::SIGKILL as i32) {
            self.violations.push(format!("{incarnation:?} ended by itself, with {status}"));
        }
    }

    /// Checks every message and stream, once all workers are dead and their events recorded.
    pub fn check(&mut self, report: &mut Report) {
        report.violations.append(&mut self.violations);
        (report.replies, report.streams_held) = (self.replies, self.streams_held.values().sum());
        for (hosts, span, error) in &self.stream_failures {
            if hosts.iter().all(|host| self.was_present(*host, span)) {
                report.violations.push(format!(
                    "a stream between living {hosts:?} failed in {span:.1?}: {error}"
                ));
            }
        }
        for (id, entry) in &self.entries {
            if let Err(violation) = self.check_entry(entry, report) {
                report.violations.push(format!("{id:?} {violation}: {entry:?}"));
            }
        }
    }

    fn check_entry(&self, entry: &Entry, report: &mut Report) -> Result<(), &'static str> {
        let sending = entry.sending.ok_or("was never sent")?;
        match (entry.result, &entry.receivers[..]) {
            (_, [_, _, ..]) => return Err("was delivered twice"),
            (_, [receiver]) if receiver.host != sending.to => return Err("reached the wrong host"),
            (SendResult::NotDelivered, [_]) => return Err("was delivered, and reported as not"),
            (_, [_]) => {
                report.bytes_delivered += sending.bytes as u64;
                match sending.service {
                    Service::Messages => report.messages_delivered += 1,
                    Service::Streams => report.streams_delivered += 1,
                }
            }
            (SendResult::Acknowledged(at), []) if self.may_have_died_unread(sending, at) => {
                report.died_unread += 1;
            }
            (SendResult::Acknowledged(_), []) => {
                return Err("was acknowledged, and lost by a living peer");
            }
            (SendResult::NotDelivered | SendResult::InDoubt, []) => report.reported_failed += 1,
            (SendResult::Unknown, []) => {}
        }
        Ok(())
    }

    /// Whether the receiver died after the sending, and had not emptied its queue since the
    /// acknowledgement. No incarnation that started after the acknowledgement can have sent it.
    fn may_have_died_unread(&self, sending: Sending, acknowledged_at: Duration) -> bool {
        let deaths = self
            .deaths
            .iter()
            .filter(|(incarnation, at)| incarnation.host == sending.to && *at >= sending.at);
        for (incarnation, died_at) in deaths {
            if self
                .drained
                .get(&(*incarnation, sending.service))
                .is_none_or(|at| *at <= acknowledged_at)
            {
                return true;
            } else if *died_at >= acknowledged_at {
                break;
            }
        }
        false
    }

    /// Whether the host ran undisturbed throughout, and for long enough before.
    fn was_present(&self, host: usize, span: &Range<Duration>) -> bool {
        let covers =
            |it: &Range<Duration>| it.start + AFTERMATH <= span.start && span.end <= it.end;
        self.presences.iter().any(|(other, presence)| *other == host && covers(presence))
    }

    fn entry(&mut self, id: Id) -> &mut Entry {
        self.entries.entry(id).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: Id = Id { incarnation: 1, number: 5 };
    const RECEIVER: Incarnation = Incarnation { host: 1, number: 2 };

    /// The violations in a run in which `ID` is sent at time 1, and its receiver dies at the end.
    fn violations(events: impl IntoIterator<Item = Event>) -> String {
        let (mut ledger, mut report) = (Ledger::default(), Report::default());
        let (service, at) = (Service::Messages, Duration::from_nanos(1));
        ledger.record(RECEIVER, Event::Sending { id: ID, to: 1, service, bytes: 1, at });
        events.into_iter().for_each(|event| ledger.record(RECEIVER, event));
        ledger.end(RECEIVER, ExitStatus::from_raw(Signal::SIGKILL as i32));
        ledger.check(&mut report);
        report.violations.concat()
    }

    #[test]
    fn each_broken_promise_is_noticed() {
        let received = |number| Event::Received { id: Id { number, ..ID }, channel: Some(0) };
        let acknowledged = || Event::Acknowledged { id: ID, at: Duration::from_nanos(2) };
        let drained = Event::Drained { service: Service::Messages, at: Duration::from_nanos(3) };
        assert_eq!(violations([acknowledged(), received(5)]), "");
        assert_eq!(violations([acknowledged()]), "", "it may have died unread");
        assert!(violations([acknowledged(), drained]).contains("lost by a living peer"));
        assert!(violations([received(5), received(5)]).contains("twice"));
        assert!(violations([received(6), received(5)]).contains("out of order"));
        assert!(violations([Event::NotDelivered(ID), received(5)]).contains("reported as not"));
        assert!(violations([Event::Replied { is_own: false }]).contains("not meant for it"));
    }

    #[test]
    fn a_stream_may_fail_only_around_the_absence_of_one_of_its_ends() {
        let violations = |presence: Range<u64>| {
            let seconds =
                |span: Range<u64>| Duration::from_secs(span.start)..Duration::from_secs(span.end);
            let mut ledger = Ledger {
                presences: vec![(0, seconds(0..100)), (1, seconds(presence))],
                stream_failures: vec![([0, 1], seconds(50..52), "silent".into())],
                ..Ledger::default()
            };
            let mut report = Report::default();
            ledger.check(&mut report);
            report.violations.len()
        };
        assert_eq!([0..100, 0..51, 49..100].map(violations), [1, 0, 0]);
    }
}
