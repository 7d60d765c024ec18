//! Answering to this node's name, and asking the link for those of others.

use std::io;

use foldhash::HashMap;
use rcp_core::echo::Responder;
use rcp_core::query::{self, Question, Target, Topic};
use rcp_core::{Addr, ClusterKey, Frame, Hint, Host, LinkProfile, Multicast, Nanos, Port};

use super::links::Links;
use super::{Call, Patience, Slot};
use crate::link::NETWORK;
use crate::node_name::spellings;
use crate::{Error, clock};

const FIRST_PAUSE: Nanos = Nanos::from_millis(2);
const LONGEST_PAUSE: Nanos = Nanos::from_millis(100);
/// After the first answer the question is put again this often, to flush out a second claimant.
/// The pauses double, so one that is 14 ms slower is still heard.
const CONFIRMATIONS: u32 = 3;
const MAX_WAITING_ANSWERS: usize = 256;
const MAX_KNOWN_NAMES: usize = 1 << 16;

/// Who a socket says it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    /// The name, and its short form.
    topics: [Topic; 2],
    key: Option<ClusterKey>,
}

impl Identity {
    pub fn new(name: &str, key: Option<ClusterKey>) -> Self {
        Self { topics: spellings(name).map(Topic::node), key }
    }

    pub(super) fn has(&self, name: Topic) -> bool {
        self.topics.contains(&name)
    }

    pub(super) fn responder(&self, port: Port) -> Responder {
        Responder { name: self.topics[0], port, key: self.key.clone() }
    }
}

#[derive(Debug, Default)]
pub(super) struct Names {
    /// Each identity answers once, however many ports have it.
    identities: Vec<(Identity, usize)>,
    answers: Vec<(Addr, Question, Option<ClusterKey>)>,
    /// Earlier answers, each good for sockets with the key that it was checked against.
    known: HashMap<Topic, (Host, Option<ClusterKey>)>,
}

impl Names {
    pub fn add(&mut self, identity: &Identity) {
        match self.identities.iter_mut().find(|(known, _)| known == identity) {
            Some((_, ports)) => *ports += 1,
            None => self.identities.push((identity.clone(), 1)),
        }
    }

    pub fn remove(&mut self, identity: &Identity) {
        self.identities.retain_mut(|(known, ports)| {
            *ports -= usize::from(known == identity);
            *ports > 0
        });
    }

    pub fn includes(&self, name: Topic) -> bool {
        self.identities.iter().any(|(identity, _)| identity.has(name))
    }

    pub fn on_query(&mut self, host: Host, frame: &Frame<'_>) {
        let Some(question) = Question::asked_by(frame).filter(|_| host.link == NETWORK) else {
            return;
        };
        for (identity, _) in &self.identities {
            if identity.has(question.topic) && self.answers.len() < MAX_WAITING_ANSWERS {
                self.answers.push((
                    Addr { host, port: frame.source() },
                    question,
                    identity.key.clone(),
                ));
            }
        }
    }

    pub fn owes_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// An answer that does not fit is dropped, and the question will be put again.
    #[inline]
    pub fn send_answers(&mut self, links: &mut Links) {
        while let Some((to, question, key)) = self.answers.pop() {
            // The answer is signed with the address that it comes from, so that it cannot be relayed.
            let (from, (link, batch)) = (Multicast::EVERYONE.port, links.network());
            let Some(source) = link.source_towards(to.host) else { continue };
            let link = LinkProfile { own_hosts: vec![source], ..batch.profile().clone() };
            batch.push(
                from,
                to,
                &question.answer(from, Target::Owned(to.port), &link, key.as_ref()),
            );
        }
    }
}

/// A question that is out, and what has come back.
#[derive(Debug)]
pub(super) struct Inquiry {
    question: Question,
    claimants: Vec<Host>,
    hint: Option<Hint>,
}

impl Slot {
    /// Returns whether the frame was the answer to an inquiry.
    #[inline]
    pub(super) fn take_answer(&mut self, host: Host, frame: &Frame<'_>) -> bool {
        let is_answered =
            |inquiry: &&mut Inquiry| Question::answered_by(frame) == Some(inquiry.question);
        let Some(inquiry) = self.inquiries.iter_mut().find(is_answered) else { return false };
        match query::verify(frame, host, self.identity.key.as_ref()) {
            Ok(()) if inquiry.claimants.len() < 2 && !inquiry.claimants.contains(&host) => {
                inquiry.claimants.push(host)
            }
            Ok(()) => {}
            Err(hint) => inquiry.hint = Some(hint),
        }
        true
    }

    fn claimants(&self, question: Question) -> usize {
        self.inquiries
            .iter()
            .find(|inquiry| inquiry.question == question)
            .map_or(0, |inquiry| inquiry.claimants.len())
    }
}

impl Call<'_> {
    /// Finds the one node on the link that answers to `name`, asking for up to `timeout`.
    pub fn ask_for(&mut self, name: &str, timeout: Nanos) -> io::Result<Host> {
        let (topic, key) = (Topic::node(name), self.slot().identity.key.clone());
        if let Some((host, _)) = self
            .state
            .board
            .names
            .known
            .get(&topic)
            .filter(|(_, checked_with)| *checked_with == key)
        {
            return Ok(*host);
        }
        let question = Question { topic, nonce: rcp_core::unguessable().to_be_bytes() };
        self.slot().inquiries.push(Inquiry { question, claimants: Vec::new(), hint: None });
        let asked = self.keep_asking(question, timeout);
        let inquiries = &mut self.slot().inquiries;
        let inquiry = inquiries.extract_if(.., |inquiry| inquiry.question == question).next();
        let (claimants, hint) =
            inquiry.map_or((Vec::new(), None), |inquiry| (inquiry.claimants, inquiry.hint));
        asked?;
        let driver = self.driver;
        let show = |host| driver.site().show(Addr { host, port: Port(0) }).node.to_string();
        match claimants[..] {
            [] => Err(Error::UnknownName {
                name: name.into(),
                link: self.state.links.description().into(),
                hint,
            }
            .into()),
            [host] => {
                let known = &mut self.state.board.names.known;
                if known.len() >= MAX_KNOWN_NAMES {
                    known.clear();
                }
                known.insert(topic, (host, key));
                Ok(host)
            }
            [first, second, ..] => Err(Error::AmbiguousName {
                name: name.into(),
                first: show(first),
                second: show(second),
            }
            .into()),
        }
    }

    /// A host has stopped answering, and its names may have moved.
    pub fn forget_names_of(&mut self, host: Host) {
        self.state.board.names.known.retain(|_, (known, _)| *known != host);
    }

    fn keep_asking(&mut self, question: Question, timeout: Nanos) -> io::Result<()> {
        let (from, give_up_at) = (self.slot().port, clock::now() + timeout);
        let query = question.query(from, Target::Shared(Multicast::EVERYONE.port));
        let (mut pause, mut confirmations) = (FIRST_PAUSE, 0);
        loop {
            let claimants = self.slot().claimants(question);
            match claimants {
                0 if clock::now() < give_up_at => {}
                1 if confirmations < CONFIRMATIONS => {
                    (pause, confirmations) = (FIRST_PAUSE * (1 << confirmations), confirmations + 1)
                }
                _ => return Ok(()),
            }
            let (link, batch) = self.state.links.network();
            let host = link.multicast_host(Multicast::EVERYONE);
            batch.push(from, Addr { host, port: Multicast::EVERYONE.port }, &query);
            self.wait_for(Patience::Block(Some(pause)), None, move |slot| {
                slot.claimants(question) > claimants
            })?;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}
