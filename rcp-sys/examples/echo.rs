//! An echo server and its client: a program for TCP, with two types renamed.
//!
//! ```sh
//! node2$ cargo run --example echo -- serve :7000
//! node1$ date | cargo run --example echo -- call node2:7000
//! ```
//!
//! `echo bounce :7000` does the same for messages: a program for UDP, with one type renamed.

use std::net::Shutdown;
use std::{env, io, thread};

use anyhow::{Result, bail};
use rcp_sys::{RcpListener, RcpSocket, RcpStream};

fn main() -> Result<()> {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, role, address] if role == "serve" => serve(address),
        [_, role, address] if role == "call" => call(address),
        [_, role, address] if role == "bounce" => bounce(address),
        _ => bail!("usage: echo serve :PORT | echo call HOST:PORT | echo bounce :PORT"),
    }
}

fn serve(address: &str) -> Result<()> {
    let listener = RcpListener::bind(address)?;
    loop {
        let (stream, client) = listener.accept()?;
        thread::spawn(move || match io::copy(&mut &stream, &mut &stream) {
            Ok(bytes) => println!("echoed {bytes} bytes to {client}"),
            Err(error) => eprintln!("{error}"),
        });
    }
}

/// Sends standard input, and prints what comes back.
fn call(address: &str) -> Result<()> {
    let mut stream = RcpStream::connect(address)?;
    let mut writer = stream.try_clone()?;
    let sending = thread::spawn(move || {
        let copied = io::copy(&mut io::stdin(), &mut writer);
        writer.shutdown(Shutdown::Write).and(copied)
    });
    io::copy(&mut stream, &mut io::stdout())?;
    sending.join().expect("copying does not panic")?;
    Ok(stream.close()?)
}

/// Sends each message back.
fn bounce(address: &str) -> Result<()> {
    let socket = RcpSocket::bind(address)?;
    loop {
        let (message, client) = socket.recv_bytes()?;
        if let Err(error) = socket.send_to(&message, client) {
            eprintln!("{error}");
        }
    }
}
