//! Setting up a run with a server, and ending it.

pub(super) mod control;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rcp_sys::{Config, RcpStream};

use self::control::{Control, TIMEOUT};
use super::duplex::{Duplex, SendHalf, Waiting, asynchronous, raw, stream, tcp, udp};
use super::protocol::{Endpoint, Order, Path, Receipt, Reply, Request, Run, Work};
use super::report::{Conditions, Ends};
use super::transport::Transport;
use crate::command::Misuse;

/// How often, and for how long, the end is marked on a transport that may lose the mark.
const END_MARK_INTERVAL: Duration = Duration::from_millis(2);
const END_MARK_TIMEOUT: Duration = Duration::from_secs(3);

/// How a client reaches its servers.
#[derive(Clone)]
pub(super) struct Connector {
    pub(super) config: Config,
    pub(super) transport: Transport,
    pub(super) congestion: Option<String>,
    pub(super) waiting: Waiting,
}

/// A run that a server has agreed to.
pub(super) struct Connection {
    pub(super) control: Control,
    pub(super) duplex: Duplex,
    pub(super) conditions: Conditions,
}

impl Connector {
    pub(super) fn conditions(&self, control: &Control, size: usize) -> Conditions {
        let is_rcp =
            matches!(self.transport, Transport::Rcp | Transport::RcpStream | Transport::RcpAsync);
        let link = is_rcp.then(|| {
            if control.is_on_this_host() {
                "shared memory".to_owned()
            } else {
                control.socket.link().description
            }
        });
        let spin = Ends { client: self.waiting == Waiting::Spin, server: false };
        Conditions { transport: self.transport, congestion: None, link, size, spin }
    }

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
        let mut conditions = self.conditions(&control, size);
        let order = if self.transport.is_reliable() { order } else { Order::Pieces };
        let mut start = |path| control.start(Run { path, work, size, order }, &mut conditions);

        let duplex = match self.transport {
            Transport::Rcp => start(Path::Messages).and_then(|_| control.duplex(size))?,
            Transport::RcpStream => {
                let Endpoint::Port(port) = start(Path::Stream)? else {
                    bail!(control.unexpected())
                };
                stream::duplex(
                    RcpStream::connect_with(control.server.with_port(port), &self.config)?,
                    size,
                )?
            }
            Transport::RcpAsync => {
                let Endpoint::Port(port) = start(Path::Async)? else { bail!(control.unexpected()) };
                let end = asynchronous::End::towards(&self.config, control.server)?;
                let (peer, control) = (control.server.with_port(port), control.clone());
                end.duplex(peer, size, move |since| control.probe(since, TIMEOUT))
            }
            Transport::Tcp => {
                let path = Path::Tcp { congestion: self.congestion.clone() };
                let Endpoint::Ip(address) = start(path)? else { bail!(control.unexpected()) };
                let stream = tcp::connect(address, self.congestion.as_deref())?;
                conditions.congestion = Some(tcp::congestion(&stream)?);
                tcp::duplex(stream, size, self.waiting)?
            }
            Transport::Udp => {
                let Endpoint::Ip(address) = start(Path::Udp)? else { bail!(control.unexpected()) };
                udp::duplex(udp::connect(address)?, self.waiting)?
            }
            Transport::Raw => {
                ensure!(!control.is_on_this_host(), "bare frames reach only other hosts");
                let frames = raw::Socket::open(&control.socket)?;
                let tag = control.socket.local_addr()?.port();
                let path = Path::Raw { client: frames.mac(), tag };
                let Endpoint::Mac(server) = start(path)? else { bail!(control.unexpected()) };
                frames.duplex(server, tag, work, self.waiting)
            }
        };
        Ok(Connection { control, duplex, conditions })
    }
}

/// Ends the data of each sender, and returns each server's account of what it got.
pub(super) fn finish(
    transport: Transport,
    senders: &mut [Box<dyn SendHalf>],
    controls: &[Control],
) -> Result<Vec<Receipt>> {
    let mut mark_end = || senders.iter_mut().try_for_each(|tx| tx.finish());
    mark_end()?;
    let started = Instant::now();
    let mut reply_of = |control: &Control| loop {
        if transport.is_reliable() {
            return control.reply(TIMEOUT);
        }
        if let Some(reply) = control.reply_within(END_MARK_INTERVAL)? {
            return Ok(reply);
        }
        if started.elapsed() > END_MARK_TIMEOUT {
            control.request(&Request::Probe)?;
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
