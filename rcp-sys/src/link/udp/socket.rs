//! One UDP socket for both versions of IP, with segmentation offload both ways.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd};

use foldhash::HashMap;
use nix::sys::socket::{setsockopt, sockopt};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rcp_core::{Host, Multicast};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use super::address::{host_of, ipv4_group, ipv6_group, link_port, shared_udp_port};
use super::confinement::{Confinement, Filter};
use super::neighbours::SendBuffer;
use super::tables::Tables;
use crate::link::{Stamp, buffers};
use crate::os::socket::{send_frame, send_segmented, steer_to_oldest};

/// The longest datagram, and the most that the kernel makes of a run of them.
pub(super) const DATAGRAM_BYTES: usize = 64 << 10;
/// How many datagrams one call receives.
pub(super) const DATAGRAMS_PER_CALL: usize = 8;
/// For how many peers a socket remembers the local address that they sent to.
const REMEMBERED_PEERS: usize = 1 << 15;

/// Room for what one call receives.
pub(super) type Buffers = [[u8; DATAGRAM_BYTES]; DATAGRAMS_PER_CALL];

/// Where a link's sockets are.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placement {
    /// Where multicast goes out, and on which link a link-local address lies. Zero leaves that to
    /// the routing table.
    pub interface: u32,
    /// The source of IPv4 multicast.
    pub ipv4: Option<Ipv4Addr>,
    pub confinement: Confinement,
}

impl Placement {
    /// The same for a socket that is bound to no address, and so needs the address's interface.
    pub(super) fn for_multicast(mut self) -> Self {
        if self.confinement.address.is_some() {
            self.confinement.device = NonZeroU32::new(self.interface);
        }
        self
    }

    /// The same on the interface that has replaced its own.
    pub(super) fn on(mut self, interface: u32) -> Self {
        self.confinement.device = self.confinement.device.and(NonZeroU32::new(interface));
        Self { interface, ..self }
    }

    pub(super) fn socket_address(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.interface).into(),
        }
    }
}

/// Who else may bind a socket's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sharing {
    Nobody,
    /// The listeners of a set, who all get its multicast.
    Listeners,
    /// The port's owner, whom this socket helps.
    Owner,
}

#[derive(Debug)]
pub(super) struct UdpSocket {
    socket: Socket,
    /// Sends in the socket's place, once dead hosts have filled its buffer.
    extra_sender: Option<Socket>,
    pub(super) send_buffer: SendBuffer,
    state: UdpSocketState,
    placement: Placement,
    /// `None` if the kernel lets in nothing that it should not.
    filter: Option<Filter>,
    /// The set that it hears, beside other processes.
    set: Option<Multicast>,
    /// Which of the link's lanes it is.
    lane: u16,
    /// Its own address, if it is connected.
    connected_from: Option<IpAddr>,
    /// Whether a call has failed. A connected socket is then given up, whatever the cause.
    has_failed: bool,
    can_segment: bool,
    was_empty: bool,
    /// A host with several addresses must answer from the one that the peer sent to.
    local_ips: HashMap<(IpAddr, u16), IpAddr>,
}

impl UdpSocket {
    /// A socket for a port that only this process has.
    pub(super) fn owned(port: u16, placement: Placement) -> io::Result<Self> {
        Self::bind(port, Sharing::Nobody, placement)
    }

    /// A socket on any free port, which all the link's ports may use.
    pub(super) fn common(lane: u16, placement: Placement) -> io::Result<Self> {
        Ok(Self { lane, ..Self::owned(0, placement)? })
    }

    /// A socket that hears `set`, beside those of other processes.
    pub(super) fn shared(set: Multicast, placement: Placement) -> io::Result<Self> {
        let (port, placement) = (shared_udp_port(set.port), placement.for_multicast());
        let this = Self { set: Some(set), ..Self::bind(port, Sharing::Listeners, placement)? };
        let _ = this.socket.set_multicast_all_v4(false);
        let _ = this.socket.set_multicast_all_v6(false);
        this.set_member(true);
        Ok(this)
    }

