//! What stands behind a libfabric endpoint: one of `rcp-cluster`, and what it is bound to.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rcp_cluster::Error;
use rcp_cluster::endpoint::{
    Completion, Endpoint, Engine, Envelope, Notice, Pattern, PeerId, Space, Target, Unexpected,
};

use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::buffers::Bounce;
use crate::completion::{Counter, Entry, Producer, Queue};
use crate::object::{Errno, Result};

pub struct Port {
    /// Its lock is taken before that of `state`.
    pub endpoint: Endpoint<Operation>,
    pub state: Mutex<State>,
}

/// What an operation's completion needs.
#[derive(Default)]
pub struct Operation {
    pub context: usize,
    /// Its kind and direction, as its entry gives them.
    pub flags: u64,
    pub report: Report,
    pub buffer: usize,
    pub len: usize,
    pub bounce: Option<Box<Bounce>>,
    /// Shared by all that use one multi-receive buffer. The last to complete gives it back.
    pub lease: Option<Arc<()>>,
}

/// Which ends of an operation get an entry.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Report {
    #[default]
    Errors,
    All,
    /// It discards its message, so nothing is truncated.
    Discard,
}

/// The flags of a call.
#[derive(Clone, Copy)]
pub enum Flags {
    Given(u64),
    /// The endpoint's, and these.
    Usual(u64),
    /// These, in a call whose success has no entry.
    Injected(u64),
}

/// One direction of an endpoint.
#[derive(Default)]
pub struct Side {
    pub queue: Option<Arc<Queue>>,
    pub is_selective: bool,
    /// The flags of the calls that take none.
    pub flags: u64,
}

impl Side {
    #[inline]
    pub fn resolve(&self, flags: Flags) -> (u64, Report) {
        let flags = match flags {
            Flags::Given(flags) => flags,
            Flags::Usual(more) => self.flags | more,
            Flags::Injected(more) => return (FI_INJECT | more, Report::Errors),
        };
        let is_wanted = !self.is_selective || flags & FI_COMPLETION != 0;
        (flags, if is_wanted { Report::All } else { Report::Errors })
    }
}

/// A buffer that takes one message after another. `operation` has what is left of it.
pub struct MultiReceive {
    pub pattern: Pattern,
    pub operation: Operation,
}

#[derive(Default)]
pub struct State {
    pub transmit: Side,
    pub receive: Side,
    /// Each with the flags of what it counts.
    pub counters: Vec<(u64, Arc<Counter>)>,
    pub is_directed: bool,
    pub vector: Option<Arc<AddressVector>>,
    pub peers: Vec<Option<PeerId>>,
    pub multi_receives: VecDeque<MultiReceive>,
    pub min_multi_receive: usize,
    /// By the context of the probe.
    pub claimed: HashMap<usize, Unexpected>,
}

impl State {
    #[inline]
    pub fn peer(&mut self, engine: &mut Engine<Operation>, address: u64) -> Result<PeerId> {
        if let Some(&Some(peer)) = self.peers.get(address as usize) {
            return Ok(peer);
        }
        let peer = engine.insert(&self.vector.as_ref().ok_or(Errno(FI_ENOAV))?.name(address)?)?;
        self.peers.resize(self.peers.len().max(address as usize + 1), None);
        self.peers[address as usize] = Some(peer);
        Ok(peer)
    }

    #[inline]
    pub fn count(&self, flags: u64, has_succeeded: bool) {
        self.counters
            .iter()
            .filter(|(counted, _)| counted & flags != 0)
            .for_each(|(_, it)| it.count(has_succeeded));
    }

    /// Queues an entry. One with no flags is a probe's that has found nothing.
    #[inline]
    pub fn enter(&self, fields: fi_cq_tagged_entry, error: Option<Error>) {
        let side = if fields.flags & (FI_SEND | FI_READ | FI_WRITE) != 0 {
            &self.transmit
        } else {
            &self.receive
        };
        side.queue.as_ref().inspect(|it| {
            it.entries.lock().push_back(Entry { fields, error: error.map(Box::new) })
        });
    }

    #[inline]
    pub fn complete(
        &self,
        Completion { context: operation, envelope, result }: Completion<Operation>,
    ) {
        let Operation { context, mut flags, report, buffer, len, bounce, lease } = operation;
        let error = result
            .err()
            .filter(|it| report != Report::Discard || !matches!(it, Error::Truncated { .. }));
        let len = envelope.map_or(len, |it| it.len.min(len));
        if matches!(error, None | Some(Error::Truncated { .. })) {
            // SAFETY: the caller has lent its buffers until now.
            bounce.inspect(|it| unsafe { it.scatter(len) });
        }
        self.count(flags, error.is_none());
        let is_released = lease.and_then(Arc::into_inner).is_some();
        flags |= if is_released { FI_MULTI_RECV } else { 0 };
        if report != Report::Errors || error.is_some() || is_released {
            self.enter(fields(context, flags, (buffer, len), envelope), error);
        }
    }

    /// Returns whether any operation had completed.
    #[inline]
    fn deliver(&mut self, engine: &mut Engine<Operation>) -> bool {
        self.fill_multi_receives(engine);
        let mut has_any = false;
        while let Some(completion) = engine.next_completion() {
            self.complete(completion);
            has_any = true;
        }
        while let Some(Notice { data, len, .. }) = engine.next_notice() {
            let flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
            self.enter(fi_cq_tagged_entry { flags, len, data, ..Default::default() }, None);
        }
        has_any
    }

    #[inline]
    fn fill_multi_receives(&mut self, engine: &mut Engine<Operation>) {
        while let Some(MultiReceive { pattern, operation: rest }) = self.multi_receives.front_mut()
            && let Some(message) = engine.claim(&Pattern { space: Space::Untagged, ..*pattern })
        {
            let len = message.envelope.len.min(rest.len);
            let part = Operation { len, bounce: None, lease: rest.lease.clone(), ..*rest };
            (rest.buffer, rest.len) = (rest.buffer + len, rest.len - len);
            if rest.len < self.min_multi_receive.max(1) {
                self.multi_receives.pop_front();
            }
            // SAFETY: the caller has lent the whole buffer, and no other part overlaps this one.
            engine.receive_claimed(
                message,
                unsafe { Target::new(part.buffer as *mut u8, len) },
                part,
            );
        }
    }
}

#[inline]
pub fn fields(
    op_context: usize,
    flags: u64,
    (buf, len): (usize, usize),
    message: Option<Envelope>,
) -> fi_cq_tagged_entry {
    let (tag, data) = message.map_or((0, None), |it| (it.label.tag, it.label.data));
    let flags = flags | data.map_or(0, |_| FI_REMOTE_CQ_DATA);
    fi_cq_tagged_entry { op_context, flags, len, buf, data: data.unwrap_or(0), tag }
}

impl Producer for Port {
    fn poll(&self) {
        let (mut engine, mut state) = (self.endpoint.lock(), self.state.lock());
        if !state.deliver(&mut engine) {
            engine.progress();
            state.deliver(&mut engine);
        }
    }

    fn wait(&self, timeout: Duration, is_enough: &dyn Fn() -> bool) {
        let mut engine = self.endpoint.lock();
        self.state.lock().deliver(&mut engine);
        if !is_enough() {
            engine.wait(timeout);
            self.state.lock().deliver(&mut engine);
        }
    }
}
