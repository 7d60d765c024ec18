//! An `AF_PACKET` socket and its mapped receive ring.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{io, slice};

use libc::{SOL_PACKET, sock_filter, tpacket2_hdr};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use rcp_core::Nanos;

use super::mapping::{CACHE_LINE, Mapping};
use super::socket::{bind, option, set_option};

/// Where the kernel puts what follows the Ethernet header in a slot.
const PAYLOAD_OFFSET: usize = (libc::TPACKET2_HDRLEN + 16).next_multiple_of(16);
/// A block is a power of two long, and this many slots or more keep its unused end small.
const MIN_SLOTS_PER_BLOCK: usize = 16;
/// A multiple of every page size.
const MIN_BLOCK_BYTES: usize = 64 << 10;
const RING_SLOTS: usize = 4096;
const MAX_RING_BYTES: usize = 16 << 20;

/// A raw socket for whole Ethernet frames. It hears nothing until it is bound.
#[derive(Debug)]
pub(crate) struct PacketSocket(OwnedFd);

impl PacketSocket {
    pub(crate) fn open() -> nix::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        socket(AddressFamily::Packet, SockType::Raw, flags, None).map(Self)
    }

    /// Starts to receive one EtherType on one interface, which is also where frames are sent.
    pub(crate) fn bind(&self, interface: u32, ether_type: u16) -> nix::Result<()> {
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: ether_type.to_be(),
            sll_ifindex: interface as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        bind(self, &address)
    }

    /// Replaces the classic BPF program that picks the frames to receive.
    pub(crate) fn set_filter(&self, program: &[sock_filter]) -> nix::Result<()> {
        let program =
            libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
        set_option(self, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
    }

    /// Opens or closes the interface's own filter for a multicast address. The kernel counts.
    pub(crate) fn set_member(&self, interface: u32, mac: [u8; 6], member: bool) -> nix::Result<()> {
        let mut request = libc::packet_mreq {
            mr_ifindex: interface as i32,
            mr_type: libc::PACKET_MR_MULTICAST as u16,
            mr_alen: mac.len() as u16,
            mr_address: [0; 8],
        };
        request.mr_address[..mac.len()].copy_from_slice(&mac);
        let name = if member { libc::PACKET_ADD_MEMBERSHIP } else { libc::PACKET_DROP_MEMBERSHIP };
        set_option(self, SOL_PACKET, name, &request)
    }

    /// How many frames have found the ring full since the last call.
    pub(crate) fn take_overflows(&self) -> u32 {
        // SAFETY: the structure is two integers.
        unsafe { option::<libc::tpacket_stats>(self, SOL_PACKET, libc::PACKET_STATISTICS) }
            .map_or(0, |statistics| statistics.tp_drops)
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A `TPACKET_V2` ring: each frame is visible as soon as it is written, which V3 does not promise.
#[derive(Debug)]
pub(crate) struct ReceiveRing {
    memory: Mapping,
    slot_bytes: usize,
    block_bytes: usize,
    blocks: usize,
    /// The offset of the slot that is filled next.
    next: usize,
}

impl ReceiveRing {
    /// Gives `socket` a ring for frames with up to `mtu` bytes after the Ethernet header.
    pub(crate) fn attach(socket: &PacketSocket, mtu: usize) -> io::Result<Self> {
        let slot_bytes = (PAYLOAD_OFFSET + mtu).next_multiple_of(CACHE_LINE);
        let block_bytes =
            (slot_bytes * MIN_SLOTS_PER_BLOCK).next_power_of_two().max(MIN_BLOCK_BYTES);
        let slots_per_block = block_bytes / slot_bytes;
        let blocks = RING_SLOTS.div_ceil(slots_per_block).min(MAX_RING_BYTES / block_bytes);
        let request = libc::tpacket_req {
            tp_block_size: block_bytes as u32,
            tp_block_nr: blocks as u32,
            tp_frame_size: slot_bytes as u32,
            tp_frame_nr: (blocks * slots_per_block) as u32,
        };
        let version = libc::tpacket_versions::TPACKET_V2 as libc::c_int;
        set_option(socket, SOL_PACKET, libc::PACKET_VERSION, &version)?;
        set_option(socket, SOL_PACKET, libc::PACKET_RX_RING, &request)?;
        let memory = Mapping::shared(socket, 0, blocks * block_bytes)?;
        Ok(Self { memory, slot_bytes, block_bytes, blocks, next: 0 })
    }

    pub(crate) fn slots(&self) -> usize {
        self.blocks * (self.block_bytes / self.slot_bytes)
    }

    /// Lends the oldest frame to `read`, with its time since the Unix epoch, and frees its slot. Returns false if there is none.
    /// A frame that was longer than a slot comes cut short.
    #[inline]
    pub(crate) fn pop(&mut self, read: impl FnOnce(&[u8], Nanos)) -> bool {
        let status = self.memory.word(self.next);
        if status.load(Acquire) & libc::TP_STATUS_USER == 0 {
            return false;
        }
        // SAFETY: the status says that the kernel has written the slot's header and the frame
        // that it describes, and leaves both alone until the status is reset.
        let (frame, header) = unsafe {
            let header = self.memory.at(self.next, size_of::<tpacket2_hdr>());
            let header = header.cast::<tpacket2_hdr>().read();
            let (start, len) = (usize::from(header.tp_mac), header.tp_snaplen as usize);
            (slice::from_raw_parts(self.memory.at(self.next + start, len), len), header)
        };
        // The kernel has written these lines on another core: fetch them together, not in turn.
        let following = self.slot_after(self.next);
        for line in [self.next + 2 * CACHE_LINE, self.next + 3 * CACHE_LINE, following] {
            self.memory.prefetch(line);
        }
        read(frame, Nanos::from_secs(header.tp_sec.into()) + Nanos(header.tp_nsec.into()));
        status.store(libc::TP_STATUS_KERNEL, Release);
        self.next = following;
        true
    }

    fn slot_after(&self, slot: usize) -> usize {
        let block_end = (slot | (self.block_bytes - 1)) + 1;
        if slot + 2 * self.slot_bytes <= block_end {
            slot + self.slot_bytes
        } else if block_end < self.blocks * self.block_bytes {
            block_end
        } else {
            0
        }
    }
}
