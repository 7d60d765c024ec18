//! Streams and listeners in tasks.

use std::future::poll_fn;
use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use rcp_sys::tokio::{RcpListener, RcpStream, ReuniteError};
use rcp_sys::{Cause, Error};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt, Interest, ReadBuf, Ready};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{assert_pending, listener, streams};
use crate::bed::{Bed, PORT};
use crate::peers;
use crate::streams::descriptors_and_threads;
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
    a_crowd_that_connects_at_once_takes_one_port_and_one_thread,
    readiness_says_when_a_try_will_work,
    halves_work_apart_and_reunite,
    blocking_streams_and_listeners_convert_both_ways,
    a_linger_of_zero_makes_a_drop_an_error,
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
    let (config, to) = (bed.near.settings.config().wait_for_listener(true), bed.far.addr(PORT));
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
    let config = bed.near.impatient().settings.config().wait_for_listener(true);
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

async fn a_crowd_that_connects_at_once_takes_one_port_and_one_thread(bed: Bed) {
    let ((listener, to), before) = (listener(&bed.far), descriptors_and_threads());
    let calls = JoinSet::from_iter((0..2000).map(|_| {
        let config = bed.near.settings.config();
        async move { RcpStream::connect_with(to, &config).await.unwrap() }
    }));
    let (streams, now) = (calls.join_all().await, descriptors_and_threads());
    // The link and its threads may be new too.
    assert!(now[0] < before[0] + 30 && now[1] <= before[1] + 3, "{before:?} became {now:?}");
    assert_eq!((streams.len(), listener.peers().len()), (2000, 1));
}

async fn readiness_says_when_a_try_will_work(bed: Bed) {
    let (mut near, far) = streams(&bed).await;
    assert_would_block(far.try_read(&mut [0]));
    assert_pending(far.readable()).await;
    assert_pending(far.peek(&mut [0])).await;
    assert_eq!(far.ready(Interest::READABLE | Interest::WRITABLE).await.unwrap(), Ready::WRITABLE);

    let written = fill(&mut near).await;
    assert_would_block(near.try_write(b"more"));
    assert_pending(near.writable()).await;
    let (mut first, mut read) = ([0; 9], Vec::new());
    assert_eq!((far.peek(&mut first).await.unwrap(), &first[..]), (9, &written[..9]));
    while read.len() < written.len() {
        far.readable().await.unwrap();
        assert!(far.try_read_buf(&mut read).unwrap() > 0);
    }
    assert_same(&read, &written);
    poll_fn(|context| near.poll_write_ready(context)).await.unwrap();
    assert_eq!(near.try_write_vectored(&[b"a", b"b"].map(|it| IoSlice::new(it))).unwrap(), 2);
    near.shutdown().await.unwrap();

    let mut peeked = ReadBuf::new(&mut first);
    assert_eq!(poll_fn(|context| far.poll_peek(context, &mut peeked)).await.unwrap(), 2);
    assert_eq!(far.try_read_vectored(&mut [IoSliceMut::new(&mut first)]).unwrap(), 2);
    assert!(far.ready(Interest::READABLE).await.unwrap().is_read_closed());
    assert_eq!(far.try_read(&mut first).unwrap(), 0);
}

async fn halves_work_apart_and_reunite(bed: Bed) {
    let ((mut near, far), (other, _)) = (streams(&bed).await, streams(&bed).await);
    let ((reader, writer), (other_reader, other_writer)) = (far.into_split(), other.into_split());
    let ReuniteError(reader, other_writer) = reader.reunite(other_writer).unwrap_err();
    other_writer.reunite(other_reader).unwrap();
    let (mut reader, mut writer) = writer.reunite(reader).unwrap().into_split();
    assert_eq!(reader.peer_addr().unwrap(), near.local_addr().unwrap());
    // Dropping the writing half is what finishes the echo.
    let echoing = tokio::spawn(async move {
        io::copy(&mut reader, &mut writer).await.unwrap();
        reader
    });

    let ((mut reader, mut writer), sent, mut echoed) = (near.split(), payload(1, MIB), Vec::new());
    let writing = async {
        writer.write_all(&sent).await?;
        writer.shutdown().await
    };
    tokio::try_join!(writing, reader.read_to_end(&mut echoed)).unwrap();
    assert_same(&echoed, &sent);
    echoing.await.unwrap();
}

async fn blocking_streams_and_listeners_convert_both_ways(bed: Bed) {
    let blocking = listener(&bed.far).0.into_std().unwrap();
    assert_would_block(blocking.accept());
    let listener = RcpListener::from_std(blocking).unwrap();
    let (to, config) = (listener.local_addr().unwrap(), bed.near.settings.config());
    let near = rcp_sys::RcpStream::connect_with(to, &config.background(false)).unwrap();
    let mut near = RcpStream::try_from(near).unwrap();
    let far = listener.accept().await.unwrap().0.into_std().unwrap();
    assert_would_block(far.peek(&mut [0]));

    far.set_nonblocking(false).unwrap();
    let writing = std::thread::spawn(move || std::io::Write::write_all(&mut &far, b"7").unwrap());
    assert_eq!(near.read_u8().await.unwrap(), b'7');
    writing.join().unwrap();
}

async fn a_linger_of_zero_makes_a_drop_an_error(bed: Bed) {
    let (near, mut far) = streams(&bed).await;
    near.set_zero_linger().unwrap();
    drop(near);
    assert!(far.ready(Interest::ERROR).await.unwrap().is_error());
    assert_eq!(lost_peer(far.read_u8().await).1, Cause::Closed);
}
