//! Finding out why nothing arrives, or why it is slow. `rcp-ctl` is built on this.
//!
//! A [`Prober`] asks the processes of any host about themselves, by frames that need no session.
//! [`processes`] lists the sockets of this host.
//!
//! ```no_run
//! use std::time::Duration;
//! use rcp_sys::Config;
//! use rcp_sys::diagnosis::{Cast, Prober};
//!
//! let mut prober = Prober::open(&Config::new(), Duration::from_secs(1))?;
//! let node = prober.locate("node2:7000")?;
//! for reply in prober.find(&[&node])?.concat() {
//!     println!("{}: multicast {}", reply.addr, prober.reaches(&reply, Cast::Multicast, 0)?);
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

mod listing;
mod moderation;
mod prober;
mod status;

use std::io;

pub use rcp_core::wire::{MIN_FRAME, VERSION as WIRE_VERSION};

pub use self::listing::{Process, processes};
pub(crate) use self::listing::{listen, may_see};
pub use self::moderation::{Moderation, interrupt_moderation};
pub use self::prober::{Cast, Prober, Reply, Sought};
pub(crate) use self::status::drops_by_name;
pub use self::status::{EndpointKind, EndpointStatus, LinkStatus, PathStatus, PeerStatus};
use crate::link::XdpLink;
use crate::{Config, Interface};

/// Whether this process could use the xdp link on `interface`, and if not, why.
///
/// It takes every step short of attaching the program, which makes some drivers reset their link.
pub fn rehearse_xdp(interface: &Interface, config: &Config) -> io::Result<()> {
    XdpLink::dry_run(interface, config.chosen_ether_type()?)
}
