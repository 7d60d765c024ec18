//! One UDP socket for both versions of IP, with segmentation offload both ways.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};

use foldhash::HashMap;
use nix::sys::socket::{setsockopt, sockopt};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rcp_core::{Host, Multicast};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use super::address::{host_of, ip_of, ipv4_group, ipv6_group, shared_udp_port};
use crate::link::buffers;

/// The longest datagram, and the most that the kernel makes of a run of them.
pub(super) const DATAGRAM_BYTES: usize = 64 << 10;
/// How many datagrams one call receives.
pub(super) const DATAGRAMS_PER_CALL: usize = 8;
/// For how many peers a socket remembers the address that they dialled.
const REMEMBERED_PEERS: usize = 1 << 15;

/// Room for what one call receives.
pub(super) type Buffers = [[u8; DATAGRAM_BYTES]; DATAGRAMS_PER_CALL];

/// Where multicast goes out, and on which link a link-local address lies.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Egress {
    /// Zero leaves it to the routing table.
    pub interface: u32,
    pub ipv4: Option<Ipv4Addr>,
}

#[derive(Debug)]
pub(super) struct UdpSocket {
    socket: Socket,
    state: UdpSocketState,
    egress: Egress,
    is_dual_stack: bool,
    is_shared: bool,
    can_segment: bool,
    was_empty: bool,
    /// A host with several addresses must answer from the one that was dialled.
    dialled: HashMap<(Host, u16), IpAddr>,
}

impl UdpSocket {
    /// A socket for a port that only this process has.
    pub(super) fn owned(port: u16, egress: Egress) -> io::Result<Self> {
        Self::bind(port, false, egress)
    }

    /// A socket that hears `set`, beside those of other processes.
    pub(super) fn shared(set: Multicast, egress: Egress) -> io::Result<Self> {
        let this = Self::bind(shared_udp_port(set.port), true, egress)?;
        // Where there is no multicast, senders can still reach the socket by unicast.
        let socket = &this.socket;
        let _ = socket.set_multicast_all_v4(false);
        let _ = socket.set_multicast_all_v6(false);
        let _ = socket.join_multicast_v6(&ipv6_group(set), egress.interface);
        let set = if set == Multicast::EVERYONE { Multicast::ECHOES } else { set };
        if set.selector.is_some() {
            let interface = InterfaceIndexOrAddress::Index(egress.interface);
            let _ = socket.join_multicast_v4_n(&ipv4_group(set), &interface);
        }
        Ok(this)
    }

    fn bind(port: u16, is_shared: bool, egress: Egress) -> io::Result<Self> {
        let (socket, any) = match Socket::new(Domain::IPV6, Type::DGRAM, None) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                (Socket::new(Domain::IPV4, Type::DGRAM, None)?, Ipv4Addr::UNSPECIFIED.into())
            }
            socket => (socket?, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
        };
        // The same-host link serves this host's listeners.
        socket.set_multicast_loop_v4(false)?;
        if any.is_ipv6() {
            socket.set_only_v6(false)?;
            socket.set_multicast_loop_v6(false)?;
            let _ = socket.set_multicast_if_v6(egress.interface);
        }
        socket.set_broadcast(true)?;
        socket.set_reuse_address(is_shared)?;
        buffers::grow_for_sending(&socket);
        buffers::grow_for_receiving(&socket);
        socket.bind(&SocketAddr::new(any, port).into())?;

        // This forbids fragments and turns on GRO, and also reports that would only cost time.
        let state = UdpSocketState::new((&socket).into())?;
        setsockopt(&socket, sockopt::ReceiveTimestampns, &false)?;
        let _ = socket.set_recv_tos_v4(false);
        let _ = socket.set_recv_tclass_v6(false);
        Ok(Self {
            can_segment: state.max_gso_segments() > 1,
            was_empty: true,
            is_dual_stack: any.is_ipv6(),
            dialled: HashMap::default(),
            socket,
            state,
            egress,
            is_shared,
        })
    }

    pub(super) fn is_shared(&self) -> bool {
        self.is_shared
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
        (host, port): (Host, u16),
        frames: &[u8],
        frame_size: usize,
    ) -> io::Result<()> {
        let ip = ip_of(host);
        let src_ip = match ip {
            // The source picks the interface, even where no route covers the address.
            IpAddr::V4(ip) if ip.is_multicast() || ip.is_broadcast() => {
                self.egress.ipv4.map(IpAddr::V4)
            }
            _ => self.dialled.get(&(host, port)).copied(),
        };
        let destination = if self.is_dual_stack && ip.is_ipv6() {
            SocketAddrV6::new(host.bytes.into(), port, 0, self.egress.interface).into()
        } else {
            SocketAddr::new(ip, port)
        };
        let segment_size = Some(frame_size);
        let transmit = Transmit { destination, ecn: None, contents: frames, segment_size, src_ip };
        self.state.try_send((&self.socket).into(), &transmit).inspect_err(|error| {
            match error.raw_os_error() {
                // The device cannot compute checksums, which older kernels need for segmenting.
                Some(libc::EIO) => self.can_segment = false,
                // The source address may have gone.
                Some(libc::EINVAL | libc::ENETUNREACH) => _ = self.dialled.remove(&(host, port)),
                _ => {}
            }
        })
    }

    /// Hands what one call receives to `sink`. Returns whether more may be waiting.
    pub(super) fn receive(
        &mut self,
        buffers: &mut Buffers,
        mut sink: impl FnMut(Host, &[u8]),
    ) -> bool {
        let mut reports = [RecvMeta::default(); DATAGRAMS_PER_CALL];
        let mut slices = buffers.each_mut().map(|buffer| IoSliceMut::new(buffer));
        // After a silence, looking for a second datagram would only delay the first.
        let slices = &mut slices[..if self.was_empty { 1 } else { DATAGRAMS_PER_CALL }];
        let count = self.state.recv((&self.socket).into(), slices, &mut reports).unwrap_or(0);
        self.was_empty = count == 0;
        for (report, buffer) in reports[..count].iter().zip(buffers) {
            let source = host_of(report.addr.ip());
            if let Some(own) = report.dst_ip.filter(|_| !self.is_shared) {
                self.remember((source, report.addr.port()), own.to_canonical());
            }
            for frame in buffer[..report.len].chunks(report.stride.max(1)) {
                sink(source, frame);
            }
        }
        count == DATAGRAMS_PER_CALL
    }

    fn remember(&mut self, peer: (Host, u16), own: IpAddr) {
        // A peer's next frame teaches it again.
        if self.dialled.len() >= REMEMBERED_PEERS {
            self.dialled.clear();
        }
        self.dialled.insert(peer, own);
    }
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
