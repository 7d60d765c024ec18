//! Joins the names of a file again, if receivers that share DIR have made them separate files.
//!
//! Each receiver renames its own copies into place, so one name may end up with one receiver's
//! copy and the next with another's. Each looks again after its last rename, so whichever renames
//! last puts it right.

use std::io::{self, ErrorKind};

use anyhow::Result;

use super::dirent::Dirent;
use super::staging::Staging;
use crate::cast::manifest::{EntryId, Kind};

/// Some FUSE file systems never show two names as one inode. The content is right in any case.
const ATTEMPTS: usize = 8;

pub fn relink(staging: &mut Staging) -> Result<()> {
    for (id, entry) in staging.manifest.iter() {
        if let Kind::HardLink(file) = entry.kind {
            staging.with(id, |staging| join(staging, id, file))?;
        }
    }
    Ok(())
}

fn join(staging: &mut Staging, link: EntryId, file: EntryId) -> io::Result<()> {
    let (link, file) = (staging.final_dirent(link)?, staging.final_dirent(file)?);
    let inode =
        |dirent: &Dirent| io::Result::Ok(dirent.stat()?.map(|stat| (stat.st_dev, stat.st_ino)));
    for _ in 0..ATTEMPTS {
        if inode(&link)? == inode(&file)? {
            break;
        }
        let staged = Dirent::new(&link.folder, staging.state.staged_name(&link.name));
        match staged.create_hard_link(&file) {
            // The file was replaced at this very moment.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            created => created.and_then(|()| staged.move_link_to(&link))?,
        }
    }
    Ok(())
}
