//! The sockets for Tokio. Each case runs as a spawned task, so its futures are all `Send`, first
//! on a runtime of one thread and then on one of several.

/// Lists asynchronous cases in `on_every_link!` or one of its kin.
macro_rules! as_tasks {
    ($links:ident: $($case:ident),* $(,)?) => {
        mod $links {
            $(fn $case(bed: &$crate::bed::Bed) {
                $crate::tasks::on_each_runtime(bed, super::$case);
            })*
            $links!($($case),*);
        }
    };
}

mod frameworks;
mod groups;
mod messages;
mod runtimes;
mod streams;
mod udp_parity;
mod waiting;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Instant;

use rcp_sys::tokio::{RcpListener, RcpSocket, RcpStream};
use rcp_sys::{Config, RcpAddr};
use tokio::runtime::Builder;
use tokio::time::timeout;

use crate::bed::{Bed, Node, PATIENCE};
use crate::support::MOMENT;

fn on_each_runtime<F: Future<Output = ()> + Send + 'static>(bed: &Bed, case: fn(Bed) -> F) {
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let runtime = builder.worker_threads(3).enable_all().build().unwrap();
        let task = runtime.spawn(case(bed.clone()));
        runtime.block_on(async { timeout(2 * PATIENCE, task).await }).unwrap().unwrap();
    }
}

/// Opens something on a node's own host. It is not tied to the runtime that has opened it.
fn open<T: Send>(node: &Node, open: impl AsyncFnOnce(&Config) -> io::Result<T> + Send) -> T {
    node.host.run(|| {
        let runtime = Builder::new_current_thread().build().unwrap();
        runtime.block_on(open(&node.settings.config())).unwrap()
    })
}

fn socket(node: &Node) -> (Arc<RcpSocket>, RcpAddr) {
    let socket = open(node, async |it| RcpSocket::bind_with(node.settings.local(0), it).await);
    let addr = node.addr(socket.local_addr().unwrap().port());
    (Arc::new(socket), addr)
}

fn listener(node: &Node) -> (RcpListener, RcpAddr) {
    let listener = open(node, async |it| RcpListener::bind_with(node.settings.local(0), it).await);
    let addr = node.addr(listener.local_addr().unwrap().port());
    (listener, addr)
}

/// The near and the far end of a stream.
async fn streams(bed: &Bed) -> (RcpStream, RcpStream) {
    let (listener, to) = listener(&bed.far);
    let near = RcpStream::connect_with(to, &bed.near.settings.config()).await.unwrap();
    (near, listener.accept().await.unwrap().0)
}

async fn assert_pending(call: impl Future) {
    assert!(timeout(MOMENT, call).await.is_err(), "the call has completed");
}

/// A task that is polled by hand, and counts how often it is woken.
#[derive(Default)]
struct Probe(AtomicUsize);

impl Wake for Probe {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Probe {
    /// Polls a call that cannot complete yet, until it stops asking for that.
    #[track_caller]
    fn poll_until_asleep(self: &Arc<Self>, mut call: Pin<&mut impl Future>) {
        // Only clones are sure to be known for the same task by `will_wake`.
        let (waker, started) = (Waker::from(Arc::clone(self)).clone(), Instant::now());
        loop {
            assert!(call.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            if self.0.swap(0, Relaxed) == 0 {
                return;
            }
            assert!(started.elapsed() < PATIENCE / 4, "the task keeps waking itself");
        }
    }

    fn is_woken(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}
