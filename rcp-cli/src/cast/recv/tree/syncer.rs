//! Makes a transfer durable, and learns of every write that the disk refused.

use std::fs::File;
use std::io;
use std::rc::Rc;

use nix::sys::utsname::uname;
use nix::unistd::{close, syncfs};

/// Up to this many entries are synced one by one, which does not wait for other programs' writes.
/// More are synced with their whole file system, which costs one call.
pub const FEW_ENTRIES: usize = 32;
/// With a descriptor for each level of folders, this stays under the usual limit of 1,024.
const MAX_OPEN_FILES: usize = 512;
/// Before this release of Linux, `syncfs` succeeds whatever became of the data.
const SYNCFS_REPORTS_SINCE: [u32; 2] = [5, 8];

pub struct Syncer {
    /// A folder on each file system to sync as a whole.
    volumes: Vec<Rc<File>>,
    /// What to sync one by one, if anything is. A closed file may be evicted with its error.
    files: Option<Vec<Rc<File>>>,
    has_failed: bool,
}

impl Syncer {
    pub fn new(entries: usize, volumes: Vec<Rc<File>>) -> Self {
        let are_few = entries <= FEW_ENTRIES;
        let release = uname().map(|it| it.release().to_string_lossy().into_owned());
        let syncfs_will_do = !are_few && release.is_ok_and(|it| syncfs_reports_errors(&it));
        Self {
            volumes: if are_few { Vec::new() } else { volumes },
            files: (!syncfs_will_do).then(Vec::new),
            has_failed: false,
        }
    }

    /// Includes a file that has been written.
    pub fn add_written(&mut self, file: File) -> io::Result<()> {
        match self.files {
            Some(_) => self.add(|| Ok(Rc::new(file))),
            // NFS reports a failed write here.
            None => Ok(close(file)?),
        }
    }

    /// Includes a file or folder, which is opened only if it has to be.
    pub fn add(&mut self, open: impl FnOnce() -> io::Result<Rc<File>>) -> io::Result<()> {
        let Some(files) = &mut self.files else { return Ok(()) };
        files.push(open()?);
        if files.len() < MAX_OPEN_FILES { Ok(()) } else { self.sync() }
    }

    pub fn sync(&mut self) -> io::Result<()> {
        // After `syncfs`, a file's own sync has nothing to write, and only fetches its error.
        let mut files = self.files.iter_mut().flat_map(|files| files.drain(..));
        let synced = (self.volumes.iter().try_for_each(|folder| Ok(syncfs(&**folder)?)))
            .and_then(|()| files.try_for_each(|file| file.sync_all()));
        self.has_failed |= synced.is_err();
        synced
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    #[cfg(test)]
    pub fn volumes(&self) -> &[Rc<File>] {
        &self.volumes
    }

    #[cfg(test)]
    pub fn pending(&self) -> Option<&[Rc<File>]> {
        self.files.as_deref()
    }
}

fn syncfs_reports_errors(release: &str) -> bool {
    let numbers =
        release.split(|it: char| !it.is_ascii_digit()).map_while(|it| it.parse::<u32>().ok());
    numbers.ge(SYNCFS_REPORTS_SINCE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_by_their_numbers() {
        for release in ["5.8.0", "5.14.0-427.el9.x86_64", "6.1.0-18-amd64", "10.0-rc1"] {
            assert!(syncfs_reports_errors(release), "{release}");
        }
        for release in ["3.10.0-1160.el7", "4.18.0-553.el8", "5.4.0-150-generic", "5.7.19", ""] {
            assert!(!syncfs_reports_errors(release), "{release}");
        }
    }
}