    /// Follows its interface to the one that has replaced it. Returns false if that takes a new
    /// socket: moving one from a device to another needs `CAP_NET_RAW`.
    pub(super) fn move_to(&mut self, placement: Placement) -> bool {
        let placement = if self.is_shared() { placement.for_multicast() } else { placement };
        let is_ipv6 = self.socket.local_addr().is_ok_and(|own| own.is_ipv6());
        _ = placement.confinement.apply(&self.socket, is_ipv6);
        let device = self.socket.device_index_v4().ok().flatten();
        if device.is_some() && device != placement.confinement.device {
            return false;
        }
        let _ = self.socket.set_multicast_if_v6(placement.interface);
        self.set_member(false);
        (self.placement, self.extra_sender) = (placement, None);
        self.filter = self.filter.as_ref().map(|_| Filter::new(placement.confinement));
        self.set_member(true);
        true
    }

    /// A socket like this one on another device, where its port is free.
    pub(super) fn reopen(&self, placement: Placement) -> io::Result<Self> {
        match self.set {
            Some(set) => Self::shared(set, placement),
            None => Ok(Self { lane: self.lane, ..Self::owned(self.port()?, placement)? }),
        }
    }

    pub(super) fn interface(&self) -> u32 {
        self.placement.interface
    }

    /// Where there is no multicast, senders can still reach the socket by unicast.
    fn set_member(&self, is_member: bool) {
        let (Some(set), socket, index) = (self.set, &self.socket, self.placement.interface) else {
            return;
        };
        let v6 = if is_member { Socket::join_multicast_v6 } else { Socket::leave_multicast_v6 };
        let v4 = if is_member { Socket::join_multicast_v4_n } else { Socket::leave_multicast_v4_n };
        let _ = v6(socket, &ipv6_group(set), index);
        let set = if set == Multicast::EVERYONE { Multicast::ECHOES } else { set };
        if set.selector.is_some() {
            let _ = v4(socket, &ipv4_group(set), &InterfaceIndexOrAddress::Index(index));
        }
    }

    fn bind(port: u16, sharing: Sharing, placement: Placement) -> io::Result<Self> {
        let (socket, state) = open(port, sharing, placement)?;
        let (is_shared, confinement) = (sharing == Sharing::Listeners, placement.confinement);
        let needs_filter =
            confinement.device.is_some() || (is_shared && confinement.address.is_some());
        Ok(Self {
            extra_sender: None,
            send_buffer: SendBuffer::default(),
            filter: needs_filter.then(|| Filter::new(confinement)),
            can_segment: state.max_gso_segments() > 1,
            connected_from: None,
            has_failed: false,
            was_empty: true,
            local_ips: HashMap::default(),
            socket,
            state,
            placement,
            set: None,
            lane: 0,
        })
    }

    /// A second socket on this port, which sends to `peer` and gets all that comes from there.
    pub(super) fn connect(&self, peer: (IpAddr, u16)) -> io::Result<Self> {
        let own = self.source_for(peer).ok_or(ErrorKind::AddrNotAvailable)?;
        let mut placement = self.placement;
        placement.confinement.address = Some(own);
        // This opens the port to the same user alone, and only for the moment.
        self.socket.set_reuse_port(true)?;
        let bound = self.port().and_then(|port| Self::bind(port, Sharing::Owner, placement));
        self.socket.set_reuse_port(self.extra_sender.is_some())?;
        let (lane, can_segment) = (self.lane, self.can_segment);
        let mut this = Self { connected_from: Some(own), lane, can_segment, ..bound? };
        buffers::grow_for_receiving(&this.socket);
        this.socket.connect(&placement.socket_address(peer.0, peer.1).into())?;
        if this.socket.device_index_v4().ok() == Some(placement.confinement.device) {
            // The kernel now checks all that the filter would.
            this.filter = None;
            _ = setsockopt(&this.socket, sockopt::Ipv4PacketInfo, &false);
            _ = setsockopt(&this.socket, sockopt::Ipv6RecvPacketInfo, &false);
        }
        Ok(this)
    }

