//! A run over any transport but RCP messages. Each has a thread and an endpoint of its own.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rcp_sys::{GroupReceiver, Interface, RcpAddr, RcpListener};
use socket2::SockRef;

use super::shared::Shared;
use super::verifier::Verifier;
use crate::bench::client::Connector;
use crate::bench::duplex::message::MessageSender;
use crate::bench::duplex::{Arrival, Duplex, group, raw, stream, tcp, udp};
use crate::bench::flood::Flood;
use crate::bench::protocol::{Endpoint, FloodRequest, Path, Receipt, Reply, Run, Work, ip_of};

/// How long a client may take to start sending, and an unreliable transport may stay silent.
const TIMEOUT: Duration = Duration::from_secs(10);
const NO_CLIENT: &str = "no data came: check routes and firewalls";

pub(super) fn serve(server: &Shared, client: RcpAddr, run: &Run) -> Result<Receipt> {
    let Duplex { mut tx, mut rx } = accept(server, client, run)?;
    let mut verifier = Verifier::new(run)?;
    let mut serve_one = |message: &[u8]| {
        if run.work == Work::Echo {
            tx.send(message)?;
        }
        verifier.add(message)
    };
    let mut silent_since = None;
    loop {
        match rx.receive(&mut serve_one)? {
            Arrival::Data => silent_since = None,
            Arrival::End => return verifier.receipt(),
            Arrival::Nothing => {
                let silence = silent_since.get_or_insert_with(Instant::now).elapsed();
                ensure!(silence < TIMEOUT, NO_CLIENT);
            }
        }
    }
}

/// Acts as the client of other servers.
pub(super) fn flood(server: &Shared, request: FloodRequest) -> Result<Reply> {
    request.check()?;
    let FloodRequest { receivers, size, time, transport, congestion } = request;
    let connector =
        Connector { config: server.config.clone(), transport, congestion, waiting: server.waiting };
    Flood::connect(&connector, &receivers, size, 1)?.run(time).map(Reply::Flooded)
}

/// Opens an endpoint, tells the client, and waits for it to come.
fn accept(server: &Shared, client: RcpAddr, run: &Run) -> Result<Duplex> {
    let announce = |endpoint| server.announce(client, endpoint);
    match &run.path {
        Path::Messages | Path::Async => unreachable!("messages are served without a duplex"),
        Path::Stream => {
            let address = if client.is_local() { "localhost:0" } else { ":0" };
            let listener = RcpListener::bind_with(address, &server.config)?;
            listener.set_accept_timeout(Some(TIMEOUT))?;
            announce(Endpoint::Port(listener.local_addr()?.port()));
            Ok(stream::duplex(listener.accept().context(NO_CLIENT)?.0, run.size)?)
        }
        Path::Group { name } => {
            let member = GroupReceiver::join_with(name.as_str(), &server.config)?;
            announce(Endpoint::Port(member.local_addr()?.port()));
            let socket = server.socket.try_clone()?;
            group::duplex(member, MessageSender { socket, peer: client, size: run.size })
        }
        Path::Tcp { congestion } => {
            let listener = TcpListener::bind((own_ip(server, client)?, 0))?;
            tcp::set_congestion(&listener, congestion.as_deref())?;
            SockRef::from(&listener).set_read_timeout(Some(TIMEOUT))?;
            announce(Endpoint::Ip(listener.local_addr()?));
            Ok(tcp::duplex(listener.accept().context(NO_CLIENT)?.0, run.size, server.waiting)?)
        }
        Path::Udp => {
            let socket = udp::bind(own_ip(server, client)?)?;
            socket.set_read_timeout(Some(TIMEOUT))?;
            announce(Endpoint::Ip(socket.local_addr()?));
            socket.connect(socket.peek_from(&mut []).context(NO_CLIENT)?.1)?;
            Ok(udp::duplex(socket, server.waiting)?)
        }
        &Path::Raw { client, tag } => {
            let frames = raw::Socket::open(&server.socket)?;
            announce(Endpoint::Mac(frames.mac()));
            Ok(frames.duplex(client, tag, run.work, server.waiting))
        }
    }
}

/// The IP address of this host on the path that RCP takes to `client`.
fn own_ip(server: &Shared, client: RcpAddr) -> Result<IpAddr> {
    if client.is_local() {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    if let Some(client) = ip_of(client) {
        return Ok(udp::connect(client)?.local_addr()?.ip());
    }
    let Interface { name, ips, .. } = Interface::choose(server.socket.link().interface.as_deref())?;
    let is_routable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    // IPv4 addresses sort first.
    let ip = ips.into_iter().filter(is_routable).min();
    ip.with_context(|| format!("{name} has no IP address, which TCP and UDP need"))
}
