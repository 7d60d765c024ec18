//! Checks that DIR still holds what was found or put there.
//!
//! A transfer may take hours, while a purge, a user or another receiver changes DIR. A file whose
//! stamp is unchanged costs one `stat`. Any other is compared with the sender's again, because not
//! every change is harm: receivers that share DIR replace each other's copies.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::diff::{has_shape, with_right_content};
use super::staging::{Place, Staging};
use crate::cast::manifest::{EntryId, Kind};
use crate::cast::recv::compare::Comparison;

/// Another program has changed something in DIR. Planning the transfer again repairs it.
#[derive(Debug)]
pub struct Disturbed(pub PathBuf);

impl fmt::Display for Disturbed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} was removed or changed during the transfer", self.0.display())
    }
}

impl std::error::Error for Disturbed {}

pub fn audit(staging: &mut Staging, comparison: Comparison) -> Result<()> {
    ensure!(staging.reenter(), Disturbed(staging.shown(None)));
    let mut to_recheck = Vec::new();
    for (id, _) in staging.manifest.iter() {
        match staging.with(id, |staging| examine(staging, id))? {
            Finding::Right => {}
            Finding::Recheck => to_recheck.push(id),
            Finding::Wrong => bail!(Disturbed(staging.shown(Some(id)))),
        }
    }
    let right = with_right_content(staging, comparison, &to_recheck, Staging::dirent)?;
    match to_recheck.into_iter().find(|id| right.binary_search(id).is_err()) {
        Some(wrong) => bail!(Disturbed(staging.shown(Some(wrong)))),
        None => Ok(()),
    }
}

enum Finding {
    Right,
    Recheck,
    Wrong,
}

fn examine(staging: &mut Staging, id: EntryId) -> io::Result<Finding> {
    if staging.place(id) == Place::Omitted {
        return Ok(Finding::Right);
    }
    let (stat, dirent) = match staging.dirent(id).and_then(|dirent| Ok((dirent.stat()?, dirent))) {
        Ok((Some(stat), dirent)) => (stat, dirent),
        Ok((None, _)) => return Ok(Finding::Wrong),
        // The folder's final mode forbids entry. An earlier audit has checked its contents.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(Finding::Right),
        Err(error) => return Err(error),
    };
    let is_file = matches!(staging.manifest[id].kind, Kind::File(_));
    Ok(if !has_shape(staging.manifest, id, &dirent, &stat)? {
        Finding::Wrong
    } else if !is_file || staging.verified.is_intact(id, &stat) {
        Finding::Right
    } else if staging.verified.has_same_mode(id, &stat) {
        staging.verified.set(id, &stat);
        Finding::Recheck
    } else {
        Finding::Wrong
    })
}
