//! Hearing from ICMP that nobody has a UDP port.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::sockopt::{Ipv4RecvErr, Ipv6RecvErr};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt};

/// Has the kernel queue errors, which it otherwise drops for a socket that is not connected.
/// Each also fails one send or receive.
pub(super) fn enable(socket: &impl AsFd) {
    _ = setsockopt(socket, Ipv4RecvErr, &true);
    _ = setsockopt(socket, Ipv6RecvErr, &true);
}

/// Takes one error from the queue. Returns where its datagram was sent, if it says "port unreachable".
pub(super) fn take(socket: &impl AsFd) -> io::Result<Option<SocketAddr>> {
    let mut space = [0; 512];
    let (socket, flags) =
        (socket.as_fd().as_raw_fd(), MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT);
    let no_payload: &mut [IoSliceMut<'_>] = &mut [];
    let report = recvmsg::<SockaddrStorage>(socket, no_payload, Some(&mut space), flags)?;
    let is_refusal = report.cmsgs().into_iter().flatten().any(|message| match message {
        ControlMessageOwned::Ipv4RecvErr(error, _) | ControlMessageOwned::Ipv6RecvErr(error, _) => {
            error.ee_errno == libc::ECONNREFUSED as u32
        }
        _ => false,
    });
    Ok(report.address.filter(|_| is_refusal).and_then(|to| {
        let v4 = to.as_sockaddr_in().map(|to| (IpAddr::V4(to.ip()), to.port()));
        v4.or(to.as_sockaddr_in6().map(|to| (to.ip().to_canonical(), to.port()))).map(Into::into)
    }))
}
