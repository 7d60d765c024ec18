//! Frames in UDP datagrams: no privilege, across routers, and with the kernel's offloads.

mod address;
mod confinement;
mod main_flow;
mod neighbours;
mod own;
mod refusals;
mod socket;
mod tables;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use foldhash::HashMap;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rcp_core::wire::MIN_FRAME;
use rcp_core::{Addr, Batch, Host, LinkProfile, Medium, Multicast, Outgoing, Port};
use slab::Slab;

use super::{Link, LinkCounters, LinkError, Listener, Log, NETWORK, Opener, Sockets, own_sockets};
use crate::interface::{Interface, Topology, routes};
use crate::link::Stamp;
use crate::namespace::Namespace;
use crate::open_files;
use crate::os::socket::receive_overflows;
use address::SHARED_UDP_PORTS;
pub(crate) use address::{host_of, ip_of, preferred_ip};
pub(crate) use confinement::Confinement;
use main_flow::{Flow, MainFlow};
use neighbours::Neighbours;
use own::Own;
use socket::{Buffers, DATAGRAM_BYTES, DATAGRAMS_PER_CALL, Placement, UdpSocket};
use tables::Tables;

const IPV4_OVERHEAD: usize = 20 + 8;
const IPV6_OVERHEAD: usize = 40 + 8;
const MAX_MTU: usize = 16 << 10;
/// What every IPv6 path carries, and so nearly every tunnel.
const SAFE_FRAME: usize = 1280 - IPV6_OVERHEAD;
/// The kernel's limits on one segmented send.
const MAX_RUN_FRAMES: usize = 64;
const MAX_RUN_BYTES: usize = u16::MAX as usize - IPV6_OVERHEAD;
/// Between batches the driver looks for frames, which here is a system call.
const RUNS_PER_BATCH: usize = 3;
/// Roughly what the kernel adds to a datagram's buffer, and again beside it, for its own use.
const KERNEL_BYTES_PER_DATAGRAM: usize = 384;
const EVENTS_PER_CALL: usize = 16;
/// A busy socket is polled alone at most this many times in a row, so that others are not starved.
const MAX_DIRECT_POLLS: u8 = 4;
/// The same for the connected socket, busy or not, whose port's other peers use another.
const MAX_CONNECTED_POLLS: u8 = 16;

/// With so many source ports for each member of a bond, its hash is unlikely to leave one idle.
const LANES_PER_MEMBER: usize = 4;
const MAX_LANES: usize = 16;
/// Stands for the watches of the interface among the sockets' keys.
const WATCHES: usize = usize::MAX;

/// What the link is for, which decides its UDP ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Each RCP port is the UDP port of the same number, and cannot be bound if that is taken.
    Primary,
    /// Each RCP port is the UDP port of the same number, or uses a common socket if it cannot have
    /// that. Peers then reach it through another link.
    Secondary,
    /// It only carries the further paths of sessions, all on common sockets.
    PathsOnly,
}

#[derive(Debug)]
pub(crate) struct UdpLink {
    purpose: Purpose,
    sockets: Slab<UdpSocket>,
    keys: HashMap<Listener, usize>,
    /// The key of the common socket for each lane. A primary link has none for the first.
    lanes: Vec<Option<usize>>,
    /// So many serve a bond. Further ones are opened when a session first sends by them.
    usual_lanes: u16,
    main_flow: MainFlow,
    /// The flow that has a connected socket, and that socket's key.
    connected: Option<(Flow, usize)>,
    epoll: Epoll,
    /// The socket that last had frames. Asking it directly beats asking `epoll` first.
    last_active: Option<usize>,
    /// How often in a row it alone has been asked.
    direct_polls: u8,
    /// Whether frames are expected there alone, so that any others can wait for `maintain`.
    is_alone_active: bool,
    /// Whether [`Link::maintain`] has seen frames, on any socket.
    saw_frames: bool,
    buffers: Box<Buffers>,
    placement: Placement,
    /// The index that the interface had at first, by which the worker tells its interfaces apart.
    first_index: u32,
    /// Its present one, for the openers.
    index: Arc<AtomicU32>,
    /// That of the interface which the sockets are on.
    generation: u32,
    namespace: Namespace,
    tables: Tables,
    neighbours: Neighbours,
    own: Own,
    receive_buffer_bytes: usize,
    /// The ports whose sockets queue errors, by their keys.
    reporting: HashMap<usize, Port>,
    /// Those of them that [`Link::maintain`] has found ready.
    may_have_errors: Vec<usize>,
    counters: LinkCounters,
    log: Option<Log>,
}