    /// Leaves the peer's datagrams to the port's owner again. Closing would not, while a forked
    /// child has the socket open, and neither would an unconnected socket.
    pub(super) fn disconnect(&self) {
        _ = self.socket.local_addr().and_then(|itself| self.socket.connect(&itself));
    }

    /// Whether this connected socket can send to `peer` in its owner's place.
    #[inline]
    pub(super) fn can_replace(&self, owner: &Self, peer: (IpAddr, u16)) -> bool {
        !self.has_failed && self.connected_from == owner.source_for(peer)
    }

    /// Sends through a new socket on the same port from now on, which has an empty buffer. What
    /// waits in the old one still leaves if its neighbour answers.
    pub(super) fn renew_send_buffer(&mut self) -> io::Result<()> {
        if self.connected_from.is_some() {
            self.has_failed = true;
            return Ok(());
        }
        self.send_buffer = SendBuffer::default();
        let port = self.port()?;
        // This opens the port to the same user alone, and the steering gives a joiner nothing.
        self.socket.set_reuse_port(true)?;
        let (extra_sender, _) = open(port, Sharing::Owner, self.placement)?;
        steer_to_oldest(&extra_sender)?;
        self.extra_sender = Some(extra_sender);
        Ok(())
    }

    pub(super) fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.as_socket().map_or(0, |own| own.port()))
    }

    /// The interface's IPv4 address has changed.
    pub(super) fn set_multicast_source(&mut self, ipv4: Option<Ipv4Addr>) {
        self.placement.ipv4 = ipv4;
    }

    pub(super) fn is_shared(&self) -> bool {
        self.set.is_some()
    }

    /// Whether [`Self::send`] takes more than one frame.
    pub(super) fn can_segment(&self) -> bool {
        self.can_segment
    }

    /// How much the kernel may spend on datagrams that wait here.
    pub(super) fn receive_buffer_bytes(&self) -> io::Result<usize> {
        self.socket.recv_buffer_size()
    }

    /// Sends `frames`, which lie back to back and have `frame_size` bytes each but for the last.
    pub(super) fn send(
        &mut self,
        (ip, port): (IpAddr, u16),
        frames: &[u8],
        frame_size: usize,
    ) -> io::Result<()> {
        if self.connected_from.is_some() {
            let sent = if frames.len() == frame_size {
                send_frame(&self.socket, frames).map_err(Into::into)
            } else {
                send_segmented(&self.socket, frames, frame_size as u16)
            };
            return self.note_failure(sent);
        }
        let src_ip = match (ip, self.placement.confinement.address) {
            (_, Some(own)) => Some(own),
            // The source picks the interface, even where no route covers the address.
            (IpAddr::V4(ip), None) if ip.is_multicast() || ip.is_broadcast() => {
                self.placement.ipv4.map(IpAddr::V4)
            }
            _ => self.source_for((ip, port)),
        };
        let destination = self.placement.socket_address(ip, port);
        let segment_size = Some(frame_size);
        let transmit = Transmit { destination, ecn: None, contents: frames, segment_size, src_ip };
        let socket = self.extra_sender.as_ref().unwrap_or(&self.socket);
        self.state.try_send(socket.into(), &transmit).inspect_err(|error| {
            match error.raw_os_error() {
                // The device cannot compute checksums, which older kernels need for segmenting.
                Some(libc::EIO) => self.can_segment = false,
                // The source address may have gone.
                Some(libc::EINVAL | libc::ENETUNREACH) => _ = self.local_ips.remove(&(ip, port)),
                _ => {}
            }
        })
    }

    /// Hands what one call receives to `sink`. Returns whether more may be waiting.
    pub(super) fn receive(
        &mut self,
        buffers: &mut Buffers,
        tables: &mut Tables,
        mut sink: impl FnMut(Host, &[u8], Stamp),
    ) -> bool {
        let mut reports = [RecvMeta::default(); DATAGRAMS_PER_CALL];
        let mut slices = buffers.each_mut().map(|buffer| IoSliceMut::new(buffer));
        // On a socket that was empty, looking for a second datagram would only delay the first.
        let slices = &mut slices[..if self.was_empty { 1 } else { DATAGRAMS_PER_CALL }];
        let received = self.state.recv((&self.socket).into(), slices, &mut reports);
        let count = self.note_failure(received).unwrap_or(0);
        self.was_empty = count == 0;
        for (report, buffer) in reports[..count].iter().zip(buffers) {
            if self.filter.as_mut().is_some_and(|filter| !filter.admits(report, tables)) {
                continue;
            }
            let (ip, port) = (report.addr.ip().to_canonical(), report.addr.port());
            let source = Host { lane: self.lane, ..host_of(ip) };
            if let Some(own) = report.dst_ip.filter(|_| self.set.is_none()) {
                self.remember((ip, port), own.to_canonical());
            }
            for frame in buffer[..report.len].chunks(report.stride.max(1)) {
                sink(
                    Host { link_port: link_port(frame, port), ..source },
                    frame,
                    report.timestamp.map(Into::into),
                );
            }
        }
        count == DATAGRAMS_PER_CALL
    }

    #[inline]
    fn note_failure<T>(&mut self, result: io::Result<T>) -> io::Result<T> {
        result.inspect_err(|error| self.has_failed |= error.kind() != ErrorKind::WouldBlock)
    }

    /// The local address that `peer` has last sent to.
    #[inline]
    fn source_for(&self, peer: (IpAddr, u16)) -> Option<IpAddr> {
        self.local_ips.get(&peer).copied()
    }

    fn remember(&mut self, peer: (IpAddr, u16), own: IpAddr) {
        // Each peer's next frame restores its entry.
        if self.local_ips.len() >= REMEMBERED_PEERS {
            self.local_ips.clear();
        }
        self.local_ips.insert(peer, own);
    }
}

