//! Puts the program on an interface, and connects it to the sockets.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::errno::Errno;

use super::{program, sockets};
use crate::interface::DeviceWatch;
use crate::link::ethernet::{Ethernet, HEADER_BYTES};
use crate::link::{LinkError, buffers};
use crate::os::bpf::{Hook, Map, Program};
use crate::os::xdp::{XdpSocket, is_multi_buffer};

/// Some drivers reset the NIC when a program comes or goes, and then it negotiates its link anew.
const CARRIER_TIMEOUT: Duration = Duration::from_secs(10);
const CARRIER_POLL: Duration = Duration::from_millis(20);

/// An interface with this process's `AF_XDP` sockets on it.
#[derive(Debug)]
pub(super) struct Attachment {
    /// First, so that the program is gone before its sockets are.
    _program: Option<OwnedFd>,
    pub hook: Option<Hook>,
    pub ports: Map<bool>,
    by_queue: Map<RawFd>,
    /// One for each queue. The first also sends.
    pub sockets: Vec<XdpSocket>,
}

impl Attachment {
    /// Nothing is received before [`Self::set_steering`], and without a hook nothing ever is.
    pub(super) fn new(ethernet: &Ethernet, hook: Option<Hook>) -> io::Result<Self> {
        Self::try_new(ethernet, hook).map_err(|error| explain(error, ethernet))
    }

    /// Loads the program and locks the memory, but attaches nothing.
    pub(super) fn dry_run(ethernet: &Ethernet) -> io::Result<()> {
        let opened = Parts::load(ethernet).and_then(|it| sockets::open(ethernet, it.queues));
        opened.map(drop).map_err(|error| explain(error, ethernet))
    }

    /// Gives the program its sockets, or takes them away, so that it passes every frame on.
    pub(super) fn set_steering(&self, is_on: bool) -> nix::Result<()> {
        (0..).zip(&self.sockets).try_for_each(|(queue, socket)| match is_on {
            true => self.by_queue.set(queue, socket.as_fd().as_raw_fd()),
            false => self.by_queue.remove(queue),
        })
    }

    fn try_new(ethernet: &Ethernet, hook: Option<Hook>) -> io::Result<Self> {
        let device = ethernet.device();
        let Parts { queues, ports, by_queue, program } = Parts::load(ethernet)?;

        // Before the sockets, so that a second process learns at once that it is the second.
        let attached = hook.map(|hook| attach(&program, device.index, hook)).transpose()?;
        let (attached, hook) = attached.unzip();

        let mut sockets = sockets::open(ethernet, queues)?;
        // The generic hook never sees what a driver writes straight into a socket's memory.
        let is_in_driver = hook == Some(Hook::Driver);
        match is_in_driver.then(|| sockets::zero_copy(ethernet, sockets[0].layout())).flatten() {
            Some(zero_copy) => sockets[0] = zero_copy,
            None => sockets::bind(&sockets[0], ethernet, 0)?,
        }
        for (queue, socket) in (0..).zip(&sockets).skip(1) {
            sockets::bind(socket, ethernet, queue)?;
        }
        buffers::grow_for_sending(&sockets[0]);
        if is_in_driver {
            await_carrier(device.index)?;
        }
        Ok(Self { _program: attached, hook, ports, by_queue, sockets })
    }
}

/// What can be made without touching the interface.
struct Parts {
    queues: u32,
    ports: Map<bool>,
    by_queue: Map<RawFd>,
    program: Program,
}

impl Parts {
    fn load(ethernet: &Ethernet) -> io::Result<Self> {
        let queues = ethernet.ethtool().receive_queues();
        let (ports, by_queue) = (Map::of_flags(1 << u16::BITS)?, Map::of_sockets(queues)?);
        let mac = ethernet.device().mac;
        let code = program::assemble(mac, ethernet.ether_type(), &ports, &by_queue);
        let program = Program::load(&code, is_multi_buffer(HEADER_BYTES + ethernet.capacity()))?;
        Ok(Self { queues, ports, by_queue, program })
    }
}

pub(super) fn missing_privilege() -> LinkError {
    LinkError::missing_privilege("xdp", "cap_net_raw,cap_net_admin,cap_bpf")
}

fn explain(error: io::Error, ethernet: &Ethernet) -> io::Error {
    let name = ethernet.device().name.clone();
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EPERM) => missing_privilege().into(),
        Some(Errno::EBUSY | Errno::EEXIST) => LinkError::XdpInUse { name }.into(),
        Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) | None => error,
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

/// A carrier that does not return is an outage like any other.
fn await_carrier(interface: u32) -> io::Result<()> {
    let deadline = Instant::now() + CARRIER_TIMEOUT;
    let mut watch = DeviceWatch::open(interface)?;
    while watch.current()?.is_some_and(|it| !it.has_carrier) && Instant::now() < deadline {
        thread::sleep(CARRIER_POLL);
    }
    Ok(())
}
