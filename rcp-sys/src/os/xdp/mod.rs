//! An `AF_XDP` socket, with the memory in which its frames lie.
//!
//! The memory is cut into chunks, and each has one holder at a time. Receive chunks go round from
//! the fill ring through the kernel to the receive ring. Send chunks go round from the free list
//! through the send ring and the kernel to the completion ring.

mod ring;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, ptr, slice};

use libc::{SOL_XDP, xdp_desc};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};

use super::mapping::{CACHE_LINE, Mapping};
use super::socket::{bind, option, set_option};
use ring::Ring;

/// The smaller of the two chunk sizes that every kernel takes.
const SMALL_CHUNK: usize = 2048;
const LARGE_CHUNK: usize = 4096;
/// What the kernel keeps free in front of a received frame, `XDP_PACKET_HEADROOM`.
const HEADROOM: usize = 256;

/// Whether a frame of this length may span chunks.
pub(crate) fn is_multi_buffer(frame_bytes: usize) -> bool {
    frame_bytes > SMALL_CHUNK - HEADROOM
}

/// How a socket's memory is divided.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    /// The longest Ethernet frame.
    pub frame_bytes: usize,
    /// How many chunks can wait to be read. This and the next are powers of two.
    pub waiting_chunks: u32,
    pub send_chunks: u32,
    /// Asks for zero-copy, with this many more chunks for the NIC to receive into.
    pub nic_chunks: Option<u32>,
}

impl Layout {
    /// How many of the longest frames can wait to be received.
    pub(crate) fn receive_frames(&self) -> usize {
        self.waiting_chunks as usize / self.frame_bytes.div_ceil(self.chunk_bytes() - HEADROOM)
    }

    /// How much memory is locked.
    pub(crate) fn bytes(&self) -> usize {
        (self.receive_chunks() + self.send_chunks) as usize * self.chunk_bytes()
    }

    /// Whether the NIC itself reads and writes the socket's memory.
    pub(crate) fn is_zero_copy(&self) -> bool {
        self.nic_chunks.is_some()
    }

    fn receive_chunks(&self) -> u32 {
        self.waiting_chunks + self.nic_chunks.unwrap_or(0)
    }

    /// Some NICs use only whole KiB of a buffer, which leaves 1,024 bytes of a small chunk.
    fn chunk_bytes(&self) -> usize {
        let is_large = is_multi_buffer(self.frame_bytes) || self.is_zero_copy();
        if is_large { LARGE_CHUNK } else { SMALL_CHUNK }
    }
}

/// A socket on one queue of an interface.
#[derive(Debug)]
pub(crate) struct XdpSocket {
    socket: OwnedFd,
    memory: Mapping,
    layout: Layout,
    fill: Ring<u64>,
    received: Ring<xdp_desc>,
    sending: Ring<xdp_desc>,
    completed: Ring<u64>,
    free_chunks: Vec<u64>,
    /// The start of a frame whose last chunk has yet to be read.
    partial: Vec<u8>,
}

impl XdpSocket {
    /// Fails with `ENOBUFS` if the memory cannot be locked.
    pub(crate) fn open(layout: Layout) -> io::Result<Self> {
        // SAFETY: the call takes no address, and returns a new descriptor or fails.
        let socket = unsafe {
            let socket = libc::socket(libc::AF_XDP, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0);
            OwnedFd::from_raw_fd(Errno::result(socket)?)
        };
        let memory = Mapping::anonymous(layout.bytes())?;
        let registration = libc::xdp_umem_reg {
            addr: memory.at(0, layout.bytes()) as u64,
            len: layout.bytes() as u64,
            chunk_size: layout.chunk_bytes() as u32,
            headroom: 0,
            flags: 0,
            tx_metadata_len: 0,
        };
        set_option(&socket, SOL_XDP, libc::XDP_UMEM_REG, &registration)?;

        let (receive, waiting) =
            (layout.receive_chunks().next_power_of_two(), layout.waiting_chunks);
        // At twice the size the send ring is never half full, so the socket is always writable.
        let send = 2 * layout.send_chunks.max(1);
        set_option(&socket, SOL_XDP, libc::XDP_UMEM_FILL_RING, &receive)?;
        set_option(&socket, SOL_XDP, libc::XDP_RX_RING, &waiting)?;
        set_option(&socket, SOL_XDP, libc::XDP_TX_RING, &send)?;
        set_option(&socket, SOL_XDP, libc::XDP_UMEM_COMPLETION_RING, &send)?;
        // SAFETY: the structure is all integers.
        let at: libc::xdp_mmap_offsets =
            unsafe { option(&socket, SOL_XDP, libc::XDP_MMAP_OFFSETS)? };

        let mut chunks = (0..layout.bytes() as u64).step_by(layout.chunk_bytes());
        let mut fill = Ring::map(&socket, libc::XDP_UMEM_PGOFF_FILL_RING, at.fr, receive)?;
        chunks.by_ref().take(layout.receive_chunks() as usize).for_each(|chunk| fill.push(chunk));
        fill.publish();
        Ok(Self {
            received: Ring::map(&socket, libc::XDP_PGOFF_RX_RING as u64, at.rx, waiting)?,
            sending: Ring::map(&socket, libc::XDP_PGOFF_TX_RING as u64, at.tx, send)?,
            completed: Ring::map(&socket, libc::XDP_UMEM_PGOFF_COMPLETION_RING, at.cr, send)?,
            free_chunks: chunks.collect(),
            partial: Vec::with_capacity(layout.frame_bytes),
            socket,
            memory,
            layout,
            fill,
        })
    }

