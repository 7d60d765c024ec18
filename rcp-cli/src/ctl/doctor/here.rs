//! The checks of this host.

use std::io::{self, ErrorKind};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;
use rcp_sys::diagnosis::{self, Prober};
use rcp_sys::{Config, Interface, LinkError, LinkKind, RcpSocket};

use super::finding::{Check, Finding, Report};

/// A peer keeps half the receive queue in flight, and a fast link needs several hundred frames.
const AMPLE_RECEIVE_FRAMES: u32 = 1024;
/// Each peer on the same host takes two descriptors, and each port two or three.
const AMPLE_DESCRIPTORS: u64 = 1024;

/// What it takes to examine other hosts.
pub struct Outfit {
    pub prober: Prober,
    pub config: Config,
    pub link: LinkKind,
    pub interface: Option<Interface>,
    pub is_keyed: bool,
    pub patience: Duration,
}

/// There is no outfit if no link can be opened.
pub fn examine(config: Config, patience: Duration) -> io::Result<(Report, Option<Outfit>)> {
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

    let interface = Interface::choose(wanted.as_deref());
    let needs_interface = link != LinkKind::Udp || wanted.is_some();
    checks.push(match &interface {
        Ok(interface) => check_interface(interface, link),
        Err(error) if needs_interface => Check::Interface.failed_with(error),
        Err(error) => Check::Interface.failed_with(error).tolerated(),
    });
    let interface = interface.ok();

    let opened = (interface.is_some() || !needs_interface).then(|| Prober::open(&config, patience));
    checks.extend(opened.as_ref().map(|opened| check_opening(opened, link)));
    let prober = opened.and_then(Result::ok);
    checks.push(check_limits(prober.as_ref().filter(|_| link == LinkKind::Udp))?);
    checks.extend(interface.as_ref().map(|interface| check_xdp(interface, &config, link)));

    let outfit =
        prober.map(|prober| Outfit { prober, config, link, interface, is_keyed, patience });
    Ok((Report::new("this host", checks), outfit))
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
        Err(error) => match link_error(error) {
            Some(LinkError::MissingPrivilege { .. }) => Check::Privileges.failed_with(error),
            Some(_) => Check::Interface.failed_with(error),
            None => Check::Settings.failed_with(error),
        },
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

fn check_xdp(interface: &Interface, config: &Config, link: LinkKind) -> Finding {
    if link != LinkKind::Xdp {
        return match diagnosis::rehearse_xdp(interface, config) {
            Ok(()) => Check::Xdp.ok("available; --link xdp attaches it, and shows the mode"),
            Err(error) => Check::Xdp.ok(format_args!("not asked for, and not available: {error}")),
        };
    }
    match RcpSocket::bind_with(":0", config) {
        Ok(socket) => Check::Xdp.ok(socket.link().description),
        // That is most likely the very program that is being looked into.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            Check::Xdp.failed_with(error).tolerated()
        }
        Err(error) => Check::Xdp.failed_with(error),
    }
}

fn link_error(error: &io::Error) -> Option<&LinkError> {
    error.get_ref()?.downcast_ref()
}
