//! The sockets for [Tokio](https://tokio.rs). They behave as their blocking namesakes do.
//!
//! Every call is cancel-safe: one that has not completed has taken and queued nothing. Limit a
//! call with `tokio::time::timeout`. Dropping never waits: the background thread delivers what
//! is left, for as long as the process lives, so await `close` before the program ends.
//!
//! ```no_run
//! use rcp_sys::tokio::RcpSocket;
//!
//! # async fn example() -> std::io::Result<()> {
//! let socket = RcpSocket::bind(":0").await?;
//! socket.send_to(b"ping", "node2:7000").await?;
//! let (reply, from) = socket.recv_bytes().await?;
//! socket.close().await
//! # }
//! ```

/// Makes `$socket` the asynchronous face of its namesake, with the methods that never wait.
macro_rules! asynchronous {
    ($socket:ident { $(fn $method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)* }) => {
        impl $socket {
            pub(super) fn of(blocking: crate::$socket) -> Self {
                blocking.0.handle.make_async();
                $crate::tokio::reactor::offer(&blocking.0.handle.binding.driver);
                Self(blocking)
            }

            #[inline]
            fn complete<T>(
                &self,
                operation: impl FnMut(&$crate::driver::WaitMode<'_>) -> std::io::Result<T>,
            ) -> impl Future<Output = std::io::Result<T>> {
                $crate::tokio::complete(&self.0.0.handle, operation)
            }

            $(
                #[doc = concat!("See [`crate::", stringify!($socket), "::", stringify!($method), "`].")]
                pub fn $method(&self, $($argument: $type),*) $(-> $result)? {
                    self.0.$method($($argument),*)
                }
            )*
        }
    };
}

/// Lets `$socket` be made from its blocking namesake, and turned back into that.
macro_rules! convertible {
    ($socket:ident) => {
        impl $socket {
            /// Makes a blocking one asynchronous, whether or not it is in non-blocking mode.
            pub fn from_std(blocking: crate::$socket) -> std::io::Result<Self> {
                blocking.0.handle.convert_to_async().map(|()| Self::of(blocking))
            }

            /// The blocking one, in non-blocking mode.
            pub fn into_std(self) -> std::io::Result<crate::$socket> {
                self.0.0.handle.convert_to_std().map(|()| self.0)
            }
        }

        impl TryFrom<crate::$socket> for $socket {
            type Error = std::io::Error;

            fn try_from(blocking: crate::$socket) -> std::io::Result<Self> {
                Self::from_std(blocking)
            }
        }
    };
}

#[macro_use]
mod io_traits;
#[cfg(feature = "axum")]
mod axum;
mod group;
mod listener;
mod messages;
mod reactor;
mod split;
mod stream;
#[cfg(feature = "tonic")]
mod tonic;

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};

use tokio::task::{coop, spawn_blocking};

pub use self::group::{GroupReceiver, GroupSender};
pub use self::listener::RcpListener;
pub use self::messages::RcpSocket;
pub use self::split::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, ReuniteError, WriteHalf};
pub use self::stream::RcpStream;
#[cfg(feature = "tonic")]
pub use self::tonic::Connector;
use crate::Config;
use crate::driver::{TaskId, WaitMode};
use crate::socket::Handle;

/// Tries an operation once for a task, which is woken when it is worth trying again.
#[inline(always)]
fn poll<T>(
    context: &mut Context<'_>,
    operation: impl FnOnce(&WaitMode<'_>) -> io::Result<T>,
) -> Poll<io::Result<T>> {
    // A task that always finds something must still let the others run.
    let budget = ready!(coop::poll_proceed(context));
    match operation(&WaitMode::Task(context.waker())) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        done => {
            budget.made_progress();
            Poll::Ready(done)
        }
    }
}

/// Tries an operation until it is done.
#[inline]
fn complete<T>(
    handle: &Handle,
    mut operation: impl FnMut(&WaitMode<'_>) -> io::Result<T>,
) -> impl Future<Output = io::Result<T>> {
    let mut waiting = Waiting::new(handle);
    poll_fn(
        #[inline(always)]
        move |context| waiting.poll(context, &mut operation),
    )
}

/// Makes a quiet port let go of a task whose call is cancelled, or such tasks would pile up.
struct Waiting<'a> {
    handle: &'a Handle,
    task: Option<TaskId>,
}

impl<'a> Waiting<'a> {
    #[inline]
    fn new(handle: &'a Handle) -> Self {
        Self { handle, task: None }
    }

    #[inline(always)]
    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        operation: impl FnOnce(&WaitMode<'_>) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let polled = poll(context, operation);
        self.task = polled.is_pending().then(|| TaskId::of(context.waker()));
        polled
    }
}

impl Drop for Waiting<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(task) = self.task {
            cancel(self.handle, task);
        }
    }
}

#[cold]
fn cancel(handle: &Handle, task: TaskId) {
    if let Ok(mut call) = handle.call() {
        call.cancel(task);
    }
}

/// Opens a socket on another thread, since that reads files and may ask the link for a name.
async fn open<T: Send + 'static>(
    config: &Config,
    open: impl FnOnce(&Config) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let config = config.clone().background(true);
    spawn_blocking(move || open(&config)).await?
}
