//! A host: what runs on it, and what can happen to its link.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use pnet::ipnetwork::IpNetwork;
use pnet::util::MacAddr;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::addresses::Addresses;
use super::devices::{Device, Traffic};
use super::direction::Direction;
use super::error::{Doing, Error, Result};
use super::pipe::Pipe;
use super::process::Process;
use super::relay::Relay;
use super::shaping::{Hook, Rate, TrafficControl};
use crate::os::lab::Call;

/// A host of a [`Lab`](super::Lab), with a host name, a loopback device and one
/// [`INTERFACE`](super::INTERFACE). Files are shared. A clone is the same host.
#[derive(Clone, Debug)]
pub struct Host(pub(super) Arc<Parts>);

#[derive(Debug)]
pub(super) struct Parts {
    pub(super) name: String,
    pub(super) addresses: Addresses,
    pub(super) interface: Device,
    /// The device under a macvlan interface.
    pub(super) parent: Option<Device>,
    /// What the host's cable is plugged into: its port, its relay or the other host of a pair.
    pub(super) far_end: Device,
    pub(super) port: Option<Device>,
    pub(super) uplink_queue: OnceLock<Device>,
    pub(super) relay: Option<Relay>,
}

/// Who it is.
impl Host {
    /// The host name: `h0`, `h1` and so on, unless the lab was given others.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The interface's MAC: `02:00:00:00:00:01` for the first host, and so on.
    pub fn mac(&self) -> MacAddr {
        self.0.addresses.mac()
    }

    /// The IPv4 address that the host has if the lab has IPv4: `198.18.0.1` for the first.
    pub fn ipv4(&self) -> Ipv4Addr {
        self.0.addresses.ipv4()
    }

    /// The IPv6 address that the host has if the lab has IPv6: `fd00::1` for the first.
    pub fn ipv6(&self) -> Ipv6Addr {
        self.0.addresses.ipv6()
    }
}

/// What runs on it.
impl Host {
    /// Runs `work` on a new thread of this host, and waits for it. Sockets that it opens, and
    /// threads and programs that it starts, belong to the host.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.0.interface.network.run(work)
    }

    /// Like [`Self::run`], but does not wait.
    pub fn spawn<T>(&self, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T>
    where
        T: Send + 'static,
    {
        let network = self.0.interface.network.clone();
        thread::spawn(move || {
            network.enter();
            work()
        })
    }

    /// A command that starts `program` on this host.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        self.0.interface.network.namespaces.clone().host(&mut command);
        command
    }

    /// Runs `function(argument, pipe)` as a process of its own, which can be stopped and killed.
    /// The function can capture nothing, and its standard output is discarded.
    ///
    /// ```
    /// # use rcp_sys::lab::{self, Lab};
    /// # lab::enter()?;
    /// # let lab = Lab::pair().build()?;
    /// let mut process = lab[0].process(20, |number, mut parent| {
    ///     parent.send(&(number + 1)).unwrap();
    ///     std::thread::park();
    /// })?;
    /// assert_eq!(process.recv::<i32>()?, 21);
    /// process.kill()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn process<A>(&self, argument: A, function: fn(A, Pipe)) -> Result<Process>
    where
        A: Serialize + DeserializeOwned,
    {
        let namespaces = self.0.interface.network.namespaces.clone();
        Call::new(function, argument)
            .and_then(|call| Process::start(namespaces, &call))
            .doing(format_args!("start a process on {:?}", self.name()))
    }
}

/// What happens to its interface.
impl Host {
    /// Changes the interface's MTU, and not that of its switch port.
    pub fn set_mtu(&self, mtu: u32) -> Result<()> {
        self.0.parent.iter().chain([&self.0.interface]).try_for_each(|device| device.set_mtu(mtu))
    }

    /// Gives the interface another MAC. [`Self::mac`] goes on telling the first.
    pub fn set_mac(&self, mac: MacAddr) -> Result<()> {
        self.0.interface.set_mac(mac)
    }

    /// Gives the interface of this name a further address, and returns when that works.
    pub fn add_address(&self, interface: &str, address: IpNetwork) -> Result<()> {
        let device = Device::new(&self.0.interface.network, interface);
        device.add_address(address)?;
        device.await_address(address.ip())
    }

    /// Takes an address from the interface of this name.
    pub fn remove_address(&self, interface: &str, address: IpNetwork) -> Result<()> {
        Device::new(&self.0.interface.network, interface).remove_address(address)
    }

    /// Routes a subnet through the interface of this name, by way of `gateway`.
    pub fn add_route(&self, interface: &str, subnet: IpNetwork, gateway: IpAddr) -> Result<()> {
        Device::new(&self.0.interface.network, interface).add_route(subnet, Some(gateway))
    }

    /// Removes an entry from the interface's ARP or NDP cache, as its age would.
    pub fn forget_neighbour(&self, address: IpAddr) -> Result<()> {
        self.0.interface.forget_neighbour(address)
    }

    /// Takes the interface down or up, as an administrator would. Its addresses come back.
    pub fn set_link_up(&self, up: bool) -> Result<()> {
        self.0.interface.set_up(up)?;
        if up {
            self.0.addresses.assign(&self.0.interface)?;
        }
        self.await_carrier()
    }