impl UdpLink {
    /// The interface sets the frame size and carries multicast. Unicast follows the routes, as far
    /// as the confinement allows.
    pub(crate) fn open(
        interface: Option<&Interface>,
        confinement: Confinement,
        purpose: Purpose,
    ) -> io::Result<Self> {
        let (own, index) =
            (Own::open(interface, confinement.address)?, interface.map(|it| it.index));
        let placement = Placement { interface: index.unwrap_or(0), ipv4: own.ipv4(), confinement };
        let buffers = vec![[0; DATAGRAM_BYTES]; DATAGRAMS_PER_CALL].try_into();
        let members = index.and_then(|index| Topology::open().ok()?.bond_members(index).ok());
        let members = members.filter(|members| *members > 1).unwrap_or(0);
        let mut link = Self {
            purpose,
            sockets: Slab::new(),
            keys: HashMap::default(),
            lanes: Vec::new(),
            usual_lanes: (members * LANES_PER_MEMBER).clamp(1, MAX_LANES) as u16,
            main_flow: MainFlow::default(),
            connected: None,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            last_active: None,
            direct_polls: 0,
            is_alone_active: false,
            saw_frames: false,
            buffers: buffers.expect("the length is that of the array"),
            placement,
            first_index: placement.interface,
            index: Arc::new(placement.interface.into()),
            generation: 0,
            namespace: Namespace::current(),
            tables: Tables::open(),
            neighbours: Neighbours::new(),
            own,
            receive_buffer_bytes: 0,
            reporting: HashMap::default(),
            may_have_errors: Vec::new(),
            counters: LinkCounters::default(),
            log: None,
        };
        for watch in link.own.descriptors() {
            link.epoll.add(watch, EpollEvent::new(EpollFlags::EPOLLIN, WATCHES as u64))?;
        }
        for lane in 0..link.usual_lanes {
            let is_needed = lane > 0 || purpose != Purpose::Primary;
            let key =
                is_needed.then(|| link.add(UdpSocket::common(lane, placement)?)).transpose()?;
            link.lanes.push(key);
        }
        let everyone = Listener::Set(Multicast::EVERYONE);
        link.attach(everyone, link.opener()(everyone)?)?;
        link.receive_buffer_bytes = link.sockets[0].receive_buffer_bytes()?;
        Ok(link)
    }

