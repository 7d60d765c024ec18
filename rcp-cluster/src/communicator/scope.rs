//! Operations that run side by side on borrowed memory.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::members::Members;
use super::network::Slot;
use crate::endpoint::{
    Atomic, Engine, Envelope, Label, Location, Pattern, PeerId, Source, Space, Target, Until,
};
use crate::{AtomicOp, Element, Error, Result};

/// Which messages a receive or a probe takes. `None` is any.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filter {
    /// The sender's rank.
    pub from: Option<usize>,
    /// The tag.
    pub tag: Option<u32>,
}

impl Filter {
    /// Any message.
    pub const ANY: Self = Self { from: None, tag: None };

    /// Those of one rank with one tag.
    pub fn new(from: usize, tag: u32) -> Self {
        Self { from: Some(from), tag: Some(tag) }
    }
}

/// What is known about a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank.
    pub from: usize,
    /// Its tag.
    pub tag: u32,
    /// Its length in bytes.
    pub len: usize,
}

/// A send or a put that has started.
#[derive(Debug)]
pub struct Outgoing(Slot);

/// A receive that has started. [`Scope::wait`] gives its buffer back.
#[derive(Debug)]
pub struct Incoming<'env, T> {
    slot: Slot,
    buffer: *mut [T],
    needs_all: bool,
    borrow: PhantomData<&'env mut [T]>,
}

/// Starts operations that have all ended when the scope does, as with `std::thread::scope`.
pub struct Scope<'env> {
    members: &'env Members,
    space: Space,
    started: RefCell<Vec<Slot>>,
    /// Invariance keeps `'env` from shrinking to less than the scope.
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Scope<'env> {
    #[inline]
    pub(super) fn run<T>(
        members: &'env Members,
        space: Space,
        body: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let scope = Self { members, space, started: RefCell::default(), env: PhantomData };
        let value = body(&scope)?;
        for slot in &*scope.started.borrow() {
            match scope.finish(slot, false) {
                Ok(_) | Err(Error::Cancelled) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(value)
    }

    /// Starts to send. A long message waits for its receive, and goes without a copy.
    #[inline]
    pub fn send<T: IntoBytes + Immutable>(
        &self,
        to: usize,
        tag: u32,
        message: &'env [T],
    ) -> Result<Outgoing> {
        let label = Label { space: self.space, tag: full_tag(self.members, tag), data: None };
        let send = |it: &mut Engine<Slot>, peer, slot| {
            it.send(peer, label, source(message), Until::Queued, slot)
        };
        self.start(to, send).map(Outgoing)
    }

    /// Starts to receive the oldest message that passes the filter.
    #[inline]
    pub fn recv<T: FromBytes + IntoBytes>(
        &self,
        filter: Filter,
        buffer: &'env mut [T],
    ) -> Result<Incoming<'env, T>> {
        let (pattern, slot) = (pattern(self.members, self.space, filter)?, self.new_slot());
        let buffer = &raw mut *buffer;
        self.members.network.endpoint.lock().receive(pattern, target(buffer), Arc::clone(&slot));
        Ok(Incoming { slot, buffer, needs_all: filter.from.is_none(), borrow: PhantomData })
    }

    /// Waits for a receive.
    #[inline]
    pub fn wait<T>(&self, incoming: Incoming<'env, T>) -> Result<(Status, &'env mut [T])> {
        let envelope = self.finish(&incoming.slot, incoming.needs_all)?;
        let status = status(self.members, envelope.expect("a receive that succeeds has one"))?;
        // SAFETY: it was borrowed for `'env`, and its operation has completed.
        Ok((status, unsafe { &mut *incoming.buffer }))
    }

    /// Waits for a send or a put.
    pub fn wait_sent(&self, outgoing: Outgoing) -> Result<()> {
        self.finish(&outgoing.0, false).map(drop)
    }

    /// Withdraws a receive, unless it has matched a message. Its wait then fails with [`Error::Cancelled`].
    pub fn cancel<T>(&self, incoming: &Incoming<'env, T>) -> bool {
        self.members.network.endpoint.lock().cancel(|slot| Arc::ptr_eq(slot, &incoming.slot))
    }

    /// Sends a copy, and so never waits for the receive.
    pub(super) fn inject(&self, to: usize, payload: &[u8]) -> Result<()> {
        let label = Label { space: self.space, tag: full_tag(self.members, 0), data: None };
        self.persist(to, |engine, peer| engine.inject(peer, label, payload))
    }

    pub(super) fn put<T: Element>(&self, rank: usize, at: Location, data: &'env [T]) -> Result<()> {
        self.start(rank, |it, peer, slot| it.put(peer, at, source(data), None, slot)).map(drop)
    }

    pub(super) fn get<T: Element>(
        &self,
        rank: usize,
        at: Location,
        buffer: &'env mut [T],
    ) -> Result<()> {
        let buffer = &raw mut *buffer;
        self.start(rank, |it, peer, slot| it.get(peer, at, target(buffer), slot)).map(drop)
    }

    pub(super) fn atomic<T: Element>(
        &self,
        (rank, at): (usize, Location),
        op: AtomicOp,
        operands: &[T],
        old: &'env mut [T],
    ) -> Result<()> {
        let (len, operands, old) = (size_of_val(old), operands.as_bytes(), &raw mut *old);
        let atomic =
            || Atomic { op, datatype: T::DATATYPE, len, operands, fetched: Some(target(old)) };
        self.start(rank, |it, peer, slot| it.atomic(peer, at, atomic(), slot)).map(drop)
    }

    #[inline]
    fn start(
        &self,
        rank: usize,
        start: impl Fn(&mut Engine<Slot>, PeerId, Slot) -> Result<()>,
    ) -> Result<Slot> {
        let slot = self.new_slot();
        let started = self.persist(rank, |engine, peer| start(engine, peer, Arc::clone(&slot)));
        started.map(|()| slot).inspect_err(|_| _ = self.started.borrow_mut().pop())
    }

    /// Repeats a call while the endpoint is busy.
    #[inline]
    fn persist(
        &self,
        rank: usize,
        call: impl Fn(&mut Engine<Slot>, PeerId) -> Result<()>,
    ) -> Result<()> {
        let peer = self.members.peer(rank)?;
        let attempt =
            |engine: &mut _| Some(call(engine, peer)).filter(|it| !matches!(it, Err(Error::Busy)));
        self.members.network.wait(attempt).map_err(|error| self.members.explain(error))
    }

    fn new_slot(&self) -> Slot {
        let slot = Slot::default();
        self.started.borrow_mut().push(Arc::clone(&slot));
        slot
    }

    /// One that `needs_all` members, as every part of a collective does, fails when any has died.
    #[inline]
    fn finish(&self, slot: &Slot, needs_all: bool) -> Result<Option<Envelope>> {
        let needs_all = needs_all || self.space == Space::Collective;
        let outcome = || slot.get().map(|(envelope, result)| result.clone().map(|()| *envelope));
        let death = |engine: &Engine<Slot>| self.members.check(engine).err().filter(|_| needs_all);
        let outcome = outcome().unwrap_or_else(|| {
            self.members.network.wait(|engine| outcome().or_else(|| death(engine).map(Err)))
        });
        // A rank that has closed may have done so because another has died.
        outcome.map_err(|error| {
            death(&self.members.network.endpoint.lock())
                .unwrap_or_else(|| self.members.explain(error))
        })
    }
}

