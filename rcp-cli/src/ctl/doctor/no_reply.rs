//! Explains why a host does not reply, by probing for it on other links and interfaces.

use std::{io, thread};

use rcp_sys::diagnosis::{Prober, Reply, Sought};
use rcp_sys::{Interface, LinkKind};

use super::finding::{Check, Finding};
use super::local::Context;
use crate::addresses::host_of;

const MAX_INTERFACES: usize = 8;

/// A host from which nothing has come.
pub struct Silent<'a> {
    pub name: &'a str,
    pub sought: Sought,
    pub checks: &'a mut Vec<Finding>,
}

enum Place {
    /// Under that name, but on this host.
    Here,
    Network {
        link: LinkKind,
        interface: String,
    },
}

pub fn explain(contexts: &[Context], silent: Vec<Silent<'_>>) {
    let context = &contexts[0];
    let (local, remote): (Vec<_>, Vec<_>) =
        silent.into_iter().partition(|it| it.sought.is_this_host);
    for host in local {
        host.checks.push(no_local_reply(&host.sought));
    }
    if remote.is_empty() {
        return;
    }
    let names: Vec<_> = remote.iter().map(|host| host.name).collect();
    let (places, &Context { ref config, link, timeout, .. }) = (other_places(contexts), context);
    let search = |place: &Place| {
        let config = match place {
            Place::Here if link == LinkKind::Xdp => config.clone().link(LinkKind::Packet),
            Place::Here => config.clone(),
            Place::Network { link, interface } => config.clone().link(*link).interface(interface),
        };
        place.search(Prober::open(&config, timeout)?, &names)
    };
    // A place that cannot be searched, for want of a privilege, stays among the possible causes.
    let searched: Vec<_> = thread::scope(|scope| {
        let searches: Vec<_> = places.iter().map(|place| scope.spawn(|| search(place))).collect();
        searches.into_iter().map(|search| search.join().expect("a search does not panic")).collect()
    });
    for (index, host) in remote.into_iter().enumerate() {
        let mut explanations = places.iter().zip(&searched).filter_map(|(place, replies)| {
            Some(place.explain(replies.as_ref().ok()?[index].as_ref()?, context))
        });
        host.checks
            .push(explanations.next().unwrap_or_else(|| no_reply_anywhere(&host.sought, contexts)));
    }
}

/// Those that differ the least from the settings come first.
fn other_places(contexts: &[Context]) -> Vec<Place> {
    let context = &contexts[0];
    let is_tried = |link, name: &str| {
        contexts
            .iter()
            .any(|it| it.link == link && it.interface.as_ref().is_some_and(|own| own.name == name))
    };
    let mut others = Interface::candidates().unwrap_or_default();
    others.retain(|other| other.has_carrier && Some(other) != context.interface.as_ref());
    let links = match context.link {
        LinkKind::Udp => [LinkKind::Udp, LinkKind::Packet],
        _ => [LinkKind::Packet, LinkKind::Udp],
    };
    let own = context.interface.iter().flat_map(|own| links.map(|link| (link, own)));
    let others = others.iter().take(MAX_INTERFACES);
    let networks = own
        .chain(links.into_iter().flat_map(|link| others.clone().map(move |other| (link, other))))
        .filter(|(link, interface)| !is_tried(*link, &interface.name))
        .filter(|(link, interface)| *link != LinkKind::Udp || !interface.ips.is_empty())
        .map(|(link, interface)| Place::Network { link, interface: interface.name.clone() });
    networks.chain([Place::Here]).collect()
}

impl Place {
    /// For each name, a reply if there is one. An address may not suit this link at all.
    fn search(&self, mut prober: Prober, names: &[&str]) -> io::Result<Vec<Option<Reply>>> {
        let locate = |name: &&str| {
            let sought = prober.locate(name).ok()?;
            if matches!(self, Self::Here) { sought.namesakes_here() } else { Some(sought) }
        };
        let located: Vec<_> = names.iter().map(locate).collect();
        let mut found = prober.find(&located.iter().flatten().collect::<Vec<_>>())?.into_iter();
        Ok(located.iter().map(|sought| sought.as_ref().and_then(|_| found.next()?.pop())).collect())
    }

    fn explain(&self, reply: &Reply, context: &Context) -> Finding {
        let Self::Network { link, interface } = self else {
            return Check::Reach.failed(
                "a program on this host has that name, and a host does not hear its own frames",
                format_args!("connect to localhost:{}", reply.addr.port()),
            );
        };
        let has_same_frames = (*link == LinkKind::Udp) == (context.link == LinkKind::Udp);
        let is_same_interface =
            context.interface.as_ref().is_some_and(|own| own.name == *interface);
        // Nobody should paste into a shell what another program has chosen as a name.
        let quoted = shlex::try_quote(interface).unwrap_or_default();
        let (cause, flags) = match (has_same_frames, is_same_interface) {
            (true, false) => ("wrong interface", format!("--interface {quoted}")),
            (_, true) => ("other link", format!("--link {link}")),
            (false, false) => {
                ("other link and interface", format!("--link {link} --interface {quoted}"))
            }
        };
        Check::Reach.failed(
            format_args!(
                "{cause}: it is silent on {}, and replies from {} on the {link} link of {interface}",
                context.prober.description(),
                host_of(reply.addr)
            ),
            format_args!("use {flags} here"),
        )
    }
}

fn no_local_reply(sought: &Sought) -> Finding {
    let cause = match sought.port {
        Some(port) => format!("it is this host, and nobody replies on port {port}"),
        None => "it is this host, and no RCP program replies".into(),
    };
    Check::Reach.failed(cause, "start the program; `rcp-ctl stat` lists the ports in use")
}

fn no_reply_anywhere(sought: &Sought, contexts: &[Context]) -> Finding {
    let (context, links) =
        (&contexts[0], Vec::from_iter(contexts.iter().map(|it| it.prober.description())));
    let identity = if sought.addr.is_some() { "address" } else { "name" };
    let barrier = match context.link {
        LinkKind::Udp => "a firewall drops UDP",
        _ => "it has another VLAN or --ether-type",
    };
    Check::Reach.failed(
        format_args!(
            "no reply on {} within {}. These cannot be told apart from this end: no RCP program \
             runs there, frames pass only one way, it has another {identity}, interface or link, \
             or {barrier}",
            links.join(" or "),
            humantime::format_duration(context.timeout)
        ),
        "run `rcp-ctl stat` there. If it lists nothing, start `rcp-bench server`. If its count of \
         echoes answered grows, the way back is cut. If not, the way there is, or its settings differ",
    )
}
