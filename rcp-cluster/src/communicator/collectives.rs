//! The algorithms of the collectives, on bytes. Short data takes the fewest steps, and long data the
//! fewest copies on each link.

use std::collections::VecDeque;
use std::ops::Range;

use super::members::Members;
use super::scope::{Filter, Incoming, Scope};
use crate::endpoint::Space;
use crate::{AtomicOp, Datatype, Error, Op, Result};

/// A step costs about as much time as sending so many bytes.
const STEP_BYTES: usize = 16 << 10;
/// What a rank of a pipeline passes on at a time, and how many of those it has receives for.
const SEGMENT_BYTES: usize = 24_000;
const SEGMENTS_AHEAD: usize = 64;
/// So many fit in a peer's credit.
const RING_SEGMENTS_AHEAD: usize = 12;

/// How a reduction combines its elements.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    datatype: Datatype,
    op: Op,
}

impl Reduction {
    pub fn new(datatype: Datatype, op: Op) -> Result<Self> {
        if !AtomicOp::Reduce(op).suits(datatype) {
            return Err(Error::Invalid(format!("{op:?} is not defined for {datatype:?}")));
        }
        Ok(Self { datatype, op })
    }

    fn combine(self, target: &mut [u8], operand: &[u8]) -> Result<()> {
        Ok(AtomicOp::Reduce(self.op).apply(self.datatype, target, operand)?)
    }
}

/// Non-overtaking keeps one collective's messages from the next, so they need no tags.
pub(super) struct Collective<'a> {
    members: &'a Members,
    rank: usize,
    size: usize,
}

impl<'a> Collective<'a> {
    pub fn of(members: &'a Members) -> Self {
        Self { members, rank: members.rank, size: members.size() }
    }

    /// By dissemination.
    pub fn barrier(&self) -> Result<()> {
        self.distances()
            .try_for_each(|far| self.exchange((self.after(far), &[]), (self.before(far), &mut [])))
    }

    /// Whether a tree would take longer than a pipeline, or multicast.
    pub fn is_long_broadcast(&self, len: usize) -> bool {
        len.saturating_mul(self.distances().count().saturating_sub(1)) > self.size * SEGMENT_BYTES
    }

    /// Down a binomial tree.
    pub fn broadcast_short(&self, root: usize, data: &mut [u8]) -> Result<()> {
        let (parent, children) = self.tree(root);
        parent.map(|parent| self.recv(parent, data)).transpose()?;
        self.scope(|scope| {
            children.iter().rev().try_for_each(|&child| scope.send(child, 0, data).map(drop))
        })
    }

    /// Down a chain, segment by segment.
    pub fn broadcast_long(&self, root: usize, data: &mut [u8]) -> Result<()> {
        let (mut segments, next) =
            (data.chunks_mut(SEGMENT_BYTES), Some(self.after(1)).filter(|it| *it != root));
        self.scope(|scope| {
            let mut sent = VecDeque::new();
            let mut pass_on = |segment| {
                sent.extend(next.map(|next| scope.send(next, 0, segment)).transpose()?);
                sent.drain(..sent.len().saturating_sub(SEGMENTS_AHEAD))
                    .try_for_each(|it| scope.wait_sent(it))
            };
            if self.rank == root {
                return segments.try_for_each(|segment| pass_on(segment));
            }
            let mut coming = VecDeque::new();
            loop {
                for segment in segments.by_ref().take(SEGMENTS_AHEAD - coming.len()) {
                    coming.push_back(scope.recv(Filter::new(self.before(1), 0), segment)?);
                }
                let Some(oldest) = coming.pop_front() else { return Ok(()) };
                pass_on(whole(scope, oldest)?)?;
            }
        })
    }

    /// Leaves the result at `root`, and partial ones at the others.
    pub fn reduce(&self, root: usize, data: &mut [u8], how: Reduction) -> Result<()> {
        if self.is_long_reduction(data.len()) {
            let block = self.ring_reduce(data, how, 1)?;
            if self.rank != root {
                return self.scope(|scope| scope.send(root, 0, &data[block(self.rank)]).map(drop));
            }
            return self.others().try_for_each(|rank| self.recv(rank, &mut data[block(rank)]));
        }
        let ((parent, children), mut theirs) = (self.tree(root), vec![0; data.len()]);
        for child in children {
            self.recv(child, &mut theirs)?;
            how.combine(data, &theirs)?;
        }
        self.scope(|scope| parent.map(|parent| scope.send(parent, 0, data)).transpose().map(drop))
    }

