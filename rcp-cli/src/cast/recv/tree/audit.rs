//! Checks that DIR still holds what was found or put there.
//!
//! A transfer may take hours, while a purge, a user or another receiver changes DIR. A file whose
//! seal is intact costs one `stat`. Any other is compared with the sender's again, because not
//! every change is harm: receivers that share DIR replace each other's copies.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::site::{Place, Site};
use super::survey::{has_shape, with_right_content};
use crate::cast::manifest::{EntryId, Kind};
use crate::cast::recv::compare::Comparison;

/// Something in DIR was changed behind the receiver's back. Planning anew mends it.
#[derive(Debug)]
pub struct Disturbed(pub PathBuf);

impl fmt::Display for Disturbed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} was removed or changed during the transfer", self.0.display())
    }
}

impl std::error::Error for Disturbed {}

pub fn audit(site: &mut Site, comparison: Comparison) -> Result<()> {
    ensure!(site.reenter(), Disturbed(site.shown(None)));
    let mut doubted = Vec::new();
    for (id, _) in site.manifest.iter() {
        match site.with(id, |site| examine(site, id))? {
            Finding::Right => {}
            Finding::Doubtful => doubted.push(id),
            Finding::Wrong => bail!(Disturbed(site.shown(Some(id)))),
        }
    }
    let right = with_right_content(site, comparison, &doubted, Site::spot)?;
    match doubted.into_iter().find(|id| right.binary_search(id).is_err()) {
        Some(wrong) => bail!(Disturbed(site.shown(Some(wrong)))),
        None => Ok(()),
    }
}

enum Finding {
    Right,
    Doubtful,
    Wrong,
}

fn examine(site: &mut Site, id: EntryId) -> io::Result<Finding> {
    if site.place(id) == Place::Omitted {
        return Ok(Finding::Right);
    }
    let (stat, spot) = match site.spot(id).and_then(|spot| Ok((spot.stat()?, spot))) {
        Ok((Some(stat), spot)) => (stat, spot),
        Ok((None, _)) => return Ok(Finding::Wrong),
        // A folder has got a mode that shuts us out, after an audit that could look inside.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(Finding::Right),
        Err(error) => return Err(error),
    };
    let is_file = matches!(site.manifest[id].kind, Kind::File(_));
    Ok(if !has_shape(site.manifest, id, &spot, &stat)? {
        Finding::Wrong
    } else if !is_file || site.seals.is_intact(id, &stat) {
        Finding::Right
    } else if site.seals.has_same_mode(id, &stat) {
        site.seals.set(id, &stat);
        Finding::Doubtful
    } else {
        Finding::Wrong
    })
}
