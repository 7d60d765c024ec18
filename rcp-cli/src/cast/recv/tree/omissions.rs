//! What a copy lacks of its source, to be told to the user.

use std::collections::BTreeMap;

use crate::cast::manifest::{EntryId, Manifest};
use crate::output::and_more;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    DeviceNode,
    SetId,
    SetIdOfAnother,
    PrivilegedXattr,
    Xattr,
    Acl,
    DefaultAcl,
    ForeignFolder,
}

impl Omission {
    fn text(self) -> &'static str {
        match self {
            Self::DeviceNode => "device nodes left out, for want of --special-files",
            Self::SetId => "set-id bits left out, for want of --special-files",
            Self::SetIdOfAnother => "set-id bits left out, for want of --owners",
            Self::PrivilegedXattr => {
                "capabilities or security attributes left out, for want of --special-files"
            }
            Self::Xattr => "extended attributes left out, which cannot be set here",
            Self::Acl => "modes narrowed in place of ACLs, which cannot be set here",
            Self::DefaultAcl => "default ACLs left out, which cannot be set here",
            Self::ForeignFolder => {
                "folders that keep their permissions and time, being someone else's"
            }
        }
    }
}

/// For each kind, the first entry and how many there are.
#[derive(Default)]
pub struct Omissions(BTreeMap<Omission, (EntryId, usize)>);

impl Omissions {
    pub fn add(&mut self, id: EntryId, mut kinds: Vec<Omission>) {
        kinds.sort_unstable();
        kinds.dedup();
        kinds.into_iter().for_each(|kind| self.0.entry(kind).or_insert((id, 0)).1 += 1);
    }

    pub fn remarks(&self, manifest: &Manifest) -> Vec<String> {
        let remark = |(kind, &(first, count)): (&Omission, &(EntryId, usize))| {
            format!("{}: {}", kind.text(), and_more(manifest.path(first).display(), count))
        };
        self.0.iter().map(remark).collect()
    }
}
