//! Puts the program on an interface, and a socket on each of its receive queues.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::errno::Errno;

use super::program;
use crate::link::ethernet::{Ethernet, HEADER_BYTES};
use crate::link::{LinkError, buffers};
use crate::os::bpf::{Hook, Map, Program};
use crate::os::ethtool::receive_queues;
use crate::os::xdp::{Layout, XdpSocket};

const MAX_RECEIVE_CHUNKS: u32 = 4096;
const MIN_RECEIVE_CHUNKS: u32 = 128;
/// With many queues, each gets fewer chunks.
const MAX_LOCKED_BYTES: usize = 64 << 20;
/// The kernel frees the queues and memory of a closed socket a moment later.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);
const RELEASE_POLL: Duration = Duration::from_millis(2);

/// An interface that hands this process's frames to its `AF_XDP` sockets.
#[derive(Debug)]
pub(super) struct Attachment {
    /// First, so that the program is gone before its sockets are.
    _program: OwnedFd,
    pub hook: Hook,
    pub ports: Map<bool>,
    /// One for each queue. The first also sends.
    pub sockets: Vec<XdpSocket>,
    pub layout: Layout,
}

impl Attachment {
    pub(super) fn new(ethernet: &Ethernet, hook: Hook) -> io::Result<Self> {
        Self::try_new(ethernet, hook).map_err(|error| explain(error, ethernet))
    }

    /// Loads the program and locks the memory, but attaches nothing.
    pub(super) fn rehearse(ethernet: &Ethernet) -> io::Result<()> {
        let opened = Parts::load(ethernet).and_then(|it| open_sockets(it.queues, it.layout));
        opened.map(drop).map_err(|error| explain(error, ethernet))
    }

    fn try_new(ethernet: &Ethernet, hook: Hook) -> io::Result<Self> {
        let device = ethernet.device();
        let Parts { queues, layout, ports, by_queue, program } = Parts::load(ethernet)?;

        // Before the sockets, so that a second process learns at once that it is the second.
        let (attached, hook) = attach(&program, device.index, hook)?;

        let (sockets, layout) = open_sockets(queues, layout)?;
        for (queue, socket) in (0..).zip(&sockets) {
            // The generic hook never sees what a driver writes straight into a socket's memory.
            patiently(Errno::EBUSY, || {
                Ok(socket.bind(device.index, queue, hook == Hook::Driver)?)
            })?;
            by_queue.set(queue, socket.as_fd().as_raw_fd())?;
        }
        buffers::grow_for_sending(&sockets[0]);
        Ok(Self { _program: attached, hook, ports, sockets, layout })
    }
}

/// What can be made without touching the interface.
struct Parts {
    queues: u32,
    layout: Layout,
    ports: Map<bool>,
    by_queue: Map<RawFd>,
    program: Program,
}

impl Parts {
    fn load(ethernet: &Ethernet) -> io::Result<Self> {
        let device = ethernet.device();
        let queues = receive_queues(ethernet, &device.name);
        let layout = layout_for(HEADER_BYTES + ethernet.capacity(), MAX_RECEIVE_CHUNKS);
        let (ports, by_queue) = (Map::of_flags(1 << u16::BITS)?, Map::of_sockets(queues)?);
        let code = program::assemble(device.mac, ethernet.ether_type(), &ports, &by_queue);
        let program = Program::load(&code, layout.is_multi_buffer())?;
        Ok(Self { queues, layout, ports, by_queue, program })
    }
}

fn explain(error: io::Error, ethernet: &Ethernet) -> io::Error {
    let name = ethernet.device().name.clone();
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EPERM) => super::missing_privilege().into(),
        Some(Errno::EBUSY | Errno::EEXIST) => LinkError::XdpInUse { name }.into(),
        Some(Errno::EMFILE | Errno::ENOMEM) | None => error,
        Some(_) => LinkError::XdpUnsupported { name, cause: error.to_string() }.into(),
    }
}

/// Falls back to the generic hook where the driver has none, or refuses for a reason of its own.
fn attach(program: &Program, interface: u32, wanted: Hook) -> nix::Result<(OwnedFd, Hook)> {
    let at = |hook| program.attach(interface, hook).map(|attached| (attached, hook));
    match at(wanted) {
        Err(error) if !matches!(error, Errno::EBUSY | Errno::EEXIST) => at(Hook::Generic),
        result => result,
    }
}

fn layout_for(frame_bytes: usize, receive_chunks: u32) -> Layout {
    Layout { frame_bytes, receive_chunks, send_chunks: receive_chunks / 4 }
}

/// Opens the sockets with as much memory as the user may lock.
fn open_sockets(queues: u32, largest: Layout) -> io::Result<(Vec<XdpSocket>, Layout)> {
    let layouts = |first: Layout| {
        (0..queues)
            .map(move |queue| if queue == 0 { first } else { Layout { send_chunks: 0, ..first } })
    };
    let bytes = |first| layouts(first).map(|layout| layout.bytes()).sum::<usize>();
    let open = |first| layouts(first).map(XdpSocket::open).collect::<io::Result<Vec<_>>>();

    let mut layout = largest;
    while layout.receive_chunks > MIN_RECEIVE_CHUNKS {
        if bytes(layout) <= MAX_LOCKED_BYTES {
            match open(layout) {
                Err(error) if is(&error, Errno::ENOBUFS) => {}
                sockets => return Ok((sockets?, layout)),
            }
        }
        layout = layout_for(layout.frame_bytes, layout.receive_chunks / 2);
    }
    match patiently(Errno::ENOBUFS, || open(layout)) {
        Err(error) if is(&error, Errno::ENOBUFS) => {
            Err(LinkError::MemoryLockLimit { kibibytes: bytes(layout) >> 10 }.into())
        }
        sockets => Ok((sockets?, layout)),
    }
}

/// Tries again while the `passing` error may be due to a socket that has just been closed.
fn patiently<T>(passing: Errno, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + RELEASE_PATIENCE;
    loop {
        match attempt() {
            Err(error) if is(&error, passing) && Instant::now() < deadline => {
                thread::sleep(RELEASE_POLL);
            }
            result => return result,
        }
    }
}

fn is(error: &io::Error, number: Errno) -> bool {
    error.raw_os_error() == Some(number as i32)
}
