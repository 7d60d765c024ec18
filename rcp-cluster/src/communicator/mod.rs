//! A group of ranks, and what a program does among them.

mod collectives;
mod members;
mod multicast;
mod network;
#[allow(unsafe_code)]
mod scope;
mod window;

use std::sync::Arc;

use parking_lot::Mutex;
use rcp_sys::Config;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::collectives::{Collective, Reduction};
use self::members::Members;
use self::multicast::Multicast;
pub use self::network::Network;
pub use self::scope::{Filter, Incoming, Outgoing, Scope, Status};
pub use self::window::Window;
use crate::endpoint::{Name, Space};
use crate::{Datatype, Element, Error, Job, Op, Result};

/// The ranks of a job, numbered from 0.
///
/// Any thread may send and receive. Every rank must make the same collective calls in the same order,
/// one at a time. Once a rank has died, those fail with an [`Error::Lost`] that names it.
pub struct Communicator {
    /// Its groups close while the endpoint still lives.
    multicast: Mutex<Multicast>,
    members: Members,
}

impl Communicator {
    /// Joins the job that [`Job::from_env`] finds, with the settings of the environment.
    pub fn from_env() -> Result<Self> {
        Self::join(&Job::from_env()?, &Config::new())
    }

    /// Waits until every rank of the job has come.
    pub fn join(job: &Job, config: &Config) -> Result<Self> {
        let network = Arc::new(Network::bind(config)?);
        let (names, context) = job.meet(network.name(), config)?;
        let world = Self::new(network, &names, context)?;
        // That connects them all, so that every death is noticed and told.
        world.barrier().map(|()| world)
    }

    /// The ranks with these names, which they have exchanged in some other way. `context` must be
    /// the same at all of them, and should be random.
    pub fn new(network: Arc<Network>, names: &[Name], context: u64) -> Result<Self> {
        Ok(Self { multicast: Mutex::default(), members: Members::new(network, names, context)? })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.members.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.members.size()
    }

    /// Runs `body`, which may start sends and receives, and waits for them. If it fails, those
    /// that have not been matched are cancelled.
    pub fn scope<'env, T>(&'env self, body: impl FnOnce(&Scope<'env>) -> Result<T>) -> Result<T> {
        Scope::run(&self.members, Space::Tagged, body)
    }

    /// Sends a message. Like MPI's standard send, it may wait for the receive.
    pub fn send<T: IntoBytes + Immutable>(&self, to: usize, tag: u32, message: &[T]) -> Result<()> {
        self.scope(|scope| scope.send(to, tag, message).map(drop))
    }

    /// Receives the oldest message that passes the filter.
    pub fn recv<T: FromBytes + IntoBytes>(
        &self,
        filter: Filter,
        buffer: &mut [T],
    ) -> Result<Status> {
        self.scope(|scope| Ok(scope.wait(scope.recv(filter, buffer)?)?.0))
    }

    /// Waits for such a message, and leaves it to be received.
    pub fn probe(&self, filter: Filter) -> Result<Status> {
        let (members, pattern) =
            (&self.members, scope::pattern(&self.members, Space::Tagged, filter)?);
        members.network.wait(|engine| match (engine.probe(&pattern), pattern.from) {
            (Some(envelope), _) => Some(scope::status(members, envelope)),
            (None, Some(peer)) => engine.watch(peer).err().map(|it| Err(members.explain(it))),
            (None, None) => members.check(engine).err().map(Err),
        })
    }

    /// The same without waiting.
    pub fn try_probe(&self, filter: Filter) -> Result<Option<Status>> {
        let pattern = scope::pattern(&self.members, Space::Tagged, filter)?;
        let mut engine = self.members.network.endpoint.lock();
        engine.progress();
        engine.probe(&pattern).map(|envelope| scope::status(&self.members, envelope)).transpose()
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.collective().barrier()
    }

    /// Gives every rank the data of `root`.
    pub fn broadcast<T: FromBytes + IntoBytes>(&self, root: usize, data: &mut [T]) -> Result<()> {
        self.members.peer(root)?;
        let (collective, data) = (self.collective(), data.as_mut_bytes());
        if !collective.is_long_broadcast(data.len()) {
            collective.broadcast_short(root, data)
        } else if self.multicast.lock().broadcast(&self.members, root, data)? {
            Ok(())
        } else {
            collective.broadcast_long(root, data)
        }
    }

