//! Setting up a run with a server, and ending it.

mod conditions;
pub(super) mod control;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rcp_sys::{Config, RcpStream};

pub(super) use self::conditions::{Conditions, Ends};
use self::control::{Control, PATIENCE};
use super::protocol::{Endpoint, Order, Path, Receipt, Reply, Request, Run, Work};
use super::transport::{Outlet, Pipe, Transport, asynchronous, raw, stream, tcp, udp};
use crate::command::Misuse;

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
