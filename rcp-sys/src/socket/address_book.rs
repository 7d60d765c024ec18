//! The peers that a socket has been given as text.

use std::fmt::Write;

use foldhash::HashMap;

use crate::RcpAddr;
use crate::addr::{Node, Written};

const MAX_ENTRIES: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct AddressBook {
    by_text: HashMap<Box<str>, RcpAddr>,
    /// Room to join a host and a port in, so that a look-up allocates nothing.
    joined: String,
}

impl AddressBook {
    #[inline]
    pub fn get(&mut self, written: Written<'_>) -> Option<RcpAddr> {
        if let Written::Text(text) = written {
            return self.by_text.get(text).copied();
        }
        self.joined.clear();
        write!(self.joined, "{written}").ok()?;
        self.by_text.get(self.joined.as_str()).copied()
    }

    pub fn insert(&mut self, written: Written<'_>, addr: RcpAddr) {
        if self.by_text.len() >= MAX_ENTRIES {
            self.by_text.clear();
        }
        self.by_text.insert(written.to_string().into(), addr);
    }

    /// How the application has written this address.
    pub fn text_of(&self, addr: RcpAddr) -> Option<&str> {
        self.by_text.iter().find(|(_, known)| **known == addr).map(|(text, _)| &**text)
    }

    /// A node has stopped answering, and its names may have moved.
    pub fn forget(&mut self, node: Node) {
        self.by_text.retain(|_, known| known.node() != node);
    }
}
