//! A client's RCP socket, which arranges each run and carries the runs of RCP messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rcp_sys::{Config, RcpAddr, RcpSocket};

use crate::bench::duplex::message::MessageSender;
use crate::bench::duplex::{Arrival, Duplex, RecvHalf, View};
use crate::bench::protocol::{CONTROL, Endpoint, Reply, Request, Run, is_timeout, send_control};
use crate::bench::report::Conditions;
use crate::output::printable;

/// How long a client waits before it asks whether the server lives.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// How long a living server may take over what it has acknowledged.
pub(in crate::bench) const TIMEOUT: Duration = Duration::from_secs(60);
/// How long it may take over a request that is no work.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const NOT_A_SERVER: &str = "is it the same version of `rcp-bench server`?";

#[derive(Clone)]
pub(in crate::bench) struct Control {
    pub(in crate::bench) socket: Arc<RcpSocket>,
    pub(in crate::bench) server: RcpAddr,
}

impl Control {
    pub(in crate::bench) fn open(config: &Config, server: &str) -> Result<Self> {
        let socket = RcpSocket::bind_for(config, server)?;
        let server = socket.resolve(server)?;
        socket.set_read_timeout(Some(PROBE_INTERVAL))?;
        // Whatever is unsent when a client gives up is of no use to anyone.
        socket.set_linger(Some(PROBE_INTERVAL))?;
        Ok(Self { socket: Arc::new(socket), server })
    }

    pub(in crate::bench) fn is_on_this_host(&self) -> bool {
        self.socket.local_addr().is_ok_and(|own| own.with_port(self.server.port()) == self.server)
    }

    /// Sends a request, and returns once the server's host has acknowledged it.
    pub(in crate::bench) fn request(&self, request: &Request) -> Result<()> {
        Ok(self.socket.wait(&send_control(&self.socket, self.server, request)?)?)
    }

    /// Makes a request that is answered at once.
    pub(in crate::bench) fn ask(&self, request: &Request) -> Result<Reply> {
        self.request(request)?;
        self.reply(ANSWER_TIMEOUT)
    }

    /// Asks the server to open its end of a run.
    pub(in crate::bench) fn start(
        &self,
        run: Run,
        conditions: &mut Conditions,
    ) -> Result<Endpoint> {
        let Reply::Ready { endpoint, spins } = self.ask(&Request::Start(run))? else {
            bail!(self.unexpected());
        };
        conditions.spin.server = spins;
        Ok(endpoint)
    }

    /// Waits for the next reply. The server's failure becomes this call's.
    pub(in crate::bench) fn reply(&self, timeout: Duration) -> Result<Reply> {
        let started = Instant::now();
        loop {
            match self.next(&mut |_| Ok(()))? {
                Event::Reply(reply) => return Ok(reply),
                Event::Data => {}
                Event::Silence => self.probe(started, timeout)?,
            }
        }
    }

    /// The next reply, if one comes within `time`.
    pub(in crate::bench) fn reply_within(&self, time: Duration) -> Result<Option<Reply>> {
        self.socket.set_read_timeout(Some(time))?;
        let event = self.next(&mut |_| Ok(()));
        self.socket.set_read_timeout(Some(PROBE_INTERVAL))?;
        Ok(if let Event::Reply(reply) = event? { Some(reply) } else { None })
    }

    pub(in crate::bench) fn unexpected(&self) -> anyhow::Error {
        anyhow::anyhow!("{} gave an unexpected reply: {NOT_A_SERVER}", self.server)
    }

    /// This socket as one end of a run of messages.
    pub(in crate::bench) fn duplex(&self, size: usize) -> Result<Duplex> {
        let tx = MessageSender { socket: self.socket.try_clone()?, peer: self.server, size };
        Ok(Duplex::new(tx, self.clone()))
    }

    /// Checks that the server lives by sending to it, since a receive never reports a dead peer.
    pub(in crate::bench) fn probe(&self, waiting_since: Instant, timeout: Duration) -> Result<()> {
        self.request(&Request::Probe)?;
        let server = self.server;
        ensure!(waiting_since.elapsed() < timeout, "{server} does not reply: {NOT_A_SERVER}");
        Ok(())
    }

    #[inline]
    pub(in crate::bench) fn next(&self, view: View<'_>) -> Result<Event> {
        loop {
            let received = self.socket.recv_with(|message: &[u8], _, channel| match channel {
                CONTROL => self.parse(message).map(Event::Reply),
                _ => view(message).map(|()| Event::Data),
            });
            match received {
                Ok(Ok(Event::Reply(Reply::Probe))) => {}
                Ok(event) => return event,
                Err(error) if is_timeout(&error) => return Ok(Event::Silence),
                Err(error) => return Err(error.into()),
            }
        }
    }

    #[cold]
    fn parse(&self, reply: &[u8]) -> Result<Reply> {
        match serde_json::from_slice(reply).with_context(|| self.unexpected())? {
            Reply::Failed(cause) => bail!("the server {} says: {}", self.server, printable(&cause)),
            reply => Ok(reply),
        }
    }
}

pub(in crate::bench) enum Event {
    Data,
    Reply(Reply),
    Silence,
}

impl RecvHalf for Control {
    fn receive(&mut self, view: View<'_>) -> Result<Arrival> {
        let mut silent_since = None;
        loop {
            match self.next(view)? {
                Event::Data => return Ok(Arrival::Data),
                Event::Reply(_) => return Err(self.unexpected()),
                Event::Silence => {
                    self.probe(*silent_since.get_or_insert_with(Instant::now), TIMEOUT)?;
                }
            }
        }
    }
}