    /// Each element is combined in one order, or at one rank, so every rank gets the same bits.
    pub fn all_reduce(&self, data: &mut [u8], how: Reduction) -> Result<()> {
        if self.is_long_reduction(data.len()) {
            return self.ring_reduce(data, how, 2).map(drop);
        }
        // By recursive doubling among a power of two, each of which may stand for one more rank.
        let (power, mut theirs) = (1 << self.size.ilog2(), vec![0; data.len()]);
        let (rank, twin) = (self.rank, self.rank ^ power);
        if rank >= power {
            self.exchange((twin, data), (twin, &mut theirs))?;
            data.copy_from_slice(&theirs);
            return Ok(());
        }
        if twin < self.size {
            self.recv(twin, &mut theirs)?;
            how.combine(data, &theirs)?;
        }
        for partner in self.distances().take_while(|far| *far < power).map(|far| rank ^ far) {
            self.exchange((partner, data), (partner, &mut theirs))?;
            if partner < rank {
                data.swap_with_slice(&mut theirs);
            }
            how.combine(data, &theirs)?;
        }
        self.scope(|scope| {
            (twin < self.size).then(|| scope.send(twin, 0, data)).transpose().map(drop)
        })
    }

    /// `all` has a block for each rank, with this one's in place.
    pub fn all_gather(&self, all: &mut [u8]) -> Result<()> {
        let len = all.len() / self.size;
        if len >= STEP_BYTES {
            return self.ring_all_gather(all, |rank| rank * len..(rank + 1) * len);
        }
        // By Bruck's algorithm: what a rank has doubles in each step.
        all.rotate_left(self.rank * len);
        for far in self.distances() {
            let ((have, rest), count) = (all.split_at_mut(far * len), far.min(self.size - far));
            self.exchange(
                (self.before(far), &have[..count * len]),
                (self.after(far), &mut rest[..count * len]),
            )?;
        }
        all.rotate_right(self.rank * len);
        Ok(())
    }

    /// Sends and receives one part for each rank that has one, itself included.
    pub fn exchange_all(
        &self,
        outgoing: &[Option<&[u8]>],
        incoming: &mut [Option<&mut [u8]>],
    ) -> Result<()> {
        if let (Some(own), Some(room)) = (outgoing[self.rank], &mut incoming[self.rank]) {
            same_length(self.rank, own.len(), room.len())?;
            room.copy_from_slice(own);
        }
        // Each rank begins with another partner, and long parts go few at a time, so no link is swamped.
        let distances = Vec::from_iter(1..self.size);
        distances.chunks(32).try_for_each(|distances| {
            self.scope(|scope| {
                let mut coming = Vec::new();
                for from in distances.iter().map(|&far| self.before(far)) {
                    coming.extend(
                        incoming[from]
                            .take()
                            .map(|room| scope.recv(Filter::new(from, 0), room))
                            .transpose()?,
                    );
                }
                let mut previous = None;
                for to in distances.iter().map(|&far| self.after(far)) {
                    let started = outgoing[to].map(|part| scope.send(to, 0, part)).transpose()?;
                    std::mem::replace(&mut previous, started)
                        .map(|it| scope.wait_sent(it))
                        .transpose()?;
                }
                coming.into_iter().try_for_each(|it| whole(scope, it).map(drop))
            })
        })
    }

    fn is_long_reduction(&self, len: usize) -> bool {
        let steps = self.distances().count();
        // The ring has twice as many steps as ranks, but sends and combines less.
        self.size > 1 && len.saturating_mul(steps.max(2) - 1) > 2 * self.size * STEP_BYTES
    }

