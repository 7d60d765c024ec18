//! Programs on Tokio's `TcpListener` and `TcpStream`.

use std::future::poll_fn;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Result};

use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest, ReadBuf};
use tokio::time::timeout;

use super::net::{self, SocketAddr};
use super::tokio_net::{OwnedReadHalf, OwnedWriteHalf, TcpListener, TcpStream};
use crate::support::*;

async_programs! {
    a_server_has_a_task_for_each_client,
    a_proxy_copies_both_ways,
    owned_halves_go_to_tasks_and_reunite,
    halves_have_the_stream_s_methods,
    a_readiness_loop_moves_bulk,
    readiness_tells_of_the_end,
    every_try_method_moves_bytes,
    every_poll_method_wakes_its_task,
    sockets_convert_from_and_to_blocking_ones,
    a_list_of_addresses_is_tried_in_turn,
    options_read_back_and_zero_linger_resets,
}

async fn pair() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (client, (server, _)) =
        tokio::try_join!(TcpStream::connect(listener.local_addr()?), listener.accept())?;
    Ok((client, server))
}

async fn read_all(mut reader: impl AsyncReadExt + Unpin) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    reader.read_to_end(&mut all).await.map(|_| all)
}

async fn a_server_has_a_task_for_each_client() -> Result<()> {
    let listener = TcpListener::bind("0.0.0.0:8080").await?;
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut reader, mut writer) = stream.split();
                io::copy(&mut reader, &mut writer).await
            });
        }
    });
    let ask = async |number: u32| {
        let mut stream = TcpStream::connect(("localhost", 8080)).await?;
        stream.write_u32(number).await?;
        stream.shutdown().await?;
        assert_eq!(read_all(stream).await?, number.to_be_bytes());
        Ok(())
    };
    tokio::task::JoinSet::from_iter((0..50).map(ask)).join_all().await.into_iter().collect()
}

async fn a_proxy_copies_both_ways() -> Result<()> {
    let ((mut client, mut front), (mut back, mut server)) = (pair().await?, pair().await?);
    let proxy = tokio::spawn(async move { io::copy_bidirectional(&mut front, &mut back).await });
    client.write_all(b"question").await?;
    client.shutdown().await?;
    assert_eq!(read_all(&mut server).await?, b"question");
    server.write_all(b"answer").await?;
    drop(server);
    assert_eq!(read_all(client).await?, b"answer");
    assert_eq!(proxy.await??, (8, 6));
    Ok(())
}

async fn owned_halves_go_to_tasks_and_reunite() -> Result<()> {
    let (client, server) = pair().await?;
    let (reader, mut writer): (OwnedReadHalf, OwnedWriteHalf) = client.into_split();
    let (other_reader, other_writer) = server.into_split();
    let mismatch = other_writer.reunite(reader).unwrap_err();
    let (reader, mut server) = (mismatch.0, other_reader.reunite(mismatch.1).unwrap());

    // Dropping the writing half shuts its direction down.
    tokio::spawn(async move { writer.write_all(b"one\ntwo\n").await });
    let mut lines = BufReader::new(&mut server).lines();
    for line in [Some("one"), Some("two"), None] {
        assert_eq!(lines.next_line().await?.as_deref(), line);
    }
    server.write_all(b"bye").await?;
    let (server_reader, server_writer) = server.into_split();
    server_writer.forget();
    let mut reading = tokio::spawn(read_all(reader));
    assert!(timeout(MOMENT, &mut reading).await.is_err());
    drop(server_reader);
    assert_eq!(reading.await??, b"bye");
    Ok(())
}

#[allow(unused_mut, reason = "only Tokio's halves need it to peek")]
async fn halves_have_the_stream_s_methods() -> Result<()> {
    macro_rules! use_halves {
        ($reader:ident, $writer:ident) => {
            assert_eq!($reader.local_addr()?, $writer.peer_addr()?);
            assert_eq!($reader.peer_addr()?, $writer.local_addr()?);
            assert!($reader.as_ref().take_error()?.is_none() && !$writer.as_ref().nodelay()?);
            $writer.writable().await?;
            assert!($writer.ready(Interest::WRITABLE).await?.is_writable());
            assert_eq!($writer.try_write(b"a")?, 1);
            assert_eq!($writer.try_write_vectored(&[IoSlice::new(b"b"), IoSlice::new(b"c")])?, 2);
            let (mut peeked, mut a, mut b, mut c) = ([0; 3], [0], [0], Vec::new());
            while $reader.peek(&mut peeked).await? < 3 {}
            let mut buffer = ReadBuf::new(&mut peeked);
            assert_eq!(poll_fn(|context| $reader.poll_peek(context, &mut buffer)).await?, 3);
            $reader.readable().await?;
            assert!($reader.ready(Interest::READABLE).await?.is_readable());
            $reader.try_read(&mut a)?;
            $reader.try_read_vectored(&mut [IoSliceMut::new(&mut b)])?;
            $reader.try_read_buf(&mut c)?;
            assert_eq!([&a[..], &b, &c].concat(), b"abc");
        };
    }
    let (mut client, mut server) = pair().await?;
    let ((mut reader, _), (_, writer)) = (client.split(), server.split());
    use_halves!(reader, writer);
    let ((mut reader, _unused), (_idle, writer)) = (client.into_split(), server.into_split());
    use_halves!(reader, writer);
    Ok(())
}

