//! Asking the links, and DNS, which node has a name.

use std::io;

use rcp_core::names::{LookupError, Request};
use rcp_core::{Addr, Host, Medium, Nanos, Port};

use crate::addr::Node;
use crate::config::Choices;
use crate::driver::{Call, WaitMode};
use crate::link::LinkSettings;
use crate::worker::Interest;
use crate::{Error, open_files};

/// How long the links are asked, unless the peer timeout is shorter.
const TIMEOUT: Nanos = Nanos::from_secs(3);
/// How long before DNS is, where the links come first.
const TIMEOUT_BEFORE_DNS: Nanos = Nanos::from_millis(14);

/// Finds where the one node that answers to `name` has `port`. No call lasts while DNS is asked.
pub(super) fn find_node<'a>(
    call: impl Fn() -> io::Result<Call<'a>>,
    (settings, choices): (&LinkSettings, &Choices),
    name: &str,
    port: Port,
) -> io::Result<Node> {
    let node_of = |host| settings.show(Addr { host, port }).node();
    // A node on the segment may have no IP address. One beyond it hears no query.
    if settings.has_raw() && settings.has_udp() {
        match ask_links(call()?, choices, name, port, TIMEOUT_BEFORE_DNS)? {
            Ok(host) => return Ok(node_of(host)),
            Err(LookupError::Unknown(None)) => {
                if let Some(node) = settings.ask_dns(name) {
                    return Ok(node);
                }
            }
            Err(_) => {}
        }
    }
    let link = call()?.worker().links().description().into();
    ask_links(call()?, choices, name, port, TIMEOUT)?.map(node_of).map_err(|error| match error {
        LookupError::Ambiguous(hosts) => {
            let [first, second] = hosts.map(|host| node_of(host).to_string());
            Error::AmbiguousName { name: name.into(), first, second }.into()
        }
        LookupError::Unknown(hint) => {
            // DNS does not say that it had no descriptor to ask with.
            let shortage =
                (settings.has_udp() && hint.is_none()).then(open_files::shortage).flatten();
            shortage.unwrap_or(Error::UnknownName { name: name.into(), link, hint }).into()
        }
    })
}

fn ask_links(
    mut call: Call<'_>,
    choices: &Choices,
    name: &str,
    port: Port,
    timeout: Nanos,
) -> io::Result<Result<Host, LookupError>> {
    let settings = &choices.protocol;
    let (now, asker) = (call.read_clock(), call.port());
    let worker = call.worker();
    let request = Request {
        name,
        port,
        from: worker.port(asker).number(),
        key: settings.key.as_ref(),
        timeout: timeout.min(settings.peer_timeout),
        node_query_hosts: &worker.links().query_hosts(Medium::Ethernet),
        port_query_hosts: &worker.links().query_hosts(Medium::Ip),
    };
    let lookup = worker.start_lookup(now, asker, &request);
    let waited = call.wait(&WaitMode::block(None), &Interest::Resolved(lookup));
    let result = call.worker().end_lookup(lookup);
    waited?;
    Ok(result.expect("it has finished"))
}
