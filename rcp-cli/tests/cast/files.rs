//! Making and comparing files.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Bytes that do not repeat, and differ for each seed.
pub fn noise(seed: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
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
        described.insert(relative, format!("{mode:o} {time:?} {content}"));
    }
    described
}
