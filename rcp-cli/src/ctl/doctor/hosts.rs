//! The checks of a host that replies.

use std::{io, mem};

use rcp_sys::diagnosis::{Cast, MIN_FRAME, Prober, Reply, Sought, WIRE_VERSION};
use rcp_sys::{Hint, LinkKind, RcpSocket};

use super::finding::{Check, Finding, Report};
use super::local::Context;
use super::no_reply::{self, Silent};
use super::paths::{self, Found};
use crate::addresses::host_of;

/// Each host is examined on the first link on which it replies.
pub fn examine(mut contexts: Vec<Context>, names: &[String]) -> io::Result<Vec<Report>> {
    let mut checks: Vec<Vec<Finding>> = names.iter().map(|_| Vec::new()).collect();
    let (mut unfound, mut found) = (Vec::from_iter(names.iter().zip(&mut checks)), Vec::new());
    for (link, context) in contexts.iter_mut().enumerate() {
        let located: Vec<_> =
            unfound.iter().map(|(name, _)| context.prober.locate(name).ok()).collect();
        let mut replies =
            context.prober.find(&located.iter().flatten().collect::<Vec<_>>())?.into_iter();
        for ((name, checks), sought) in mem::take(&mut unfound).into_iter().zip(located) {
            let replies = sought.as_ref().and_then(|_| replies.next()).unwrap_or_default();
            let Some(sought) = sought.filter(|_| !replies.is_empty()) else {
                unfound.push((name, checks));
                continue;
            };
            match check_host(context, name, &sought, &replies, checks) {
                Ok(reached) => found.extend(reached.map(|reply| Found { link, reply, checks })),
                Err(error) => {
                    checks.push(Check::Reach.failed(error, "check its link, and try again"))
                }
            }
        }
    }
    paths::examine(&mut contexts, &mut found)?;
    let mut silent = Vec::new();
    for (name, checks) in unfound {
        let located = contexts.iter().map(|context| context.prober.locate(name));
        match located.reduce(|first, next| if first.is_ok() { first } else { next.or(first) }) {
            Some(Ok(sought)) => silent.push(Silent { name, sought, checks }),
            Some(Err(error)) => checks.push(Check::Reach.failed_with(error)),
            None => {}
        }
    }
    no_reply::explain(&contexts, silent);
    Ok(names.iter().zip(checks).map(|(name, checks)| Report::new(name, checks)).collect())
}

pub fn unexamined(name: &str) -> Report {
    let finding = Check::Reach.failed("not tried, for want of a link", "mend this host first");
    Report::new(name, vec![finding])
}

/// Returns the reply of the process on another host that a socket would reach.
fn check_host(
    context: &mut Context,
    name: &str,
    sought: &Sought,
    replies: &[Reply],
    checks: &mut Vec<Finding>,
) -> io::Result<Option<Reply>> {
    // Other processes of the host reply too, and those of colleagues have other keys.
    let rank = |reply: &&Reply| {
        (!sought.is_source_of(reply), !sought.is_bound_by(reply), reply.mismatch.is_some())
    };
    let Some(best) = replies.iter().min_by_key(rank) else { return Ok(None) };
    let obstacle = match wrong_place(sought, best, replies, || is_one_host(context, name, best)) {
        None if !context.prober.reaches(best, Cast::Unicast, 0)? => Some(no_unicast(best, context)),
        obstacle => obstacle,
    };
    if let Some(obstacle) = obstacle {
        checks.push(obstacle);
        return Ok(None);
    }
    checks.push(if sought.is_this_host {
        Check::Reach.ok("it is this host, so frames go through shared memory and prove no network")
    } else {
        let link = context.prober.description();
        Check::Reach.ok(format_args!("{} replies on {link}", host_of(best.addr)))
    });
    checks.extend(sought.port.map(|port| check_port(port, best)));
    checks.push(check_version(best));
    checks.extend(check_key(best, context.is_keyed));
    if !sought.is_this_host {
        checks.push(check_frame_size(&mut context.prober, best)?);
        checks.push(check_multicast(context, best)?);
    }
    Ok((!sought.is_this_host).then(|| best.clone()))
}

/// Why a socket would not send to where the reply comes from.
fn wrong_place(
    sought: &Sought,
    best: &Reply,
    replies: &[Reply],
    is_one_host: impl Fn() -> bool,
) -> Option<Finding> {
    let host = host_of(best.addr);
    match sought.addr {
        Some(_) if sought.is_source_of(best) => None,
        Some(_) if sought.is_this_host => Some(Check::Reach.failed(
            "it is this host, but the program here uses another interface or link",
            format_args!(
                "connect to localhost:{}, or give both ends the same --interface and --link",
                best.addr.port()
            ),
        )),
        Some(listed) => Some(Check::Reach.failed(
            format_args!("it is listed as {}, but replies from {host}", host_of(listed)),
            "correct the host table (--hosts, /etc/ethers), or for UDP /etc/hosts or DNS",
        )),
        None => {
            let is_other_host =
                |reply: &&Reply| reply.mismatch.is_none() && host_of(reply.addr) != host;
            let other = replies
                .iter()
                .find(is_other_host)
                .filter(|_| best.mismatch.is_none() && !is_one_host())?;
            Some(Check::Reach.failed(
                format_args!("both {host} and {} claim this name", host_of(other.addr)),
                "rename one with --name or RCP_NAME, or list the right one in the host table",
            ))
        }
    }
}

