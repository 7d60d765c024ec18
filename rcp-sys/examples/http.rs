//! HTTP over RCP: `hyper` as it is, on the asynchronous stream.
//!
//! ```sh
//! node2$ cargo run --features tokio --example http -- serve :8080
//! node1$ cargo run --features tokio --example http -- get node2:8080 /one /two
//! ```

use std::convert::Infallible;
use std::env;

use anyhow::{Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::header::HOST;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::TokioIo;
use rcp_sys::tokio::{RcpListener, RcpStream};

#[tokio::main]
async fn main() -> Result<()> {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, role, address] if role == "serve" => serve(address).await,
        [_, role, address, paths @ ..] if role == "get" => get(address, paths).await,
        _ => bail!("usage: http serve :PORT | http get HOST:PORT PATH..."),
    }
}

async fn serve(address: &str) -> Result<()> {
    let listener = RcpListener::bind(address).await?;
    loop {
        let (stream, client) = listener.accept().await?;
        tokio::spawn(async move {
            let connection = server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service_fn(greet));
            match connection.await {
                Ok(()) => println!("served {client}"),
                Err(error) => eprintln!("{client}: {error}"),
            }
        });
    }
}

async fn greet(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    Ok(Response::new(format!("hello from {}", request.uri().path())))
}

/// Gets each path, all on one connection.
async fn get(address: &str, paths: &[String]) -> Result<()> {
    let stream = RcpStream::connect(address).await?;
    let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let connection = tokio::spawn(connection);
    for path in paths {
        let request = Request::get(path).header(HOST, address).body(Empty::<Bytes>::new())?;
        sender.ready().await?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        println!(
            "{} {:?}",
            head.status,
            String::from_utf8_lossy(&body.collect().await?.to_bytes())
        );
    }
    // No kernel finishes a stream after the program has ended, so let `hyper` shut it down.
    drop(sender);
    Ok(connection.await??)
}
