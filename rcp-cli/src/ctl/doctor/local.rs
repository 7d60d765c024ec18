//! The checks of this host.

use std::io;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;
use rcp_sys::diagnosis::{self, Moderation, Prober};
use rcp_sys::{Config, Interface, LinkError, LinkKind};

use super::finding::{Check, Finding, Report};

/// A peer keeps half the receive queue in flight, and a fast link needs several hundred frames.
const AMPLE_RECEIVE_FRAMES: u32 = 1024;
/// Each peer on the same host takes two descriptors, and each port two or three.
const AMPLE_DESCRIPTORS: u64 = 1024;

/// What it costs if either kind of path is missing.
pub const WITHOUT_RAW: &str = "Without raw frames, a round trip takes about twice as long";
pub const WITHOUT_UDP: &str =
    "Without UDP, bulk takes several times the CPU, and may stay below 10 Gb/s";

/// One link on which other hosts are examined.
pub struct Context {
    pub prober: Prober,
    pub config: Config,
    /// Never `Auto`.
    pub link: LinkKind,
    pub interface: Option<Interface>,
    pub is_keyed: bool,
    pub timeout: Duration,
}

/// Returns a context for each link that a socket would open sessions on, the preferred one first.
pub fn examine(config: Config, timeout: Duration) -> io::Result<(Report, Vec<Context>)> {
    let (link, wanted) = (config.chosen_link()?, config.wanted_interface()?);
    let key = config.chosen_key();
    let mut checks = vec![match &key {
        Ok(Some(_)) => Check::Key.ok("found, and private"),
        Ok(None) => Check::Key.warning(
            "open: anyone on the link can read and send",
            "make a key with `rcp-ctl keygen`, and drop --open or RCP_OPEN",
        ),
        Err(error) => Check::Key.failed_with(error),
    }];
    // The rest can be checked without a key.
    let (is_keyed, config) = match key {
        Ok(Some(key)) => (true, config.key(key)),
        _ => (false, config.open()),
    };

    // First, because the xdp link waits for a NIC that it, or the last program on it, has reset.
    let opened = Prober::open(&config, timeout);
    let first_link = match &opened {
        _ if link != LinkKind::Auto => link,
        Ok(prober) if prober.is_udp() => LinkKind::Udp,
        _ => LinkKind::Packet,
    };
    let has_fallen_back = link == LinkKind::Auto && first_link == LinkKind::Udp;
    let raw =
        has_fallen_back.then(|| Prober::open(&config.clone().link(LinkKind::Packet), timeout));
    let opening = match raw {
        Some(Err(error)) => {
            let text = error.to_string().replacen("; ", &format!(". {WITHOUT_RAW}; "), 1);
            Check::Privileges.failed_with(text).tolerated()
        }
        _ => check_opening(&opened, first_link),
    };
    let interfaces = match Interface::choose_all(wanted.as_deref()) {
        Ok(interfaces) => {
            // An interface that the link refuses must not also be listed as passed.
            if opening.check != Check::Interface {
                checks.extend(check_interfaces(&interfaces, first_link));
            }
            checks.push(opening);
            interfaces
        }
        Err(error) if opened.is_ok() || (link == LinkKind::Udp && wanted.is_none()) => {
            checks.extend([Check::Interface.failed_with(error).tolerated(), opening]);
            Vec::new()
        }
        Err(error) => {
            checks.push(Check::Interface.failed_with(error));
            Vec::new()
        }
    };

    let context = |prober, link, interface: Option<&Interface>| Context {
        prober,
        config: config.clone(),
        link,
        interface: interface.cloned(),
        is_keyed,
        timeout,
    };
    let mut contexts =
        Vec::from_iter(opened.map(|prober| context(prober, first_link, interfaces.first())));
    let adds_udp = link == LinkKind::Auto && first_link != LinkKind::Udp && !contexts.is_empty();
    let more = interfaces.iter().skip(1).map(|interface| (first_link, interface));
    let udp = interfaces.iter().filter(|it| adds_udp && is_keyed && !it.ips.is_empty());
    for (link, interface) in more.chain(udp.map(|interface| (LinkKind::Udp, interface))) {
        match Prober::open(&config.clone().link(link).interface(&interface.name), timeout) {
            Ok(prober) => contexts.push(context(prober, link, Some(interface))),
            Err(error) => checks.push(Check::Path.failed_with(error).tolerated()),
        }
    }
    checks.extend(interfaces.iter().filter(|_| adds_udp).filter_map(|it| check_udp(it, is_keyed)));
    checks.push(check_limits(contexts.iter().map(|it| &it.prober).find(|it| it.is_udp()))?);
    let nics =
        interfaces.iter().map(diagnosis::interrupt_moderation).collect::<io::Result<Vec<_>>>()?;
    checks.extend(check_moderation(&nics.concat()));
    if let Some(interface) = interfaces.first() {
        checks.extend(match link {
            LinkKind::Xdp => contexts.first().map(|it| check_xdp(&it.prober)),
            _ => Some(rehearse_xdp(interface, &config)),
        });
    }
    Ok((Report::new("this host", checks), contexts))
}

/// One that does not work is only a warning, while another does.
fn check_interfaces(interfaces: &[Interface], link: LinkKind) -> Vec<Finding> {
    let findings =
        Vec::from_iter(interfaces.iter().map(|interface| check_interface(interface, link)));
    if findings.iter().all(Finding::has_failed) {
        findings
    } else {
        findings.into_iter().map(Finding::tolerated).collect()
    }
}

