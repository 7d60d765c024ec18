//! Programs on `TcpListener` and `TcpStream`.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, IoSliceMut, Read, Result, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddrV4, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{panic, thread};

use rcp_sys::lab::Lab;

use super::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use crate::bed::PATIENCE;
use crate::support::*;

programs! {
    a_server_has_a_thread_for_each_client,
    every_kind_of_address_connects,
    addresses_are_values,
    a_list_of_addresses_is_tried_in_turn,
    another_host_is_reached_by_its_address,
    mistakes_have_their_kinds,
    options_read_back,
    timeouts_and_non_blocking_mode_fail_with_would_block,
    bytes_are_peeked_gathered_and_scattered,
    each_direction_shuts_down_by_itself,
    a_clone_keeps_the_stream_open,
    writing_to_a_peer_that_has_gone_fails,
    a_server_restarts_on_its_port,
    sockets_have_the_usual_traits,
}

fn pair() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    Ok((client, listener.accept()?.0))
}

fn a_server_has_a_thread_for_each_client(_: &Lab) -> Result<()> {
    let listener = TcpListener::bind("0.0.0.0:8080")?;
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            thread::spawn(move || {
                for line in BufReader::new(&stream).lines() {
                    writeln!(&stream, "{}", line?.to_uppercase())?;
                }
                io::Result::Ok(())
            });
        }
    });
    let ask = |number| {
        let mut stream = TcpStream::connect("localhost:8080")?;
        writeln!(stream, "client {number}")?;
        stream.shutdown(Shutdown::Write)?;
        io::read_to_string(stream)
    };
    let clients: Vec<_> = (0..20).map(|number| thread::spawn(move || ask(number))).collect();
    for (number, client) in clients.into_iter().enumerate() {
        assert_eq!(client.join().unwrap()?, format!("CLIENT {number}\n"));
    }
    Ok(())
}

fn every_kind_of_address_connects(_: &Lab) -> Result<()> {
    fn port_reached(addr: impl ToSocketAddrs) -> Result<u16> {
        Ok(TcpStream::connect(&addr)?.peer_addr()?.port())
    }
    let _listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80))?;
    let v4 = Ipv4Addr::LOCALHOST;
    let ports = [
        port_reached("127.0.0.1:80")?,
        port_reached(String::from("localhost:80"))?,
        port_reached(("localhost", 80))?,
        port_reached((String::from("127.0.0.1"), 80))?,
        port_reached((v4, 80))?,
        port_reached((IpAddr::V4(v4), 80))?,
        port_reached(SocketAddrV4::new(v4, 80))?,
        port_reached(SocketAddr::from(([127, 0, 0, 1], 80)))?,
        port_reached(std::net::SocketAddr::from((v4, 80)))?,
    ];
    assert_eq!(ports, [80; 9]);

    let v6 = Ipv6Addr::LOCALHOST;
    let _listener = TcpListener::bind(SocketAddrV6::new(v6, 86, 0, 0))?;
    assert_eq!([port_reached((v6, 86))?, port_reached("[::1]:86")?], [86; 2]);
    Ok(())
}

fn addresses_are_values(_: &Lab) -> Result<()> {
    let mut addr: SocketAddr = "127.0.0.1:80".parse().unwrap();
    addr.set_port(8080);
    assert_eq!(addr, SocketAddr::new(Ipv4Addr::LOCALHOST.into(), 8080));
    let listener = TcpListener::bind(addr)?;
    assert_eq!(listener.local_addr()?, addr);

    let client = TcpStream::connect_timeout(&addr, PATIENCE)?;
    let (server, from) = listener.accept()?;
    assert_eq!([client.peer_addr()?, server.local_addr()?], [addr; 2]);
    assert_eq!([client.local_addr()?, server.peer_addr()?], [from; 2]);
    assert_eq!(from.to_string().parse::<SocketAddr>().unwrap(), from);

    // A server keeps its clients by their addresses.
    let _second = TcpStream::connect(addr)?;
    assert_eq!(HashSet::from([from, listener.accept()?.1]).len(), 2);
    Ok(())
}

