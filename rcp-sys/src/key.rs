//! The cluster key and its file.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rcp_core::ClusterKey;
use zeroize::Zeroizing;

use crate::open_files;
use crate::wording::{KEY_FILE, OPEN};

const SYSTEM_PATH: &str = "/etc/rcp/key";
/// No key file is nearly this long, so nothing more is read.
const MAX_FILE_BYTES: usize = 4096;
const GROUP_ACCESS: u32 = 0o060;
const WORLD_ACCESS: u32 = 0o006;

/// Why there is no key to use. Each message ends with its remedy.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// No key was named, and none is in the usual places.
    #[error(
        "no cluster key; run `rcp-ctl keygen` and copy ~/.config/rcp/key to every node, \
         or use {OPEN} to run without encryption or authentication"
    )]
    Missing,
    /// The file cannot be read.
    #[error("cannot read the key file {path:?}: {cause}; name another with {KEY_FILE}")]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file cannot be written.
    #[error(
        "cannot create the key file {path:?}: {cause}; a key is never overwritten, so name a new file in a folder of yours"
    )]
    Unwritable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Every user can read or change the file.
    #[error(
        "the key file {0:?} is open to all users; run `chmod 600` on it, and make a new key if it may have been read"
    )]
    OpenToAll(PathBuf),
    /// A group can read or change the file, and it was not named.
    #[error(
        "the key file {0:?} is open to its group; run `chmod 600` on it, or name it with {KEY_FILE} if that is meant"
    )]
    OpenToGroup(PathBuf),
    /// The file holds something else.
    #[error(
        "{0:?} is not a key file, which has 64 hexadecimal digits; make one with `rcp-ctl keygen`"
    )]
    NotAKeyFile(PathBuf),
    /// The text is something else.
    #[error("a key is 64 hexadecimal digits; make one with `rcp-ctl keygen`")]
    NotAKey,
}

debug_as_display!(KeyError);

impl From<KeyError> for io::Error {
    fn from(error: KeyError) -> Self {
        let kind = match &error {
            KeyError::Missing => ErrorKind::NotFound,
            KeyError::Unreadable { cause, .. } | KeyError::Unwritable { cause, .. } => {
                match open_files::shortage_in(cause) {
                    Some(shortage) => return shortage.into(),
                    None => cause.kind(),
                }
            }
            KeyError::OpenToAll(_) | KeyError::OpenToGroup(_) => ErrorKind::PermissionDenied,
            KeyError::NotAKeyFile(_) | KeyError::NotAKey => ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}

/// Whether a key file may be open to its group.
#[derive(Clone, Copy, PartialEq, Eq)]
enum GroupAccess {
    /// The user has named the file, and so may mean to share it.
    Allowed,
    Refused,
}

/// The secret that the nodes of a cluster share. It is wiped when dropped and never printed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key(pub(crate) ClusterKey);

impl Key {
    /// A fresh random key.
    pub fn generate() -> Self {
        Self(ClusterKey::generate())
    }

    /// Where this user's key is looked for first: `~/.config/rcp/key`.
    pub fn default_path() -> Option<PathBuf> {
        std::env::home_dir().map(|home| home.join(".config/rcp/key"))
    }

    /// Reads a key file. Its group may have access to it, but not every user.
    pub fn read(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::read_file(path.as_ref(), GroupAccess::Allowed)?)
    }

    /// Writes the key to a new file that only its owner can read, making folders as needed.
    pub fn write_new(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            let written = writeln!(file, "{}", *self.to_text()).and_then(|()| file.sync_all());
            written.inspect_err(|_| _ = std::fs::remove_file(path))
        };
        write().map_err(|cause| KeyError::Unwritable { path: path.into(), cause }.into())
    }

    /// The key as its file has it, without the newline.
    pub fn to_text(&self) -> Zeroizing<String> {
        Zeroizing::new(hex::encode(self.0.expose()))
    }

    /// The key in the first of the usual places that has one.
    pub(crate) fn find() -> Result<Self, KeyError> {
        // A home folder that this process may not enter, as under `setpriv`, holds no key for it.
        let mut places = Self::default_path().into_iter().chain([SYSTEM_PATH.into()]);
        Self::read_file(
            &places.find(|path| path.exists()).ok_or(KeyError::Missing)?,
            GroupAccess::Refused,
        )
    }

    fn read_file(path: &Path, group: GroupAccess) -> Result<Self, KeyError> {
        let unreadable = |cause| KeyError::Unreadable { path: path.into(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let mode = file.metadata().map_err(unreadable)?.mode();
        let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_FILE_BYTES));
        file.take(MAX_FILE_BYTES as u64).read_to_end(&mut bytes).map_err(unreadable)?;
        let key = str::from_utf8(&bytes).ok().and_then(|text| text.parse().ok());
        match key {
            None => Err(KeyError::NotAKeyFile(path.into())),
            Some(_) if mode & WORLD_ACCESS != 0 => Err(KeyError::OpenToAll(path.into())),
            Some(_) if mode & GROUP_ACCESS != 0 && group == GroupAccess::Refused => {
                Err(KeyError::OpenToGroup(path.into()))
            }
            Some(key) => Ok(key),
        }
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let mut bytes = Zeroizing::new([0; 32]);
        let digits = text.trim_start_matches('\u{feff}').trim();
        hex::decode_to_slice(digits, &mut *bytes).map_err(|_| KeyError::NotAKey)?;
        Ok(Self(ClusterKey::new(*bytes)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_key_file_of_the_first_format_opens() {
        let text = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";
        let expected = Key(ClusterKey::new(std::array::from_fn(|index| index as u8)));
        for saved in [format!("{text}\n"), format!("\u{feff}{text}\r\n\r\n"), text.to_uppercase()] {
            assert_eq!(saved.parse::<Key>().unwrap(), expected);
        }
        assert_eq!(*expected.to_text(), text);
        assert_eq!(format!("{expected:?}"), "Key(ClusterKey(<secret>))");
    }

    #[test]
    fn a_new_file_is_private_and_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let (path, key) = (folder.path().join("rcp/key"), Key::generate());
        key.write_new(&path).unwrap();
        assert_eq!(Key::generate().write_new(&path).unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(
            (Key::read(&path).unwrap(), fs::metadata(&path).unwrap().mode() & 0o777),
            (key, 0o600)
        );
    }

    #[test]
    fn a_group_may_read_a_named_file_and_everyone_may_read_none() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        Key::generate().write_new(&path).unwrap();
        let read = |mode, group| {
            fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
            Key::read_file(&path, group)
        };
        assert!(read(0o640, GroupAccess::Allowed).is_ok());
        assert!(matches!(read(0o640, GroupAccess::Refused), Err(KeyError::OpenToGroup(_))));
        assert!(matches!(read(0o644, GroupAccess::Allowed), Err(KeyError::OpenToAll(_))));
    }
}
