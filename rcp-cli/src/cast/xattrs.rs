//! Extended attributes, among which Linux keeps ACLs and capabilities.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

const ACCESS_ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";

/// The kernel's limits.
const MAX_NAME_BYTES: usize = 255;
const MAX_VALUE_BYTES: usize = 64 << 10;
/// For all attributes of one entry.
const MAX_SET_BYTES: usize = 1 << 20;

/// What an attribute is for, which decides who may set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    User,
    AccessAcl,
    DefaultAcl,
    Nfs4Acl,
    Capability,
    /// Security labels, and what only root can see.
    Privileged,
}

impl Class {
    /// `None` for a file system's own settings, such as `lustre.lov` or `btrfs.compression`.
    pub fn of(name: &OsStr) -> Option<Self> {
        let is_in =
            |space: &str| name.len() > space.len() && name.as_bytes().starts_with(space.as_bytes());
        match name.to_str() {
            Some(ACCESS_ACL) => Some(Self::AccessAcl),
            Some(DEFAULT_ACL) => Some(Self::DefaultAcl),
            Some("system.nfs4_acl") => Some(Self::Nfs4Acl),
            Some("security.capability") => Some(Self::Capability),
            _ if is_in("user.") => Some(Self::User),
            _ => (is_in("security.") || is_in("trusted.")).then_some(Self::Privileged),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Xattr {
    pub name: OsString,
    pub class: Class,
    pub value: Vec<u8>,
}

/// Reads the attributes that have a [`Class`], given their `names` and a way to `get` each.
pub fn read(
    names: io::Result<xattr::XAttrs>,
    get: impl Fn(&OsStr) -> io::Result<Option<Vec<u8>>>,
) -> io::Result<Vec<Xattr>> {
    let names = match names {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(Vec::new()),
        names => names?,
    };
    let mut found = Vec::new();
    for name in names {
        if let Some(class) = Class::of(&name)
            && let Some(value) = get(&name)?
        {
            found.push(Xattr { name, class, value });
        }
    }
    Ok(found)
}

/// The attributes of one entry, checked. They stay encoded, so that a manifest takes little more
/// memory than it took bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub struct XattrSet(Vec<u8>);

/// Names and values, in the order of the names.
type Pairs<'a> = Vec<(&'a [u8], &'a [u8])>;

impl XattrSet {
    pub fn new(xattrs: &[Xattr]) -> Result<Self> {
        let mut pairs: Pairs =
            xattrs.iter().map(|it| (it.name.as_bytes(), &it.value[..])).collect();
        pairs.sort_unstable();
        postcard::to_stdvec(&pairs)?.try_into()
    }

    pub fn to_vec(&self) -> Vec<Xattr> {
        let pairs: Pairs = postcard::from_bytes(&self.0).expect("it has been checked");
        let unpack = |(name, value): (&[u8], &[u8])| {
            let name = OsStr::from_bytes(name);
            Some(Xattr { class: Class::of(name)?, name: name.to_owned(), value: value.to_vec() })
        };
        pairs.into_iter().filter_map(unpack).collect()
    }
}

impl TryFrom<Vec<u8>> for XattrSet {
    type Error = Error;

    fn try_from(encoded: Vec<u8>) -> Result<Self> {
        ensure!(
            encoded.len() <= MAX_SET_BYTES,
            "its extended attributes take more than 1 MiB, the limit; remove some, or --exclude it"
        );
        let pairs: Pairs = postcard::from_bytes(&encoded)?;
        let is_possible = |&(name, value): &(&[u8], &[u8])| {
            Class::of(OsStr::from_bytes(name)).is_some()
                && !name.contains(&0)
                && name.len() <= MAX_NAME_BYTES
                && value.len() <= MAX_VALUE_BYTES
        };
        ensure!(
            !pairs.is_empty()
                && pairs.iter().all(is_possible)
                && pairs.is_sorted_by(|one, next| one.0 < next.0),
            "its extended attributes are impossible"
        );
        Ok(Self(encoded))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes these as a receiver does.
    fn offer(pairs: &[(&str, usize)]) -> Option<XattrSet> {
        let pairs: Vec<_> = pairs.iter().map(|&(name, len)| (name, vec![7u8; len])).collect();
        let inner = postcard::to_stdvec(&pairs).unwrap();
        postcard::from_bytes(&postcard::to_stdvec(&inner).unwrap()).ok()
    }

    #[test]
    fn impossible_names_and_sizes_are_refused() {
        assert_eq!(offer(&[("user.a", 0), ("user.b", 64 << 10)]).unwrap().to_vec().len(), 2);
        let long = format!("user.{}", "n".repeat(251));
        for name in ["", "user.", "user.a\0b", "system.other", "btrfs.compression", &long] {
            assert_eq!(offer(&[(name, 1)]), None, "{name}");
        }
        let names: Vec<_> = ('a'..='q').map(|letter| format!("user.{letter}")).collect();
        let many: Vec<_> = names.iter().map(|name| (&name[..], 64 << 10)).collect();
        for pairs in [&[][..], &[("user.a", (64 << 10) + 1)], &[("user.a", 1); 2], &many] {
            assert_eq!(offer(pairs), None);
        }
    }

    #[test]
    fn a_damaged_set_is_refused_or_unpacks_whole() {
        let whole = offer(&[("security.capability", 20), (ACCESS_ACL, 44), ("user.a", 3)]).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut bytes = whole.0.clone();
            bytes[random.usize(..whole.0.len())] = random.u8(..);
            if let Ok(set) = XattrSet::try_from(bytes.clone()) {
                assert_eq!(set.to_vec().len(), usize::from(bytes[0]), "{bytes:?}");
            }
        }
    }
}
