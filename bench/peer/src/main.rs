//! The libraries that `bench/run` measures RCP against, on the payloads of `rcp-bench`.

#[path = "../../../rcp-sys/examples/grpc/echo.rs"]
mod echo;
mod grpc;
mod identity;
#[path = "../../../rcp-cli/src/bench/payload.rs"]
#[expect(dead_code, reason = "rcp-bench uses the rest")]
mod payload;
mod quic;
mod stream;
mod work;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};

use self::identity::Identity;
use self::work::Work;

/// One end of one measurement. Both ends take the same arguments, and the client prints JSON
#[derive(Parser)]
struct Cli {
    role: Role,
    protocol: Protocol,
    /// The server's address
    server: SocketAddr,
    /// A file for the server's certificate, which it writes and the client reads
    certificate: PathBuf,
    /// The server's name, by which RCP finds it
    #[arg(long, default_value = "h1")]
    node: String,
    /// What is measured; gRPC always makes calls
    #[arg(long, value_enum, default_value_t = Work::Flood)]
    work: Work,
    /// Of each message, in bytes
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
    size: u32,
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    time: Duration,
    /// How many gRPC calls are under way at once
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    in_flight: u16,
    /// The path's MTU, which spares QUIC the search
    #[arg(long, default_value_t = 1500, value_parser = value_parser!(u16).range(1280..))]
    mtu: u16,
}

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Server,
    Client,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Protocol {
    Tls,
    Mptcp,
    Quic,
    GrpcTcp,
    GrpcTls,
    /// With the key and the settings of the environment
    GrpcRcp,
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    // It is where tonic looks.
    identity::fastest_provider().install_default().expect("nothing has used TLS yet");
    // One thread is the fastest on the one core that each end has.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match cli.role {
        Role::Server => {
            let identity = Identity::generate(&cli.certificate)?;
            match cli.protocol {
                Protocol::Tls => stream::serve_tls(&cli, &identity),
                Protocol::Mptcp => stream::serve_mptcp(&cli),
                Protocol::Quic => runtime.block_on(quic::serve(&cli, &identity)),
                _ => runtime.block_on(grpc::serve(&cli, &identity)),
            }
        }
        Role::Client => {
            let figures = match cli.protocol {
                Protocol::Tls => stream::measure_tls(&cli),
                Protocol::Mptcp => stream::measure_mptcp(&cli),
                Protocol::Quic => runtime.block_on(quic::measure(&cli)),
                _ => runtime.block_on(grpc::measure(&cli)),
            }?;
            println!("{figures}");
            Ok(())
        }
    }
}

fn announce(server: SocketAddr) {
    println!("listening on {server}");
}
