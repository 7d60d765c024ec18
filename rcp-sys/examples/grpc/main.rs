//! gRPC over RCP: tonic takes the listener and the connector as they are.
//!
//! ```sh
//! node2$ cargo run --features tonic --example grpc -- serve :50051
//! node1$ cargo run --features tonic --example grpc -- say http://node2:50051 hello world
//! ```

mod echo;

use std::env;

use anyhow::{Result, bail};
use rcp_sys::RcpAddr;
use rcp_sys::tokio::{Connector, RcpListener};
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};

use self::echo::{Echo, EchoClient, EchoServer, Text};

#[tokio::main]
async fn main() -> Result<()> {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, role, address] if role == "serve" => serve(address).await,
        [_, role, url, words @ ..] if role == "say" => say(url, words).await,
        _ => bail!("usage: grpc serve :PORT | grpc say http://HOST:PORT WORD..."),
    }
}

struct Shout;

impl Echo for Shout {
    async fn say(&self, request: Request<Text>) -> Result<Response<Text>, Status> {
        if let Some(client) = request.extensions().get::<RcpAddr>() {
            println!("a call from {client}");
        }
        Ok(Response::new(Text { bytes: request.get_ref().bytes.to_ascii_uppercase().into() }))
    }
}

async fn serve(address: &str) -> Result<()> {
    let listener = RcpListener::bind(address).await?;
    Ok(Server::builder().add_service(EchoServer::new(Shout)).serve_with_incoming(listener).await?)
}

async fn say(url: &str, words: &[String]) -> Result<()> {
    let endpoint: Endpoint = url.parse()?;
    let mut client = EchoClient::new(endpoint.connect_with_connector(Connector::new()).await?);
    for word in words {
        let reply = client.say(Text { bytes: word.clone().into() }).await?;
        println!("{}", String::from_utf8_lossy(&reply.get_ref().bytes));
    }
    Ok(())
}
