//! Asking the link for the names of other nodes.

use std::io;

use rcp_core::names::{LookupError, LookupId, Request};
use rcp_core::{Addr, Host, Multicast, Nanos, Port};

use super::{Call, Patience};
use crate::{Error, LinkKind, clock};

impl Call<'_> {
    /// Finds where the one node that answers to `name` has `port`, asking for up to `timeout`.
    pub fn ask_for(&mut self, name: &str, port: Port, timeout: Nanos) -> io::Result<Host> {
        let (from, key) = (self.slot().port, self.slot().identity.key().cloned());
        let (link, _) = self.state.links.network();
        let everyone = link.multicast_host(Multicast::EVERYONE);
        let hosts = [Some(everyone), link.other_multicast_host(Multicast::EVERYONE)];
        let is_udp = self.driver.site().link == Some(LinkKind::Udp);
        let request = Request {
            name,
            port,
            from,
            key: key.as_ref(),
            timeout,
            node_query_host: everyone,
            port_query_hosts: &Vec::from_iter(hosts.into_iter().flatten().filter(|_| is_udp)),
        };
        let id = self.state.board.resolver.start(clock::now(), &request);
        let result = self.await_lookup(id);
        self.state.board.resolver.remove(id);
        let show = |host| self.driver.site().show(Addr { host, port }).node.to_string();
        result?.map_err(|error| match error {
            LookupError::Ambiguous(hosts) => {
                let [first, second] = hosts.map(show);
                Error::AmbiguousName { name: name.into(), first, second }.into()
            }
            LookupError::Unknown(hint) => {
                let link = self.state.links.description().into();
                Error::UnknownName { name: name.into(), link, hint }.into()
            }
        })
    }

    /// A host has stopped answering, and its names may have moved.
    pub fn forget_names_of(&mut self, host: Host) {
        self.state.board.resolver.forget_host(host);
    }

    fn await_lookup(&mut self, id: LookupId) -> io::Result<Result<Host, LookupError>> {
        loop {
            let (now, state) = (clock::now(), &mut *self.state);
            state.board.resolver.poll_transmit(now, state.links.batches());
            if let Some(result) = state.board.resolver.result(id) {
                return Ok(result);
            }
            let (pause, answers) = (state.board.resolver.deadline() - now, self.slot().answers);
            self.wait_for(Patience::Block(Some(pause)), None, move |slot| slot.answers > answers)?;
        }
    }
}
