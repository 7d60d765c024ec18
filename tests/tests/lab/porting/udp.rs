//! Programs on `UdpSocket`.

use std::io::{ErrorKind, Result};
use std::net::Ipv4Addr;
use std::thread;

use rcp_sys::lab::Lab;

use super::net::{SocketAddr, UdpSocket};
use crate::bed::PATIENCE;
use crate::support::*;

programs! {
    a_server_answers_whoever_asks,
    another_host_answers_from_the_address_that_was_called,
    a_connected_socket_hears_only_its_peer,
    a_peek_leaves_the_message,
    a_list_of_addresses_is_bound_in_turn_and_its_first_is_sent_to,
    timeouts_and_non_blocking_mode_fail_with_would_block,
}

fn reverse_each_message(socket: UdpSocket) {
    thread::spawn(move || {
        let mut buffer = [0; 1500];
        while let Ok((len, from)) = socket.recv_from(&mut buffer) {
            buffer[..len].reverse();
            socket.send_to(&buffer[..len], from).unwrap();
        }
    });
}

fn a_server_answers_whoever_asks(_: &Lab) -> Result<()> {
    reverse_each_message(UdpSocket::bind("0.0.0.0:5300")?);
    for local in ["0.0.0.0:0", "127.0.0.1:0"] {
        let (socket, mut buffer) = (UdpSocket::bind(local)?, [0; 16]);
        assert_eq!(socket.send_to(b"ping", (Ipv4Addr::LOCALHOST, 5300))?, 4);
        let (len, from) = socket.try_clone()?.recv_from(&mut buffer)?;
        assert_eq!((&buffer[..len], from), (&b"gnip"[..], "127.0.0.1:5300".parse().unwrap()));
        assert_eq!(socket.send_to(b"", from)?, 0);
        assert_eq!(socket.recv(&mut buffer)?, 0);
        assert!(socket.take_error()?.is_none());
    }
    Ok(())
}

fn another_host_answers_from_the_address_that_was_called(lab: &Lab) -> Result<()> {
    reverse_each_message(lab[1].run(|| UdpSocket::bind("0.0.0.0:5300"))?);
    let (socket, mut buffer) = (UdpSocket::bind("0.0.0.0:0")?, [0; 4]);
    let server = SocketAddr::from((lab[1].ipv4(), 5300));
    socket.send_to(b"ping", server)?;
    assert_eq!((socket.recv_from(&mut buffer)?, &buffer), ((4, server), b"gnip"));
    Ok(())
}

fn a_connected_socket_hears_only_its_peer(_: &Lab) -> Result<()> {
    reverse_each_message(UdpSocket::bind("127.0.0.1:5300")?);
    let (socket, stranger) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
    assert_eq!(socket.peer_addr().unwrap_err().kind(), ErrorKind::NotConnected);
    assert!(send!(socket, b"to whom?").is_err());
    socket.connect("127.0.0.1:5300")?;
    assert_eq!(socket.peer_addr()?.port(), 5300);
    stranger.send_to(b"noise", socket.local_addr()?)?;
    thread::sleep(MOMENT);
    assert_eq!(send!(socket, b"ping")?, 4);
    let mut buffer = [0; 4];
    assert_eq!((socket.recv(&mut buffer)?, &buffer), (4, b"gnip"));
    Ok(())
}

fn a_peek_leaves_the_message(_: &Lab) -> Result<()> {
    let (sender, receiver) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
    sender.send_to(b"headbody", receiver.local_addr()?)?;
    let (mut head, mut whole) = ([0; 4], [0; 16]);
    assert_eq!((receiver.peek_from(&mut head)?, &head), ((4, sender.local_addr()?), b"head"));
    assert_eq!([receiver.peek(&mut whole)?, receiver.recv(&mut whole)?], [8; 2]);
    assert_eq!(&whole[..8], b"headbody");
    Ok(())
}

fn a_list_of_addresses_is_bound_in_turn_and_its_first_is_sent_to(_: &Lab) -> Result<()> {
    let addrs = [3400, 3401].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let (first, second) = (UdpSocket::bind(&addrs[..])?, UdpSocket::bind(&addrs[..])?);
    assert_eq!([first.local_addr()?, second.local_addr()?], addrs);
    assert_eq!(UdpSocket::bind(&addrs[..]).unwrap_err().kind(), ErrorKind::AddrInUse);
    second.send_to(b"hi", &addrs[..])?;
    assert_eq!(first.recv_from(&mut [0; 2])?, (2, addrs[1]));
    assert_eq!(first.send_to(b"hi", &addrs[..0]).unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}

fn timeouts_and_non_blocking_mode_fail_with_would_block(_: &Lab) -> Result<()> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.set_read_timeout(Some(MOMENT))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    assert!(socket.read_timeout()?.is_some() && socket.write_timeout()? == Some(PATIENCE));
    assert_would_block(socket.recv_from(&mut [0]));
    socket.set_read_timeout(None)?;
    socket.set_nonblocking(true)?;
    assert_would_block(socket.recv(&mut [0]));
    assert_would_block(socket.peek_from(&mut [0]));
    Ok(())
}
