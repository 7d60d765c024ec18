//! The measurements on a stream of bytes. They are `rcp-bench`'s, and have its names for figures.

use std::io::{BufRead, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::payload::{Payloads, WORD, is_message};

/// The unrecorded warm-up, as a share of the measured time.
pub const WARM_UP_SHARE: f64 = 0.05;
/// A receiver checks this much at a time, while it is still in the cache.
const PIECE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Work {
    /// Messages back to back, timed until the receiver has confirmed the last
    Flood,
    /// Round trips
    Echo,
}

/// A connection whose writing can end before its reading does.
pub trait Connection: BufRead + Write {
    fn finish(&mut self) -> Result<()>;
}

impl Work {
    pub fn serve(self, mut connection: impl Connection, size: usize) -> Result<()> {
        let mut checker = Checker::new(size);
        let mut message = vec![0; size];
        while !connection.fill_buf()?.is_empty() {
            if self == Self::Flood {
                connection.read_exact(checker.room())?;
                checker.check()?;
            } else {
                connection.read_exact(&mut message)?;
                connection.write_all(&message)?;
                connection.flush()?;
            }
        }
        connection.write_all(&checker.receipt())?;
        connection.finish()
    }

    pub fn measure(
        self,
        mut connection: impl Connection,
        size: usize,
        time: Duration,
    ) -> Result<Value> {
        let mut payloads = Payloads::new(size);
        if self == Self::Echo {
            round_trips(&mut connection, &mut payloads, time.mul_f64(WARM_UP_SHARE))?;
            let samples = round_trips(&mut connection, &mut payloads, time)?;
            return confirm(connection).map(|_| latency(samples));
        }
        let (started, mut sent) = (Instant::now(), 0);
        while started.elapsed() < time {
            connection.write_all(&payloads.next())?;
            sent += 1;
        }
        throughput(sent, confirm(connection)?, size, started)
    }
}

fn round_trips(
    connection: &mut impl Connection,
    payloads: &mut Payloads,
    time: Duration,
) -> Result<Vec<Duration>> {
    let (mut echo, mut samples) = (vec![0; payloads.size()], Vec::new());
    let deadline = Instant::now() + time;
    loop {
        let (sent, payload) = (Instant::now(), payloads.next());
        connection.write_all(&payload)?;
        connection.flush()?;
        connection.read_exact(&mut echo)?;
        ensure!(echo == *payload, "a message came back damaged");
        samples.push(sent.elapsed());
        if sent >= deadline {
            return Ok(samples);
        }
    }
}

fn confirm(mut connection: impl Connection) -> Result<Receipt> {
    connection.finish()?;
    let mut receipt = Receipt::default();
    connection.read_exact(&mut receipt)?;
    Ok(receipt)
}

/// How many messages have arrived whole.
pub type Receipt = [u8; size_of::<u64>()];

/// Checks a flood, piece by piece.
pub struct Checker {
    size: usize,
    piece: Vec<u8>,
    messages: u64,
    offset: usize,
}

impl Checker {
    pub fn new(size: usize) -> Self {
        Self { size, piece: vec![0; PIECE_BYTES], messages: 0, offset: 0 }
    }

    /// What must be filled before the next [`Checker::check`].
    pub fn room(&mut self) -> &mut [u8] {
        &mut self.piece[..PIECE_BYTES.min(self.size - self.offset)]
    }

    pub fn check(&mut self) -> Result<()> {
        let first_word = self.messages + (self.offset / WORD) as u64;
        ensure!(is_message(self.room(), first_word), "message {} is damaged", self.messages);
        self.offset += self.room().len();
        if self.offset == self.size {
            (self.messages, self.offset) = (self.messages + 1, 0);
        }
        Ok(())
    }

    pub fn receipt(&self) -> Receipt {
        self.messages.to_le_bytes()
    }
}

pub fn throughput(sent: u64, receipt: Receipt, size: usize, started: Instant) -> Result<Value> {
    let arrived = u64::from_le_bytes(receipt);
    ensure!(arrived == sent, "{sent} messages were sent, but {arrived} arrived");
    let rate = sent as f64 / started.elapsed().as_secs_f64();
    Ok(json!({ "messages_per_second": rate, "gbps": rate * size as f64 * 8e-9 }))
}

fn latency(mut samples: Vec<Duration>) -> Value {
    samples.sort_unstable();
    let micros = |index: usize| samples[index].as_secs_f64() * 1e6;
    json!({ "rtt_us": { "p50": micros(samples.len() / 2), "max": micros(samples.len() - 1) } })
}
