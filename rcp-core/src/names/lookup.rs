//! One look-up: its queries, their repeats, and the wait for a second host with the same name.

use std::mem;

use crate::query::{self, Origin, Question, Target, Topic};
use crate::{Addr, Batch, ClusterKey, Frame, Hint, Host, Multicast, Nanos, Port, Time};

const FIRST_PAUSE: Nanos = Nanos::from_millis(2);
const LONGEST_PAUSE: Nanos = Nanos::from_millis(100);
/// After the first answer the query is repeated this often, to find a second host with the name.
/// The pauses double, so one that is 14 ms slower is still heard.
const CONFIRMATIONS: u32 = 3;
/// The same where the answers so far are in doubt, which takes 126 ms.
const CONFIRMATIONS_IN_DOUBT: u32 = 6;

/// What to look up, and for whom.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The node's name.
    pub name: &'a str,
    /// The port that is wanted there.
    pub port: Port,
    /// The asking socket's port, to which answers come.
    pub from: Port,
    /// That socket's key. With one, only signed answers count.
    pub key: Option<&'a ClusterKey>,
    /// For how long to ask while nobody answers.
    pub timeout: Nanos,
    /// The address for [`Multicast::EVERYONE`] on each link where an interface's ports all have the
    /// same address, as on Ethernet. The best comes first.
    pub node_query_hosts: &'a [Host],
    /// The same where they can differ, as on UDP. These answers count only if the others fail.
    pub port_query_hosts: &'a [Host],
}

/// Why a name was not found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupError {
    /// No valid answer came in time. The hint says what was wrong with an answer that did.
    Unknown(Option<Hint>),
    /// Both these hosts answer to the name.
    Ambiguous([Host; 2]),
}

/// One question, where it is asked, and who has answered it.
#[derive(Debug)]
struct Query {
    question: Question,
    to: Host,
    /// Whether it is for the node though its ports can differ, so that a better answer may yet come.
    is_fallback: bool,
    /// The first two at most.
    hosts: Vec<(Host, Origin)>,
}

impl Query {
    fn new(topic: Topic, to: Host, is_fallback: bool) -> Self {
        Self { question: Question::new(topic), to, is_fallback, hosts: Vec::new() }
    }

    /// Of a process that answers on several interfaces, the address of its first is kept.
    fn add(&mut self, host: Host, origin: Origin) {
        let is_same = |(known, its): &&mut (Host, Origin)| {
            known.bytes == host.bytes
                || (its.is_same_as(origin) && its.interface != origin.interface)
        };
        match self.hosts.iter_mut().find(is_same) {
            Some(known) if origin.interface < known.1.interface => *known = (host, origin),
            Some(_) => {}
            None => self.hosts.push((host, origin)),
        }
        self.hosts.truncate(2);
    }

    /// How many have answered, where the processes of one host count once if the port will decide.
    fn answers(&self) -> usize {
        let is_one_host = self.is_fallback && self.conflict().is_none();
        self.hosts.len().min(if is_one_host { 1 } else { 2 })
    }

    /// The two that have answered, unless they are processes on two interfaces of one host.
    fn conflict(&self) -> Option<[Host; 2]> {
        let [(one, its), (other, others)] = self.hosts[..] else { return None };
        (!its.is_same_as(others)).then(|| [one.min(other), one.max(other)])
    }
}

#[derive(Debug)]
pub(super) struct Lookup {
    from: Port,
    key: Option<ClusterKey>,
    timeout: Nanos,
    /// Those for the node and for its port.
    topics: [Topic; 2],
    /// The answer to an earlier one wins.
    queries: Vec<Query>,
    hint: Option<Hint>,
    /// Whether two hosts have answered once already.
    is_second_try: bool,
    confirmations: u32,
    pause: Nanos,
    due: Time,
    give_up_at: Time,
}

impl Lookup {
    pub fn new(now: Time, request: &Request<'_>) -> Self {
        let (node, port) = (Topic::node(request.name), Topic::port(request.name, request.port));
        let kinds = [
            (node, request.node_query_hosts, false),
            (port, request.port_query_hosts, false),
            (node, request.port_query_hosts, true),
        ];
        let queries = kinds.into_iter().flat_map(|(topic, hosts, is_fallback)| {
            hosts.iter().map(move |&to| Query::new(topic, to, is_fallback))
        });
        Self {
            from: request.from,
            key: request.key.cloned(),
            timeout: request.timeout,
            topics: [node, port],
            queries: queries.collect(),
            hint: None,
            is_second_try: false,
            confirmations: 0,
            pause: FIRST_PAUSE,
            due: now,
            give_up_at: now + request.timeout,
        }
    }