    /// Takes a queue. Zero-copy fails where the driver has none.
    ///
    /// It does not set `XDP_USE_NEED_WAKEUP`. That flag allows Intel's drivers to stop a whole
    /// queue while our receive ring is full, instead of dropping our frames.
    pub(crate) fn bind(&self, interface: u32, queue: u32) -> nix::Result<()> {
        let mode = if self.layout.is_zero_copy() { libc::XDP_ZEROCOPY } else { libc::XDP_COPY };
        let spans = if is_multi_buffer(self.layout.frame_bytes) { libc::XDP_USE_SG } else { 0 };
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: mode | spans,
            sxdp_ifindex: interface,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: 0,
        };
        bind(self, &address)
    }

    #[inline]
    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    /// How many frames have found no room.
    pub(crate) fn overflows(&self) -> u64 {
        // SAFETY: the structure is all integers.
        unsafe { option::<libc::xdp_statistics>(self, SOL_XDP, libc::XDP_STATISTICS) }
            .map_or(0, |statistics| statistics.rx_dropped + statistics.rx_ring_full)
    }

    /// Lends `read` the frames in the next `limit` chunks.
    #[inline]
    pub(crate) fn receive(&mut self, limit: usize, mut read: impl FnMut(&[u8])) {
        // In copy mode, the kernel fills chunks in the order in which it got them.
        let next_frame = self.fill.oldest() as usize + HEADROOM;
        self.memory.prefetch(next_frame);
        self.memory.prefetch(next_frame + CACHE_LINE);
        let chunk_mask = !(self.layout.chunk_bytes() as u64 - 1);
        let chunks = self.received.pop(limit, |xdp_desc { addr, len, options }| {
            let start = self.memory.at(addr as usize, len as usize);
            // SAFETY: the chunk is ours until it is published on the fill ring below.
            let piece = unsafe { slice::from_raw_parts(start, len as usize) };
            let is_last = options & libc::XDP_PKT_CONTD == 0;
            if is_last && self.partial.is_empty() {
                read(piece);
            } else {
                self.partial.extend_from_slice(piece);
                if is_last {
                    read(&self.partial);
                    self.partial.clear();
                }
            }
            self.fill.push(addr & chunk_mask);
        });
        if chunks > 0 {
            self.fill.publish();
        }
    }

    /// Copies a frame in for the next [`Self::flush`]. Returns false if there is no room.
    #[inline]
    pub(crate) fn push(&mut self, parts: [&[u8]; 4]) -> bool {
        let chunk_bytes = self.layout.chunk_bytes();
        let mut left: usize = parts.iter().map(|part| part.len()).sum();
        if self.free_chunks.len() * chunk_bytes < left {
            self.reclaim();
            if self.free_chunks.len() * chunk_bytes < left {
                return false;
            }
        }
        let mut chunk = xdp_desc { addr: 0, len: 0, options: 0 };
        for mut part in parts {
            while !part.is_empty() {
                if chunk.len == 0 {
                    chunk.addr = self.free_chunks.pop().expect("the free chunks were counted");
                }
                let (piece, rest) = part.split_at(part.len().min(chunk_bytes - chunk.len as usize));
                let place = self.memory.at(chunk.addr as usize + chunk.len as usize, piece.len());
                // SAFETY: the place lies in a free chunk, which nobody else reads or writes.
                unsafe { ptr::copy_nonoverlapping(piece.as_ptr(), place, piece.len()) };
                (part, left) = (rest, left - piece.len());
                chunk.len += piece.len() as u32;
                if left == 0 || chunk.len as usize == chunk_bytes {
                    chunk.options = if left == 0 { 0 } else { libc::XDP_PKT_CONTD };
                    self.sending.push(chunk);
                    chunk.len = 0;
                }
            }
        }
        true
    }

    /// Tells the kernel of the frames that wait, and takes back the chunks of those that have left.
    #[inline]
    pub(crate) fn flush(&mut self) -> nix::Result<()> {
        self.sending.publish();
        let result = send(self.socket.as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT);
        self.reclaim();
        result.map(drop)
    }

    fn reclaim(&mut self) {
        self.completed.pop(usize::MAX, |chunk| self.free_chunks.push(chunk));
    }

    /// How many chunks the kernel has yet to take for sending.
    #[inline]
    pub(crate) fn unsent_chunks(&self) -> u32 {
        self.sending.untaken()
    }
}

impl AsFd for XdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
