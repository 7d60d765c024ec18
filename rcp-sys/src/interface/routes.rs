//! The kernel's routing table.

use std::io;
use std::net::{IpAddr, SocketAddr};

use neli::consts::nl::NlmF;
use neli::consts::rtnl::{RtAddrFamily, RtScope, RtTable, Rta, Rtm, Rtn, Rtprot};
use neli::rtnl::{Rtmsg, RtmsgBuilder};
use socket2::{Domain, Socket, Type};

use super::netlink::{Netlink, complete};

/// The start of any request about routes, with every field zero.
pub(crate) fn route_message() -> RtmsgBuilder {
    RtmsgBuilder::default()
        .rtm_family(RtAddrFamily::Unspecified)
        .rtm_dst_len(0)
        .rtm_src_len(0)
        .rtm_tos(0)
        .rtm_table(RtTable::Unspec)
        .rtm_protocol(Rtprot::Unspec)
        .rtm_scope(RtScope::Universe)
        .rtm_type(Rtn::Unspec)
}

/// The address from which a socket would send there, after `prepare` has set its options.
/// Connecting a datagram socket sends nothing, and has the routing table choose.
pub(crate) fn source_towards(
    to: SocketAddr,
    prepare: impl FnOnce(&Socket) -> io::Result<()>,
) -> Option<IpAddr> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None).ok()?;
    prepare(&socket).and_then(|()| socket.connect(&to.into())).ok()?;
    Some(socket.local_addr().ok()?.as_socket()?.ip().to_canonical())
}

/// The devices that have a default route, the most preferred first.
pub(super) fn default_routes() -> io::Result<Vec<u32>> {
    let parse = |route: &Rtmsg| {
        let number = |kind| route.rtattrs().get_attr_handle().get_attr_payload_as::<u32>(kind).ok();
        if *route.rtm_dst_len() != 0 || *route.rtm_table() != RtTable::Main {
            return None;
        }
        Some((u8::from(route.rtm_family()), number(Rta::Priority).unwrap_or(0), number(Rta::Oif)?))
    };
    let request = complete(route_message().build());
    let mut routes = Netlink::routing()?.request(Rtm::Getroute, NlmF::DUMP, request, parse)?;
    routes.sort_unstable();
    Ok(routes.into_iter().map(|(_, _, device)| device).collect())
}