fn open(port: u16, sharing: Sharing, placement: Placement) -> io::Result<(Socket, UdpSocketState)> {
    let new = |ip: IpAddr| {
        let own = placement.socket_address(ip, port);
        Socket::new(Domain::for_address(own), Type::DGRAM, None).map(|socket| (socket, own))
    };
    let (socket, own) = match placement.confinement.address {
        Some(address) if sharing != Sharing::Listeners => new(address)?,
        _ => match new(Ipv6Addr::UNSPECIFIED.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                new(Ipv4Addr::UNSPECIFIED.into())?
            }
            dual_stack => dual_stack?,
        },
    };
    // The same-host link serves this host's listeners.
    socket.set_multicast_loop_v4(false)?;
    if own.is_ipv6() {
        socket.set_only_v6(false)?;
        socket.set_multicast_loop_v6(false)?;
        let _ = socket.set_multicast_if_v6(placement.interface);
    }
    socket.set_broadcast(true)?;
    placement.confinement.apply(&socket, own.is_ipv6())?;
    socket.set_reuse_address(sharing == Sharing::Listeners)?;
    buffers::grow_for_sending(&socket);
    if sharing == Sharing::Owner {
        socket.set_reuse_port(true)?;
    } else {
        buffers::grow_for_receiving(&socket);
    }
    socket.bind(&own.into())?;

    // This forbids fragments, and turns on GRO, time stamps, and reports that would only cost time.
    let state = UdpSocketState::new((&socket).into())?;
    let _ = socket.set_recv_tos_v4(false);
    let _ = socket.set_recv_tclass_v6(false);
    Ok((socket, state))
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
