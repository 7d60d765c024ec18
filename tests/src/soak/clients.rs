//! A host as a server with many clients, and as a client of the others: long-lived streams that are
//! mostly idle, and requests from a fixed port, which each restart takes over.

use std::io::{self, ErrorKind, Read, Write};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rcp_sys::{RcpListener, RcpSocket, RcpStream};

use super::event::{Event, now};
use super::worker::{Worker, address};

const ECHO_PORT: u16 = 7002;
const SERVER_PORT: u16 = 7003;
const CLIENT_PORT: u16 = 7004;
const PAUSE: Duration = Duration::from_millis(50);
/// How many of its streams a client uses between two pauses.
const STREAMS_PER_ROUND: usize = 4;
/// Long enough for some to be under way when their client is killed.
const REPLY_BYTES: usize = 20_000;
const REQUESTS_PER_ROUND: usize = 3;

/// Starts the servers and the clients.
pub fn start<'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    worker: &'scope Worker,
    mut rng: Rng,
) {
    let listener = RcpListener::bind_with(("", ECHO_PORT), worker.config()).unwrap();
    let [server, client] = [SERVER_PORT, CLIENT_PORT]
        .map(|port| RcpSocket::bind_with(("", port), worker.config()).unwrap());
    scope.spawn(move || echo_streams(&listener));
    scope.spawn(move || reply(&server));
    for to in worker.other_hosts() {
        let rng = rng.fork();
        scope.spawn(move || keep_streams(worker, to, rng));
    }
    scope.spawn(move || request(worker, &client, rng));
}

/// One thread serves all the streams, and drops those that end or break.
fn echo_streams(listener: &RcpListener) {
    listener.set_nonblocking(true).unwrap();
    let (mut streams, mut buffer) = (Vec::new(), [0; 64]);
    loop {
        while let Ok((stream, _)) = listener.accept() {
            stream.set_nonblocking(true).unwrap();
            streams.push(stream);
        }
        streams.retain_mut(|stream| match stream.read(&mut buffer) {
            Ok(len) => len > 0 && stream.write_all(&buffer[..len]).is_ok(),
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        thread::sleep(PAUSE);
    }
}

/// Keeps its share of streams open to one host, uses a few at a time, and replaces some.
fn keep_streams(worker: &Worker, to: usize, mut rng: Rng) {
    let mut streams = Vec::new();
    loop {
        let since = now();
        let mut round = || {
            while streams.len() < worker.streams_per_peer() {
                streams.push(RcpStream::connect_with(address(to, ECHO_PORT), worker.config())?);
            }
            // A restart amid the connects breaks only the earlier ones, which may not be used soon.
            streams.iter().try_for_each(|stream| stream.take_error()?.map_or(Ok(()), Err))?;
            rng.shuffle(&mut streams);
            let used = streams.len().min(STREAMS_PER_ROUND);
            echo(worker, &streams[..used], &mut rng)?;
            streams.swap_remove(0).close()
        };
        match round() {
            Ok(()) => worker.report(Event::StreamsUsed { to, open: streams.len() + 1 }),
            Err(error) => {
                worker.report(Event::StreamsFailed { to, since, error: error.to_string() });
                streams.drain(..).for_each(|stream| _ = stream.abort());
            }
        }
        thread::sleep(4 * PAUSE);
    }
}

fn echo(worker: &Worker, streams: &[RcpStream], rng: &mut Rng) -> io::Result<()> {
    let words = Vec::from_iter(streams.iter().map(|stream| (stream, rng.u64(..).to_le_bytes())));
    words.iter().try_for_each(|(stream, word)| { *stream }.write_all(word))?;
    for (mut stream, word) in words {
        let mut echoed = [0; 8];
        stream.read_exact(&mut echoed)?;
        if echoed != word {
            worker.report(Event::Altered { bytes: echoed.len() });
        }
    }
    Ok(())
}

/// The plain loop, which takes no care for its clients.
fn reply(server: &RcpSocket) {
    loop {
        let (request, client) = server.recv_bytes().expect("no client can make a receive fail");
        _ = server.send_to(&request.repeat(REPLY_BYTES / request.len()), client);
    }
}

fn request(worker: &Worker, client: &RcpSocket, mut rng: Rng) {
    let own = worker.incarnation().number.to_le_bytes();
    client.set_read_timeout(Some(2 * PAUSE)).unwrap();
    loop {
        let to = address(worker.other_host(&mut rng), SERVER_PORT);
        (0..REQUESTS_PER_ROUND).for_each(|_| _ = client.send_to(&own, to));
        while let Ok((reply, _)) = client.recv_bytes() {
            worker.report(Event::Replied { is_own: reply == own.repeat(REPLY_BYTES / own.len()) });
        }
    }
}
