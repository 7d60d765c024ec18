//! A flood on one stream of quinn's.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    AckFrequencyConfig, ClientConfig, Endpoint, EndpointConfig, ReadExactError, ServerConfig,
    TokioRuntime, TransportConfig,
};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::identity::{self, Identity, SERVER_NAME};
use crate::payload::Payloads;
use crate::work::{Checker, Receipt, Work, throughput};
use crate::{Cli, announce};

/// For flow control and for the socket. The defaults are for 100 Mb/s.
const BUFFER_BYTES: u32 = 4 << 20;
const IP_AND_UDP_HEADERS: u16 = 28;
/// quinn hands the kernel ten datagrams at once, which must fit 64 KiB.
const LONGEST_DATAGRAM: u16 = 6500;
const PACKETS_PER_ACK: u32 = 32;

pub async fn serve(cli: &Cli, identity: &Identity) -> Result<()> {
    let crypto = QuicServerConfig::try_from(identity.for_rustls()?)?;
    let mut config = ServerConfig::with_crypto(Arc::new(crypto));
    config.transport_config(transport(cli));
    let endpoint = endpoint(cli, cli.server, Some(config))?;
    announce(cli.server);
    let connection = endpoint.accept().await.context("the endpoint has closed")?.await?;
    let (mut reply, mut flood) = connection.accept_bi().await?;
    let mut checker = Checker::new(cli.size as usize);
    loop {
        match flood.read_exact(checker.room()).await {
            Err(ReadExactError::FinishedEarly(0)) => break,
            read => read?,
        }
        checker.check()?;
    }
    reply.write_all(&checker.receipt()).await?;
    connection.closed().await;
    Ok(())
}

pub async fn measure(cli: &Cli) -> Result<Value> {
    ensure!(cli.work == Work::Flood, "QUIC is measured only with `--work flood`");
    let crypto = QuicClientConfig::try_from(identity::trusting(&cli.certificate)?)?;
    let mut config = ClientConfig::new(Arc::new(crypto));
    config.transport_config(transport(cli));
    let endpoint = endpoint(cli, ([0; 4], 0).into(), None)?;
    let connection = endpoint.connect_with(config, cli.server, SERVER_NAME)?.await?;
    let (mut flood, mut reply) = connection.open_bi().await?;

    let mut payloads = Payloads::new(cli.size as usize);
    let (started, mut sent) = (Instant::now(), 0);
    while started.elapsed() < cli.time {
        flood.write_chunk(payloads.next().shared()).await?;
        sent += 1;
    }
    flood.finish()?;
    let mut receipt = Receipt::default();
    reply.read_exact(&mut receipt).await?;
    let figures = throughput(sent, receipt, payloads.size(), started);
    connection.close(0u8.into(), b"");
    endpoint.wait_idle().await;
    figures
}

fn datagram_bytes(cli: &Cli) -> u16 {
    (cli.mtu - IP_AND_UDP_HEADERS).min(LONGEST_DATAGRAM)
}

fn transport(cli: &Cli) -> Arc<TransportConfig> {
    let (mut transport, mut acks) = (TransportConfig::default(), AckFrequencyConfig::default());
    acks.ack_eliciting_threshold(PACKETS_PER_ACK.into());
    transport.ack_frequency_config(Some(acks));
    transport.initial_mtu(datagram_bytes(cli)).mtu_discovery_config(None);
    transport.stream_receive_window(BUFFER_BYTES.into()).send_window(BUFFER_BYTES.into());
    transport.into()
}

fn endpoint(cli: &Cli, local: SocketAddr, server: Option<ServerConfig>) -> Result<Endpoint> {
    let socket = Socket::new(Domain::for_address(local), Type::DGRAM, None)?;
    socket.set_recv_buffer_size(BUFFER_BYTES as usize)?;
    socket.set_send_buffer_size(BUFFER_BYTES as usize)?;
    socket.bind(&local.into())?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(datagram_bytes(cli))?;
    Ok(Endpoint::new(config, server, socket.into(), Arc::new(TokioRuntime))?)
}
