//! Reads the extended attributes of what was scanned.

use std::num::NonZero;
use std::{panic, thread};

use anyhow::{Context, Result};
use indexmap::IndexSet;
use parking_lot::Mutex;

use super::scan::{Scan, cannot_read};
use crate::cast::acl;
use crate::cast::manifest::{EntryId, Kind};
use crate::cast::threads::CANNOT_SPAWN;
use crate::cast::xattrs::{self, Class, XattrSet};

/// Each entry costs a look-up of its path, and on NFS a round trip, while the receivers wait.
const MAX_THREADS: usize = 8;
const MIN_ENTRIES_PER_THREAD: usize = 1000;

/// Adds them to the manifest.
pub fn attach(scan: &mut Scan) -> Result<()> {
    let all = scan.manifest.iter().map(|(id, _)| id);
    let ids: Vec<_> = all.filter(|id| !scan.devices.contains_key(id)).collect();
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    let share = ids.len().div_ceil(threads).max(MIN_ENTRIES_PER_THREAD);

    let sets = Mutex::new(IndexSet::new());
    let read_all = |ids: &[EntryId]| -> Result<Vec<(EntryId, u32)>> {
        let mut found = Vec::new();
        for &id in ids {
            let set = read(scan, id).with_context(|| cannot_read(&scan.path(id)))?;
            found.extend(set.map(|set| (id, sets.lock().insert_full(set).0 as u32)));
        }
        Ok(found)
    };
    let found = thread::scope(|scope| {
        let start = |ids| thread::Builder::new().spawn_scoped(scope, move || read_all(ids));
        let readers =
            ids.chunks(share).map(start).collect::<Result<Vec<_>, _>>().context(CANNOT_SPAWN)?;
        let results = readers
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        results.collect::<Result<Vec<_>>>()
    })?;
    scan.manifest.set_xattrs(sets.into_inner().into_iter().collect(), found.into_iter().flatten());
    Ok(())
}

fn read(scan: &Scan, id: EntryId) -> Result<Option<XattrSet>> {
    let (path, entry) = (scan.path(id), &scan.manifest[id]);
    let mut found = match entry.kind {
        Kind::Symlink(_) => xattrs::read(xattr::list(&path), |name| xattr::get(&path, name)),
        // It may be a link that is sent as its target.
        _ => xattrs::read(xattr::list_deref(&path), |name| xattr::get_deref(&path, name)),
    }?;
    found.retain(|it| {
        it.class != Class::Nfs4Acl || acl::nfs4_limit(&it.value, entry.attributes.mode).is_some()
    });
    (!found.is_empty()).then(|| XattrSet::new(&found)).transpose()
}