/// On UDP, the programs of one host can be bound to different addresses. A socket's look-up
/// tells that from two hosts with one name.
fn is_one_host(context: &Context, sought: &str, reply: &Reply) -> bool {
    let name = sought.split_once(':').map_or(sought, |(name, _)| name);
    let look_up =
        || RcpSocket::bind_with(":0", &context.config)?.resolve((name, reply.addr.port()));
    context.link == LinkKind::Udp && look_up().is_ok()
}

fn no_unicast(reply: &Reply, context: &Context) -> Finding {
    let remedy = match context.link {
        LinkKind::Udp => "open that UDP port in its firewall, and check the route to it",
        _ => {
            "run `rcp-ctl doctor` there with the program's flags; if that passes, look for a filter \
             on the way, or a second host with that MAC address"
        }
    };
    Check::Reach
        .failed(format_args!("it replies, but nothing sent to {} arrives", reply.addr), remedy)
}

fn check_port(port: u16, reply: &Reply) -> Finding {
    match reply.addr.port() {
        bound if bound == port => Check::Port.ok(format_args!("{port} is bound")),
        other => Check::Port.failed(
            format_args!("nobody is on port {port}, though a program there has port {other}"),
            "start the program, or correct the port; `rcp-ctl stat` there lists those in use",
        ),
    }
}

fn check_version(reply: &Reply) -> Finding {
    match reply.version {
        WIRE_VERSION => Check::Version.ok(format_args!("wire version {WIRE_VERSION}")),
        other => Check::Version.failed(
            format_args!("it speaks wire version {other}, and this end {WIRE_VERSION}"),
            "run the same release of RCP at both ends",
        ),
    }
}

/// Keys cannot be compared across versions.
fn check_key(reply: &Reply, is_keyed: bool) -> Option<Finding> {
    let (cause, remedy) = match reply.mismatch {
        None if is_keyed => return Some(Check::Key.ok("the same")),
        None => return Some(Check::Key.ok("both ends are open")),
        Some(Hint::OtherVersion | Hint::Busy) => return None,
        Some(Hint::OtherKey) => {
            ("it has another key", "copy one key file to both ends, and restart the program there")
        }
        Some(Hint::NeedsKey) => ("it has a key, and this end none", "give its key file to --key"),
        Some(Hint::HasNoKey) => ("it runs open, and this end has a key", "give it the same key"),
        Some(_) => ("it refuses this end", "run the same release of RCP at both ends"),
    };
    Some(Check::Key.failed(cause, remedy))
}

fn check_frame_size(prober: &mut Prober, reply: &Reply) -> io::Result<Finding> {
    let (ours, theirs) = (prober.max_frame(), reply.max_frame);
    let agreed = ours.min(theirs);
    let passing = longest_passing(agreed, |len| prober.reaches(reply, Cast::Unicast, len))?;
    Ok(match passing {
        None => Check::FrameSize.failed(
            format_args!("not even frames of {MIN_FRAME} bytes pass, the least that RCP uses"),
            "raise the MTU of the switch ports and tunnels on the way",
        ),
        Some(len) if len < agreed => Check::FrameSize.failed(
            format_args!("both ends take {agreed} bytes, but only {len} pass between them"),
            "raise the MTU of the switch ports and tunnels on the way, or lower that of the hosts",
        ),
        Some(len) if ours != theirs => Check::FrameSize.warning(
            format_args!("{len} bytes pass: this end takes {ours}, and that one {theirs}"),
            "give both interfaces the same MTU, to use the longer frames",
        ),
        Some(len) => Check::FrameSize.ok(format_args!("{len} bytes pass both ways")),
    })
}

/// The longest frame from [`MIN_FRAME`] to `limit` that `passes`, which is usually the limit.
fn longest_passing(
    limit: usize,
    mut passes: impl FnMut(usize) -> io::Result<bool>,
) -> io::Result<Option<usize>> {
    let (mut longest, mut untried, mut len) = (None, MIN_FRAME..limit + 1, limit);
    while !untried.is_empty() {
        if passes(len)? {
            (longest, untried.start) = (Some(len), len + 1);
        } else {
            untried.end = len;
        }
        len = untried.start.midpoint(untried.end);
    }
    Ok(longest)
}

fn check_multicast(context: &mut Context, reply: &Reply) -> io::Result<Finding> {
    let cause = "multicast from here does not reach it, so a group must send it a copy of its own";
    Ok(match (context.prober.reaches(reply, Cast::Multicast, 0)?, context.link) {
        (true, _) => Check::Multicast.ok("reaches it from here"),
        (false, LinkKind::Udp) => Check::Multicast.warning(
                cause,
                "across a router or in a cloud that is usual, so name the node to `rcp-cast send \
                 --to`; else allow 239.193.0.0/16 and UDP ports 61000-61999, and check IGMP snooping",
            ),
        (false, _) => Check::Multicast.failed(
            cause,
            "let its switch port flood unknown multicast (03:52:..); if every host fails, look at \
             this host's port",
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_exact_limit_of_a_path() {
        for path in [MIN_FRAME, MIN_FRAME + 1, 1500, 8999, 9000] {
            assert_eq!(longest_passing(9000, |len| Ok(len <= path)).unwrap(), Some(path));
        }
        assert_eq!(longest_passing(9000, |len| Ok(len < MIN_FRAME)).unwrap(), None);
    }
}
