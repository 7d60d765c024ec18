//! Making a sender known: by periodic announcements, and by answering queries.

use crate::group::backoff::Backoff;
use crate::group::name::GroupName;
use crate::query::{Question, Target};
use crate::{Addr, Endpoint, Host, Nanos, Time};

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

    /// An announcement has the form of an answer to a query, with a nonce of zero.
    pub fn on_timeout(&mut self, now: Time, endpoint: &mut Endpoint) {
        if self.timer.fire(now, MAX_INTERVAL).is_none() {
            return;
        }
        let question = Question { topic: self.name.topic(), nonce: [0; 8] };
        let port = self.name.members.port;
        for &host in &self.audience {
            answer(question, Addr { host, port }, Target::Shared(port), endpoint);
        }
    }

    pub fn on_question(&self, question: Question, from: Addr, endpoint: &mut Endpoint) {
        if question.topic == self.name.topic() {
            answer(question, from, Target::Owned(from.port), endpoint);
        }
    }
}

fn answer(question: Question, to: Addr, target: Target, endpoint: &mut Endpoint) {
    let link = &endpoint.links()[to.host.link.index()];
    let frame = question.answer(endpoint.port(), target, link, endpoint.settings().key.as_ref());
    endpoint.send_stateless(to, frame);
}
