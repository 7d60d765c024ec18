//! Asking the link for the names of other nodes.

use std::io;

use foldhash::HashMap;
use rcp_core::query::{self, Question, Target, Topic};
use rcp_core::{Addr, ClusterKey, Frame, Hint, Host, Multicast, Nanos, Port};

use super::names::port_topic;
use super::{Call, Patience, Slot};
use crate::{Error, clock};

const FIRST_PAUSE: Nanos = Nanos::from_millis(2);
const LONGEST_PAUSE: Nanos = Nanos::from_millis(100);
/// After the first answer the question is put again this often, to flush out a second claimant.
/// The pauses double, so one that is 14 ms slower is still heard.
const CONFIRMATIONS: u32 = 3;
/// The same where the answers so far are in doubt, which takes 126 ms.
const CONFIRMATIONS_IN_DOUBT: u32 = 6;
const MAX_KNOWN_NAMES: usize = 1 << 16;

/// Earlier answers, each good for sockets with the key that it was checked against.
pub(super) type KnownNames = HashMap<Topic, (Host, Option<ClusterKey>)>;

/// A question that is out, and what has come back.
#[derive(Debug)]
pub(super) struct Inquiry {
    question: Question,
    claimants: Vec<Host>,
    hint: Option<Hint>,
}

impl Inquiry {
    fn is_disputed(&self) -> bool {
        self.claimants.len() > 1
    }
}

/// One way to ask for a name.
#[derive(Clone, Copy, Debug)]
struct Way {
    topic: Topic,
    multicast_host: Host,
}

impl Slot {
    /// Returns whether the frame was the answer to an inquiry.
    #[inline]
    pub(super) fn take_answer(&mut self, host: Host, frame: &Frame<'_>) -> bool {
        let is_answered =
            |inquiry: &&mut Inquiry| Question::answered_by(frame) == Some(inquiry.question);
        let Some(inquiry) = self.inquiries.iter_mut().find(is_answered) else { return false };
        match query::verify(frame, host, self.identity.key.as_ref()) {
            Ok(()) if !inquiry.is_disputed() && !inquiry.claimants.contains(&host) => {
                inquiry.claimants.push(host)
            }
            Ok(()) => {}
            Err(hint) => inquiry.hint = Some(hint),
        }
        true
    }

    /// The most claimants that one of these questions has found.
    fn claimants(&self, questions: &[Question]) -> usize {
        let asked = self.inquiries.iter().filter(|it| questions.contains(&it.question));
        asked.map(|inquiry| inquiry.claimants.len()).max().unwrap_or(0)
    }
}

impl Call<'_> {
    /// Finds where the one node that answers to `name` has `port`, asking for up to `timeout`.
    pub fn ask_for(&mut self, name: &str, port: Port, timeout: Nanos) -> io::Result<Host> {
        let (ways, key) = (self.ways_to_ask(name, port), self.slot().identity.key.clone());
        let topic = ways[0].topic;
        if let Some((host, checked_with)) = self.state.board.known_names.get(&topic)
            && *checked_with == key
        {
            return Ok(*host);
        }
        let mut inquiries = self.inquire(&ways, timeout, CONFIRMATIONS)?;
        // A node whose address has just changed looks like two, but not to a new question.
        if inquiries.iter().any(Inquiry::is_disputed) {
            inquiries = self.inquire(&ways, timeout, CONFIRMATIONS_IN_DOUBT)?;
        }
        let driver = self.driver;
        let show = |host| driver.site().show(Addr { host, port }).node.to_string();
        if let Some(Inquiry { claimants, .. }) = inquiries.iter().find(|it| it.is_disputed()) {
            let (first, second) = (show(claimants[0]), show(claimants[1]));
            return Err(Error::AmbiguousName { name: name.into(), first, second }.into());
        }
        let Some(&host) = inquiries.iter().find_map(|inquiry| inquiry.claimants.first()) else {
            let link = self.state.links.description().into();
            let hint = inquiries.iter().find_map(|inquiry| inquiry.hint);
            return Err(Error::UnknownName { name: name.into(), link, hint }.into());
        };
        let known = &mut self.state.board.known_names;
        if known.len() >= MAX_KNOWN_NAMES {
            known.clear();
        }
        known.insert(topic, (host, key));
        Ok(host)
    }

    /// A host has stopped answering, and its names may have moved.
    pub fn forget_names_of(&mut self, host: Host) {
        self.state.board.known_names.retain(|_, (known, _)| *known != host);
    }

    /// For the port, where ports have topics, and last for the node. An earlier way's answer wins.
    fn ways_to_ask(&mut self, name: &str, port: Port) -> Vec<Way> {
        let (link, _) = self.state.links.network();
        let everyone = link.multicast_host(Multicast::EVERYONE);
        let hosts = [Some(everyone), link.other_multicast_host(Multicast::EVERYONE)];
        let topic = port_topic(name, port, self.driver.site());
        let for_port = hosts.into_iter().filter_map(|host| topic.zip(host));
        let ways = for_port.chain([(Topic::node(name), everyone)]);
        ways.map(|(topic, multicast_host)| Way { topic, multicast_host }).collect()
    }

    /// Puts a new question in each way, and returns what came of them.
    fn inquire(
        &mut self,
        ways: &[Way],
        timeout: Nanos,
        confirmations: u32,
    ) -> io::Result<Vec<Inquiry>> {
        let question =
            |way: &Way| Question { topic: way.topic, nonce: rcp_core::unguessable().to_be_bytes() };
        let questions: Vec<_> = ways.iter().map(question).collect();
        let inquiry = |&question| Inquiry { question, claimants: Vec::new(), hint: None };
        self.slot().inquiries.extend(questions.iter().map(inquiry));
        let asked = self.keep_asking(ways, &questions, timeout, confirmations);
        let ours = self.slot().inquiries.extract_if(.., |it| questions.contains(&it.question));
        let inquiries = ours.collect();
        asked.map(|()| inquiries)
    }

    fn keep_asking(
        &mut self,
        ways: &[Way],
        questions: &[Question],
        timeout: Nanos,
        confirmations: u32,
    ) -> io::Result<()> {
        let (from, give_up_at) = (self.slot().port, clock::now() + timeout);
        let (port, for_port) = (Multicast::EVERYONE.port, &questions[..questions.len() - 1]);
        let (mut pause, mut confirmed) = (FIRST_PAUSE, 0);
        loop {
            let claimants = self.slot().claimants(questions);
            // The port's own process may be slower than another that has answered for the node.
            let awaits_port = !for_port.is_empty() && self.slot().claimants(for_port) == 0;
            let needed = if awaits_port { CONFIRMATIONS_IN_DOUBT } else { confirmations };
            match claimants {
                0 if clock::now() < give_up_at => {}
                1 if confirmed < needed => {
                    (pause, confirmed) = (FIRST_PAUSE * (1 << confirmed), confirmed + 1)
                }
                _ => return Ok(()),
            }
            let (_, batch) = self.state.links.network();
            for (way, question) in ways.iter().zip(questions) {
                let to = Addr { host: way.multicast_host, port };
                batch.push(from, to, &question.query(from, Target::Shared(port)));
            }
            let questions = questions.to_vec();
            self.wait_for(Patience::Block(Some(pause)), None, move |slot| {
                slot.claimants(&questions) > claimants
            })?;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}
