//! Runtimes that watch the links for their tasks, and those that cannot.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Wake, Waker};
use std::{panic, thread};

use rcp_sys::tokio::RcpSocket;
use rcp_sys::{RcpAddr, Wait};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::bed::{Bed, PATIENCE, PORT};
use crate::peers;
use crate::support::*;

on_every_link!(
    a_runtime_needs_no_other_thread_to_hear_of_messages,
    a_socket_works_on_one_runtime_after_another_with_or_without_io,
);

/// One whose tasks never spin.
fn sleeping_socket(bed: &Bed) -> RcpSocket {
    RcpSocket::from_std(bed.near.socket_with(0, |config| config.wait(Wait::Sleep))).unwrap()
}

/// Makes requests until the task has slept for many of the replies, however late it comes to wait.
fn make_requests(runtime: &Runtime, socket: &RcpSocket, echo: RcpAddr) {
    let requests = async {
        for request in (0..100).map(|seed| payload(seed, 64)) {
            let mut reply = pin!(socket.recv_bytes());
            std::future::poll_fn(|context| {
                assert!(reply.as_mut().poll(context).is_pending());
                std::task::Poll::Ready(())
            })
            .await;
            socket.send_to(&request, echo).await.unwrap();
            assert_same(&reply.await.unwrap().0, &request);
        }
    };
    runtime.block_on(async { timeout(PATIENCE, requests).await }).unwrap();
}

/// Says whether the background thread wakes it, and if so keeps that thread until the barrier.
struct Trap(mpsc::Sender<bool>, Barrier);

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        let is_background = thread::current().name() == Some("rcp");
        self.0.send(is_background).unwrap();
        if is_background {
            self.1.wait();
        }
    }
}

fn a_runtime_needs_no_other_thread_to_hear_of_messages(bed: &Bed) {
    let (_echo, echo) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let (socket, bait) = (sleeping_socket(bed), sleeping_socket(bed));
    make_requests(&runtime, &socket, echo);

    let (sender, woken) = mpsc::channel();
    let trap = Arc::new(Trap(sender, Barrier::new(2)));
    let waker = Waker::from(Arc::clone(&trap));
    eventually(|| {
        while bait.poll_recv_ready(&mut Context::from_waker(&waker)).is_ready() {
            bait.try_recv_from(&mut []).unwrap();
        }
        bait.try_send_to(b"", echo).unwrap();
        woken.recv().unwrap()
    });
    make_requests(&runtime, &socket, echo);
    trap.1.wait();
}

fn a_socket_works_on_one_runtime_after_another_with_or_without_io(bed: &Bed) {
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Relaxed);
        report(panic);
    }));
    let (_echo, echo) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let socket = sleeping_socket(bed);
    let with_io = || Builder::new_current_thread().enable_all().build().unwrap();
    let left_alone = with_io();
    make_requests(&left_alone, &socket, echo);
    make_requests(&with_io(), &socket, echo);
    for _ in 0..2 {
        make_requests(&Builder::new_current_thread().enable_time().build().unwrap(), &socket, echo);
    }
    assert_eq!(PANICS.load(Relaxed), 1, "Tokio's panic is caught, and not provoked again");
}