    fn add(&mut self, socket: UdpSocket) -> io::Result<usize> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, self.sockets.vacant_key() as u64);
        self.epoll.add(&socket, event)?;
        self.last_active = None;
        Ok(self.sockets.insert(socket))
    }

    fn remove(&mut self, key: usize) -> UdpSocket {
        let socket = self.sockets.remove(key);
        self.reporting.remove(&key);
        self.retire(&socket);
        socket
    }

    fn retire(&mut self, socket: &UdpSocket) {
        self.counters.receive_overflows += u64::from(receive_overflows(socket));
        // Closing is not enough: a forked child may hold the socket open.
        let _ = self.epoll.delete(socket);
        self.last_active = None;
    }

    fn count_failure(&mut self, error: io::Error) {
        self.log = Some(Log::Debug("frame not sent", error));
        self.counters.send_failures += 1;
    }

    /// The key of the socket that is best for this flow.
    #[inline]
    fn carrier_of(&self, flow: Flow) -> usize {
        let connected = self.connected.filter(|(its, _)| *its == flow).map(|(_, key)| key);
        let owner = &self.sockets[flow.socket];
        connected
            .filter(|key| self.sockets[*key].can_replace(owner, flow.peer))
            .unwrap_or(flow.socket)
    }

    /// Gives the main flow a connected socket, and no other. `ready` sockets have unread frames.
    fn follow_main_flow(&mut self, ready: &[usize]) {
        match (self.connected, self.main_flow.get()) {
            (Some((flow, key)), _) if self.carrier_of(flow) != key => _ = self.disconnect(),
            (Some((flow, key)), main) if main != Some(flow) && !ready.contains(&key) => {
                self.disconnect();
            }
            (None, Some(flow)) if self.check_namespace().is_ok() => {
                match self.sockets[flow.socket].connect(flow.peer).and_then(|it| self.add(it)) {
                    Ok(key) => self.connected = Some((flow, key)),
                    Err(_) => self.main_flow = MainFlow::default(),
                }
            }
            _ => {}
        }
    }

    fn disconnect(&mut self) -> Option<UdpSocket> {
        self.main_flow = MainFlow::default();
        let (_, key) = self.connected.take()?;
        self.sockets[key].disconnect();
        Some(self.remove(key))
    }

    /// Whether one socket is likely to get all but the rare frames.
    fn has_one_port(&self) -> bool {
        let own = self.keys.keys().filter(|it| **it != Listener::Set(Multicast::EVERYONE));
        self.lanes.len() == 1 && own.take(2).count() < 2
    }

    fn ready_sockets(&self) -> impl Iterator<Item = usize> + use<> {
        let mut events = [EpollEvent::empty(); EVENTS_PER_CALL];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        events.into_iter().take(count).map(|event| event.data() as usize)
    }

    fn receive_on(
        &mut self,
        key: usize,
        budget: usize,
        sink: &mut dyn FnMut(Host, &[u8], Stamp),
    ) -> usize {
        let socket = &mut self.sockets[key];
        let is_shared = socket.is_shared();
        let mut delivered = 0;
        for _ in 0..=budget / DATAGRAMS_PER_CALL {
            let has_more =
                socket.receive(&mut self.buffers, &mut self.tables, |source, frame, stamp| {
                    // The kernel loops broadcasts back, but the same-host link has delivered those.
                    if !(is_shared && self.own.host_ips().contains(&ip_of(source))) {
                        sink(source, frame, stamp);
                        delivered += 1;
                    }
                });
            if !has_more || delivered >= budget {
                break;
            }
        }
        delivered
    }

    /// The key of the socket to send from. Frames that no port has sent, such as answers about
    /// names, leave by the shared socket.
    fn socket_for(&self, from: Port, lane: u16) -> usize {
        let key = |listener| self.keys.get(&listener).copied();
        let own = match from {
            _ if lane > 0 => self.lanes[usize::from(lane)],
            Port(0) => key(Listener::Set(Multicast::EVERYONE)),
            _ => key(Listener::Port(from)),
        };
        let any = own.or(self.lanes[0]).or_else(|| key(Listener::Set(Multicast::EVERYONE)));
        any.expect("a link without a common socket has the shared one")
    }

    /// Opens a further lane, unless it is open.
    #[cold]
    fn open_lane(&mut self, lane: u16) -> io::Result<()> {
        let place = usize::from(lane);
        if self.lanes.get(place).is_none_or(Option::is_none) {
            self.check_namespace()?;
            let key = self.add(UdpSocket::common(lane, self.placement)?)?;
            self.lanes.resize(self.lanes.len().max(place + 1), None);
            self.lanes[place] = Some(key);
        }
        Ok(())
    }

    /// A thread of another namespace would open a socket there.
    fn check_namespace(&self) -> io::Result<()> {
        let is_own = self.namespace == Namespace::current();
        if is_own { Ok(()) } else { Err(io::Error::other("the thread is in another namespace")) }
    }

    /// Puts the sockets on the interface that has replaced a removed one.
    #[cold]
    fn move_sockets(&mut self) -> io::Result<()> {
        for key in Vec::from_iter(self.sockets.iter().map(|(key, _)| key)) {
            self.move_socket(key)?;
        }
        self.generation = self.own.generation();
        Ok(())
    }

    fn move_socket(&mut self, key: usize) -> io::Result<()> {
        if self.sockets[key].move_to(self.placement) {
            return Ok(());
        }
        self.check_namespace()?;
        let new = self.sockets[key].reopen(self.placement)?;
        self.epoll.add(&new, EpollEvent::new(EpollFlags::EPOLLIN, key as u64))?;
        if self.reporting.contains_key(&key) {
            refusals::enable(&new);
        }
        let old = std::mem::replace(&mut self.sockets[key], new);
        self.retire(&old);
        Ok(())
    }

    /// Gives a full socket a new send buffer if dead hosts have filled it. Returns whether it did.
    #[cold]
    fn renew_if_stalled(&mut self, key: usize) -> bool {
        self.sockets[key].send_buffer.on_full(&mut self.neighbours, &mut self.tables)
            && self.check_namespace().is_ok()
            && self.sockets[key]
                .renew_send_buffer()
                .map_err(|error| self.log = Some(Log::Debug("no new send buffer", error)))
                .is_ok()
    }
}