    /// Combines the ranks' data element by element, into that of `root`. The others' is used up.
    pub fn reduce<T: Element>(&self, root: usize, data: &mut [T], op: Op) -> Result<()> {
        self.members.peer(root)?;
        self.collective().reduce(root, data.as_mut_bytes(), Reduction::new(T::DATATYPE, op)?)
    }

    /// The same into every rank's. All get the same bits, in floating point too.
    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.all_reduce_bytes(data.as_mut_bytes(), T::DATATYPE, op)
    }

    /// The same where the type is known only at run time.
    pub fn all_reduce_bytes(&self, data: &mut [u8], datatype: Datatype, op: Op) -> Result<()> {
        self.collective().all_reduce(data, Reduction::new(datatype, op)?)
    }

    /// Puts each rank's `part` into `all` at `root`, in the order of the ranks. The others' `all` is not used.
    pub fn gather<T: FromBytes + IntoBytes + Immutable>(
        &self,
        root: usize,
        part: &[T],
        all: &mut [T],
    ) -> Result<()> {
        self.members.peer(root)?;
        let outgoing = self.for_each_rank(|rank| (rank == root).then(|| part.as_bytes()));
        let mut incoming = self.for_each_rank(|_| None);
        if self.rank() == root {
            self.check_parts(part.len(), all.len())?;
            incoming = split_mut(all.as_mut_bytes(), self.size());
        }
        self.collective().exchange_all(&outgoing, &mut incoming)
    }

    /// The reverse of [`gather`](Self::gather).
    pub fn scatter<T: FromBytes + IntoBytes + Immutable>(
        &self,
        root: usize,
        all: &[T],
        part: &mut [T],
    ) -> Result<()> {
        self.members.peer(root)?;
        let (is_root, len) = (self.rank() == root, size_of_val(part));
        if is_root {
            self.check_parts(part.len(), all.len())?;
        }
        let outgoing =
            self.for_each_rank(|rank| is_root.then(|| &all.as_bytes()[rank * len..][..len]));
        let mut incoming = self.for_each_rank(|_| None);
        incoming[root] = Some(part.as_mut_bytes());
        self.collective().exchange_all(&outgoing, &mut incoming)
    }

    /// Like [`gather`](Self::gather), at every rank.
    pub fn all_gather<T: FromBytes + IntoBytes + Immutable>(
        &self,
        part: &[T],
        all: &mut [T],
    ) -> Result<()> {
        self.check_parts(part.len(), all.len())?;
        let (part, all) = (part.as_bytes(), all.as_mut_bytes());
        all[self.rank() * part.len()..][..part.len()].copy_from_slice(part);
        self.collective().all_gather(all)
    }

    /// Sends `outgoing[r]` to rank `r`, and fills `incoming[r]` from it. Lengths may differ between pairs.
    pub fn all_to_all<T: FromBytes + IntoBytes + Immutable>(
        &self,
        outgoing: &[&[T]],
        incoming: &mut [&mut [T]],
    ) -> Result<()> {
        self.check_parts(1, outgoing.len()).and(self.check_parts(1, incoming.len()))?;
        let outgoing = self.for_each_rank(|rank| Some(outgoing[rank].as_bytes()));
        let mut incoming =
            Vec::from_iter(incoming.iter_mut().map(|part| Some(part.as_mut_bytes())));
        self.collective().exchange_all(&outgoing, &mut incoming)
    }

    /// Makes a window, collectively, with `len` zeros at this rank.
    pub fn window<T: Element>(&self, len: usize) -> Result<Window<'_, T>> {
        let mut key = [fastrand::u64(..)];
        self.broadcast(0, &mut key)?;
        let window = Window::new(&self.members, key[0], len)?;
        self.barrier().map(|()| window)
    }

    fn collective(&self) -> Collective<'_> {
        Collective::of(&self.members)
    }

    fn for_each_rank<T>(&self, make: impl FnMut(usize) -> T) -> Vec<T> {
        (0..self.size()).map(make).collect()
    }

    fn check_parts(&self, part: usize, all: usize) -> Result<()> {
        if part.checked_mul(self.size()) == Some(all) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{} ranks need {part} elements each, and there are {all}",
            self.size()
        )))
    }
}

/// So many equal parts, which may be empty.
fn split_mut(mut all: &mut [u8], count: usize) -> Vec<Option<&mut [u8]>> {
    let len = all.len() / count;
    (0..count).map(|_| all.split_off_mut(..len)).collect()
}
