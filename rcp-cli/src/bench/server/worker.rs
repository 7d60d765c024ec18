//! A run over any transport but RCP messages. Each has a thread and an endpoint of its own.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rcp_sys::{GroupReceiver, Interface, RcpAddr, RcpListener};
use socket2::SockRef;

use super::Shared;
use super::tally::Tally;
use crate::bench::client::Dialer;
use crate::bench::flood::Flood;
use crate::bench::protocol::{Endpoint, Errand, Path, Receipt, Reply, Run, Work, ip_of};
use crate::bench::transport::message::MessageOutlet;
use crate::bench::transport::{Arrival, Pipe, group, raw, stream, tcp, udp};

/// How long a client may take to start sending, and an unreliable transport may stay silent.
const PATIENCE: Duration = Duration::from_secs(10);
const NO_CLIENT: &str = "no data came: check routes and firewalls";

pub(super) fn serve(server: &Shared, client: RcpAddr, run: &Run) -> Result<Receipt> {
    let Pipe { mut outlet, mut inlet } = accept(server, client, run)?;
    let mut tally = Tally::new(run)?;
    let mut serve_one = |message: &[u8]| {
        if run.work == Work::Echo {
            outlet.send(message)?;
        }
        tally.add(message)
    };
    let mut silent_since = None;
    loop {
        match inlet.receive(&mut serve_one)? {
            Arrival::Data => silent_since = None,
            Arrival::End => return tally.receipt(),
            Arrival::Nothing => {
                let silence = silent_since.get_or_insert_with(Instant::now).elapsed();
                ensure!(silence < PATIENCE, NO_CLIENT);
            }
        }
    }
}

/// Acts as the client of other servers.
pub(super) fn flood(server: &Shared, errand: Errand) -> Result<Reply> {
    errand.check()?;
    let Errand { receivers, size, time, transport, congestion } = errand;
    let dialer =
        Dialer { config: server.config.clone(), transport, congestion, spins: server.spins };
    Flood::connect(&dialer, &receivers, size, 1)?.run(time).map(Reply::Flooded)
}

/// Opens an endpoint, tells the client, and waits for it to come.
fn accept(server: &Shared, client: RcpAddr, run: &Run) -> Result<Pipe> {
    let announce = |endpoint| server.announce(client, endpoint);
    match &run.path {
        Path::Messages | Path::Async => unreachable!("messages are served without a pipe"),
        Path::Stream => {
            let address = if client.is_local() { "localhost:0" } else { ":0" };
            let listener = RcpListener::bind_with(address, &server.config)?;
            listener.set_accept_timeout(Some(PATIENCE))?;
            announce(Endpoint::Port(listener.local_addr()?.port()));
            Ok(stream::pipe(listener.accept().context(NO_CLIENT)?.0, run.size)?)
        }
        Path::Group { name } => {
            let member = GroupReceiver::join_with(name.as_str(), &server.config)?;
            announce(Endpoint::Port(member.local_addr()?.port()));
            let socket = server.socket.try_clone()?;
            group::pipe(member, MessageOutlet { socket, peer: client, size: run.size })
        }
        Path::Tcp { congestion } => {
            let listener = TcpListener::bind((own_ip(server, client)?, 0))?;
            tcp::set_congestion(&listener, congestion.as_deref())?;
            SockRef::from(&listener).set_read_timeout(Some(PATIENCE))?;
            announce(Endpoint::Ip(listener.local_addr()?));
            Ok(tcp::pipe(listener.accept().context(NO_CLIENT)?.0, run.size, server.spins)?)
        }
        Path::Udp => {
            let socket = udp::bind(own_ip(server, client)?)?;
            socket.set_read_timeout(Some(PATIENCE))?;
            announce(Endpoint::Ip(socket.local_addr()?));
            socket.connect(socket.peek_from(&mut []).context(NO_CLIENT)?.1)?;
            Ok(udp::pipe(socket, server.spins)?)
        }
        &Path::Raw { client, tag } => {
            let frames = raw::Socket::open(&server.socket)?;
            announce(Endpoint::Mac(frames.mac()));
            Ok(frames.pipe(client, tag, run.work, server.spins))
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
