//! Memory on every rank that the others read and write by themselves.

use std::marker::PhantomData;

use zerocopy::FromBytes;

use super::members::Members;
use super::scope::Scope;
use crate::endpoint::{Access, Location, Region, Space, Target};
use crate::{AtomicOp, Comparison, Element, Op, Result};

/// An array on each rank. Operations on it complete while that rank computes, and an offset counts
/// elements. A rank's part goes when it drops its window, so have a barrier before that.
pub struct Window<'a, T> {
    members: &'a Members,
    key: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<'a, T: Element> Window<'a, T> {
    pub(super) fn new(members: &'a Members, key: u64, len: usize) -> Result<Self> {
        let memory = Target::zeroed(len.saturating_mul(size_of::<T>()));
        members.network.regions.register(key, Region { memory, base: 0, access: Access::ALL })?;
        Ok(Self { members, key, len, element: PhantomData })
    }

    /// Lends this rank's part to `work`. The others' operations wait meanwhile, and it must make none.
    pub fn with_local<R>(&self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let view = |bytes: &mut [u8]| work(<[T]>::mut_from_bytes(bytes).expect("it is aligned"));
        Ok(self.members.network.regions.with(
            self.at(0),
            self.len * size_of::<T>(),
            Access::ALL,
            view,
        )?)
    }

    /// Writes into a rank's part, and returns when the data is there.
    pub fn put(&self, rank: usize, offset: usize, data: &[T]) -> Result<()> {
        Scope::run(self.members, Space::Tagged, |scope| scope.put(rank, self.at(offset), data))
    }

    /// Fills `buffer` from a rank's part.
    pub fn get(&self, rank: usize, offset: usize, buffer: &mut [T]) -> Result<()> {
        Scope::run(self.members, Space::Tagged, |scope| scope.get(rank, self.at(offset), buffer))
    }

    /// Combines an element with `value` atomically, and returns what it was.
    pub fn fetch_and(&self, op: Op, rank: usize, offset: usize, value: T) -> Result<T> {
        self.atomic(AtomicOp::Reduce(op), rank, offset, &[value])
    }

    /// Replaces an element if it is `expected`, and returns what it was.
    pub fn compare_and_swap(&self, rank: usize, offset: usize, expected: T, new: T) -> Result<T> {
        self.atomic(AtomicOp::SwapIf(Comparison::Equal), rank, offset, &[new, expected])
    }

    fn atomic(&self, op: AtomicOp, rank: usize, offset: usize, operands: &[T]) -> Result<T> {
        let (mut old, place) = ([operands[0]], (rank, self.at(offset)));
        Scope::run(self.members, Space::Tagged, |scope| {
            scope.atomic(place, op, operands, &mut old)
        })?;
        Ok(old[0])
    }

    fn at(&self, offset: usize) -> Location {
        Location { key: self.key, address: offset.saturating_mul(size_of::<T>()) as u64 }
    }
}

impl<T> Drop for Window<'_, T> {
    fn drop(&mut self) {
        self.members.network.regions.deregister(self.key);
    }
}
