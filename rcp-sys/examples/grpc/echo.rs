//! What `tonic-prost-build` would generate for this service, written out so that the example
//! needs no `protoc`. Nothing here knows of RCP.
//!
//! ```proto
//! package example;
//! message Text { bytes bytes = 1; }
//! service Echo { rpc Say(Text) returns (Text); }
//! ```

use std::convert::Infallible;

use tonic::body::Body;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::codegen::{Arc, BoxFuture, Bytes, Context, Poll, Service, http};
use tonic::server::{NamedService, UnaryService};
use tonic::transport::Channel;
use tonic::{Request, Response, Status, client, server};
use tonic_prost::ProstCodec;

const SAY: &str = "/example.Echo/Say";

#[derive(Clone, prost::Message)]
pub struct Text {
    #[prost(bytes = "bytes", tag = "1")]
    pub bytes: Bytes,
}

pub trait Echo: Send + Sync + 'static {
    fn say(
        &self,
        request: Request<Text>,
    ) -> impl Future<Output = Result<Response<Text>, Status>> + Send;
}

#[derive(Clone)]
pub struct EchoClient(client::Grpc<Channel>);

impl EchoClient {
    pub fn new(channel: Channel) -> Self {
        Self(client::Grpc::new(channel))
    }

    pub async fn say(&mut self, text: Text) -> Result<Response<Text>, Status> {
        self.0.ready().await.map_err(|error| Status::from_error(error.into()))?;
        self.0.unary(Request::new(text), PathAndQuery::from_static(SAY), ProstCodec::new()).await
    }
}

pub struct EchoServer<E>(Arc<E>);

impl<E> EchoServer<E> {
    pub fn new(echo: E) -> Self {
        Self(Arc::new(echo))
    }
}

impl<E> Clone for EchoServer<E> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<E> NamedService for EchoServer<E> {
    const NAME: &str = "example.Echo";
}

impl<E: Echo> Service<http::Request<Body>> for EchoServer<E> {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let say = Say(Arc::clone(&self.0));
        Box::pin(async move {
            Ok(match request.uri().path() {
                SAY => server::Grpc::new(ProstCodec::new()).unary(say, request).await,
                path => Status::unimplemented(path).into_http(),
            })
        })
    }
}

struct Say<E>(Arc<E>);

impl<E: Echo> UnaryService<Text> for Say<E> {
    type Response = Text;
    type Future = BoxFuture<Response<Text>, Status>;

    fn call(&mut self, request: Request<Text>) -> Self::Future {
        let echo = Arc::clone(&self.0);
        Box::pin(async move { echo.say(request).await })
    }
}
