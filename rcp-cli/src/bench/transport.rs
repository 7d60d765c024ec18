//! The transports that can be measured.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Transport {
    /// RCP messages
    Rcp,
    /// An RCP stream
    RcpStream,
    /// RCP messages through the socket for Tokio
    RcpAsync,
    /// TCP with TCP_NODELAY, one write for each message
    Tcp,
    /// UDP with no reliability; floods fill whole datagrams and use segmentation offload
    Udp,
    /// Ethernet frames with no protocol at all, the floor; floods fill whole frames
    Raw,
}

impl Transport {
    pub(super) const RELIABLE: [Self; 4] = [Self::Rcp, Self::RcpStream, Self::RcpAsync, Self::Tcp];

    pub(super) fn is_reliable(self) -> bool {
        Self::RELIABLE.contains(&self)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rcp => "RCP",
            Self::RcpStream => "RCP stream",
            Self::RcpAsync => "RCP async",
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Raw => "bare frames",
        })
    }
}
