//! The application's code may use a socket wherever the library runs it.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::{process, thread};

use bytes::Bytes;
use rcp_sys::{Channel, RcpSocket, Wait};
use tracing_subscriber::filter::LevelFilter;

use crate::bed::{Bed, PATIENCE, PORT};
use crate::peers;
use crate::support::*;

on_every_link! {
    a_destructor_may_use_a_socket,
    a_destructor_may_wait_for_a_socket_and_close_it,
    a_destructor_may_wait_after_the_sleeping_thread_has_left,
    a_panic_in_the_applications_code_leaves_the_sockets_working,
    a_waker_may_use_a_socket,
    a_subscriber_may_use_a_socket,
}

/// Fails the test if `case` deadlocks, which a panic could not unwind from.
fn without_deadlock(case: impl FnOnce()) {
    let (_running, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
            eprintln!("the case has deadlocked");
            process::exit(1);
        }
    });
    case();
}

/// The memory of a message, which runs `on_drop` when the last reference to it goes.
struct Owner<F: FnOnce()> {
    payload: Vec<u8>,
    on_drop: Option<F>,
}

fn owned(len: usize, on_drop: impl FnOnce() + Send + 'static) -> Bytes {
    Bytes::from_owner(Owner { payload: payload(1, len), on_drop: Some(on_drop) })
}

impl<F: FnOnce()> AsRef<[u8]> for Owner<F> {
    fn as_ref(&self) -> &[u8] {
        &self.payload
    }
}

impl<F: FnOnce()> Drop for Owner<F> {
    fn drop(&mut self) {
        self.on_drop.take().expect("it is dropped once")();
    }
}

/// Calls a socket, and counts how often it has.
struct Toucher {
    socket: RcpSocket,
    calls: AtomicUsize,
}

impl Toucher {
    fn new(socket: RcpSocket) -> Arc<Self> {
        Arc::new(Self { socket, calls: AtomicUsize::new(0) })
    }

    fn touch(&self) {
        self.socket.counters();
        self.calls.fetch_add(1, Relaxed);
    }

    fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }
}

fn a_destructor_may_use_a_socket(bed: &Bed) {
    let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let (toucher, near) = (Toucher::new(bed.near.socket(0)), bed.near.socket(0));
    let message = |len| {
        let toucher = Arc::clone(&toucher);
        owned(len, move || toucher.touch())
    };
    without_deadlock(|| {
        // One is copied, one is kept until it is acknowledged, and one is refused.
        for len in [64, MIB] {
            near.send(message(len), to, Channel::DEFAULT).unwrap();
            assert_receives(&near, &payload(1, len));
        }
        near.send(message(65 * MIB), to, Channel::DEFAULT).unwrap_err();
        // And one is given up.
        near.send(message(MIB), bed.far.addr(PORT + 1), Channel::DEFAULT).unwrap();
        near.set_linger(Some(MOMENT)).unwrap();
        near.close().unwrap_err();
        drop(near);
        eventually(|| toucher.calls() == 4);
    });
}

fn a_destructor_may_wait_for_a_socket_and_close_it(bed: &Bed) {
    let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let (near, (done, is_done)) = (bed.near.socket(0), mpsc::channel());
    without_deadlock(|| {
        // First while this thread waits in a call, and then while the background thread polls.
        for is_in_call in [true, false] {
            let (other, done) = (bed.near.socket(0), done.clone());
            let on_drop = move || {
                assert_echoes(&other, to);
                done.send(other.close()).unwrap();
            };
            near.send(owned(4 * MIB, on_drop), to, Channel::DEFAULT).unwrap();
            if is_in_call {
                assert_receives(&near, &payload(1, 4 * MIB));
            }
            is_done.recv().unwrap().unwrap();
        }
    });
}

fn a_destructor_may_wait_after_the_sleeping_thread_has_left(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    let (other, (step, steps)) = (bed.near.socket(PORT + 1), mpsc::channel());
    let on_drop = move || {
        step.send(()).unwrap();
        thread::sleep(MOMENT);
        assert_receives(&other, b"hello");
        step.send(()).unwrap();
    };
    without_deadlock(|| {
        near.send(owned(64 * KIB, on_drop), to, Channel::DEFAULT).unwrap();
        steps.recv().unwrap();
        // This thread sleeps on the links when the destructor begins to wait, and then goes away.
        near.set_read_timeout(Some(3 * MOMENT)).unwrap();
        assert_would_block(near.recv_bytes());
        far.send_to(b"hello", bed.near.addr(PORT + 1)).unwrap();
        steps.recv().unwrap();
    });
}

fn a_panic_in_the_applications_code_leaves_the_sockets_working(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    let (dropped, is_dropped) = mpsc::channel();
    let on_drop = move || {
        dropped.send(()).unwrap();
        panic!("in a destructor");
    };
    near.send(owned(64 * KIB, on_drop), to, Channel::DEFAULT).unwrap();
    is_dropped.recv().unwrap();
    let checked = bed.near.socket_with(0, |config| config.interrupt_when(|| panic!("in a check")));
    assert!(thread::scope(|scope| scope.spawn(|| checked.recv_bytes()).join()).is_err());
    // Only the background thread can acknowledge this.
    far.send_to_sync(b"hello", bed.near.addr(near.local_addr().unwrap().port())).unwrap();
}

impl Wake for Toucher {
    fn wake(self: Arc<Self>) {
        self.touch();
    }
}

fn a_waker_may_use_a_socket(bed: &Bed) {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let far = bed.far.socket(0);
    for wait in [Wait::Sleep, Wait::Spin] {
        let (config, toucher) = (bed.near.settings.config(), Toucher::new(bed.near.socket(0)));
        let (local, config) = (bed.near.settings.local(0), config.wait(wait));
        let near = runtime.block_on(rcp_sys::tokio::RcpSocket::bind_with(local, &config)).unwrap();
        without_deadlock(|| {
            let (waker, receive) = (Waker::from(Arc::clone(&toucher)), pin!(near.recv_bytes()));
            assert!(receive.poll(&mut Context::from_waker(&waker)).is_pending());
            far.send_to(b"hello", bed.near.addr(near.local_addr().unwrap().port())).unwrap();
            eventually(|| toucher.calls() > 0);
        });
    }
}

fn a_subscriber_may_use_a_socket(bed: &Bed) {
    let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let toucher = Toucher::new(bed.near.socket(0));
    let logger = Arc::clone(&toucher);
    let make_writer = move || {
        logger.touch();
        std::io::sink()
    };
    tracing_subscriber::fmt().with_max_level(LevelFilter::TRACE).with_writer(make_writer).init();
    without_deadlock(|| {
        let near = bed.near.socket(0);
        let after_binding = toucher.calls();
        assert_echoes(&near, to);
        near.close().unwrap();
        eventually(|| toucher.calls() > after_binding);
    });
}
