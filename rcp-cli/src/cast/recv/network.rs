//! For `--keep-running`: noticing that the network is not up yet, has changed, or is down.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use anyhow::Error;
use nix::errno::Errno;
use rcp_sys::{Config, Interface, LinkError};

/// The interface and name with which a group would be joined now. While a host boots, its
/// interface, its addresses and even its name may each come late.
#[derive(Debug, PartialEq, Eq)]
pub struct NetworkState {
    interface: Option<(u32, [u8; 6], Vec<IpAddr>)>,
    name: Option<String>,
}

impl NetworkState {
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
