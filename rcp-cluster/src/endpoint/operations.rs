//! The operations that wait for a peer, and those that have completed.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;

use super::types::{Completion, Envelope, PeerId};
use super::wire::OpId;
use crate::memory::{Loan, Target};
use crate::{Error, Result};

pub(super) struct Operation<C> {
    pub peer: PeerId,
    /// Without one it completes in silence.
    pub context: Option<C>,
    /// The payload of a send that has yet to be cleared.
    pub offered: Option<Bytes>,
    pub loan: Option<Loan>,
    /// Where the answer goes.
    pub target: Target,
    pub envelope: Option<Envelope>,
}

impl<C> Operation<C> {
    pub fn new(peer: PeerId, context: Option<C>) -> Self {
        Self { peer, context, offered: None, loan: None, target: Target::none(), envelope: None }
    }
}

pub(super) struct Operations<C> {
    pending: HashMap<OpId, Operation<C>>,
    next_id: u64,
    /// These have ended, but the socket still has their memory.
    settling: Vec<(Loan, Completion<C>)>,
    completed: VecDeque<Completion<C>>,
}

impl<C> Operations<C> {
    pub fn new() -> Self {
        Self {
            pending: HashMap::default(),
            next_id: 0,
            settling: Vec::new(),
            completed: VecDeque::new(),
        }
    }

    pub fn start(&mut self, operation: Operation<C>) -> OpId {
        self.next_id += 1;
        self.pending.insert(OpId(self.next_id), operation);
        OpId(self.next_id)
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// The operation, if it is pending and is this peer's business.
    pub fn get(&mut self, id: OpId, peer: PeerId) -> Option<&mut Operation<C>> {
        self.pending.get_mut(&id).filter(|it| it.peer == peer)
    }

    pub fn finish(&mut self, id: OpId, peer: PeerId, result: Result<()>) {
        if self.get(id, peer).is_some()
            && let Some(operation) = self.pending.remove(&id)
        {
            self.end(operation, result);
        }
    }

    /// Returns whether there was any that `is_meant`.
    pub fn fail(&mut self, mut is_meant: impl FnMut(&Operation<C>) -> bool, error: &Error) -> bool {
        let failed = Vec::from_iter(self.pending.extract_if(|_, it| is_meant(it)));
        let has_any = !failed.is_empty();
        failed.into_iter().for_each(|(_, operation)| self.end(operation, Err(error.clone())));
        has_any
    }

    /// Completes one that has not had to wait, or has stopped waiting.
    #[inline]
    pub fn end(&mut self, operation: Operation<C>, result: Result<()>) {
        let Operation { context, offered, loan, target, envelope, .. } = operation;
        drop(offered);
        let Some(context) = context else { return };
        let result = result.and_then(|()| match (envelope, target.len()) {
            (Some(Envelope { len, .. }), room) if len > room => Err(Error::Truncated { len, room }),
            _ => Ok(()),
        });
        let completion = Completion { context, envelope, result };
        match loan {
            Some(loan) => self.settling.push((loan, completion)),
            None => self.completed.push_back(completion),
        }
        self.settle();
    }

    #[inline]
    pub fn complete(&mut self, context: C, result: Result<()>) {
        self.completed.push_back(Completion { context, envelope: None, result });
    }

    /// Completes those whose memory has come back.
    #[inline]
    pub fn settle(&mut self) {
        if self.is_settling() {
            let returned = self.settling.extract_if(.., |(loan, _)| loan.is_returned());
            self.completed.extend(returned.map(|(_, completion)| completion));
        }
    }

    pub fn is_settling(&self) -> bool {
        !self.settling.is_empty()
    }

    pub fn completed(&self) -> usize {
        self.completed.len()
    }

    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion<C>> {
        self.completed.pop_front()
    }
}