fn open_port(Port(port): Port, placement: Placement) -> io::Result<UdpSocket> {
    if SHARED_UDP_PORTS.contains(&port) {
        return Err(Errno::EADDRINUSE.into());
    }
    UdpSocket::owned(port, placement).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => LinkError::PrivilegedPort { port }.into(),
        _ => error,
    })
}

/// How many frames from the batch's `first` on can be sent as one: they take the same way, and all
/// but the last have the same size.
fn run_length(first: &Outgoing<'_>, batch: &Batch) -> usize {
    batch.run_length(MAX_RUN_FRAMES.min(MAX_RUN_BYTES / first.size()))
}

impl Link for UdpLink {
    fn profile(&self) -> LinkProfile {
        let overhead = if self.own.has_ipv6() { IPV6_OVERHEAD } else { IPV4_OVERHEAD };
        let max_frame = self.own.mtu().clamp(MIN_FRAME + overhead, MAX_MTU) - overhead;
        // The worst case is a frame that arrives alone. And the kernel gives back what has been
        // read only when that is a quarter of the buffer.
        let cost = (max_frame + KERNEL_BYTES_PER_DATAGRAM).next_power_of_two();
        let receive_frames = self.receive_buffer_bytes / 4 * 3 / (cost + KERNEL_BYTES_PER_DATAGRAM);
        let run = MAX_RUN_FRAMES.min(MAX_RUN_BYTES / max_frame);
        let address = preferred_ip(self.own.ips()).map(host_of);
        let opens_sessions = self.purpose != Purpose::PathsOnly;
        let macs = self.own.interface().map(|it| Host::new(NETWORK, &it.mac));
        let aliases = self.own.ips().iter().copied().map(host_of).chain(macs);
        LinkProfile {
            medium: Medium::Ip,
            interface: self.first_index as usize,
            lanes: self.usual_lanes,
            subnets: self.own.subnets().collect(),
            opens_sessions,
            address,
            everyone: address
                .filter(|_| opens_sessions)
                .map(|_| self.multicast_host(Multicast::EVERYONE)),
            aliases: aliases.map(|host| host.bytes).collect(),
            max_frame,
            usual_frame: max_frame.min(SAFE_FRAME),
            receive_frames: receive_frames.max(1) as u32,
            batch_frames: RUNS_PER_BATCH * run,
            gathers: false,
        }
    }

    fn link_port(&self, port: Port) -> u16 {
        let common = self.lanes[0].filter(|_| !self.keys.contains_key(&Listener::Port(port)));
        common.and_then(|key| self.sockets[key].port().ok()).filter(|it| *it != port.0).unwrap_or(0)
    }

