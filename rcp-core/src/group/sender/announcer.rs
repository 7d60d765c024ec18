//! Making a sender known: by periodic announcements, and by answering queries.

use crate::group::backoff::Backoff;
use crate::group::name::GroupName;
use crate::group::sessions::Sessions;
use crate::query::{Origin, Question, Target};
use crate::{Addr, Host, Nanos, Time};

const FIRST_INTERVAL: Nanos = Nanos::from_millis(2);
const MAX_INTERVAL: Nanos = Nanos::from_secs(1);

#[derive(Debug)]
pub(super) struct Announcer {
    name: GroupName,
    /// The members' set on each link, and invited hosts.
    audience: Vec<Host>,
    timer: Backoff,
}

impl Announcer {
    pub fn new(name: GroupName, audience: Vec<Host>) -> Self {
        Self { name, audience, timer: Backoff::new(Time(0), FIRST_INTERVAL) }
    }

    pub fn invite(&mut self, host: Host) {
        if !self.audience.contains(&host) {
            self.audience.push(host);
            self.timer = Backoff::new(Time(0), FIRST_INTERVAL);
        }
    }

    pub fn stop(&mut self) {
        self.timer = Backoff::STOPPED;
    }

    pub fn deadline(&self) -> Time {
        self.timer.deadline()
    }

    pub fn on_timeout(&mut self, now: Time, sessions: &mut Sessions) {
        if self.timer.fire(now, MAX_INTERVAL).is_none() {
            return;
        }
        self.audience.iter().for_each(|host| self.announce(*host, sessions));
    }

    /// An announcement has the form of an answer to a query, with a nonce of zero.
    pub fn announce(&self, host: Host, sessions: &mut Sessions) {
        let question = Question { topic: self.name.topic(), nonce: [0; 8] };
        let port = self.name.members.port;
        answer(question, Addr { host, port }, Target::Shared(port), sessions);
    }

    pub fn on_question(&self, question: Question, from: Addr, sessions: &mut Sessions) {
        if question.topic == self.name.topic() {
            answer(question, from, Target::Owned(from.port), sessions);
        }
    }
}

fn answer(question: Question, to: Addr, target: Target, sessions: &mut Sessions) {
    let link = &sessions.endpoint().links()[to.host.link.index()];
    let origin = Origin {
        id: sessions.endpoint().instance().to_be_bytes(),
        interface: link.interface as u8,
        ..Origin::default()
    };
    let frame = question.answer(
        sessions.endpoint().port(),
        target,
        (link.source_address(), origin),
        sessions.endpoint().settings().key.as_ref(),
    );
    sessions.endpoint_mut().send_stateless(to, frame);
}
