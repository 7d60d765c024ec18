//! What streams cost beside TCP's connections: to open and close, and to keep while idle.
//!
//! RCP has the key and the settings of the environment. The client prints JSON.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use rcp_sys::{RcpListener, RcpStream};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Of a request, and of its reply.
const SIZE: usize = 64;
/// What a request begins with, if its stream is to stay open.
const KEEP: u8 = b'k';
/// The same, if the reply is to be the server's [`Usage`].
const REPORT: u8 = b'r';
/// Long enough for spare buffers to be freed.
const SETTLING: Duration = Duration::from_millis(2500);

type Request = [u8; SIZE];

/// One end of one measurement. Both ends take the same arguments
#[derive(Parser)]
struct Cli {
    role: Role,
    transport: Transport,
    /// The server's address; for the server, the one to bind
    server: String,
    /// Keep this many streams idle, in place of opening one for each request
    #[arg(long)]
    idle: Option<u32>,
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    time: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Server,
    Client,
}

#[derive(Clone, Copy, ValueEnum)]
enum Transport {
    Rcp,
    Tcp,
    RcpTokio,
    TcpTokio,
}

/// What a process has used so far: CPU time in nanoseconds, resident bytes, descriptors, threads.
#[derive(Clone, Copy)]
struct Usage([u64; 4]);

impl Usage {
    fn now() -> Result<Self> {
        let field = |text: String, at| -> Result<u64> {
            Ok(text.split(' ').nth(at).context("a field is missing")?.parse()?)
        };
        let (mut nanos, mut threads) = (0, 0);
        for task in fs::read_dir("/proc/self/task")? {
            nanos += field(fs::read_to_string(task?.path().join("schedstat"))?, 0)?;
            threads += 1;
        }
        let pages = field(fs::read_to_string("/proc/self/statm")?, 1)?;
        Ok(Self([nanos, pages * 4096, fs::read_dir("/proc/self/fd")?.count() as u64, threads]))
    }

    fn to_reply(self) -> Request {
        let mut reply = [0; SIZE];
        reply[..32].copy_from_slice(self.0.map(u64::to_le_bytes).as_flattened());
        reply
    }

    fn from_reply(reply: &Request) -> Self {
        Self(std::array::from_fn(|index| u64::from_le_bytes(reply.as_chunks().0[index])))
    }
}

fn answer(request: Request) -> Result<Request> {
    Ok(if request[0] == REPORT { Usage::now()?.to_reply() } else { request })
}

fn serve<S: Read + Write>(streams: impl Iterator<Item = io::Result<S>>) -> Result<()> {
    println!("listening");
    let (mut kept, mut request) = (Vec::new(), [0; SIZE]);
    for stream in streams {
        let mut stream = stream?;
        stream.read_exact(&mut request)?;
        stream.write_all(&answer(request)?)?;
        kept.extend((request[0] == KEEP).then_some(stream));
    }
    Ok(())
}

/// Each stream has a task, which waits to read while the stream is idle.
async fn serve_tasks<S, A>(accept: impl AsyncFn() -> io::Result<(S, A)>) -> Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    println!("listening");
    loop {
        let (mut stream, _) = accept().await?;
        tokio::spawn(async move {
            let mut request = [0; SIZE];
            stream.read_exact(&mut request).await?;
            stream.write_all(&answer(request)?).await?;
            if request[0] == KEEP {
                stream.read_u8().await?;
            }
            anyhow::Ok(())
        });
    }
}

fn call<S: Read + Write>(mut stream: S, mut request: Request) -> io::Result<(S, Request)> {
    stream.write_all(&request)?;
    stream.read_exact(&mut request)?;
    Ok((stream, request))
}

async fn call_as_task<S>(mut stream: S, mut request: Request) -> io::Result<(S, Request)>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    stream.write_all(&request).await?;
    stream.read_exact(&mut request).await?;
    Ok((stream, request))
}

/// `call` opens a stream, and returns it with the reply to one request.
async fn measure<S>(
    cli: &Cli,
    call: impl AsyncFn(Request) -> io::Result<(S, Request)>,
) -> Result<Value> {
    let usage = async || -> Result<[Usage; 2]> {
        let server = Usage::from_reply(&call([REPORT; SIZE]).await?.1);
        Ok([Usage::now()?, server])
    };
    // The first stream opens the link and agrees on a key.
    let _first = call([KEEP; SIZE]).await?;
    let Some(count) = cli.idle else {
        let (started, mut count) = (Instant::now(), 0_u64);
        while started.elapsed() < cli.time {
            let mut request = [0; SIZE];
            request[1..9].copy_from_slice(&count.to_le_bytes());
            ensure!(call(request).await?.1 == request, "another reply has come");
            count += 1;
        }
        return Ok(json!({ "per_second": count as f64 / started.elapsed().as_secs_f64() }));
    };

    let (before, mut kept) = (usage().await?, Vec::with_capacity(count as usize));
    for _ in 0..count {
        kept.push(call([KEEP; SIZE]).await?.0);
    }
    thread::sleep(SETTLING);
    let (settled, started) = (usage().await?, Instant::now());
    thread::sleep(cli.time);
    let (after, elapsed) = (usage().await?, started.elapsed());
    // Whichever end has used more.
    let growth = |from: [Usage; 2], index: usize| {
        after.iter().zip(from).map(|(to, from)| to.0[index].saturating_sub(from.0[index])).max()
    };
    let growth = |from, index| growth(from, index).unwrap_or(0) as f64;
    Ok(json!({
        "cpu_percent": 100.0 * growth(settled, 0) / elapsed.as_nanos() as f64,
        "bytes_each": growth(before, 1) / f64::from(count),
        "descriptors": growth(before, 2),
        "threads": growth(before, 3),
    }))
}

async fn run_server(transport: Transport, addr: &str) -> Result<()> {
    match transport {
        Transport::Rcp => serve(RcpListener::bind(addr)?.incoming()),
        Transport::Tcp => serve(TcpListener::bind(addr)?.incoming()),
        Transport::RcpTokio => {
            let listener = rcp_sys::tokio::RcpListener::bind(addr).await?;
            serve_tasks(async || listener.accept().await).await
        }
        Transport::TcpTokio => {
            let listener = tokio::net::TcpListener::bind(addr).await?;
            serve_tasks(async || listener.accept().await).await
        }
    }
}

async fn run_client(cli: &Cli, addr: &str) -> Result<Value> {
    use rcp_sys::tokio::RcpStream as RcpTask;
    use tokio::net::TcpStream as TcpTask;
    match cli.transport {
        Transport::Rcp => measure(cli, async |it| call(RcpStream::connect(addr)?, it)).await,
        Transport::Tcp => measure(cli, async |it| call(TcpStream::connect(addr)?, it)).await,
        Transport::RcpTokio => {
            measure(cli, async |it| call_as_task(RcpTask::connect(addr).await?, it).await).await
        }
        Transport::TcpTokio => {
            measure(cli, async |it| call_as_task(TcpTask::connect(addr).await?, it).await).await
        }
    }
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    // One thread is the fastest on the one core that each end has.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match cli.role {
        Role::Server => runtime.block_on(run_server(cli.transport, &cli.server)),
        Role::Client => {
            println!("{}", runtime.block_on(run_client(&cli, &cli.server))?);
            Ok(())
        }
    }
}
