//! Making and comparing files.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsString, c_void};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use tempfile::TempDir;

/// Bytes that do not repeat, and differ for each seed.
pub fn noise(seed: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// A folder on the disk of the build, for what tmpfs does differently.
pub fn on_disk() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// The extended attributes, without the label that SELinux gives every file.
pub fn xattrs(path: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let names = xattr::list(path).unwrap().filter(|name| name != "security.selinux");
    names.map(|name| (name.clone(), xattr::get(path, name).unwrap().unwrap())).collect()
}

/// A shared mapping of a whole file, all of whose pages are dirty.
pub struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

#[allow(unsafe_code)]
impl Mapping {
    pub fn of(path: &Path) -> Self {
        let content = fs::read(path).unwrap();
        let file = File::options().read(true).write(true).open(path).unwrap();
        let (len, rights) = (content.len(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: the kernel chooses the address.
        let start =
            unsafe { mmap(None, len.try_into().unwrap(), rights, MapFlags::MAP_SHARED, file, 0) };
        let mut mapping = Self { start: start.unwrap(), len };
        mapping.overwrite(&content);
        mapping
    }

    pub fn overwrite(&mut self, content: &[u8]) {
        assert_eq!(content.len(), self.len);
        // SAFETY: the mapping is that long, and nothing refers to it.
        unsafe { self.start.as_ptr().copy_from(content.as_ptr().cast(), self.len) };
    }
}

#[allow(unsafe_code)]
impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping.
        unsafe { munmap(self.start, self.len) }.unwrap();
    }
}

/// Describes everything at and under `top` that a copy must keep.
pub fn snapshot(top: &Path) -> BTreeMap<PathBuf, String> {
    let mut described = BTreeMap::new();
    let mut first_names = HashMap::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(relative) = pending.pop() {
        let path: PathBuf = top.join(&relative).components().collect();
        let found = fs::symlink_metadata(&path).unwrap();
        let content = if found.is_file() {
            let hash =
                blake3::Hasher::new().update_reader(File::open(&path).unwrap()).unwrap().finalize();
            format!(
                "{hash} first named {:?}",
                first_names.entry(found.ino()).or_insert(relative.clone())
            )
        } else if found.is_dir() {
            let children = fs::read_dir(&path).unwrap().map(|child| child.unwrap().file_name());
            let mut children: Vec<_> = children.map(|name| relative.join(name)).collect();
            children.sort();
            pending.extend(children);
            String::new()
        } else {
            format!("{:?} {}", fs::read_link(&path).ok(), found.rdev())
        };
        let (mode, time) = (found.mode(), (found.mtime(), found.mtime_nsec()));
        described.insert(relative, format!("{mode:o} {time:?} {content} {:?}", xattrs(&path)));
    }
    described
}

/// Runs a program that must succeed.
pub fn run(command: &mut Command) {
    let ended = command.output().unwrap();
    assert!(ended.status.success(), "{command:?}: {ended:?}");
}

/// The sorted paths of everything under `top`.
pub fn names_under(top: &Path) -> Vec<String> {
    snapshot(top).keys().skip(1).map(|path| path.display().to_string()).collect()
}
