//! tonic's unary calls on one connection. Only the transport differs between the protocols.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use rcp_sys::tokio::{Connector, RcpListener};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Server, ServerTlsConfig};
use tonic::{Request, Response, Status};

use crate::echo::{Echo, EchoClient, EchoServer, Text};
use crate::identity::{Identity, SERVER_NAME};
use crate::payload::Payloads;
use crate::work::WARM_UP_SHARE;
use crate::{Cli, Protocol, announce};

struct Mirror;

impl Echo for Mirror {
    async fn say(&self, request: Request<Text>) -> Result<Response<Text>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

pub async fn serve(cli: &Cli, identity: &Identity) -> Result<()> {
    let mut server = Server::builder();
    if cli.protocol == Protocol::GrpcTls {
        server = server.tls_config(ServerTlsConfig::new().identity(identity.for_tonic()))?;
    }
    let router = server.add_service(EchoServer::new(Mirror));
    if cli.protocol == Protocol::GrpcRcp {
        let listener = RcpListener::bind(("", cli.server.port())).await?;
        announce(cli.server);
        router.serve_with_incoming(listener).await?;
    } else {
        let listener = TcpIncoming::bind(cli.server)?.with_nodelay(Some(true));
        announce(cli.server);
        router.serve_with_incoming(listener).await?;
    }
    Ok(())
}

pub async fn measure(cli: &Cli) -> Result<Value> {
    let endpoint = |scheme| Endpoint::try_from(format!("{scheme}://{}", cli.server));
    let channel = match cli.protocol {
        Protocol::GrpcRcp => {
            let url = format!("http://{}:{}", cli.node, cli.server.port());
            Endpoint::try_from(url)?.connect_with_connector(Connector::new()).await?
        }
        Protocol::GrpcTls => {
            let root = Certificate::from_pem(fs::read(&cli.certificate)?);
            let tls = ClientTlsConfig::new().ca_certificate(root).domain_name(SERVER_NAME);
            endpoint("https")?.tls_config(tls)?.connect().await?
        }
        _ => endpoint("http")?.connect().await?,
    };
    let client = EchoClient::new(channel);
    calls_per_second(cli, &client, cli.time.mul_f64(WARM_UP_SHARE)).await?;
    Ok(json!({ "calls_per_second": calls_per_second(cli, &client, cli.time).await? }))
}

async fn calls_per_second(cli: &Cli, client: &EchoClient, time: Duration) -> Result<f64> {
    let sources: Vec<_> = (0..cli.in_flight).map(|_| Payloads::new(cli.size as usize)).collect();
    let started = Instant::now();
    let callers = sources.into_iter().map(|it| call_until(started + time, client.clone(), it));
    let counts = JoinSet::from_iter(callers).join_all().await;
    Ok(counts.into_iter().sum::<Result<u32>>().map(f64::from)? / started.elapsed().as_secs_f64())
}

async fn call_until(
    deadline: Instant,
    mut client: EchoClient,
    mut payloads: Payloads,
) -> Result<u32> {
    let mut calls = 0;
    while Instant::now() < deadline {
        let bytes: Bytes = payloads.next().shared();
        let reply = client.say(Text { bytes: bytes.clone() }).await?;
        ensure!(reply.get_ref().bytes == bytes, "a reply came back damaged");
        calls += 1;
    }
    Ok(calls)
}
