//! Streams and listeners in tasks.

use std::sync::Arc;

use rcp_sys::tokio::RcpStream;
use rcp_sys::{Cause, Error};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{assert_pending, listener, streams};
use crate::bed::{Bed, PORT};
use crate::peers;
use crate::support::*;

as_tasks! { on_every_link:
    hundreds_of_streams_share_a_listener,
    a_stream_carries_bytes_both_ways_at_once,
    a_drop_returns_at_once_and_its_bytes_arrive,
    shutdown_and_close_wait_for_the_acknowledgement,
    a_cancelled_connect_stops_calling,
    a_task_that_panics_leaves_an_error_and_never_end_of_file,
    a_dead_peer_wakes_its_reader_with_an_error,
    closing_a_listener_ends_an_accept,
}

async fn echo(stream: RcpStream) {
    let (mut reader, mut writer) = io::split(stream);
    io::copy(&mut reader, &mut writer).await.unwrap();
    writer.shutdown().await.unwrap();
}

async fn assert_echoed(stream: RcpStream, sent: Vec<u8>) {
    let ((mut reader, mut writer), mut echoed) = (io::split(stream), Vec::new());
    let writing = async {
        writer.write_all(&sent).await?;
        writer.shutdown().await
    };
    tokio::try_join!(writing, reader.read_to_end(&mut echoed)).unwrap();
    assert_same(&echoed, &sent);
}

/// Writes until the peer, which does not read, holds that up. Returns what was written.
pub async fn fill(stream: &mut RcpStream) -> Vec<u8> {
    let (mut bytes, mut written) = (payload(1, 16 * MIB), 0);
    while let Ok(len) = timeout(MOMENT, stream.write(&bytes[written..])).await {
        written += len.unwrap();
        assert!(written < bytes.len(), "the writer is never held up");
    }
    bytes.truncate(written);
    bytes
}

async fn assert_reads_to_end(mut stream: RcpStream, expected: Vec<u8>) {
    let mut read = Vec::new();
    stream.read_to_end(&mut read).await.unwrap();
    assert_same(&read, &expected);
}

async fn hundreds_of_streams_share_a_listener(bed: Bed) {
    const STREAMS: u64 = 200;
    let ((listener, to), mut tasks) = (listener(&bed.far), JoinSet::new());
    let mut calls = JoinSet::new();
    for _ in 0..STREAMS {
        let config = bed.near.settings.config();
        calls.spawn(async move { RcpStream::connect_with(to, &config).await.unwrap() });
    }
    for _ in 0..STREAMS {
        tasks.spawn(echo(listener.accept().await.unwrap().0));
    }
    assert_eq!(listener.peers().len(), 1, "they share a session");
    for (seed, stream) in (0..).zip(calls.join_all().await) {
        tasks.spawn(assert_echoed(stream, payload(seed, 5000)));
    }
    tasks.join_all().await;
}

async fn a_stream_carries_bytes_both_ways_at_once(bed: Bed) {
    let (near, far) = streams(&bed).await;
    let echoing = tokio::spawn(echo(far));
    assert_echoed(near, payload(1, 12 * MIB)).await;
    echoing.await.unwrap();
}

async fn a_drop_returns_at_once_and_its_bytes_arrive(bed: Bed) {
    let (mut near, far) = streams(&bed).await;
    let written = fill(&mut near).await;
    drop(near);
    assert_reads_to_end(far, written).await;
}

async fn shutdown_and_close_wait_for_the_acknowledgement(bed: Bed) {
    let (mut near, far) = streams(&bed).await;
    let written = fill(&mut near).await;
    assert_pending(near.shutdown()).await;
    assert_pending(near.close()).await;
    let reading = tokio::spawn(assert_reads_to_end(far, written));
    near.close().await.unwrap();
    reading.await.unwrap();
}

async fn a_cancelled_connect_stops_calling(bed: Bed) {
    let (config, to) = (bed.near.settings.config(), bed.far.addr(PORT));
    let mut call = Box::pin(RcpStream::connect_with(to, &config));
    assert_pending(&mut call).await;
    drop(call);
    let listener = bed.far.listener();
    listener.set_accept_timeout(Some(10 * MOMENT)).unwrap();
    assert_would_block(listener.accept());
}

async fn a_task_that_panics_leaves_an_error_and_never_end_of_file(bed: Bed) {
    let (mut near, mut far) = streams(&bed).await;
    let writing = tokio::spawn(async move {
        near.write_all(b"the first half").await.unwrap();
        panic!("on purpose");
    });
    assert!(writing.await.unwrap_err().is_panic());
    assert_eq!(lost_peer(far.read_to_end(&mut Vec::new()).await).1, Cause::Closed);
}

async fn a_dead_peer_wakes_its_reader_with_an_error(bed: Bed) {
    let (echo, to) = (bed.far.start((), peers::stream_echo), bed.far.addr(PORT));
    let config = bed.near.impatient().settings.config();
    let mut near = RcpStream::connect_with(to, &config).await.unwrap();
    near.write_u8(7).await.unwrap();
    assert_eq!(near.read_u8().await.unwrap(), 7);
    drop(echo);
    let (read, connected) = tokio::join!(near.read_u8(), RcpStream::connect_with(to, &config));
    assert_eq!(lost_peer(read), (to, Cause::Silent));
    assert_eq!(lost_peer(connected), (to, Cause::Unreachable(None)));
}

async fn closing_a_listener_ends_an_accept(bed: Bed) {
    let listener = Arc::new(listener(&bed.far).0);
    let other = Arc::clone(&listener);
    let mut accepting = tokio::spawn(async move { other.accept().await });
    assert_pending(&mut accepting).await;
    listener.close().unwrap();
    assert_eq!(failure::<Error>(accepting.await.unwrap()), Error::Closed);
}
