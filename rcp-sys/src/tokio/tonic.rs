//! What tonic's server and channel ask of a transport.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;
use futures_core::future::BoxFuture;
use hyper_util::rt::TokioIo;
use tonic::transport::Uri;
use tonic::transport::server::Connected;
use tower_service::Service;

use super::{RcpListener, RcpStream};
use crate::addr::bad_address;
use crate::{Config, RcpAddr};

/// Give the listener to tonic's `serve_with_incoming`. The stream ends when the listener is closed
/// or its link has failed, which is logged.
impl Stream for RcpListener {
    type Item = io::Result<RcpStream>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // An accept fails only for good, and tonic would try again without a pause.
        self.poll_accept(context).map(|accepted| {
            let log = |error: &io::Error| tracing::error!("accepting no more streams: {error}");
            accepted.inspect_err(log).ok().map(|(stream, _)| Ok(stream))
        })
    }
}

/// Each request has the client's [`RcpAddr`] among its extensions.
impl Connected for RcpStream {
    type ConnectInfo = RcpAddr;

    fn connect_info(&self) -> RcpAddr {
        self.peer_addr().expect("a stream keeps its peer's address")
    }
}

/// Connects a tonic channel to the host and port of its URL.
///
/// ```no_run
/// # async fn example() -> Result<(), tonic::transport::Error> {
/// let endpoint = tonic::transport::Endpoint::from_static("http://node2:50051");
/// let channel = endpoint.connect_with_connector(rcp_sys::tokio::Connector::new()).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Connector(Config);

impl Connector {
    /// One with the settings of the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// One with these settings.
    pub fn with(config: &Config) -> Self {
        Self(config.clone())
    }
}

impl Service<Uri> for Connector {
    type Response = TokioIo<RcpStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let config = self.0.clone();
        Box::pin(async move {
            RcpStream::connect_with(host_and_port(&url)?, &config).await.map(TokioIo::new)
        })
    }
}

fn host_and_port(url: &Uri) -> io::Result<(&str, u16)> {
    let has_port =
        url.authority().zip(url.host()).is_some_and(|(all, host)| !all.as_str().ends_with(host));
    let port = match url.scheme_str() {
        Some("http") if !has_port => Some(80),
        Some("https") if !has_port => Some(443),
        _ => url.port_u16(),
    };
    url.host().zip(port).ok_or_else(|| bad_address(url, "write http://HOST:PORT").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_host_and_its_port_or_its_scheme_s() {
        let parse = |url| {
            let url = Uri::from_static(url);
            host_and_port(&url).ok().map(|(host, port)| format!("{host} {port}"))
        };
        assert_eq!(parse("http://node2:50051/path").unwrap(), "node2 50051");
        assert_eq!(parse("http://[02:00:00:00:00:02]:7").unwrap(), "[02:00:00:00:00:02] 7");
        assert_eq!(parse("http://node2").unwrap(), "node2 80");
        assert_eq!(parse("https://node2").unwrap(), "node2 443");
        assert_eq!(
            [parse("/path"), parse("node2"), parse("http://node2:70000")],
            [None, None, None]
        );
    }
}
