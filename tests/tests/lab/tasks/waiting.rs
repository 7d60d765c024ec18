//! What waiting costs a task and its neighbours.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::{process, thread};

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::task::coop::unconstrained;
use tokio::task::spawn_blocking;

use super::streams::fill;
use super::{Probe, assert_pending, listener, socket, streams};
use crate::bed::{Bed, PORT};
use crate::peers;
use crate::support::*;

as_tasks! { on_every_link:
    an_idle_runtime_wakes_nobody,
    a_cancelled_call_lets_go_of_its_task,
    a_cancelled_call_leaves_its_task_waiting_for_the_others,
    a_task_that_reads_and_shuts_down_at_once_sleeps,
    a_task_that_always_finds_a_message_lets_others_run,
    a_runtime_that_stops_amid_regular_requests_is_stood_in_for,
}

async fn an_idle_runtime_wakes_nobody(bed: Bed) {
    let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let ((near, _), (listener, _)) = (socket(&bed.near), listener(&bed.near));
    near.send_to(b"hello", to).await.unwrap();
    near.recv_bytes().await.unwrap();
    let mut idle = tokio::spawn(async move { tokio::join!(near.recv_bytes(), listener.accept()) });
    assert_pending(&mut idle).await;
    spawn_blocking(|| assert_falls_asleep(&[process::id()])).await.unwrap();
    assert!(!idle.is_finished());
}

async fn a_cancelled_call_lets_go_of_its_task(bed: Bed) {
    let ((near, _), task) = (socket(&bed.near), Arc::<Probe>::default());
    task.poll_until_asleep(pin!(unconstrained(near.recv_bytes())));
    assert_eq!(Arc::strong_count(&task), 1);
}

async fn a_cancelled_call_leaves_its_task_waiting_for_the_others(bed: Bed) {
    let ((near, _), (far, to)) = (socket(&bed.near), socket(&bed.far));
    let (task, mut kept) = (Arc::<Probe>::default(), pin!(unconstrained(far.recv_bytes())));
    task.poll_until_asleep(kept.as_mut());
    task.poll_until_asleep(pin!(unconstrained(far.recv_bytes())));
    near.send_to(b"hello", to).await.unwrap();
    eventually(|| task.is_woken());
    assert_same(&kept.await.unwrap().0, b"hello");
}

async fn a_task_that_reads_and_shuts_down_at_once_sleeps(bed: Bed) {
    let (mut near, _far) = streams(&bed).await;
    fill(&mut near).await;
    let ((mut reader, mut writer), task) = (io::split(near), Arc::<Probe>::default());
    let mut both = pin!(unconstrained(async { tokio::join!(reader.read_u8(), writer.shutdown()) }));
    // A task may be polled without cause, as when a timer of its own is due.
    for _ in 0..3 {
        task.poll_until_asleep(both.as_mut());
    }
}

async fn a_task_that_always_finds_a_message_lets_others_run(bed: Bed) {
    const QUEUED: usize = 1000;
    let ((near, _), (far, to)) = (socket(&bed.near), socket(&bed.far));
    for _ in 0..QUEUED {
        near.send_to(b"", to).await.unwrap();
    }
    near.flush().await.unwrap();
    let drain = async {
        for _ in 0..QUEUED {
            far.recv_bytes().await.unwrap();
        }
    };
    let first_poll = pin!(drain).poll(&mut Context::from_waker(Waker::noop()));
    assert!(first_poll.is_pending(), "the task has never yielded");
}

async fn a_runtime_that_stops_amid_regular_requests_is_stood_in_for(bed: Bed) {
    const REQUESTS: u64 = 300;
    let ((server, to), client) = (socket(&bed.near), bed.far.socket(0));
    let requests = thread::spawn(move || {
        for seed in 0..REQUESTS {
            thread::sleep(MOMENT / 200);
            client.send_to(&payload(seed, 64), to).unwrap();
            assert_receives(&client, &payload(seed, 64));
        }
        client.send_to_sync(b"acknowledged though no task runs", to).unwrap();
    });
    for _ in 0..REQUESTS {
        let (request, client) = server.recv_bytes().await.unwrap();
        server.send_to(&request, client).await.unwrap();
    }
    requests.join().unwrap();
    spawn_blocking(|| assert_falls_asleep(&[process::id()])).await.unwrap();
}
