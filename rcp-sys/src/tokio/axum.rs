//! What `axum::serve` asks of a listener.

use std::{future, io};

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};

use super::{RcpListener, RcpStream};
use crate::RcpAddr;

/// Give the listener to `axum::serve`.
impl Listener for RcpListener {
    type Io = RcpStream;
    type Addr = RcpAddr;

    async fn accept(&mut self) -> (RcpStream, RcpAddr) {
        match Self::accept(self).await {
            Ok(accepted) => accepted,
            // An accept fails only for good, and axum has no way to hear of it.
            Err(error) => {
                tracing::error!("accepting no more streams: {error}");
                future::pending().await
            }
        }
    }

    fn local_addr(&self) -> io::Result<RcpAddr> {
        Self::local_addr(self)
    }
}

/// A handler gets the client's address as `ConnectInfo<RcpAddr>`.
impl Connected<IncomingStream<'_, RcpListener>> for RcpAddr {
    fn connect_info(stream: IncomingStream<'_, RcpListener>) -> Self {
        *stream.remote_addr()
    }
}