    /// Passes blocks round a ring, in segments so that no link idles between steps. After one turn each
    /// rank has its block of the result, and after two all of them. Returns where a rank's block lies.
    fn ring_reduce(
        &self,
        data: &mut [u8],
        how: Reduction,
        turns: usize,
    ) -> Result<impl Fn(usize) -> Range<usize> + use<>> {
        let (size, element) = (self.size, how.datatype.size());
        let (count, per_block) = (data.len() / element, data.len().div_ceil(size * SEGMENT_BYTES));
        let start = move |segment: usize| {
            (segment as u128 * count as u128 / (size * per_block) as u128) as usize * element
        };
        // What this rank sends at that place in its sequence. It has received that one block earlier.
        let segment = |at: usize| {
            let segment = self.before((at / per_block + 1) % size) * per_block + at % per_block;
            start(segment)..start(segment + 1)
        };
        let (per_turn, ahead) = ((size - 1) * per_block, per_block.min(RING_SEGMENTS_AHEAD));
        let (total, mut theirs) = (turns * per_turn, vec![0; SEGMENT_BYTES + element]);
        for at in 0..total + ahead {
            if let Some(earlier) = at.checked_sub(ahead) {
                let own = &mut data[segment(earlier + per_block)];
                if earlier < per_turn {
                    self.recv(self.before(1), &mut theirs[..own.len()])?;
                    how.combine(own, &theirs[..own.len()])?;
                } else {
                    self.recv(self.before(1), own)?;
                }
            }
            if at < total {
                self.scope(|scope| scope.inject(self.after(1), &data[segment(at)]))?;
            }
        }
        Ok(move |rank: usize| start(rank * per_block)..start((rank + 1) * per_block))
    }

    fn ring_all_gather(
        &self,
        data: &mut [u8],
        block: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        (1..self.size).try_for_each(|step| {
            let blocks = [block(self.before(step - 1)), block(self.before(step))];
            let [sent, coming] = data.get_disjoint_mut(blocks).expect("blocks do not overlap");
            self.exchange((self.after(1), sent), (self.before(1), coming))
        })
    }

    /// This rank's parent and children in the binomial tree, the nearest child first.
    fn tree(&self, root: usize) -> (Option<usize>, Vec<usize>) {
        let place = (self.rank + self.size - root) % self.size;
        let to_parent = (place > 0).then(|| 1 << place.trailing_zeros());
        let is_child =
            |far: &usize| to_parent.is_none_or(|up| *far < up) && place + far < self.size;
        let children = self.distances().filter(is_child).map(|far| self.after(far));
        (to_parent.map(|far| self.before(far)), children.collect())
    }

    #[inline]
    fn exchange(&self, (to, sent): (usize, &[u8]), (from, room): (usize, &mut [u8])) -> Result<()> {
        self.scope(|scope| {
            scope.send(to, 0, sent)?;
            whole(scope, scope.recv(Filter::new(from, 0), room)?).map(drop)
        })
    }

    fn recv(&self, from: usize, room: &mut [u8]) -> Result<()> {
        self.scope(|scope| whole(scope, scope.recv(Filter::new(from, 0), room)?).map(drop))
    }

    #[inline]
    fn scope<'env, T>(&'env self, body: impl FnOnce(&Scope<'env>) -> Result<T>) -> Result<T> {
        Scope::run(self.members, Space::Collective, body)
    }

    /// The powers of two below the number of ranks.
    fn distances(&self) -> impl Iterator<Item = usize> + use<> {
        let size = self.size;
        (0..).map(|step| 1 << step).take_while(move |far| *far < size)
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (1..self.size).map(|far| self.after(far))
    }

    fn after(&self, far: usize) -> usize {
        (self.rank + far) % self.size
    }

    fn before(&self, far: usize) -> usize {
        (self.rank + self.size - far) % self.size
    }
}

/// Waits for a receive that must fill its buffer.
#[inline]
fn whole<'env>(scope: &Scope<'env>, incoming: Incoming<'env, u8>) -> Result<&'env [u8]> {
    let (status, buffer) = scope.wait(incoming)?;
    same_length(status.from, status.len, buffer.len()).map(|()| &*buffer)
}

pub(super) fn same_length(from: usize, sent: usize, expected: usize) -> Result<()> {
    if sent == expected {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "rank {from} has sent {sent} bytes where {expected} were expected; every rank must make the same \
         collective calls, with lengths that agree"
    )))
}
