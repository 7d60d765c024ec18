//! A directory entry: one name in an open folder. All access to DIR uses it, and follows no link.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::rc::Rc;

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, readlinkat, renameat};
use nix::sys::stat::{FileStat, Mode, SFlag, fchmod, fstat, fstatat, mkdirat, mknodat};
use nix::unistd::{UnlinkatFlags, linkat, symlinkat, unlinkat};

/// Only the owner can read unfinished files.
pub const PRIVATE_FILE: Mode = Mode::S_IRUSR.union(Mode::S_IWUSR);
const PRIVATE_FOLDER: Mode = Mode::S_IRWXU;
/// Another receiver that shares DIR may make a folder read-only again just before we change it.
const UNLOCK_ATTEMPTS: usize = 256;

#[derive(Clone, Debug)]
pub struct Dirent {
    pub folder: Rc<File>,
    pub name: OsString,
}

pub fn file_type(stat: &FileStat) -> SFlag {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT
}

pub fn mode_of(stat: &FileStat) -> Mode {
    Mode::from_bits_truncate(stat.st_mode)
}

/// The mode that admits only the owner. A folder keeps its set-group-id bit.
pub fn private_mode(stat: &FileStat) -> Mode {
    match file_type(stat) {
        SFlag::S_IFDIR => PRIVATE_FOLDER | mode_of(stat) & Mode::S_ISGID,
        _ => PRIVATE_FILE,
    }
}

impl Dirent {
    pub fn new(folder: &Rc<File>, name: impl Into<OsString>) -> Self {
        Self { folder: Rc::clone(folder), name: name.into() }
    }

    /// What is there, if anything.
    pub fn stat(&self) -> io::Result<Option<FileStat>> {
        match fstatat(&*self.folder, &*self.name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Err(Errno::ENOENT) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    pub fn read_link(&self) -> io::Result<OsString> {
        Ok(readlinkat(&*self.folder, &*self.name)?)
    }

    pub fn open(&self, flags: OFlag) -> io::Result<File> {
        Ok(self.open_raw(flags, PRIVATE_FILE)?)
    }

    pub fn open_folder(&self) -> io::Result<Rc<File>> {
        self.open(OFlag::O_DIRECTORY).map(Rc::new)
    }

    /// The entries of the folder that this names.
    pub fn children(&self) -> io::Result<Vec<Self>> {
        Self::all_in(&self.open_folder()?)
    }

    pub fn all_in(folder: &Rc<File>) -> io::Result<Vec<Self>> {
        let mut children = Vec::new();
        // Opened anew, since a copy of the descriptor would share its position.
        for child in Dir::from_fd(Self::new(folder, ".").open(OFlag::O_DIRECTORY)?.into())? {
            match child?.file_name().to_bytes() {
                b"." | b".." => {}
                name => children.push(Self::new(folder, OsStr::from_bytes(name))),
            }
        }
        Ok(children)
    }

    pub fn create_file(&self, mode: Mode) -> io::Result<File> {
        self.change(|| self.open_raw(OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL, mode))
    }

    pub fn open_or_create(&self) -> io::Result<File> {
        self.change(|| self.open_raw(OFlag::O_RDWR | OFlag::O_CREAT, PRIVATE_FILE))
    }

    pub fn create_folder(&self) -> io::Result<()> {
        self.change(|| mkdirat(&*self.folder, &*self.name, PRIVATE_FOLDER))
    }

    pub fn create_symlink(&self, target: &OsStr) -> io::Result<()> {
        self.change(|| symlinkat(target, &*self.folder, &*self.name))
    }

    pub fn create_hard_link(&self, to: &Self) -> io::Result<()> {
        self.change(|| linkat(&*to.folder, &*to.name, &*self.folder, &*self.name, AtFlags::empty()))
    }

    pub fn create_node(&self, kind: SFlag, device: u64) -> io::Result<()> {
        self.change(|| mknodat(&*self.folder, &*self.name, kind, PRIVATE_FILE, device))
    }

    pub fn set_mode(&self, mode: Mode) -> io::Result<()> {
        // `fchmodat` follows links, and before glibc 2.32 fails if it is told not to.
        let pinned = self.open(OFlag::O_PATH)?;
        if pinned.metadata()?.is_symlink() {
            return Err(Errno::ELOOP.into());
        }
        fs::set_permissions(path_of(&pinned), Permissions::from_mode(mode.bits()))
    }

    /// For calls that take no folder. They must be those that do not follow a link.
    pub fn path(&self) -> PathBuf {
        path_of(&self.folder).join(&self.name)
    }

    /// Makes sure that the owner can read and write the file or folder that `stat` describes.
    pub fn unlock(&self, stat: &FileStat) -> io::Result<()> {
        let needed = private_mode(stat);
        if mode_of(stat).contains(needed) {
            return Ok(());
        }
        self.set_mode(needed)
    }

    /// Renames this over `target`. If another receiver has put a folder there meanwhile, this
    /// folder's contents move into it.
    pub fn move_to(&self, target: &Self) -> io::Result<()> {
        let rename = || renameat(&*self.folder, &*self.name, &*target.folder, &*target.name);
        match target.change(rename) {
            Err(error) if is_occupied(&error) => {
                let into = target.open_folder()?;
                for child in self.children()? {
                    child.move_to(&Self::new(&into, &child.name))?;
                }
                into.sync_all()?;
                self.remove()
            }
            moved => moved,
        }
    }

    /// The same for a hard link. Renaming one name of a file over another would leave both.
    pub fn move_link_to(&self, target: &Self) -> io::Result<()> {
        self.move_to(target).and_then(|()| self.remove())
    }

    /// Removes whatever is here, with all that is in it.
    pub fn remove(&self) -> io::Result<()> {
        let Some(stat) = self.stat()? else { return Ok(()) };
        if file_type(&stat) == SFlag::S_IFDIR {
            self.unlock(&stat)?;
            self.children()?.iter().try_for_each(Self::remove)?;
        }
        self.unlink(&stat)
    }

    /// Removes the file, link or empty folder that `stat` describes.
    pub fn unlink(&self, stat: &FileStat) -> io::Result<()> {
        let how = match file_type(stat) {
            SFlag::S_IFDIR => UnlinkatFlags::RemoveDir,
            _ => UnlinkatFlags::NoRemoveDir,
        };
        self.change(|| unlinkat(&*self.folder, &*self.name, how))
    }

    fn open_raw(&self, flags: OFlag, mode: Mode) -> nix::Result<File> {
        // Without `O_NONBLOCK`, a FIFO put in a file's place would block for ever.
        let always = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        openat(&*self.folder, &*self.name, flags | always, mode).map(File::from)
    }

    /// Changes the folder. One that came read-only in an earlier transfer is writable for just
    /// this long, so that it keeps its mode however the process ends.
    fn change<T>(&self, operation: impl Fn() -> nix::Result<T>) -> io::Result<T> {
        let mut result = operation();
        for _ in 0..UNLOCK_ATTEMPTS {
            let Err(Errno::EACCES) = result else { break };
            let mode = mode_of(&fstat(&*self.folder)?);
            if fchmod(&*self.folder, mode | PRIVATE_FOLDER).is_err() {
                break;
            }
            result = operation();
            if !mode.contains(PRIVATE_FOLDER) {
                fchmod(&*self.folder, mode)?;
            }
        }
        Ok(result?)
    }
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn is_occupied(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::AlreadyExists)
}
