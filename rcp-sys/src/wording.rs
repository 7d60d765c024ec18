//! How messages name a setting, which depends on what their reader can change.
//!
//! A program on the library has `Config` and the environment. The commands have flags.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static HAS_FLAGS: AtomicBool = AtomicBool::new(false);

/// Makes this process's messages name the flags of RCP's commands in place of `Config` methods.
pub fn name_flags_in_errors() {
    HAS_FLAGS.store(true, Relaxed);
}

/// Words for the users of the library, and for those of the commands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wording {
    pub library: &'static str,
    pub command: &'static str,
}

impl Wording {
    pub fn text(self) -> &'static str {
        if HAS_FLAGS.load(Relaxed) { self.command } else { self.library }
    }
}

impl fmt::Display for Wording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

/// A setting by its method, its flag and its variable.
macro_rules! settings {
    ($($name:ident: $method:literal, $flag:literal, $variable:literal;)*) => {$(
        pub(crate) const $name: Wording = Wording {
            library: concat!("`Config::", $method, "` or ", $variable),
            command: concat!($flag, " or ", $variable),
        };
    )*};
}

settings! {
    ETHER_TYPE: "ether_type", "--ether-type", "RCP_ETHER_TYPE";
    HOSTS: "hosts_file", "--hosts", "RCP_HOSTS";
    INTERFACE: "interface", "--interface", "RCP_INTERFACE";
    KEY_FILE: "key_file", "--key", "RCP_KEY_FILE";
    LINK: "link", "--link", "RCP_LINK";
    LINK_PACKET: "link(LinkKind::Packet)", "--link packet", "RCP_LINK=packet";
    LINK_UDP: "link(LinkKind::Udp)", "--link udp", "RCP_LINK=udp";
    NAME: "name", "--name", "RCP_NAME";
    OPEN: "open", "--open", "RCP_OPEN=1";
    PEER_TIMEOUT: "peer_timeout", "--peer-timeout", "RCP_PEER_TIMEOUT";
}
