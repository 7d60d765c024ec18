//! TLS by rustls, and the kernel's MPTCP, each on a blocking socket.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::ops::DerefMut;
use std::time::Duration;

use anyhow::Result;
use rustls::{ClientConnection, ConnectionCommon, ServerConnection, SideData, StreamOwned};
use serde_json::Value;
use socket2::{Domain, Protocol, Socket, Type};

use crate::identity::{self, Identity, SERVER_NAME};
use crate::work::Connection;
use crate::{Cli, announce};

const TIMEOUT: Duration = Duration::from_secs(30);
/// By itself rustls reads a record or less with each system call, and writes four.
const BUFFER_BYTES: usize = 256 << 10;

pub fn serve_tls(cli: &Cli, identity: &Identity) -> Result<()> {
    let tls = ServerConnection::new(identity.for_rustls()?.into())?;
    cli.work.serve(secure(tls, accept(cli, Protocol::TCP)?)?, cli.size as usize)
}

pub fn measure_tls(cli: &Cli) -> Result<Value> {
    let tls =
        ClientConnection::new(identity::trusting(&cli.certificate)?, SERVER_NAME.try_into()?)?;
    cli.work.measure(secure(tls, connect(cli, Protocol::TCP)?)?, cli.size as usize, cli.time)
}

pub fn serve_mptcp(cli: &Cli) -> Result<()> {
    cli.work.serve(accept(cli, Protocol::MPTCP)?, cli.size as usize)
}

pub fn measure_mptcp(cli: &Cli) -> Result<Value> {
    cli.work.measure(connect(cli, Protocol::MPTCP)?, cli.size as usize, cli.time)
}

fn open(cli: &Cli, protocol: Protocol) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(cli.server), Type::STREAM, Some(protocol))?;
    socket.set_reuse_address(true)?;
    // On a clean link it is the faster of the usual controllers.
    socket.set_tcp_congestion(b"cubic")?;
    Ok(socket)
}

fn accept(cli: &Cli, protocol: Protocol) -> io::Result<Buffered> {
    let listener = open(cli, protocol)?;
    // MPTCP's further subflows come to the other addresses, and after the accept.
    listener.bind(&SocketAddr::from(([0; 4], cli.server.port())).into())?;
    listener.listen(8)?;
    announce(cli.server);
    let (stream, _) = listener.accept()?;
    std::mem::forget(listener);
    Buffered::new(stream.into())
}

fn connect(cli: &Cli, protocol: Protocol) -> io::Result<Buffered> {
    let socket = open(cli, protocol)?;
    socket.connect(&cli.server.into())?;
    Buffered::new(socket.into())
}

fn secure<C, S>(mut tls: C, mut socket: Buffered) -> io::Result<StreamOwned<C, Buffered>>
where
    C: DerefMut<Target = ConnectionCommon<S>>,
    S: SideData,
{
    tls.set_buffer_limit(Some(BUFFER_BYTES));
    tls.complete_io(&mut socket)?;
    Ok(StreamOwned::new(tls, socket))
}

impl<C, S> Connection for StreamOwned<C, Buffered>
where
    C: DerefMut<Target = ConnectionCommon<S>>,
    S: SideData + 'static,
{
    fn finish(&mut self) -> Result<()> {
        self.conn.send_close_notify();
        Ok(self.flush()?)
    }
}

/// A socket whose reads are buffered.
struct Buffered(BufReader<TcpStream>);

impl Buffered {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self(BufReader::with_capacity(BUFFER_BYTES, stream)))
    }
}

impl Read for Buffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl io::BufRead for Buffered {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.0.consume(len);
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Connection for Buffered {
    fn finish(&mut self) -> Result<()> {
        Ok(self.0.get_ref().shutdown(Shutdown::Write)?)
    }
}
