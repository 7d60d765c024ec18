//! Setting up a run with a server, and ending it.

pub(super) mod control;

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rcp_sys::{Config, RcpStream};
use serde::{Deserialize, Serialize};

use self::control::{Control, PATIENCE};
use super::protocol::{Endpoint, Order, Path, Receipt, Reply, Request, Run, Work};
use super::transport::{Outlet, Pipe, Transport, asynchronous, raw, stream, tcp, udp};
use crate::command::Misuse;
use crate::units::Size;

/// How often, and for how long, the end is marked on a transport that may lose the mark.
const END_MARK_INTERVAL: Duration = Duration::from_millis(2);
const END_MARK_PATIENCE: Duration = Duration::from_secs(3);

/// How a client reaches its servers.
#[derive(Clone)]
pub(super) struct Dialer {
    pub(super) config: Config,
    pub(super) transport: Transport,
    pub(super) congestion: Option<String>,
    pub(super) spins: bool,
}

/// A run that a server has agreed to.
pub(super) struct Connection {
    pub(super) control: Control,
    pub(super) pipe: Pipe,
    pub(super) conditions: Conditions,
}

impl Dialer {
    pub(super) fn connect(
        &self,
        server: &str,
        work: Work,
        size: usize,
        order: Order,
    ) -> Result<Connection> {
        if size == 0 && !matches!(self.transport, Transport::Rcp | Transport::RcpAsync) {
            bail!(Misuse(format!("{} cannot carry empty messages", self.transport)));
        }
        let control = Control::open(&self.config, server)?;
        let mut conditions = Conditions::new(self, &control, size);
        let order = if self.transport.is_reliable() { order } else { Order::Pieces };
        let mut start = |path| control.start(Run { path, work, size, order }, &mut conditions);

        let pipe = match self.transport {
            Transport::Rcp => start(Path::Messages).and_then(|_| control.pipe(size))?,
            Transport::RcpStream => {
                let Endpoint::Port(port) = start(Path::Stream)? else {
                    bail!(control.unexpected())
                };
                stream::pipe(
                    RcpStream::connect_with(control.server.with_port(port), &self.config)?,
                    size,
                )?
            }
            Transport::RcpAsync => {
                let Endpoint::Port(port) = start(Path::Async)? else { bail!(control.unexpected()) };
                let end = asynchronous::End::towards(&self.config, control.server)?;
                end.pipe(control.clone(), control.server.with_port(port), size)
            }
            Transport::Tcp => {
                let path = Path::Tcp { congestion: self.congestion.clone() };
                let Endpoint::Ip(address) = start(path)? else { bail!(control.unexpected()) };
                let stream = tcp::connect(address, self.congestion.as_deref())?;
                conditions.congestion = Some(tcp::congestion(&stream)?);
                tcp::pipe(stream, size, self.spins)?
            }
            Transport::Udp => {
                let Endpoint::Ip(address) = start(Path::Udp)? else { bail!(control.unexpected()) };
                udp::pipe(udp::connect(address)?, self.spins)?
            }
            Transport::Raw => {
                ensure!(!control.is_on_this_host(), "bare frames reach only other hosts");
                let frames = raw::Socket::open(&control.socket)?;
                let tag = control.socket.local_addr()?.port();
                let path = Path::Raw { client: frames.mac(), tag };
                let Endpoint::Mac(server) = start(path)? else { bail!(control.unexpected()) };
                frames.pipe(server, tag, work, self.spins)
            }
        };
        Ok(Connection { control, pipe, conditions })
    }
}

impl Control {
    pub(super) fn start(&self, run: Run, conditions: &mut Conditions) -> Result<Endpoint> {
        let Reply::Ready { endpoint, spins } = self.ask(&Request::Start(run))? else {
            bail!(self.unexpected());
        };
        conditions.spin.server = spins;
        Ok(endpoint)
    }
}

/// Ends the data on each outlet, and returns each server's account of what it got.
pub(super) fn finish(
    transport: Transport,
    outlets: &mut [Box<dyn Outlet>],
    controls: &[Control],
) -> Result<Vec<Receipt>> {
    let mut mark_end = || outlets.iter_mut().try_for_each(|outlet| outlet.finish());
    mark_end()?;
    let started = Instant::now();
    let mut reply_of = |control: &Control| loop {
        if transport.is_reliable() {
            return control.reply(PATIENCE);
        }
        if let Some(reply) = control.reply_within(END_MARK_INTERVAL)? {
            return Ok(reply);
        }
        if started.elapsed() > END_MARK_PATIENCE {
            control.tell(&Request::Probe)?;
            bail!("RCP reaches {}, but not {transport}: check firewalls and MTUs", control.server);
        }
        mark_end()?;
    };
    let receipts = controls.iter().map(|control| {
        let Reply::Done(receipt) = reply_of(control)? else { bail!(control.unexpected()) };
        ensure!(receipt.messages > 0, "{} got no data: check the MTUs", control.server);
        Ok(receipt)
    });
    receipts.collect()
}

/// One figure for each end of a run.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Ends<T> {
    pub(super) client: T,
    pub(super) server: T,
}

/// What was measured, and how.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Conditions {
    pub(super) transport: Transport,
    /// TCP's congestion control.
    congestion: Option<String>,
    /// The link under RCP.
    link: Option<String>,
    pub(super) size: usize,
    spin: Ends<bool>,
}

impl Conditions {
    pub(super) fn new(dialer: &Dialer, control: &Control, size: usize) -> Self {
        let link =
            matches!(dialer.transport, Transport::Rcp | Transport::RcpStream | Transport::RcpAsync)
                .then(|| {
                    if control.is_on_this_host() {
                        "shared memory".to_owned()
                    } else {
                        control.socket.link().description
                    }
                });
        let spin = Ends { client: dialer.spins, server: false };
        Self { transport: dialer.transport, congestion: None, link, size, spin }
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.transport)?;
        if let Some(link) = &self.link {
            write!(f, " over {link}")?;
        }
        if let Some(congestion) = &self.congestion {
            write!(f, " with {congestion}")?;
        }
        let spinning = match (self.spin.client, self.spin.server) {
            (true, true) => "both ends spin",
            (true, false) => "only the client spins",
            (false, true) => "only the server spins",
            (false, false) => "default waiting",
        };
        write!(f, ", messages of {}, {spinning}", Size(self.size as u64))
    }
}

impl fmt::Display for Ends<f64> {
    /// Shows the cores that each end kept busy.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [client, server] = [self.client, self.server].map(|cores| cores * 100.0);
        write!(f, "client {client:.0}% of a core, server {server:.0}%")
    }
}

impl Ends<f64> {
    /// Turns the cores kept busy into microseconds for each of so many events a second.
    pub(super) fn micros_each(self, per_second: f64) -> Self {
        Self { client: self.client * 1e6 / per_second, server: self.server * 1e6 / per_second }
    }
}