/// Why UDP beside raw frames is not among the paths that are checked.
fn check_udp(Interface { name, ips, .. }: &Interface, is_keyed: bool) -> Option<Finding> {
    if ips.is_empty() {
        let cause = format!("{name} has no IP address. {WITHOUT_UDP}");
        return Some(Check::Path.warning(cause, "give it one; a link-local IPv6 address will do"));
    }
    let note =
        "without a key, UDP answers only inside a session; `rcp-ctl stat` shows whether it works";
    (!is_keyed).then(|| Check::Path.ok(note))
}

fn check_interface(interface: &Interface, link: LinkKind) -> Finding {
    let Interface { name, mtu, .. } = interface;
    if !interface.has_carrier {
        let remedy = "check its cable and switch port, or choose another with --interface";
        Check::Interface.failed(format_args!("{name} has no carrier"), remedy)
    } else if link == LinkKind::Udp && interface.ips.is_empty() {
        let remedy = "give it one, choose another with --interface, or use --link packet";
        Check::Interface.failed(format_args!("{name} has no IP address for the udp link"), remedy)
    } else {
        Check::Interface.ok(format_args!("{name} is up, with an MTU of {mtu}"))
    }
}

fn check_opening(opened: &io::Result<Prober>, link: LinkKind) -> Finding {
    match opened {
        Ok(_) if link == LinkKind::Udp => Check::Privileges.ok("the udp link needs none"),
        Ok(_) if geteuid().is_root() => Check::Privileges.ok("raw frames are allowed"),
        Ok(_) => Check::Privileges
            .ok("raw frames are allowed to rcp-ctl; `setcap` is needed for each program"),
        Err(error) => check_that_fails(error, link).failed_with(error),
    }
}

fn check_that_fails(error: &io::Error, link: LinkKind) -> Check {
    match link_error(error) {
        Some(LinkError::MissingPrivilege { .. }) if link != LinkKind::Xdp => Check::Privileges,
        Some(
            LinkError::MissingPrivilege { .. }
            | LinkError::XdpUnsupported { .. }
            | LinkError::MemoryLockLimit { .. },
        ) => Check::Xdp,
        Some(_) => Check::Interface,
        None => Check::Settings,
    }
}

/// The other links have rings of their own, which no setting limits.
fn check_limits(udp: Option<&Prober>) -> io::Result<Finding> {
    let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(match udp.map(Prober::receive_frames) {
        Some(frames @ ..AMPLE_RECEIVE_FRAMES) => Check::Limits.warning(
            format_args!("a UDP socket holds only {frames} frames, which limits bandwidth"),
            "run `sudo sysctl -w net.core.rmem_max=8388608 net.core.wmem_max=4194304`",
        ),
        _ if descriptors < AMPLE_DESCRIPTORS => Check::Limits.warning(
            format_args!("only {descriptors} open files, which limits ports and same-host peers"),
            format_args!("run `ulimit -n {AMPLE_DESCRIPTORS}`"),
        ),
        Some(frames) => {
            Check::Limits.ok(format_args!("{descriptors} open files, {frames} frames in a socket"))
        }
        None => Check::Limits.ok(format_args!("{descriptors} open files")),
    })
}

/// A NIC that is not seen from here, or whose driver does not say, is not reported.
fn check_moderation(nics: &[Moderation]) -> Option<Finding> {
    let (mut causes, mut commands) = (Vec::new(), Vec::new());
    for Moderation { nic, rx_usecs, is_adaptive, .. } in nics {
        let (setting, adaptive_off) = match (is_adaptive, rx_usecs) {
            (false, 0) => continue,
            (false, _) => (format!("rx-usecs {rx_usecs}"), ""),
            // A driver refuses to hear of a setting that it lacks.
            (true, _) => ("adaptive-rx on".into(), "adaptive-rx off "),
        };
        let quoted = shlex::try_quote(nic).unwrap_or_default();
        causes.push(format!("{nic} ({setting})"));
        commands.push(format!("`sudo ethtool -C {quoted} {adaptive_off}rx-usecs 0`"));
    }
    if causes.is_empty() {
        return nics.first().map(|_| Check::Moderation.ok("interrupts are not held back"));
    }
    Some(Check::Moderation.warning(
        format_args!(
            "interrupts are held back on {}, which adds to round trips",
            causes.join(", ")
        ),
        format_args!(
            "for the shortest round trips, at more CPU time under load, run {}",
            commands.join(" and ")
        ),
    ))
}

fn check_xdp(prober: &Prober) -> Finding {
    match prober.caveat() {
        Some(caveat) => Check::Xdp.failed_with(caveat).tolerated(),
        None => Check::Xdp.ok(prober.description()),
    }
}

fn rehearse_xdp(interface: &Interface, config: &Config) -> Finding {
    match diagnosis::rehearse_xdp(interface, config) {
        Ok(()) => Check::Xdp.ok("available; --link xdp attaches it, and shows the mode"),
        Err(error) => Check::Xdp.ok(format_args!("not asked for, and not available: {error}")),
    }
}

fn link_error(error: &io::Error) -> Option<&LinkError> {
    error.get_ref()?.downcast_ref()
}
