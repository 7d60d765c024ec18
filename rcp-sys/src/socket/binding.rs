//! A bound port, which a listener shares with its streams.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rcp_core::{Cause, Endpoint, Failure, MachineConfig, Multicast, Role, SendError};

use super::address_book::AddressBook;
use crate::addr::{Named, Node, Written, bad_address};
use crate::config::Choices;
use crate::driver::{Call, Driver, Engine, NOT_OWN, Reach, Site, SlotId};
use crate::{Config, Counters, Error, LinkInfo, LinkKind, RcpAddr};

#[derive(Debug)]
pub(crate) struct Binding {
    pub driver: Arc<Driver>,
    slot: SlotId,
    pub local_addr: RcpAddr,
    pub choices: Choices,
    pub(super) address_book: Mutex<AddressBook>,
}

impl Binding {
    /// Binds the address that the application gave.
    pub fn at(addr: Written<'_>, role: Role, config: &Config) -> io::Result<Arc<Self>> {
        let ((host, port), choices) = (addr.parse()?, config.settle()?);
        let reach = match host {
            Named::Node(node) if choices.link == LinkKind::Udp => node.ip().map(Reach::At),
            _ => None,
        };
        let driver = Driver::shared(&choices, reach.unwrap_or(reach_of(host)))?;
        let is_own = match host {
            Named::Any | Named::Node(Node::Local(_)) => true,
            Named::Node(node) => node == driver.site().own,
            Named::Name(name) => crate::answers_to(&choices.name, name),
        };
        if !is_own {
            return Err(bad_address(addr, NOT_OWN).into());
        }
        Self::unicast(driver, port, role, choices)
    }

    /// Binds any port from which `peer` can be reached.
    pub fn towards(peer: Written<'_>, role: Role, config: &Config) -> io::Result<Arc<Self>> {
        let ((host, _), choices) = (peer.parse()?, config.settle()?);
        Self::unicast(Driver::shared(&choices, reach_of(host))?, 0, role, choices)
    }

    pub fn new(
        driver: Arc<Driver>,
        port: u16,
        set: Option<Multicast>,
        choices: Choices,
        make: impl FnOnce(MachineConfig<'_>) -> Engine,
    ) -> io::Result<Arc<Self>> {
        let slot = driver.bind(port, set, &choices, |port, links, multicast_hosts| {
            make(MachineConfig {
                port,
                settings: choices.protocol.clone(),
                links,
                multicast_hosts,
                seed: rcp_core::unguessable(),
            })
        })?;
        let mut call = driver.call(slot)?;
        call.drive();
        let local_addr = RcpAddr { node: driver.site().own, port: call.slot().port().0 };
        drop(call);
        tracing::debug!(%local_addr, "bound");
        Ok(Arc::new(Self { driver, slot, local_addr, choices, address_book: Mutex::default() }))
    }

    #[inline]
    pub fn call(&self) -> Result<Call<'_>, Error> {
        self.driver.call(self.slot)
    }

    #[inline]
    pub fn site(&self) -> &Site {
        self.driver.site()
    }

    pub fn counters(&self) -> Counters {
        self.call().map(|mut call| call.counters()).unwrap_or_default()
    }

    pub fn link_info(&self) -> LinkInfo {
        let (description, counters) =
            self.call().map(|mut call| call.link_report()).unwrap_or_default();
        let interface = self.site().interface.as_ref().map(|interface| interface.name.clone());
        LinkInfo { description, kind: self.site().link, interface, counters }
    }

    #[cold]
    pub fn report(
        &self,
        call: &mut Call<'_>,
        Failure { peer, cause, in_doubt }: Failure,
    ) -> io::Error {
        let addr = self.site().show(peer);
        let mut book = self.address_book.lock();
        let given = book.text_of(addr).map(|text| text.escape_debug().to_string());
        if matches!(cause, Cause::Unreachable(_) | Cause::Silent) {
            book.forget(addr.node);
            call.forget_names_of(peer.host);
        }
        Error::Peer { addr, name: given.unwrap_or_else(|| addr.to_string()), cause, in_doubt }
            .into()
    }

    #[cold]
    pub fn refusal(&self, call: &mut Call<'_>, error: SendError, len: usize) -> io::Error {
        match error {
            SendError::TooLong { limit } => Error::TooLong { len, limit }.into(),
            SendError::Failed(failure) => self.report(call, failure),
            SendError::Full => io::ErrorKind::WouldBlock.into(),
            SendError::TooManyPeers { limit } => Error::TooManyPeers(limit).into(),
            SendError::Closed => Error::Closed.into(),
        }
    }

    fn unicast(
        driver: Arc<Driver>,
        port: u16,
        role: Role,
        choices: Choices,
    ) -> io::Result<Arc<Self>> {
        Self::new(driver, port, None, choices, |foundation| {
            Engine::Unicast(Endpoint::new(role, foundation))
        })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.driver.release(self.slot);
    }
}

fn reach_of(host: Named<'_>) -> Reach {
    if matches!(host, Named::Node(Node::Local(_))) { Reach::Localhost } else { Reach::Network }
}
