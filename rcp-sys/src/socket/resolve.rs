//! Asking the link which node has a name.

use std::io;

use rcp_core::names::{LookupError, Request};
use rcp_core::{Addr, Host, Multicast, Nanos, Port};

use crate::config::Choices;
use crate::driver::{Call, WaitMode};
use crate::link::LinkSettings;
use crate::worker::Interest;
use crate::{Error, LinkKind, open_files};

/// How long the link is asked, unless the peer timeout is shorter.
const TIMEOUT: Nanos = Nanos::from_secs(3);

/// Finds where the one node that answers to `name` has `port`.
pub(super) fn ask_link(
    mut call: Call<'_>,
    settings: &LinkSettings,
    choices: &Choices,
    name: &str,
    port: u16,
) -> io::Result<Host> {
    let (now, asker, port) = (call.read_clock(), call.port(), Port(port));
    let worker = call.worker();
    let everyone = worker.links().network().multicast_host(Multicast::EVERYONE);
    let other = worker.links().network().other_multicast_host(Multicast::EVERYONE);
    // Only on UDP can a node's ports differ in their address.
    let is_udp = settings.link == Some(LinkKind::Udp);
    let request = Request {
        name,
        port,
        from: worker.port(asker).number(),
        key: choices.protocol.key.as_ref(),
        timeout: TIMEOUT.min(choices.protocol.peer_timeout),
        node_query_host: everyone,
        port_query_hosts: &Vec::from_iter([everyone].into_iter().chain(other).filter(|_| is_udp)),
    };
    let lookup = worker.start_lookup(now, asker, &request);
    let waited = call.wait(&WaitMode::block(None), &Interest::Resolved(lookup));
    let result = call.worker().end_lookup(lookup);
    waited?;
    result.expect("it has finished").map_err(|error| match error {
        LookupError::Ambiguous(hosts) => {
            let [first, second] =
                hosts.map(|host| settings.show(Addr { host, port }).node.to_string());
            Error::AmbiguousName { name: name.into(), first, second }.into()
        }
        LookupError::Unknown(hint) => {
            let link = call.worker().links().description().into();
            // DNS does not say that it had no descriptor to ask with.
            let shortage = (is_udp && hint.is_none()).then(open_files::shortage).flatten();
            shortage.unwrap_or(Error::UnknownName { name: name.into(), link, hint }).into()
        }
    })
}
