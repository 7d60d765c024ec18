//! What every worker has told, and whether it adds up.

use std::collections::HashMap;
use std::time::Duration;

use super::Report;
use super::worker::{Event, Id, Life, Service, now};

#[derive(Debug, Default)]
struct Entry {
    sending: Option<Sending>,
    fate: Fate,
    receivers: Vec<Life>,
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
enum Fate {
    /// Nothing, before it died.
    #[default]
    Untold,
    Acknowledged(Duration),
    NotDelivered,
    InDoubt,
}

#[derive(Debug, Default)]
pub struct Ledger {
    entries: HashMap<Id, Entry>,
    /// By receiver, sending life and channel.
    latest_in_order: HashMap<(Life, u32, u8), u32>,
    drained: HashMap<(Life, Service), Duration>,
    deaths: Vec<(Life, Duration)>,
    violations: Vec<String>,
}

impl Ledger {
    pub fn record(&mut self, teller: Life, event: Event) {
        match event {
            Event::Sending { id, to, service, bytes, at } => {
                self.entry(id).sending = Some(Sending { to, service, bytes, at });
            }
            Event::Acknowledged { id, at } => self.entry(id).fate = Fate::Acknowledged(at),
            Event::NotDelivered(id) => self.entry(id).fate = Fate::NotDelivered,
            Event::InDoubt(id) => self.entry(id).fate = Fate::InDoubt,
            Event::Received { id, channel } => {
                self.entry(id).receivers.push(teller);
                let previous = channel.and_then(|channel| {
                    self.latest_in_order.insert((teller, id.life, channel), id.number)
                });
                if previous > Some(id.number) {
                    self.violations.push(format!("{id:?} reached {teller:?} out of order"));
                }
            }
            Event::Altered { bytes } => {
                self.violations.push(format!("{teller:?} received {bytes} bytes that nobody sent"));
            }
            Event::Drained { service, at } => _ = self.drained.insert((teller, service), at),
        }
    }

    /// A worker is dead: by our hand, or else by a fault of its own.
    pub fn end(&mut self, life: Life, was_killed: bool) {
        self.deaths.push((life, now()));
        if !was_killed {
            self.violations.push(format!("{life:?} ended by itself"));
        }
    }

    /// Adds up, once every worker is dead and all that it told is recorded.
    pub fn judge(&mut self, report: &mut Report) {
        report.violations.append(&mut self.violations);
        for (id, entry) in &self.entries {
            if let Err(violation) = self.judge_entry(entry, report) {
                report.violations.push(format!("{id:?} {violation}: {entry:?}"));
            }
        }
    }

    fn judge_entry(&self, entry: &Entry, report: &mut Report) -> Result<(), &'static str> {
        let sending = entry.sending.ok_or("was never sent")?;
        match (entry.fate, &entry.receivers[..]) {
            (_, [_, _, ..]) => return Err("was delivered twice"),
            (_, [receiver]) if receiver.host != sending.to => return Err("reached the wrong host"),
            (Fate::NotDelivered, [_]) => return Err("was delivered, and reported as not"),
            (_, [_]) => {
                report.bytes_delivered += sending.bytes as u64;
                match sending.service {
                    Service::Messages => report.messages_delivered += 1,
                    Service::Streams => report.streams_delivered += 1,
                }
            }
            (Fate::Acknowledged(at), []) if self.may_have_died_unread(sending, at) => {
                report.died_unread += 1;
            }
            (Fate::Acknowledged(_), []) => {
                return Err("was acknowledged, and lost by a living peer");
            }
            (Fate::NotDelivered | Fate::InDoubt, []) => report.reported_failed += 1,
            (Fate::Untold, []) => {}
        }
        Ok(())
    }

    /// Whether the receiver died after the sending, and had not emptied its queue since the
    /// acknowledgement. Only the lives up to the one at the acknowledgement can have given that.
    fn may_have_died_unread(&self, sending: Sending, acknowledged_at: Duration) -> bool {
        let deaths =
            self.deaths.iter().filter(|(life, at)| life.host == sending.to && *at >= sending.at);
        for (life, died_at) in deaths {
            if self.drained.get(&(*life, sending.service)).is_none_or(|at| *at <= acknowledged_at) {
                return true;
            } else if *died_at >= acknowledged_at {
                break;
            }
        }
        false
    }

    fn entry(&mut self, id: Id) -> &mut Entry {
        self.entries.entry(id).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: Id = Id { life: 1, number: 5 };
    const RECEIVER: Life = Life { host: 1, number: 2 };

    /// The violations in a run in which `ID` is sent at time 1, and its receiver dies at the end.
    fn violations(events: impl IntoIterator<Item = Event>) -> String {
        let (mut ledger, mut report) = (Ledger::default(), Report::default());
        let (service, at) = (Service::Messages, Duration::from_nanos(1));
        ledger.record(RECEIVER, Event::Sending { id: ID, to: 1, service, bytes: 1, at });
        events.into_iter().for_each(|event| ledger.record(RECEIVER, event));
        ledger.end(RECEIVER, true);
        ledger.judge(&mut report);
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
    }
}
