//! `rcp-bench server`.

mod asynchronous;
mod messages;
mod shared;
mod verifier;
mod worker;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rcp_sys::{Channel, RcpAddr, RcpSocket};

use self::messages::{MessageRuns, PROBE_INTERVAL};
use self::shared::Shared;
use super::protocol::{
    BULK, CONTROL, DATA, Endpoint, LONGEST_MESSAGE, Path, Reply, Request, Run, is_timeout,
};
use crate::bench::duplex::Waiting;
use crate::open_files::allow_many_files;
use crate::output;
use crate::settings::Settings;
use crate::units::parse_positive_time;

/// What a server prints, before its address, once clients can come.
pub(super) const LISTENING: &str = "listening on ";
const MAX_WORKERS: usize = 1024;
/// How often a server that spins in its runs looks for requests between them.
const REQUEST_POLL: Duration = Duration::from_millis(20);

/// Serve any number of clients, over every transport
#[derive(Args, Debug)]
pub(super) struct ServerArgs {
    /// The RCP port; 0 takes any free one
    #[arg(short, long, default_value_t = 7000)]
    port: u16,

    /// Poll without sleeping while a client measures
    #[arg(long)]
    spin: bool,

    /// Serve this host alone, which needs no interface and no privilege
    #[arg(long)]
    localhost: bool,

    /// Exit after this long without a client
    #[arg(long, value_name = "TIME", value_parser = parse_positive_time)]
    idle_exit: Option<Duration>,

    #[command(flatten)]
    settings: Settings,
}

impl ServerArgs {
    pub(super) fn run(self) -> Result<()> {
        allow_many_files()?;
        let waiting = if self.spin { Waiting::Spin } else { Waiting::Default };
        let config = super::options::config(&self.settings, waiting);
        let host = if self.localhost { "localhost" } else { "" };
        let socket = RcpSocket::bind_with(format!("{host}:{}", self.port), &config)?;
        output::note(format_args!("{LISTENING}{}", socket.local_addr()?));

        let shared = Arc::new(Shared { socket, config, waiting });
        let mut server = Server { shared, runs: MessageRuns::new() };
        while server.await_client(self.idle_exit)? {
            server.serve_message_runs()?;
        }
        Ok(())
    }
}

struct Server {
    shared: Arc<Shared>,
    runs: MessageRuns,
}

impl Server {
    fn workers(&self) -> usize {
        Arc::strong_count(&self.shared) - 1
    }

    /// Takes requests until one starts a run of messages. Returns false after `limit` without any.
    fn await_client(&mut self, limit: Option<Duration>) -> Result<bool> {
        // Spinning here would take half of a core from a worker that is being measured.
        let polls = self.shared.waiting == Waiting::Spin;
        self.shared.socket.set_nonblocking(polls)?;
        self.shared.socket.set_read_timeout(limit)?;
        let mut last_busy = Instant::now();
        while self.runs.is_empty() {
            let served = self.serve_next()?;
            if served || self.workers() > 0 {
                last_busy = Instant::now();
            } else if limit.is_some_and(|limit| last_busy.elapsed() >= limit) {
                return Ok(false);
            }
            if polls && !served {
                thread::sleep(REQUEST_POLL);
            }
        }
        Ok(true)
    }

    fn serve_message_runs(&mut self) -> Result<()> {
        self.shared.socket.set_nonblocking(false)?;
        self.shared.socket.set_read_timeout(Some(PROBE_INTERVAL))?;
        while !self.runs.is_empty() {
            if !self.serve_next()? {
                self.runs.forget_vanished(&self.shared.socket);
            }
        }
        Ok(())
    }

    /// Serves one message of any kind. Returns false if none came.
    #[inline]
    fn serve_next(&mut self) -> Result<bool> {
        let Self { shared, runs } = self;
        let serve = |message: &[u8], client, channel| serve(shared, runs, message, client, channel);
        match shared.socket.recv_with(serve) {
            Ok(()) => Ok(true),
            Err(error) if is_timeout(&error) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

#[inline]
fn serve(
    shared: &Arc<Shared>,
    runs: &mut MessageRuns,
    message: &[u8],
    client: RcpAddr,
    channel: Channel,
) {
    let ended = match channel {
        DATA => runs.serve(&shared.socket, client, message),
        BULK => MessageRuns::check_bulk(message),
        CONTROL => answer(shared, runs, message, client).map(|()| None),
        _ => Ok(None),
    };
    if let Some(outcome) = ended.transpose() {
        runs.end(client);
        shared.reply(client, outcome.map(Reply::Done));
    }
}

#[cold]
fn answer(
    shared: &Arc<Shared>,
    runs: &mut MessageRuns,
    request: &[u8],
    client: RcpAddr,
) -> Result<()> {
    let request = serde_json::from_slice(request);
    match request.context("unknown request: run the same version of rcp-bench at both ends")? {
        Request::Start(run) => start(shared, runs, client, run)?,
        Request::Flood(request) => spawn(shared, client, |shared| worker::flood(shared, request))?,
        Request::Usage(usage) => shared.reply(client, Ok(Reply::Usage(usage.now()?))),
        Request::Probe => {}
    }
    Ok(())
}

fn start(shared: &Arc<Shared>, runs: &mut MessageRuns, client: RcpAddr, run: Run) -> Result<()> {
    tracing::info!("{client} starts {run:?}");
    let least = if matches!(run.path, Path::Messages | Path::Async) { 0 } else { 1 };
    let sizes = least..=LONGEST_MESSAGE;
    ensure!(sizes.contains(&run.size), "the size must be in {sizes:?}");
    if matches!(run.path, Path::Messages) {
        runs.forget_vanished(&shared.socket);
        runs.start(client, &run)?;
        shared.announce(client, Endpoint::Port(shared.socket.local_addr()?.port()));
        return Ok(());
    }
    let serve = if matches!(run.path, Path::Async) { asynchronous::serve } else { worker::serve };
    spawn(shared, client, move |shared| serve(shared, client, &run).map(Reply::Done))
}

/// Does some work on a thread of its own, and sends the client the outcome.
fn spawn(
    shared: &Arc<Shared>,
    client: RcpAddr,
    work: impl FnOnce(&Shared) -> Result<Reply> + Send + 'static,
) -> Result<()> {
    let has_room = Arc::strong_count(shared) <= MAX_WORKERS;
    ensure!(has_room, "{MAX_WORKERS} runs are under way: try again later");
    let shared = Arc::clone(shared);
    thread::Builder::new().spawn(move || shared.reply(client, work(&shared)))?;
    Ok(())
}
