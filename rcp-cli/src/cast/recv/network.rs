//! The network as a service meets it: not there yet, changing, or gone for a while.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use anyhow::Error;
use nix::errno::Errno;
use rcp_sys::{Config, Interface, LinkError};

/// What a membership that began now would rest on. While a host boots, its interface, its
/// addresses and even its name may each come late.
#[derive(Debug, PartialEq, Eq)]
pub struct Attachment {
    interface: Option<(u32, [u8; 6], Vec<IpAddr>)>,
    name: Option<String>,
}

impl Attachment {
    pub fn now(config: &Config) -> Self {
        let chosen = config.wanted_interface().and_then(|it| Interface::choose(it.as_deref()));
        let interface = chosen.ok().map(|Interface { index, mac, ips, .. }| (index, mac, ips));
        Self { interface, name: config.chosen_name().ok() }
    }
}

/// Whether the error may go away as the network is set up. A bad key or a missing privilege won't.
pub fn is_outage(error: &Error) -> bool {
    let Some(error) = error.downcast_ref::<io::Error>() else { return false };
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(cause) => matches!(
            cause,
            LinkError::UnknownInterface { .. }
                | LinkError::NoInterface { .. }
                | LinkError::AmbiguousInterface { .. }
                | LinkError::InterfaceDown { .. }
                | LinkError::InterfaceRemoved { .. }
        ),
        None => {
            let errno = error.raw_os_error().map(Errno::from_raw);
            matches!(errno, Some(Errno::ENODEV | Errno::ENXIO))
                || matches!(
                    error.kind(),
                    ErrorKind::NetworkDown
                        | ErrorKind::NetworkUnreachable
                        | ErrorKind::AddrNotAvailable
                )
        }
    }
}
