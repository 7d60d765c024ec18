//! Programs on Tokio's `UdpSocket`.

use std::future::poll_fn;
use std::io::Result;
use std::sync::Arc;

use tokio::io::{Interest, ReadBuf};
use tokio::time::timeout;

use super::net::{self, SocketAddr};
use super::tokio_net::UdpSocket;
use crate::support::*;

async_programs! {
    tasks_share_a_socket,
    every_receive_takes_one_message,
    every_peek_leaves_the_message,
    every_send_sends_one_message,
    sockets_convert_from_and_to_blocking_ones,
    a_list_of_addresses_is_bound_in_turn,
}

/// Two sockets that are connected to each other, and the first one's address.
async fn pair() -> Result<(UdpSocket, UdpSocket, SocketAddr)> {
    let (a, b) = (UdpSocket::bind("127.0.0.1:0").await?, UdpSocket::bind("127.0.0.1:0").await?);
    a.connect(b.local_addr()?).await?;
    b.connect(a.local_addr()?).await?;
    let addr = b.peer_addr()?;
    Ok((a, b, addr))
}

async fn tasks_share_a_socket() -> Result<()> {
    let server = Arc::new(UdpSocket::bind("0.0.0.0:5300").await?);
    tokio::spawn(async move {
        let mut buffer = [0; 16];
        while let Ok((len, from)) = server.recv_from(&mut buffer).await {
            let server = Arc::clone(&server);
            tokio::spawn(async move { server.send_to(&buffer[..len], &from).await });
        }
    });
    let (client, mut buffer) = (UdpSocket::bind("0.0.0.0:0").await?, [0; 4]);
    assert!(timeout(MOMENT, client.recv_from(&mut buffer)).await.is_err());
    client.send_to(b"ping", "127.0.0.1:5300").await?;
    assert_eq!((client.recv_from(&mut buffer).await?.0, &buffer), (4, b"ping"));
    assert!(client.take_error()?.is_none());
    Ok(())
}

async fn every_receive_takes_one_message() -> Result<()> {
    let (sender, socket, from) = pair().await?;
    assert_would_block(socket.try_recv(&mut [0]));
    for number in 0..10 {
        send!(sender, &[number]).await?;
    }
    let (mut bytes, mut grown) = ([0; 10], Vec::new());
    assert_eq!(socket.recv(&mut bytes).await?, 1);
    assert_eq!(socket.recv_from(&mut bytes[1..]).await?, (1, from));
    socket.readable().await?;
    assert_eq!(socket.try_recv(&mut bytes[2..])?, 1);
    poll_fn(|context| socket.poll_recv_ready(context)).await?;
    assert_eq!(socket.try_recv_from(&mut bytes[3..])?, (1, from));
    let mut buffer = ReadBuf::new(&mut bytes[4..]);
    poll_fn(|context| socket.poll_recv(context, &mut buffer)).await?;
    assert_eq!(poll_fn(|context| socket.poll_recv_from(context, &mut buffer)).await?, from);

    assert_eq!(socket.recv_buf(&mut grown).await?, 1);
    assert_eq!(socket.recv_buf_from(&mut grown).await?, (1, from));
    assert!(socket.ready(Interest::READABLE).await?.is_readable());
    assert_eq!(socket.try_recv_buf(&mut grown)?, 1);
    socket.readable().await?;
    assert_eq!(socket.try_recv_buf_from(&mut grown)?, (1, from));
    assert_eq!([&bytes[..6], &grown].concat(), Vec::from_iter(0..10));
    Ok(())
}

async fn every_peek_leaves_the_message() -> Result<()> {
    let (sender, socket, from) = pair().await?;
    assert_would_block(socket.try_peek_sender());
    send!(sender, b"!").await?;
    let mut bytes = [0; 7];
    assert_eq!(socket.peek_sender().await?, from);
    assert_eq!(socket.try_peek_sender()?, from);
    assert_eq!(poll_fn(|context| socket.poll_peek_sender(context)).await?, from);
    assert_eq!(socket.peek(&mut bytes).await?, 1);
    assert_eq!(socket.peek_from(&mut bytes[1..]).await?, (1, from));
    assert_eq!(socket.try_peek(&mut bytes[2..])?, 1);
    assert_eq!(socket.try_peek_from(&mut bytes[3..])?, (1, from));
    let mut buffer = ReadBuf::new(&mut bytes[4..]);
    poll_fn(|context| socket.poll_peek(context, &mut buffer)).await?;
    assert_eq!(poll_fn(|context| socket.poll_peek_from(context, &mut buffer)).await?, from);
    assert_eq!(socket.recv(&mut bytes[6..]).await?, 1);
    assert_eq!(&bytes, b"!!!!!!!");
    Ok(())
}

async fn every_send_sends_one_message() -> Result<()> {
    let (receiver, socket, to) = pair().await?;
    socket.writable().await?;
    assert_eq!(socket.try_send(&[0])?, 1);
    assert!(socket.ready(Interest::WRITABLE).await?.is_writable());
    assert_eq!(socket.try_send_to(&[1], to)?, 1);
    poll_fn(|context| socket.poll_send_ready(context)).await?;
    assert_eq!(poll_fn(|context| socket.poll_send(context, &[2])).await?, 1);
    assert_eq!(poll_fn(|context| socket.poll_send_to(context, &[3], to)).await?, 1);
    for number in 0..4 {
        let mut byte = [9];
        assert_eq!((receiver.recv(&mut byte).await?, byte), (1, [number]));
    }
    Ok(())
}

async fn sockets_convert_from_and_to_blocking_ones() -> Result<()> {
    let socket = net::UdpSocket::bind("127.0.0.1:5300")?;
    socket.set_nonblocking(true)?;
    let socket = UdpSocket::from_std(socket)?;
    socket.send_to(b"self", "127.0.0.1:5300").await?;
    assert_eq!(socket.recv(&mut [0; 8]).await?, 4);
    let socket = socket.into_std()?;
    assert_would_block(socket.recv(&mut [0]));
    assert_eq!(UdpSocket::try_from(socket)?.local_addr()?.port(), 5300);
    Ok(())
}

async fn a_list_of_addresses_is_bound_in_turn() -> Result<()> {
    let addrs = [3400, 3401].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let (first, second) = (UdpSocket::bind(&addrs[..]).await?, UdpSocket::bind(&addrs[..]).await?);
    assert_eq!([first.local_addr()?, second.local_addr()?], addrs);
    Ok(())
}