    /// Pulls the cable or plugs it in, by taking its far end down or up.
    pub fn set_carrier(&self, present: bool) -> Result<()> {
        self.0.far_end.set_up(present)?;
        self.await_carrier()
    }

    /// Removes the interface for good. In a pair, the other host's goes with it.
    pub fn remove_interface(&self) -> Result<()> {
        self.0.interface.remove()
    }

    /// Adds two more interfaces, which are up and lead only to each other.
    pub fn add_spare_cable(&self, names: [&str; 2]) -> Result<()> {
        Self::create_cable(names.map(|name| Device::new(&self.0.interface.network, name)))
    }

    /// Adds a second interface on the same segment, which is up and has no address.
    pub fn add_macvlan(&self, name: &str) -> Result<()> {
        let device = Device::new(&self.0.interface.network, name);
        device.create_macvlan(&self.0.interface)?;
        device.set_up(true)?;
        device.await_carrier()
    }

    /// Adds a cable to `other`. Both ends have this name, are up, and have no address.
    pub fn add_cable(&self, other: &Self, name: &str) -> Result<()> {
        Self::create_cable([self, other].map(|host| Device::new(&host.0.interface.network, name)))
    }

    fn create_cable(ends: [Device; 2]) -> Result<()> {
        ends[0].create_veth(&ends[1], 1500)?;
        ends.iter().try_for_each(|end| end.set_up(true))?;
        ends.iter().try_for_each(Device::await_carrier)
    }

    /// Gives the interface a transmit queue, so that senders meet `ENOBUFS` when it is full.
    pub fn limit_transmit_queue(&self, rate: Rate) -> Result<()> {
        TrafficControl(&self.0.interface).set_rate(rate)
    }

    /// The kernel's counts for the interface.
    pub fn traffic(&self) -> Result<Traffic> {
        self.0.interface.traffic()
    }

    /// If both ends of the cable are up, waits until frames pass.
    fn await_carrier(&self) -> Result<()> {
        let Parts { interface, far_end, port, .. } = &*self.0;
        if interface.is_up()? && far_end.is_up()? {
            [interface, far_end].into_iter().chain(port).try_for_each(Device::await_carrier)?;
            self.0.addresses.await_on(interface)?;
        }
        Ok(())
    }
}

/// What happens at its switch port. In a pair, the setters fail with [`Error::NoPort`].
impl Host {
    /// Changes the port's MTU. The port drops longer frames in silence.
    pub fn set_port_mtu(&self, mtu: u32) -> Result<()> {
        self.port()?.set_mtu(mtu)
    }

    /// Loses a random share of frames, inside the kernel and at next to no cost, but without a
    /// seed. A share of 1 cuts that direction, and 0 heals it.
    pub fn set_loss(&self, direction: Direction, share: f64) -> Result<()> {
        let hook = match direction {
            Direction::ToHost => Hook::Egress,
            Direction::FromHost => Hook::Ingress,
        };
        TrafficControl(self.port()?).set_loss(hook, share)
    }

    /// Keeps multicast from the host, while unicast and broadcast pass.
    pub fn set_multicast_filtered(&self, filtered: bool) -> Result<()> {
        TrafficControl(self.port()?).set_multicast_filtered(filtered)
    }

    /// Makes the port a bottleneck in one direction.
    pub fn limit(&self, direction: Direction, rate: Rate) -> Result<()> {
        match direction {
            Direction::ToHost => TrafficControl(self.port()?).set_rate(rate),
            Direction::FromHost => TrafficControl(self.uplink_queue()?).set_rate(rate),
        }
    }

    /// How many frames were dropped by [loss](Self::set_loss), by the
    /// [multicast filter](Self::set_multicast_filtered), and by the full queues of
    /// [`Self::limit`] and [`Self::limit_transmit_queue`].
    pub fn dropped_frames(&self) -> Result<u64> {
        let Parts { interface, port, uplink_queue, .. } = &*self.0;
        let devices = port.iter().chain(uplink_queue.get()).chain([interface]);
        devices.map(|device| TrafficControl(device).dropped_frames()).sum()
    }

    /// The relay in the host's cable.
    ///
    /// # Panics
    ///
    /// If the host was not named in [`Builder::relays`](super::Builder::relays).
    #[track_caller]
    pub fn relay(&self) -> &Relay {
        self.0.relay.as_ref().expect("the host has no relay: name it in `Builder::relays`")
    }

    fn port(&self) -> Result<&Device> {
        self.0.port.as_ref().ok_or(Error::NoPort)
    }

    fn uplink_queue(&self) -> Result<&Device> {
        if let Some(queue) = self.0.uplink_queue.get() {
            return Ok(queue);
        }
        let port = self.port()?;
        let queue = Device::new(&port.network, format!("{}-uplink", port.name));
        queue.create_ifb()?;
        queue.set_up(true)?;
        TrafficControl(port).redirect_ingress(&queue)?;
        Ok(self.0.uplink_queue.get_or_init(|| queue))
    }
}