    /// Under which its result may be cached: that for the node, and that for the port.
    pub fn topics(&self) -> [Topic; 2] {
        self.topics
    }

    /// The topic that its result holds for.
    pub fn answered_topic(&self) -> Topic {
        self.best().filter(|it| !it.is_fallback).map_or(self.topics[1], |it| it.question.topic)
    }

    pub fn key(&self) -> Option<&ClusterKey> {
        self.key.as_ref()
    }

    pub fn deadline(&self) -> Time {
        self.due
    }

    /// Returns whether `question`, which the frame claims to answer, is one of this look-up's.
    pub fn on_answer(&mut self, host: Host, question: Question, frame: &Frame<'_>) -> bool {
        let before = most_hosts(&self.queries);
        let Some(query) = self.queries.iter_mut().find(|query| query.question == question) else {
            return false;
        };
        match query::verify(frame, host, self.key.as_ref()) {
            Ok(origin) => query.add(host, origin),
            Err(hint) => self.hint = Some(hint),
        }
        if query.answers() > before {
            self.due = Time(0);
        }
        if query.hosts.iter().any(|(_, origin)| origin.is_multihomed()) {
            self.ask_for_port();
        }
        true
    }

    /// At its deadline, asks again or gives the result.
    pub fn poll(&mut self, now: Time, batches: &mut [Batch]) -> Option<Result<Host, LookupError>> {
        if now < self.due {
            return None;
        }
        match most_hosts(&self.queries) {
            0 if now < self.give_up_at => {}
            1 if self.confirmations < self.confirmations_needed() => {
                self.pause = FIRST_PAUSE * (1 << self.confirmations);
                self.confirmations += 1;
            }
            // A node whose address has just changed looks like two, but not to a new question.
            2 if !self.is_second_try => self.start_second_try(now),
            _ => return Some(self.result()),
        }
        let port = Multicast::EVERYONE.port;
        for &Query { question, to: host, .. } in &self.queries {
            // A query that does not fit is as good as lost, and is repeated.
            let frame = question.query(self.from, Target::Shared(port));
            batches[host.link.index()].push(self.from, Addr { host, port }, &frame);
        }
        self.due = now + self.pause;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        None
    }

    /// The port may belong to a process on another of the host's interfaces.
    fn ask_for_port(&mut self) {
        let ([node, port], mut for_port) = (self.topics, Vec::new());
        for query in &mut self.queries {
            if query.question.topic == node && !mem::replace(&mut query.is_fallback, true) {
                for_port.push(Query::new(port, query.to, false));
            }
        }
        self.queries.splice(..0, for_port);
    }

    /// The query whose answer would win now.
    fn best(&self) -> Option<&Query> {
        self.queries.iter().find(|query| !query.hosts.is_empty())
    }

    fn confirmations_needed(&self) -> u32 {
        // The port's own process may be slower than another that has answered for the node.
        let awaits_port = self.best().is_none_or(|query| query.is_fallback);
        if awaits_port || self.is_second_try { CONFIRMATIONS_IN_DOUBT } else { CONFIRMATIONS }
    }

    fn start_second_try(&mut self, now: Time) {
        for query in &mut self.queries {
            query.question = Question::new(query.question.topic);
            query.hosts.clear();
        }
        (self.is_second_try, self.hint, self.confirmations) = (true, None, 0);
        (self.pause, self.give_up_at) = (FIRST_PAUSE, now + self.timeout);
    }

    fn result(&self) -> Result<Host, LookupError> {
        if let Some(hosts) = self.queries.iter().find_map(Query::conflict) {
            return Err(LookupError::Ambiguous(hosts));
        }
        self.best().map(|query| query.hosts[0].0).ok_or(LookupError::Unknown(self.hint))
    }
}

/// The most hosts that have answered any one of these.
fn most_hosts(queries: &[Query]) -> usize {
    queries.iter().map(Query::answers).max().unwrap_or(0)
}
