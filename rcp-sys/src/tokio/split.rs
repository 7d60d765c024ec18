//! The two halves of an asynchronous stream.

use std::io::{self, IoSlice, IoSliceMut};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};

use super::RcpStream;
use crate::RcpAddr;

/// The reading half of a borrowed [`RcpStream`].
#[derive(Debug)]
pub struct ReadHalf<'a>(&'a RcpStream);

/// The writing half of a borrowed [`RcpStream`].
#[derive(Debug)]
pub struct WriteHalf<'a>(&'a RcpStream);

/// The reading half of an [`RcpStream`].
#[derive(Debug)]
pub struct OwnedReadHalf(Arc<RcpStream>);

/// The writing half of an [`RcpStream`]. Dropping it finishes that direction.
#[derive(Debug)]
pub struct OwnedWriteHalf {
    stream: Arc<RcpStream>,
    finishes_on_drop: bool,
}

/// Two halves that are not of the same stream.
#[derive(Debug, thiserror::Error)]
#[error("these halves are not of the same stream; reunite each with its own")]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

pub(super) fn borrowed(stream: &RcpStream) -> (ReadHalf<'_>, WriteHalf<'_>) {
    (ReadHalf(stream), WriteHalf(stream))
}

pub(super) fn owned(stream: RcpStream) -> (OwnedReadHalf, OwnedWriteHalf) {
    let stream = Arc::new(stream);
    (OwnedReadHalf(Arc::clone(&stream)), OwnedWriteHalf { stream, finishes_on_drop: true })
}

impl OwnedReadHalf {
    /// Undoes [`RcpStream::into_split`].
    pub fn reunite(self, other: OwnedWriteHalf) -> Result<RcpStream, ReuniteError> {
        if !Arc::ptr_eq(&self.0, &other.stream) {
            return Err(ReuniteError(self, other));
        }
        other.forget();
        Ok(Arc::into_inner(self.0).expect("a stream has two halves"))
    }
}

impl OwnedWriteHalf {
    /// Undoes [`RcpStream::into_split`].
    pub fn reunite(self, other: OwnedReadHalf) -> Result<RcpStream, ReuniteError> {
        other.reunite(self)
    }

    /// Drops it, and leaves its direction unfinished until the reading half goes too.
    pub fn forget(mut self) {
        self.finishes_on_drop = false;
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        if self.finishes_on_drop {
            self.stream.finish_on_drop();
        }
    }
}

/// Gives a half the methods of its stream. Those after the semicolon are `async`.
macro_rules! half {
    (
        $half:ty, $field:tt,
        $(fn $method:ident$(<$generic:ident: $bound:ident>)?($($argument:ident: $type:ty),*) -> $result:ty),*;
        $(async fn $async_method:ident($($async_argument:ident: $async_type:ty),*) -> $async_result:ty),*
    ) => {
        impl AsRef<RcpStream> for $half {
            fn as_ref(&self) -> &RcpStream {
                &self.$field
            }
        }

        impl $half {
            $(
                #[doc = concat!("See [`RcpStream::", stringify!($method), "`].")]
                pub fn $method$(<$generic: $bound>)?(&self, $($argument: $type),*) -> $result {
                    self.$field.$method($($argument),*)
                }
            )*
            $(
                #[doc = concat!("See [`RcpStream::", stringify!($async_method), "`].")]
                pub async fn $async_method(&self, $($async_argument: $async_type),*) -> $async_result {
                    self.$field.$async_method($($async_argument),*).await
                }
            )*
        }
    };
}

macro_rules! reading_half {
    ($half:ty, $field:tt) => {
        async_read!($half);
        half!($half, $field,
            fn local_addr() -> io::Result<RcpAddr>,
            fn peer_addr() -> io::Result<RcpAddr>,
            fn try_read(buffer: &mut [u8]) -> io::Result<usize>,
            fn try_read_vectored(buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize>,
            fn try_read_buf<B: BufMut>(buffer: &mut B) -> io::Result<usize>,
            fn poll_peek(context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<usize>>;
            async fn peek(buffer: &mut [u8]) -> io::Result<usize>,
            async fn ready(interest: Interest) -> io::Result<Ready>,
            async fn readable() -> io::Result<()>
        );
    };
}

macro_rules! writing_half {
    ($half:ty, $field:tt) => {
        async_write!($half);
        half!($half, $field,
            fn local_addr() -> io::Result<RcpAddr>,
            fn peer_addr() -> io::Result<RcpAddr>,
            fn try_write(bytes: &[u8]) -> io::Result<usize>,
            fn try_write_vectored(parts: &[IoSlice<'_>]) -> io::Result<usize>;
            async fn ready(interest: Interest) -> io::Result<Ready>,
            async fn writable() -> io::Result<()>
        );
    };
}

reading_half!(ReadHalf<'_>, 0);
reading_half!(OwnedReadHalf, 0);
writing_half!(WriteHalf<'_>, 0);
writing_half!(OwnedWriteHalf, stream);
