//! TCP, set up as a program that wants low latency would.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::stream::StreamReceiver;
use super::{Duplex, SendHalf, Waiting, retry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for TCP's timer to back off seven times.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(in crate::bench) fn connect(server: SocketAddr, congestion: Option<&str>) -> Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    set_congestion(&socket, congestion)?;
    let connected = socket.connect_timeout(&server.into(), CONNECT_TIMEOUT);
    connected
        .with_context(|| format!("cannot reach {server} by TCP: check routes and firewalls"))?;
    Ok(socket.into())
}

/// Chooses the congestion control. Done before connecting, it leaves no trace of the default's.
pub(in crate::bench) fn set_congestion(socket: &impl AsFd, name: Option<&str>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    // The kernel's limit, past which `nix` would pass on a name that is cut short.
    let chosen = if name.len() < 16 {
        setsockopt(socket, sockopt::TcpCongestion, &name.into())
    } else {
        Err(nix::Error::ENOENT)
    };
    chosen.with_context(|| {
        format!("cannot use {name:?}: see `sysctl net.ipv4.tcp_allowed_congestion_control`")
    })
}

/// The congestion control that a connection uses.
pub(in crate::bench) fn congestion(stream: &TcpStream) -> io::Result<String> {
    let name = getsockopt(stream, sockopt::TcpCongestion)?;
    Ok(name.to_string_lossy().trim_end_matches('\0').to_owned())
}

pub(in crate::bench) fn duplex(
    stream: TcpStream,
    size: usize,
    waiting: Waiting,
) -> io::Result<Duplex> {
    stream.set_nodelay(true)?;
    stream.set_nonblocking(waiting == Waiting::Spin)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let tx = Tcp { stream: stream.try_clone()?, waiting };
    Ok(Duplex::new(tx, StreamReceiver::new(Tcp { stream, waiting }, size)))
}

struct Tcp {
    stream: TcpStream,
    waiting: Waiting,
}

impl Tcp {
    fn call(&self, mut call: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        retry(self.waiting, TIMEOUT, || call(&self.stream)).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::Error::other(format!("TCP stalled for {TIMEOUT:?}")),
            _ => error,
        })
    }
}

impl Read for Tcp {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.call(|mut stream| stream.read(buffer))
    }
}

impl SendHalf for Tcp {
    fn send(&mut self, mut message: &[u8]) -> Result<()> {
        while !message.is_empty() {
            message = &message[self.call(|mut stream| stream.write(message))?..];
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.stream.shutdown(Shutdown::Write)?)
    }
}
