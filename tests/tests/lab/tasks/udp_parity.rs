//! The calls that a message socket shares with Tokio's `UdpSocket`, and its events.

use std::future::poll_fn;
use std::sync::Arc;

use rcp_sys::tokio::RcpSocket;
use rcp_sys::{Cause, Channel, PeerEvent, Received};
use tokio::io::{Interest, ReadBuf, Ready};

use super::{assert_pending, socket};
use crate::bed::Bed;
use crate::support::*;

as_tasks! { on_every_link:
    readiness_and_tries_carry_messages,
    a_task_waits_for_room_only_to_the_peer_that_it_found_full,
    polls_carry_messages_between_connected_sockets,
    a_socket_converts_both_ways,
    a_task_sees_peers_come_and_go,
    a_client_that_never_reads_does_not_hold_up_a_task,
}

async fn readiness_and_tries_carry_messages(bed: Bed) {
    let ((near, from), (far, to)) = (socket(&bed.near), socket(&bed.far));
    assert_would_block(far.try_recv(&mut [0; 10]));
    assert_pending(far.ready(Interest::READABLE | Interest::ERROR)).await;
    let both = Interest::READABLE | Interest::WRITABLE;
    assert_eq!(far.ready(both).await.unwrap(), Ready::WRITABLE);

    near.writable().await.unwrap();
    for message in [b"one", b"two", b"six"] {
        assert_eq!(near.try_send_to(message, to).unwrap(), 3);
    }
    far.readable().await.unwrap();
    assert_eq!(far.ready(both).await.unwrap(), Ready::READABLE | Ready::WRITABLE);
    let (mut buffer, mut growing) = ([0; 10], b"zero".to_vec());
    assert_eq!((far.try_peek_sender().unwrap(), far.peek_sender().await.unwrap()), (from, from));
    assert_eq!((far.try_peek(&mut buffer[..2]).unwrap(), &buffer[..3]), (2, &b"on\0"[..]));
    assert_eq!((far.try_recv_from(&mut buffer).unwrap(), &buffer[..3]), ((3, from), &b"one"[..]));
    assert_eq!(far.peek(&mut buffer).await.unwrap(), 3);
    assert_eq!(far.try_recv_buf(&mut growing).unwrap(), 3);
    assert_eq!(far.recv_buf_from(&mut growing).await.unwrap(), (3, from));
    assert_eq!(growing, b"zerotwosix");
}

async fn a_task_waits_for_room_only_to_the_peer_that_it_found_full(bed: Bed) {
    let ((near, _), (far, to)) = (socket(&bed.near), socket(&bed.far));
    // The peer has no room for more until it has read this.
    near.wait(&near.send(payload(0, 5 * MIB), to, Channel::DEFAULT).await.unwrap()).await.unwrap();
    near.try_send_to(&payload(1, 65 * MIB / 2), to).unwrap();
    near.try_send_to(&payload(2, 65 * MIB / 2), to).ok();
    assert_would_block(near.try_send_to(b"more", to));
    assert_pending(near.writable()).await;
    let other = Arc::clone(&near);
    tokio::spawn(async move { other.writable().await.unwrap() }).await.unwrap();

    let reading = tokio::spawn(async move { while far.recv_bytes().await.unwrap().0 != "more" {} });
    near.writable().await.unwrap();
    near.try_send_to(b"more", to).unwrap();
    reading.await.unwrap();
}

async fn polls_carry_messages_between_connected_sockets(bed: Bed) {
    let ((near, from), (far, to)) = (socket(&bed.near), socket(&bed.far));
    near.connect(to).await.unwrap();
    far.connect(from).await.unwrap();
    poll_fn(|context| near.poll_send_ready(context)).await.unwrap();
    poll_fn(|context| near.poll_send(context, b"a")).await.unwrap();
    poll_fn(|context| near.poll_send_to(context, b"b", to)).await.unwrap();
    near.try_send(b"c").unwrap();
    near.send_to_peer(b"d").await.unwrap();

    let mut bytes = [0; 10];
    let mut buffer = ReadBuf::new(&mut bytes);
    poll_fn(|context| far.poll_recv_ready(context)).await.unwrap();
    assert_eq!(poll_fn(|context| far.poll_peek_sender(context)).await.unwrap(), from);
    poll_fn(|context| far.poll_peek(context, &mut buffer)).await.unwrap();
    assert_eq!(poll_fn(|context| far.poll_recv_from(context, &mut buffer)).await.unwrap(), from);
    poll_fn(|context| far.poll_recv(context, &mut buffer)).await.unwrap();
    far.recv_buf(&mut buffer).await.unwrap();
    assert_eq!(buffer.filled(), b"aabc");
    assert_eq!((far.recv(&mut bytes).await.unwrap(), bytes[0]), (1, b'd'));

    let (closed, ready) = tokio::join!(near.close(), far.ready(Interest::ERROR));
    assert_eq!((closed.unwrap(), ready.unwrap()), ((), Ready::ERROR));
    assert_eq!(lost_peer(far.take_error().unwrap().map_or(Ok(()), Err)), (from, Cause::Closed));
    assert_eq!(lost_peer(far.recv(&mut bytes).await), (from, Cause::Closed));
}

async fn a_socket_converts_both_ways(bed: Bed) {
    let blocking = bed.near.socket_with(0, |config| config.background(false));
    let (near, (far, to)) = (RcpSocket::from_std(blocking).unwrap(), socket(&bed.far));
    near.send_to(b"ping", to).await.unwrap();
    let (_, from) = far.recv_bytes().await.unwrap();
    let (received, _) = tokio::join!(near.recv_bytes(), far.send_to(b"pong", from));
    assert_eq!(received.unwrap(), ("pong".into(), to));
    assert_would_block(near.into_std().unwrap().recv_bytes());
}

async fn a_task_sees_peers_come_and_go(bed: Bed) {
    let ((near, from), (far, to)) = (socket(&bed.near), socket(&bed.far));
    let (event, _) = tokio::join!(far.next_event(), near.send_to(b"hello", to));
    assert_eq!(event.unwrap(), PeerEvent::Connected(from));
    let hello = Received::Message("hello".into(), from, Channel::DEFAULT);
    assert_eq!(far.recv_or_event().await.unwrap(), hello);
    assert_pending(far.recv_or_event()).await;
    near.disconnect(to).unwrap();
    assert_eq!(far.recv_or_event().await.unwrap(), Received::Event(PeerEvent::Closed(from)));
}

async fn a_client_that_never_reads_does_not_hold_up_a_task(bed: Bed) {
    let ((server, to), (deaf, _), (other, _)) =
        (socket(&bed.near), socket(&bed.far), socket(&bed.third));
    let serving = tokio::spawn(async move {
        while let Ok((_, client)) = server.recv_bytes().await {
            _ = server.send_to(&[7; 100_000], client).await;
        }
    });
    for _ in 0..1000 {
        deaf.send_to(b"more", to).await.unwrap();
    }
    deaf.flush().await.unwrap();
    other.send_to(b"one", to).await.unwrap();
    assert_same(&other.recv_bytes().await.unwrap().0, &[7; 100_000]);
    serving.abort();
}
