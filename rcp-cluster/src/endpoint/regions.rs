//! Registered memory.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::types::Location;
use crate::memory::Target;
use crate::{Error, Refusal, Result};

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// Whether they may get from it, or fetch in an atomic operation.
    pub read: bool,
    /// Whether they may change it.
    pub write: bool,
}

impl Access {
    pub(crate) const READ: Self = Self { read: true, write: false };
    pub(crate) const WRITE: Self = Self { read: false, write: true };
    /// Both.
    pub const ALL: Self = Self { read: true, write: true };
}

/// Memory that peers may use.
#[derive(Debug)]
pub struct Region {
    /// The memory.
    pub memory: Target,
    /// The address by which peers call its first byte.
    pub base: u64,
    /// What they may do.
    pub access: Access,
}

/// The regions of one or more endpoints. Their operations on these exclude each other.
#[derive(Debug, Default)]
pub struct Regions(Mutex<HashMap<u64, Region>>);

impl Regions {
    /// Lets peers use the region, unless the key is taken.
    pub fn register(&self, key: u64, region: Region) -> Result<()> {
        match self.0.lock().entry(key) {
            Entry::Occupied(_) => Err(Error::Invalid(format!("the key {key} is in use"))),
            Entry::Vacant(place) => Ok(_ = place.insert(region)),
        }
    }

    /// Once this returns, no operation touches the region.
    pub fn deregister(&self, key: u64) {
        self.0.lock().remove(&key);
    }

    pub(crate) fn with<T>(
        &self,
        at: Location,
        len: usize,
        needed: Access,
        work: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T, Refusal> {
        let mut regions = self.0.lock();
        let Region { memory, base, access } =
            regions.get_mut(&at.key).ok_or(Refusal::UnknownKey)?;
        if needed.read && !access.read || needed.write && !access.write {
            return Err(Refusal::Forbidden);
        }
        let start = at.address.checked_sub(*base).and_then(|start| usize::try_from(start).ok());
        let part = start.and_then(|start| memory.part(start..start.checked_add(len)?));
        part.map(work).ok_or(Refusal::OutOfBounds)
    }
}
