//! The file that claims DIR for one receiver, and lists what that receiver has staged in it.
//!
//! The staged files are themselves the record of how far a transfer got. This list exists so that
//! the next transfer, whatever it brings, can remove those that it has no use for.
//!
//! Where DIR is not writable, the file is in a folder that the transfer updates.

use std::ffi::{OsStr, OsString};
use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use nix::fcntl::OFlag;
use tracing::warn;

use super::dirent::Dirent;
use crate::cast::manifest::RESERVED_PREFIX;

/// The first line of the file. It also goes into every staged name, so that no version can
/// mistake another's work for its own.
const FORMAT: &str = "rcp-cast resume state 1\n";
/// How many receivers with one node name can share a DIR at once.
const SLOTS: usize = 64;

/// Locked while it lives. When dropped it removes its file, unless something is staged.
#[derive(Debug)]
pub struct ResumeState {
    dirent: Dirent,
    file: File,
    dir: Rc<File>,
    /// The folder of DIR that has the file, or an empty path. The file's list is relative to it.
    home: PathBuf,
    /// The final paths, relative to DIR, of what may be staged.
    staged: Vec<PathBuf>,
    is_removed: bool,
}

impl ResumeState {
    /// Takes over what an earlier receiver on this node left, or starts afresh. The node's name
    /// keeps hosts apart even on a shared file system without locks.
    pub fn claim(dir: &Rc<File>, home: Option<&OsStr>, node: &str) -> io::Result<Self> {
        let folder = home.map_or(Ok(Rc::clone(dir)), |it| Dirent::new(dir, it).open_folder())?;
        // A sent folder may have come read-only. If DIR is, someone meant it.
        let open = match home {
            Some(_) => Dirent::open_or_create,
            None => |it: &Dirent| it.open(OFlag::O_RDWR | OFlag::O_CREAT),
        };
        for slot in 0..SLOTS {
            let tag = short_hash(&[node.as_bytes(), slot.to_string().as_bytes()]);
            let dirent = Dirent::new(&folder, format!("{RESERVED_PREFIX}{tag}"));
            if let Some(file) = lock(&dirent, open)? {
                let home = PathBuf::from(home.unwrap_or_default());
                let from_dir = |path: PathBuf| match path.strip_prefix("..") {
                    Ok(beside) if home != Path::new("") => beside.to_owned(),
                    _ => home.join(path),
                };
                let staged = read(&file)?.into_iter().map(from_dir).collect();
                return Ok(Self {
                    dirent,
                    file,
                    dir: Rc::clone(dir),
                    home,
                    staged,
                    is_removed: false,
                });
            }
        }
        Err(io::Error::other(format!("{SLOTS} receivers called {node} are using it already")))
    }

    /// The name under which an entry waits beside its final place.
    pub fn staged_name(&self, name: &OsStr) -> OsString {
        let mut staged = self.dirent.name.clone();
        staged.push(format!("-{}", short_hash(&[FORMAT.as_bytes(), name.as_bytes()])));
        staged
    }

    /// Removes what is staged, except for the paths that `keep` accepts.
    pub fn discard(&mut self, keep: impl Fn(&Path) -> bool) -> io::Result<()> {
        for path in self.staged.iter().filter(|path| !keep(path)) {
            self.find(path).map_or(Ok(()), |dirent| dirent.remove())?;
        }
        self.staged.retain(|path| keep(path));
        Ok(())
    }

    /// Notes what is about to be staged.
    pub fn record(&mut self, staged: Vec<PathBuf>) -> io::Result<()> {
        let mut text = Vec::from(FORMAT);
        for path in &staged {
            let path = path.strip_prefix(&self.home).unwrap_or_else(|_| {
                text.extend_from_slice(b"../");
                path
            });
            text.extend_from_slice(path.as_os_str().as_bytes());
            text.push(0);
        }
        self.staged = staged;
        self.file.write_all_at(&text, 0)?;
        self.file.set_len(text.len() as u64)
    }

    /// Notes that everything staged has been renamed into place.
    pub fn forget(&mut self) {
        self.staged.clear();
    }

    /// Removes the file now if it is in a sent folder, since that changes the folder's time.
    pub fn leave_tree(&mut self) -> io::Result<()> {
        if self.home == Path::new("") { Ok(()) } else { self.remove() }
    }

    fn remove(&mut self) -> io::Result<()> {
        // Once it has been removed, the name may be another receiver's.
        if mem::replace(&mut self.is_removed, true) { Ok(()) } else { self.dirent.remove() }
    }

    fn find(&self, path: &Path) -> Option<Dirent> {
        let mut folder = Rc::clone(&self.dir);
        for step in path.parent()?.components() {
            let Component::Normal(name) = step else { return None };
            folder = Dirent::new(&folder, name).open_folder().ok()?;
        }
        Some(Dirent::new(&folder, self.staged_name(path.file_name()?)))
    }
}

impl Drop for ResumeState {
    fn drop(&mut self) {
        if self.staged.is_empty()
            && let Err(error) = self.remove()
        {
            warn!("cannot remove {}: {error}", self.dirent.name.display());
        }
    }
}

/// Opens and locks the file, unless a living receiver has it or it is not a plain file of its own.
fn lock(dirent: &Dirent, open: fn(&Dirent) -> io::Result<File>) -> io::Result<Option<File>> {
    let file = match open(dirent) {
        Err(_) if dirent.stat()?.is_some() => return Ok(None),
        opened => opened?,
    };
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        return Ok(None);
    }
    // No links at all means that its last holder removed it while we were opening it.
    let metadata = file.metadata()?;
    Ok((metadata.is_file() && metadata.nlink() == 1).then_some(file))
}

fn read(mut file: &File) -> io::Result<Vec<PathBuf>> {
    let mut text = Vec::new();
    file.read_to_end(&mut text)?;
    let list = text.strip_prefix(FORMAT.as_bytes()).unwrap_or_else(|| {
        if !text.is_empty() {
            warn!(
                "the resume state is damaged or of another version, so the transfer starts \
                 afresh; afterwards, remove any files named {RESERVED_PREFIX}*"
            );
        }
        &[]
    });
    let paths = list.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

fn short_hash(parts: &[&[u8]]) -> String {
    blake3::hash(&parts.join(&0)).to_hex()[..16].to_owned()
}