fn a_list_of_addresses_is_tried_in_turn(_: &Lab) -> Result<()> {
    let addrs = [80, 81, 82].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let (first, second) = (TcpListener::bind(&addrs[..])?, TcpListener::bind(&addrs[..])?);
    assert_eq!([first.local_addr()?, second.local_addr()?], addrs[..2]);
    drop(first);
    assert_eq!(TcpStream::connect(&addrs[..])?.peer_addr()?, addrs[1]);
    assert_eq!(TcpStream::connect(&addrs[..0]).unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}

fn another_host_is_reached_by_its_address(lab: &Lab) -> Result<()> {
    let addr = SocketAddr::from((lab[1].ipv4(), 8080));
    let listener = lab[1].run(|| TcpListener::bind(addr))?;
    let (mut client, sent) = (TcpStream::connect(addr)?, payload(1, 5 * MIB));
    assert_eq!(client.peer_addr()?, addr);
    let server = thread::spawn(move || {
        let mut received = Vec::new();
        listener.accept()?.0.read_to_end(&mut received).map(|_| received)
    });
    client.write_all(&sent)?;
    drop(client);
    assert_same(&server.join().unwrap()?, &sent);
    Ok(())
}

fn mistakes_have_their_kinds(_: &Lab) -> Result<()> {
    let _listener = TcpListener::bind("127.0.0.1:80")?;
    assert_eq!(TcpListener::bind("127.0.0.1:80").unwrap_err().kind(), ErrorKind::AddrInUse);
    let refusal = TcpStream::connect("127.0.0.1:81").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    assert_eq!(TcpStream::connect("127.0.0.1").unwrap_err().kind(), ErrorKind::InvalidInput);
    let (addr, zero) = (SocketAddr::from(([127, 0, 0, 1], 80)), Duration::ZERO);
    let error = TcpStream::connect_timeout(&addr, zero).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let error = TcpStream::connect(addr)?.set_read_timeout(Some(zero)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    Ok(())
}

fn options_read_back(_: &Lab) -> Result<()> {
    let (stream, _peer) = pair()?;
    assert_eq!((stream.read_timeout()?, stream.write_timeout()?), (None, None));
    assert!(!stream.nodelay()? && stream.take_error()?.is_none());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(2 * PATIENCE))?;
    stream.set_nodelay(true)?;
    let clone = stream.try_clone()?;
    assert_eq!([clone.read_timeout()?, clone.write_timeout()?], [PATIENCE, 2 * PATIENCE].map(Some));
    assert!(clone.nodelay()?);
    assert!(TcpListener::bind("127.0.0.1:0")?.try_clone()?.take_error()?.is_none());
    Ok(())
}

fn timeouts_and_non_blocking_mode_fail_with_would_block(_: &Lab) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    assert_would_block(listener.accept());
    assert_would_block(listener.incoming().next().unwrap());

    let (mut stream, peer) = pair()?;
    stream.set_read_timeout(Some(MOMENT))?;
    stream.set_write_timeout(Some(MOMENT))?;
    assert_would_block(stream.read(&mut [0]));
    assert_would_block(stream.write_all(&payload(1, 100 * MIB)));
    stream.set_read_timeout(None)?;
    stream.set_nonblocking(true)?;
    assert_would_block(stream.peek(&mut [0]));
    drop(peer);
    Ok(())
}

fn bytes_are_peeked_gathered_and_scattered(_: &Lab) -> Result<()> {
    let (mut writer, mut reader) = pair()?;
    assert_eq!(writer.write_vectored(&[IoSlice::new(b"head"), IoSlice::new(b"body")])?, 8);
    assert_eq!(writer.write(&[])?, 0);
    writer.flush()?;
    let (mut peeked, mut head, mut body) = ([0; 16], [0; 4], [0; 4]);
    assert_eq!(reader.peek(&mut peeked)?, 8);
    assert_eq!(reader.read(&mut [])?, 0);
    let parts = &mut [IoSliceMut::new(&mut head), IoSliceMut::new(&mut body)];
    assert_eq!(reader.read_vectored(parts)?, 8);
    assert_eq!((&peeked[..8], &head, &body), (&b"headbody"[..], b"head", b"body"));

    // A program waits until a whole header is there.
    for piece in [b"ab", b"cd"] {
        writer.write_all(piece)?;
        thread::sleep(MOMENT);
    }
    eventually(|| reader.peek(&mut head).unwrap() == 4);
    assert_eq!(&head, b"abcd");
    Ok(())
}

fn each_direction_shuts_down_by_itself(_: &Lab) -> Result<()> {
    let (mut client, mut server) = pair()?;
    client.write_all(b"question")?;
    client.shutdown(Shutdown::Write)?;
    assert_eq!(client.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(io::read_to_string(&server)?, "question");
    server.write_all(b"answer")?;
    drop(server);
    assert_eq!(io::read_to_string(client)?, "answer");

    for how in [Shutdown::Read, Shutdown::Both] {
        let (stream, _peer) = pair()?;
        let mut clone = stream.try_clone()?;
        let reader = thread::spawn(move || clone.read(&mut [0]));
        stream.shutdown(how)?;
        assert_eq!(reader.join().unwrap()?, 0);
    }
    Ok(())
}

fn a_clone_keeps_the_stream_open(_: &Lab) -> Result<()> {
    let (stream, peer) = pair()?;
    let mut clone = stream.try_clone()?;
    drop(stream);
    clone.write_all(b"still here")?;
    drop(clone);
    assert_eq!(io::read_to_string(peer)?, "still here");
    Ok(())
}

fn writing_to_a_peer_that_has_gone_fails(_: &Lab) -> Result<()> {
    let (mut stream, peer) = pair()?;
    drop(peer);
    assert_eq!(stream.read(&mut [0])?, 0);
    let kinds = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];
    eventually(|| stream.write(b"anyone?").is_err_and(|error| kinds.contains(&error.kind())));
    Ok(())
}

fn a_server_restarts_on_its_port(_: &Lab) -> Result<()> {
    let mut streams = Vec::new();
    for _ in 0..3 {
        let listener = TcpListener::bind("127.0.0.1:8080")?;
        let client = TcpStream::connect("127.0.0.1:8080")?;
        streams.push((client, listener.accept()?.0));
    }
    for (mut client, server) in streams {
        client.write_all(b"alive")?;
        drop(client);
        assert_eq!(io::read_to_string(server)?, "alive");
    }
    Ok(())
}

fn sockets_have_the_usual_traits(_: &Lab) -> Result<()> {
    fn check<T>(socket: T)
    where
        T: AsFd + AsRawFd + std::fmt::Debug + Send + Sync + Unpin,
        T: panic::UnwindSafe + panic::RefUnwindSafe + 'static,
    {
        assert_eq!(socket.as_fd().as_raw_fd(), socket.as_raw_fd());
        assert_mentions(&format!("{socket:?}"), &[":8080"]);
    }
    let listener = TcpListener::bind("127.0.0.1:8080")?;
    let _client = TcpStream::connect("127.0.0.1:8080")?;
    check(listener.accept()?.0);
    check(listener);
    check(super::net::UdpSocket::bind("127.0.0.1:8080")?);
    Ok(())
}
