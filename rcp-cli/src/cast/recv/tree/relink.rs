//! Joins the names of a file again, where receivers that share DIR have parted them.
//!
//! Each receiver renames its own copies into place, so one name may end up with one receiver's
//! copy and the next with another's. Each looks again after its last rename, so whichever renames
//! last puts it right.

use std::io::{self, ErrorKind};

use anyhow::Result;

use super::site::Site;
use super::spot::Spot;
use crate::cast::manifest::{EntryId, Kind};

/// Some FUSE file systems never show two names as one inode. The content is right in any case.
const ATTEMPTS: usize = 8;

pub fn relink(site: &mut Site) -> Result<()> {
    for (id, entry) in site.manifest.iter() {
        if let Kind::HardLink(file) = entry.kind {
            site.with(id, |site| join(site, id, file))?;
        }
    }
    Ok(())
}

fn join(site: &mut Site, link: EntryId, file: EntryId) -> io::Result<()> {
    let (link, file) = (site.final_spot(link)?, site.final_spot(file)?);
    let inode = |spot: &Spot| io::Result::Ok(spot.stat()?.map(|stat| (stat.st_dev, stat.st_ino)));
    for _ in 0..ATTEMPTS {
        if inode(&link)? == inode(&file)? {
            break;
        }
        let staged = Spot::new(&link.folder, site.state.staged_name(&link.name));
        match staged.create_hard_link(&file) {
            // The file was replaced at this very moment.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            created => created.and_then(|()| staged.move_link_to(&link))?,
        }
    }
    Ok(())
}