impl Drop for Scope<'_> {
    /// After an error or a panic, it cancels what it can and waits for the rest.
    #[inline]
    fn drop(&mut self) {
        let (network, started) = (&self.members.network, self.started.get_mut());
        started.retain(|slot| slot.get().is_none());
        if !started.is_empty() {
            started.sort_unstable_by_key(Arc::as_ptr);
            let is_own =
                |slot: &Slot| started.binary_search_by_key(&Arc::as_ptr(slot), Arc::as_ptr).is_ok();
            network.endpoint.lock().cancel(is_own);
            started.iter().for_each(|slot| network.wait(|_| slot.get().map(drop)));
        }
    }
}

fn source<T: IntoBytes + Immutable>(data: &[T]) -> Source {
    // SAFETY: a scope takes only memory that outlives it, and ends after its operations.
    unsafe { Source::new(data.as_ptr().cast(), size_of_val(data)) }
}

fn target<T: FromBytes + IntoBytes>(buffer: *mut [T]) -> Target {
    // SAFETY: the same, and any bytes are a valid `T`.
    unsafe { Target::new(buffer.cast(), buffer.len() * size_of::<T>()) }
}

/// The low half of a context is left to the program's tags. Collectives have tag 0.
fn full_tag(members: &Members, tag: u32) -> u64 {
    members.context ^ u64::from(tag)
}

pub(super) fn pattern(
    members: &Members,
    space: Space,
    Filter { from, tag }: Filter,
) -> Result<Pattern> {
    let from = from.map(|rank| members.peer(rank)).transpose()?;
    let ignore = if tag.is_some() { 0 } else { u32::MAX.into() };
    Ok(Pattern { space, from, tag: full_tag(members, tag.unwrap_or(0)), ignore })
}

pub(super) fn status(members: &Members, Envelope { from, label, len }: Envelope) -> Result<Status> {
    let stranger = || {
        Error::Invalid(
            "a message has come from no member; give each communicator its own context".into(),
        )
    };
    let from = members.rank_of(from).ok_or_else(stranger)?;
    Ok(Status { from, tag: (label.tag ^ members.context) as u32, len })
}