async fn a_readiness_loop_moves_bulk() -> Result<()> {
    let ((stream, mut peer), sent) = (pair().await?, payload(1, 24 * MIB));
    tokio::spawn(async move {
        let (mut reader, mut writer) = peer.split();
        io::copy(&mut reader, &mut writer).await
    });
    let (mut unsent, mut received) = (&sent[..], Vec::with_capacity(sent.len()));
    let or_nothing = |moved: Result<usize>| match moved {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        moved => moved,
    };
    while received.len() < sent.len() {
        let also = if unsent.is_empty() { Interest::READABLE } else { Interest::WRITABLE };
        let ready = stream.ready(Interest::READABLE | also).await?;
        if ready.is_writable() {
            unsent = &unsent[or_nothing(stream.try_write(unsent))?..];
        }
        if ready.is_readable() {
            or_nothing(stream.try_read_buf(&mut received))?;
        }
    }
    assert_same(&received, &sent);
    Ok(())
}

async fn readiness_tells_of_the_end() -> Result<()> {
    let (stream, mut peer) = pair().await?;
    assert!(timeout(MOMENT, stream.readable()).await.is_err());
    peer.shutdown().await?;
    assert!(stream.ready(Interest::READABLE).await?.is_read_closed());
    assert_eq!(stream.try_read(&mut [0])?, 0);
    Ok(())
}

async fn every_try_method_moves_bytes() -> Result<()> {
    let (writer, reader) = pair().await?;
    assert_would_block(reader.try_read(&mut [0]));
    writer.writable().await?;
    assert_eq!(writer.try_write_vectored(&[IoSlice::new(b"head"), IoSlice::new(b"body")])?, 8);
    let (mut head, mut body) = ([0; 4], [0; 4]);
    assert_eq!(reader.peek(&mut head).await?, 4);
    let parts = &mut [IoSliceMut::new(&mut head), IoSliceMut::new(&mut body)];
    assert_eq!(reader.try_read_vectored(parts)?, 8);
    assert_eq!([&head, &body], [b"head", b"body"]);
    assert_would_block(reader.try_read_buf(&mut Vec::new()));
    Ok(())
}

async fn every_poll_method_wakes_its_task() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:8080").await?;
    let client = tokio::spawn(async {
        tokio::time::sleep(MOMENT).await;
        let stream = TcpStream::connect("127.0.0.1:8080").await?;
        tokio::time::sleep(MOMENT).await;
        poll_fn(|context| stream.poll_write_ready(context)).await?;
        stream.try_write(b"hi").and_then(|_| stream.local_addr())
    });
    let (stream, from) = poll_fn(|context| listener.poll_accept(context)).await?;
    poll_fn(|context| stream.poll_read_ready(context)).await?;
    let mut bytes = [0; 8];
    let mut buffer = ReadBuf::new(&mut bytes);
    assert_eq!(poll_fn(|context| stream.poll_peek(context, &mut buffer)).await?, 2);
    assert_eq!((buffer.filled(), from), (&b"hi"[..], client.await??));
    Ok(())
}

async fn sockets_convert_from_and_to_blocking_ones() -> Result<()> {
    let listener = net::TcpListener::bind("127.0.0.1:8080")?;
    let client = net::TcpStream::connect("127.0.0.1:8080")?;
    listener.set_nonblocking(true)?;
    client.set_nonblocking(true)?;
    let (listener, mut client) = (TcpListener::from_std(listener)?, TcpStream::try_from(client)?);
    let mut server = listener.accept().await?.0.into_std()?;
    assert_would_block(server.read(&mut [0]));
    assert_would_block(listener.into_std()?.accept());
    client.write_all(b"hello").await?;
    drop(client);
    server.set_nonblocking(false)?;
    assert_eq!(std::io::read_to_string(server)?, "hello");
    Ok(())
}

async fn a_list_of_addresses_is_tried_in_turn() -> Result<()> {
    let addrs = [80, 81].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let first = TcpListener::bind(&addrs[..]).await?;
    let _second = TcpListener::bind(&addrs[..]).await?;
    drop(first);
    assert_eq!(TcpStream::connect(&addrs[..]).await?.peer_addr()?, addrs[1]);
    let refusal = TcpStream::connect(addrs[0]).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    Ok(())
}

async fn options_read_back_and_zero_linger_resets() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    assert!(listener.take_error()?.is_none());
    let (stream, mut peer) = pair().await?;
    stream.set_nodelay(true)?;
    assert!(stream.nodelay()? && stream.linger()?.is_none() && stream.take_error()?.is_none());
    stream.set_zero_linger()?;
    drop(stream);
    assert_eq!(peer.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    Ok(())
}
