//! Checking and counting what a server receives.

use std::io;

use anyhow::{Result, ensure};

use crate::bench::payload;
use crate::bench::protocol::{Order, Receipt, Run, Work};
use crate::bench::usage::Stopwatch;

pub(super) struct Verifier {
    pub(super) work: Work,
    pub(super) size: usize,
    order: Order,
    messages: u64,
    bytes: u64,
    stopwatch: Stopwatch,
}

impl Verifier {
    pub(super) fn new(run: &Run) -> io::Result<Self> {
        let Run { work, size, order, .. } = *run;
        Ok(Self { work, size, order, messages: 0, bytes: 0, stopwatch: Stopwatch::start()? })
    }

    pub(super) fn messages(&self) -> u64 {
        self.messages
    }

    /// Counts a message, and checks it unless it goes back for the client to check.
    #[inline]
    pub(super) fn add(&mut self, message: &[u8]) -> Result<()> {
        let intact = self.work == Work::Echo
            || match self.order {
                Order::Sequence => {
                    message.len() == self.size && payload::is_message(message, self.messages)
                }
                Order::Interleaved => message.len() == self.size && payload::is_whole(message),
                Order::Pieces => payload::is_whole(message),
            };
        ensure!(intact, "message {} is damaged or out of order", self.messages);
        self.messages += 1;
        self.bytes += message.len() as u64;
        Ok(())
    }

    pub(super) fn receipt(&self) -> Result<Receipt> {
        Ok(Receipt { messages: self.messages, bytes: self.bytes, cores: self.stopwatch.cores()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::payload::Payloads;
    use crate::bench::protocol::Path;

    fn accepts(order: Order, messages: &[&[u8]]) -> bool {
        let run = Run { path: Path::Messages, work: Work::Sink, size: 64, order };
        let mut verifier = Verifier::new(&run).unwrap();
        messages.iter().all(|message| verifier.add(message).is_ok())
    }

    #[test]
    fn each_order_accepts_only_what_it_promises() {
        let mut payloads = Payloads::new(64);
        let [first, second] = [(); 2].map(|()| payloads.next().to_vec());
        let mut damaged = first.clone();
        damaged[40] ^= 1;
        let orders = [Order::Sequence, Order::Interleaved, Order::Pieces];
        let verdicts = |messages: &[&[u8]]| orders.map(|order| accepts(order, messages));

        assert_eq!(verdicts(&[&first, &second]), [true, true, true]);
        assert_eq!(verdicts(&[&second, &first]), [false, true, true]);
        assert_eq!(verdicts(&[&first[..32]]), [false, false, true]);
        assert_eq!(verdicts(&[&damaged]), [false, false, false]);
    }
}
