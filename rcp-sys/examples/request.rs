//! Requests and replies, with a deadline for each. A request is a time that the server takes.
//!
//! ```sh
//! node2$ cargo run --example request -- serve :7000
//! node1$ cargo run --example request -- ask node2:7000 100ms 10ms 500ms 20ms
//! ```
//!
//! RCP loses no request, so nothing is ever sent twice. A reply can still be late, so each has
//! the number of its request.

use std::io::ErrorKind;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, bail};
use humantime::parse_duration;
use rcp_sys::{Channel, Config, RcpSocket};
use serde::{Deserialize, Serialize};

const WORKERS: usize = 8;

#[derive(Deserialize, Serialize)]
struct Request {
    number: u64,
    work: Duration,
}

#[derive(Deserialize, Serialize)]
struct Reply {
    number: u64,
}

fn main() -> Result<()> {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, role, address] if role == "serve" => serve(&RcpSocket::bind(address)?),
        [_, role, server, patience, jobs @ ..] if role == "ask" => {
            ask(server, parse_duration(patience)?, jobs)
        }
        _ => bail!("usage: request serve :PORT | request ask HOST:PORT DEADLINE TIME..."),
    }
}

/// All workers share one socket, and each request goes to one of them.
fn serve(socket: &RcpSocket) -> Result<()> {
    thread::scope(|scope| {
        let workers = [(); WORKERS].map(|()| scope.spawn(|| work(socket)));
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })
}

fn work(socket: &RcpSocket) -> Result<()> {
    loop {
        let (request, client) = socket.recv_bytes()?;
        let Ok(Request { number, work }) = postcard::from_bytes(&request) else { continue };
        thread::sleep(work);
        let reply = postcard::to_stdvec(&Reply { number })?;
        // A client that has gone is no reason to stop.
        if let Err(error) = socket.send(reply, client, Channel::UNORDERED) {
            eprintln!("{error}");
        }
    }
}

fn ask(server: &str, patience: Duration, jobs: &[String]) -> Result<()> {
    let socket = RcpSocket::bind_for(&Config::new(), server)?;
    socket.set_linger(Some(patience))?;
    for (number, job) in (0..).zip(jobs) {
        let request = postcard::to_stdvec(&Request { number, work: parse_duration(job)? })?;
        socket.send(request, server, Channel::UNORDERED)?;
        let is_done = await_reply(&socket, number, Instant::now() + patience)?;
        println!("{job}: {}", if is_done { "done" } else { "too late" });
    }
    // This tells a server that is slow from one that never got the requests.
    Ok(socket.close()?)
}

/// Returns whether the reply has come in time. Replies to earlier requests are passed over.
fn await_reply(socket: &RcpSocket, number: u64, deadline: Instant) -> Result<bool> {
    let time_left = || Some(deadline - Instant::now()).filter(|left| !left.is_zero());
    while let Some(left) = time_left() {
        socket.set_read_timeout(Some(left))?;
        match socket.recv_bytes() {
            Ok((reply, _)) if postcard::from_bytes::<Reply>(&reply)?.number == number => {
                return Ok(true);
            }
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            _ => {}
        }
    }
    Ok(false)
}
