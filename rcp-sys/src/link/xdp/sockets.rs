//! Opens a socket on each receive queue, with the memory that it may have.

use std::time::{Duration, Instant};
use std::{io, thread};

use nix::errno::Errno;

use crate::link::LinkError;
use crate::link::ethernet::{Ethernet, HEADER_BYTES};
use crate::os::xdp::{Layout, XdpSocket};

const MAX_WAITING_CHUNKS: u32 = 2048;
const MIN_WAITING_CHUNKS: u32 = 64;
/// With many queues, each gets fewer chunks.
const MAX_LOCKED_BYTES: usize = 64 << 20;
/// The kernel frees the queues and memory of a closed socket a moment later.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
const RELEASE_POLL: Duration = Duration::from_millis(2);

/// With zero-copy, all of a queue's traffic lands in our memory first, and each driver has its own
/// ways of losing it there. These have passed the guest suite's `neighbours` case.
const ZERO_COPY_DRIVERS: [&str; 2] = ["igb", "virtio_net"];
/// For the chunks that a process has read but not yet returned when it is stopped.
const SPARE_CHUNKS: u32 = 512;

/// Sockets in copy mode, not yet bound, with as much memory as the user may lock.
pub(super) fn open(ethernet: &Ethernet, queues: u32) -> io::Result<Vec<XdpSocket>> {
    let frame_bytes = HEADER_BYTES + ethernet.capacity();
    let layouts = |waiting_chunks| {
        (0..queues).map(move |queue| {
            let send_chunks = if queue == 0 { waiting_chunks / 2 } else { 0 };
            Layout { frame_bytes, waiting_chunks, send_chunks, nic_chunks: None }
        })
    };
    let bytes = |chunks| layouts(chunks).map(|layout| layout.bytes()).sum::<usize>();
    let open = |chunks| layouts(chunks).map(XdpSocket::open).collect::<io::Result<Vec<_>>>();

    let mut chunks = MAX_WAITING_CHUNKS;
    while chunks > MIN_WAITING_CHUNKS {
        if bytes(chunks) <= MAX_LOCKED_BYTES {
            match open(chunks) {
                Err(error) if is(&error, Errno::ENOBUFS) => {}
                sockets => return sockets,
            }
        }
        chunks /= 2;
    }
    match retry_while(Errno::ENOBUFS, || open(chunks)) {
        Err(error) if is(&error, Errno::ENOBUFS) => {
            Err(LinkError::MemoryLockLimit { kibibytes: bytes(chunks) >> 10 }.into())
        }
        sockets => sockets,
    }
}

pub(super) fn bind(socket: &XdpSocket, ethernet: &Ethernet, queue: u32) -> io::Result<()> {
    retry_while(Errno::EBUSY, || Ok(socket.bind(ethernet.device().index, queue)?))
}

/// A bound zero-copy socket to take the place of the first, if the NIC can never run short of
/// chunks: not with our ring full, and not when its own is made longer.
///
/// Frames that are not IP arrive on the first queue, so the others keep the driver's own buffers.
pub(super) fn zero_copy(ethernet: &Ethernet, first: Layout) -> Option<XdpSocket> {
    let nic = ethernet.ethtool();
    nic.driver().filter(|driver| ZERO_COPY_DRIVERS.contains(&driver.as_str()))?;
    let nic_chunks = Some(nic.max_receive_ring()? + SPARE_CHUNKS);
    XdpSocket::open(Layout { nic_chunks, ..first })
        .and_then(|socket| bind(&socket, ethernet, 0).map(|()| socket))
        .inspect_err(|error| tracing::debug!(%error, "no zero-copy"))
        .ok()
}

/// Tries again while the `transient` error may be due to a socket that has just been closed.
fn retry_while<T>(transient: Errno, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        match attempt() {
            Err(error) if is(&error, transient) && Instant::now() < deadline => {
                thread::sleep(RELEASE_POLL);
            }
            result => return result,
        }
    }
}

fn is(error: &io::Error, number: Errno) -> bool {
    error.raw_os_error() == Some(number as i32)
}
