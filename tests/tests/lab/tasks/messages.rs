//! Message sockets in tasks.

use std::future::ready;
use std::sync::Arc;

use rcp_sys::{Cause, Channel, Error, Outcome};
use tokio::task::{JoinSet, yield_now};
use tokio::time::timeout;

use super::{assert_pending, socket};
use crate::bed::{Bed, PORT};
use crate::peers;
use crate::support::*;

as_tasks! { on_every_link:
    messages_arrive_whole_and_in_order,
    many_tasks_share_one_socket,
    a_cancelled_receive_takes_nothing,
    a_cancelled_send_queues_nothing,
    a_drop_returns_at_once_and_its_messages_arrive,
    closing_delivers_and_ends_other_tasks_calls,
    a_dead_peer_fails_the_flush_and_never_a_receive,
}

as_tasks! { between_hosts: a_peer_is_found_by_its_name }

async fn messages_arrive_whole_and_in_order(bed: Bed) {
    let ((near, from), (far, to)) = (socket(&bed.near), socket(&bed.far));
    let messages = || (0..).zip(mixed_lengths(6 * MIB)).map(|(seed, len)| payload(seed, len));
    let sending = tokio::spawn(async move {
        for message in messages() {
            assert_eq!(near.send_to(&message, to).await.unwrap(), message.len());
        }
        near.flush().await.unwrap();
    });
    let mut buffer = vec![0; MIB];
    for (turn, expected) in messages().enumerate() {
        let (message, sender) = match turn % 3 {
            0 => far.recv_from(&mut buffer).await.map(|(len, at)| (buffer[..len].to_vec(), at)),
            1 => far.recv_bytes().await.map(|(message, at)| (message.into(), at)),
            _ => far.recv_with(|message, at, _| (message.to_vec(), at)).await,
        }
        .unwrap();
        assert_same(&message, &expected);
        assert_eq!(sender, from);
    }
    sending.await.unwrap();
    assert_pending(far.recv_bytes()).await;
}

async fn many_tasks_share_one_socket(bed: Bed) {
    const TASKS: u64 = 64;
    const EACH: u64 = 20;
    let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let (near, mut tasks) = (socket(&bed.near).0, JoinSet::new());
    for task in 0..TASKS {
        let near = Arc::clone(&near);
        tasks.spawn(async move {
            let mut echoes = Vec::new();
            for seed in task * EACH..(task + 1) * EACH {
                let ticket = near.send(payload(seed, 200), to, Channel::UNORDERED).await.unwrap();
                echoes.push(Vec::from(near.recv_bytes().await.unwrap().0));
                near.wait(&ticket).await.unwrap();
            }
            echoes
        });
    }
    let mut echoes = tasks.join_all().await.concat();
    let mut sent: Vec<_> = (0..TASKS * EACH).map(|seed| payload(seed, 200)).collect();
    echoes.sort();
    sent.sort();
    assert!(echoes == sent, "an echo is missing or came twice");
}

async fn a_cancelled_receive_takes_nothing(bed: Bed) {
    let ((near, _), (far, to)) = (socket(&bed.near), socket(&bed.far));
    let mut buffer = vec![0; MIB];
    for (seed, len) in (0..).zip(mixed_lengths(2 * MIB)) {
        tokio::select! {
            biased;
            received = far.recv_from(&mut buffer) => panic!("{received:?} came unsent"),
            () = ready(()) => {}
        }
        near.send(payload(seed, len), to, Channel::DEFAULT).await.unwrap();
        let len_received = loop {
            tokio::select! {
                received = far.recv_from(&mut buffer) => break received.unwrap().0,
                () = yield_now() => {}
            }
        };
        assert_same(&buffer[..len_received], &payload(seed, len));
    }
}

async fn a_cancelled_send_queues_nothing(bed: Bed) {
    let ((near, _), (far, to)) = (socket(&bed.near), socket(&bed.far));
    let mut queued = 0;
    while let Ok(sent) = timeout(MOMENT, near.send_to(&payload(queued, MIB), to)).await {
        queued += 1;
        assert!(sent.is_ok() && queued < 64, "the sender is never held up: {sent:?}");
    }
    for seed in 0..queued {
        assert_same(&far.recv_bytes().await.unwrap().0, &payload(seed, MIB));
    }
    near.send_to(b"next", to).await.unwrap();
    assert_same(&far.recv_bytes().await.unwrap().0, b"next");
}

async fn a_drop_returns_at_once_and_its_messages_arrive(bed: Bed) {
    let ((near, _), (far, to)) = (socket(&bed.near), socket(&bed.far));
    // The second is not admitted before the first is read, which is after the drop.
    near.send(payload(1, 5 * MIB), to, Channel::DEFAULT).await.unwrap();
    near.flush().await.unwrap();
    let ticket = near.send(payload(2, MIB), to, Channel::DEFAULT).await.unwrap();
    assert_pending(near.wait(&ticket)).await;
    drop(near);
    assert_same(&far.recv_bytes().await.unwrap().0, &payload(1, 5 * MIB));
    assert_same(&far.recv_bytes().await.unwrap().0, &payload(2, MIB));
}

async fn closing_delivers_and_ends_other_tasks_calls(bed: Bed) {
    let ((near, _), (far, to)) = (socket(&bed.near), socket(&bed.far));
    let other = Arc::clone(&near);
    let mut receiving = tokio::spawn(async move { other.recv_bytes().await });
    assert_pending(&mut receiving).await;
    let ticket = near.send(payload(1, MIB), to, Channel::DEFAULT).await.unwrap();
    near.close().await.unwrap();
    assert_eq!(near.outcome(&ticket), Outcome::Acknowledged);
    assert_eq!(failure::<Error>(receiving.await.unwrap()), Error::Closed);
    assert_eq!(failure::<Error>(near.send_to(b"late", to).await), Error::Closed);
    assert_same(&far.recv_bytes().await.unwrap().0, &payload(1, MIB));
}

async fn a_dead_peer_fails_the_flush_and_never_a_receive(bed: Bed) {
    let (echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let (near, _) = socket(&bed.near.impatient());
    near.send_to(b"alive?", to).await.unwrap();
    near.recv_bytes().await.unwrap();
    drop(echo);
    near.send_to(b"still alive?", to).await.unwrap();
    tokio::select! {
        received = near.recv_bytes() => panic!("the receive has ended with {received:?}"),
        flushed = near.flush() => assert_eq!(lost_peer(flushed), (to, Cause::Silent)),
    }
}

async fn a_peer_is_found_by_its_name(bed: Bed) {
    let ((near, _), (far, to)) = (socket(&bed.near), socket(&bed.far));
    for message in [b"asked for", b"remembers"] {
        near.send_to(message, (bed.far.host.name(), to.port())).await.unwrap();
        assert_same(&far.recv_bytes().await.unwrap().0, message);
    }
    assert!(matches!(failure(near.resolve("no port").await), Error::BadAddress { .. }));
}
