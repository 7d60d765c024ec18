//! Which of the ways to a host work, where a socket has several.

use std::io;

use rcp_sys::LinkKind;
use rcp_sys::diagnosis::{Cast, Reply};

use super::finding::{Check, Finding};
use super::local::{Context, WITHOUT_RAW, WITHOUT_UDP};
use crate::addresses::host_of;

/// A host that has replied, and on which of the links.
pub struct Found<'a> {
    pub link: usize,
    pub reply: Reply,
    pub checks: &'a mut Vec<Finding>,
}

pub fn examine(contexts: &mut [Context], hosts: &mut [Found<'_>]) -> io::Result<()> {
    if contexts.len() < 2 {
        return Ok(());
    }
    for (link, context) in contexts.iter_mut().enumerate() {
        let sought =
            Vec::from_iter(hosts.iter().filter(|it| it.link != link).map(|it| it.reply.by_name()));
        let mut found = context.prober.find(&Vec::from_iter(&sought))?.into_iter();
        for host in hosts.iter_mut() {
            let replies = if host.link == link {
                vec![host.reply.clone()]
            } else {
                found.next().unwrap_or_default()
            };
            let best =
                replies.iter().min_by_key(|reply| reply.addr.port() != host.reply.addr.port());
            host.checks.push(check(context, best, host.reply.addr.port()));
        }
    }
    Ok(())
}

fn check(context: &mut Context, reply: Option<&Reply>, port: u16) -> Finding {
    let link = context.prober.description().to_owned();
    let (cause, remedy) = match (reply, context.link) {
        (Some(reply), _)
            if reply.addr.port() == port
                && context.prober.reaches(reply, Cast::Unicast, 0).unwrap_or(false) =>
        {
            return Check::Path.ok(format_args!("{link} reaches it at {}", host_of(reply.addr)));
        }
        (Some(reply), LinkKind::Udp) => (
            format!("UDP to {} does not arrive", reply.addr.with_port(port)),
            format!("open UDP port {port} in its firewall"),
        ),
        (None, LinkKind::Udp) => (
            "it has no IP address on that network, runs another --link, or a firewall drops UDP"
                .into(),
            format!("give it an address there, and allow UDP ports {port} and 61000"),
        ),
        (_, _) => (
            "it lacks CAP_NET_RAW, runs --link udp, or is not on that segment".into(),
            "run `rcp-ctl doctor` there with the program's flags".into(),
        ),
    };
    let cost = if context.link == LinkKind::Udp { WITHOUT_UDP } else { WITHOUT_RAW };
    Check::Path.warning(format_args!("{link} does not reach it: {cause}. {cost}"), remedy)
}