    fn receive(&mut self, budget: usize, sink: &mut dyn FnMut(Host, &[u8], Stamp)) -> usize {
        let mut delivered = 0;
        if let Some(key) = self.last_active.filter(|_| !self.saw_frames) {
            delivered = self.receive_on(key, budget, sink);
            self.direct_polls = self.direct_polls.saturating_add(1);
            let is_enough = if self.is_alone_active {
                self.connected.is_none() || self.direct_polls < MAX_CONNECTED_POLLS
            } else {
                delivered > 0 && self.direct_polls < MAX_DIRECT_POLLS
            };
            if is_enough {
                return delivered;
            }
        }
        (self.saw_frames, self.direct_polls) = (false, 0);
        for key in self.ready_sockets().filter(|key| *key != WATCHES) {
            delivered += self.receive_on(key, budget.saturating_sub(delivered), sink);
            if Some(&key) != self.keys.get(&Listener::Set(Multicast::EVERYONE)) {
                let before = self.last_active.replace(key);
                self.is_alone_active = self.has_one_port() && before.is_none_or(|it| it == key);
            }
        }
        delivered
    }

    fn send(&mut self, batch: &mut Batch) {
        // How many frames go one by one, because they have failed together.
        let mut singly: usize = 0;
        loop {
            let Some(first) = batch.frames().next() else { return };
            if first.to.host.lane >= self.usual_lanes
                && let Err(error) = self.open_lane(first.to.host.lane)
            {
                self.count_failure(error);
                batch.consume(1);
                continue;
            }
            let to = (ip_of(first.to.host), address::udp_port(&first));
            let flow = Flow { socket: self.socket_for(first.from, first.to.host.lane), peer: to };
            let key = self.carrier_of(flow);
            let socket = &mut self.sockets[key];
            let together = singly == 0 && socket.can_segment();
            let count = if together { run_length(&first, batch) } else { 1 };
            let frames = batch.back_to_back(0..count);
            match socket.send(to, frames, first.size()) {
                Ok(()) => socket.send_buffer.on_sent(to.0, frames.len(), &self.neighbours),
                // A shared socket sends only answers, whose questions will come again.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !socket.is_shared() => {
                    if self.renew_if_stalled(key) {
                        continue;
                    }
                    return;
                }
                // The connected socket has been given up, and its owner tries again.
                Err(_) if key != flow.socket => continue,
                // A queue has dropped some, which only a socket that queues errors is told.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(_) if count > 1 => {
                    singly = count;
                    continue;
                }
                Err(error) => self.count_failure(error),
            }
            singly = singly.saturating_sub(1);
            self.main_flow.on_send(flow);
            batch.consume(count);
        }
    }

    fn maintain(&mut self) -> io::Result<bool> {
        let (watches, sockets): (Vec<_>, Vec<_>) =
            self.ready_sockets().partition(|key| *key == WATCHES);
        self.saw_frames = !sockets.is_empty();
        self.follow_main_flow(&sockets);
        self.may_have_errors = sockets;
        let has_changed = !watches.is_empty() && self.own.refresh(&mut self.tables)?;
        let is_replaced = self.generation != self.own.generation();
        if has_changed || is_replaced {
            self.disconnect();
            self.placement = self.placement.on(self.own.interface().map_or(0, |it| it.index));
            self.index.store(self.placement.interface, Relaxed);
            self.placement.ipv4 = self.own.ipv4();
            self.sockets
                .iter_mut()
                .for_each(|(_, it)| it.set_multicast_source(self.placement.ipv4));
        }
        if is_replaced && let Err(error) = self.move_sockets() {
            self.log = Some(Log::Debug("the new interface is not used yet", error));
        }
        let is_away = self.own.is_removed() || self.generation != self.own.generation();
        match self.own.interface() {
            // Unless the link is confined to its interface, there may be other routes.
            Some(it) if is_away && self.placement.confinement.device.is_some() => {
                Err(LinkError::InterfaceRemoved { name: it.name.clone() }.into())
            }
            _ => Ok(has_changed),
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn opener(&self) -> Opener {
        let (first, index, purpose) = (self.placement, Arc::clone(&self.index), self.purpose);
        let placement = move || first.on(index.load(Relaxed));
        let open = move |listener| match listener {
            Listener::Port(port) => open_port(port, placement()),
            Listener::Set(set) => UdpSocket::shared(set, placement()),
        };
        Box::new(move |listener| {
            Ok(Box::new(match purpose {
                Purpose::Primary => Some(open(listener)?),
                Purpose::Secondary => match open(listener) {
                    Err(error) if open_files::shortage_in(&error).is_some() => return Err(error),
                    opened => opened.ok(),
                },
                Purpose::PathsOnly => None,
            }))
        })
    }

    fn attach(&mut self, listener: Listener, sockets: Sockets) -> io::Result<()> {
        if let Some(mut socket) = own_sockets::<Option<UdpSocket>>(sockets) {
            socket.set_multicast_source(self.placement.ipv4);
            let is_late = socket.interface() != self.placement.interface;
            let key = self.add(socket)?;
            self.keys.insert(listener, key);
            // The interface may have been replaced while the socket was being opened.
            if is_late {
                self.move_socket(key)?;
            }
        }
        Ok(())
    }

    fn detach(&mut self, listener: Listener) -> Option<Sockets> {
        let key = self.keys.remove(&listener)?;
        let flows = [self.main_flow.get(), self.connected.map(|(flow, _)| flow)];
        let is_involved = flows.into_iter().flatten().any(|flow| flow.socket == key);
        Some(Box::new((is_involved.then(|| self.disconnect()), self.remove(key))))
    }

    fn source_towards(&self, peer: Host) -> Option<Host> {
        let (peer, Placement { confinement, .. }) = (ip_of(peer), self.placement);
        if let Some(own) = confinement.address {
            return confinement.can_reach(peer).then(|| host_of(own));
        }
        let to = self.placement.socket_address(peer, *SHARED_UDP_PORTS.start());
        let mut is_on_device = false;
        let routed = routes::source_towards(to, |socket| {
            confinement.apply(socket, to.is_ipv6()).map(|is_bound| is_on_device = is_bound)
        });
        if is_on_device || routed.is_some_and(|own| self.own.ips().contains(&own)) {
            return routed.map(host_of);
        }
        // Old kernels heed `IP_UNICAST_IF` when they send, but not when they connect.
        self.own.ips().iter().copied().find(|own| own.is_ipv4() == peer.is_ipv4()).map(host_of)
    }

    fn multicast_host(&self, set: Multicast) -> Host {
        match self.placement.ipv4 {
            Some(_) => host_of(address::ipv4_group(set).into()),
            None => host_of(address::ipv6_group(set).into()),
        }
    }

    fn other_multicast_host(&self, set: Multicast) -> Option<Host> {
        let has_both = self.placement.ipv4.is_some() && self.own.has_ipv6();
        has_both.then(|| host_of(address::ipv6_group(set).into()))
    }

    fn report_refusals(&mut self, port: Port) {
        if let Some(&key) = self.keys.get(&Listener::Port(port)) {
            refusals::enable(&self.sockets[key]);
            self.reporting.insert(key, port);
        }
    }

    fn poll_refusal(&mut self) -> Option<(Port, Addr)> {
        loop {
            let key = *self.may_have_errors.last()?;
            match self.reporting.get(&key).map(|from| (*from, refusals::take(&self.sockets[key]))) {
                Some((from, Ok(Some(to)))) => {
                    return Some((from, Addr { host: host_of(to.ip()), port: Port(to.port()) }));
                }
                Some((_, Ok(None))) => {}
                Some((_, Err(_))) | None => _ = self.may_have_errors.pop(),
            }
        }
    }

    fn poll_log(&mut self) -> Option<Log> {
        self.log.take()
    }

    fn counters(&mut self) -> LinkCounters {
        let overflows = self.sockets.iter().map(|(_, it)| u64::from(receive_overflows(it)));
        let receive_overflows = self.counters.receive_overflows + overflows.sum::<u64>();
        LinkCounters { receive_overflows, ..self.counters }
    }
}
