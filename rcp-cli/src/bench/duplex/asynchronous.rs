//! RCP messages through the socket for Tokio, on a runtime of one thread at each end.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::Result;
use rcp_sys::tokio::RcpSocket;
use rcp_sys::{Config, RcpAddr};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Interval, MissedTickBehavior};

use super::{Arrival, Duplex, Frames, RecvHalf, SendHalf, View};
use crate::bench::payload::{Payload, Payloads};
use crate::bench::protocol::{DATA, end_marker};

/// How often an end that waits looks whether anything has come. A timeout for each receive would
/// be part of what is measured.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// A socket, and the runtime that its calls are made on.
pub(in crate::bench) struct End {
    pub(in crate::bench) socket: RcpSocket,
    pub(in crate::bench) runtime: Runtime,
}

impl End {
    pub(in crate::bench) fn towards(config: &Config, peer: RcpAddr) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { socket: runtime.block_on(RcpSocket::bind_for(config, peer))?, runtime })
    }

    pub(in crate::bench) fn idle_timer(&self) -> IdleTimer {
        let _inside = self.runtime.enter();
        let mut ticks = tokio::time::interval(IDLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        IdleTimer { ticks, messages: 0 }
    }

    /// This as the client's end of a run, with the server at `peer`. While no echo comes,
    /// `check_server` is called now and then with the time since which none has.
    pub(in crate::bench) fn duplex(
        self,
        peer: RcpAddr,
        size: usize,
        check_server: impl Fn(Instant) -> Result<()> + Send + 'static,
    ) -> Duplex {
        let (idle_timer, end) = (self.idle_timer(), Arc::new(self));
        Duplex::new(
            Sender { end: Arc::clone(&end), peer, size },
            Receiver { idle_timer, end, check_server },
        )
    }
}

pub(in crate::bench) struct IdleTimer {
    ticks: Interval,
    messages: u64,
}

impl IdleTimer {
    /// Waits for an interval in which the socket has received nothing.
    pub(in crate::bench) async fn silence(&mut self, socket: &RcpSocket) {
        loop {
            self.ticks.tick().await;
            let messages = socket.counters().messages_received;
            if mem::replace(&mut self.messages, messages) == messages {
                return;
            }
        }
    }
}

struct Sender {
    end: Arc<End>,
    peer: RcpAddr,
    /// Of the run's messages.
    size: usize,
}

impl SendHalf for Sender {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.end.runtime.block_on(self.end.socket.send_to(message, self.peer))?;
        Ok(())
    }

    fn send_payload(&mut self, payload: Payload<'_>) -> Result<()> {
        if !payload.is_worth_sharing() {
            return self.send(&payload);
        }
        self.end.runtime.block_on(self.end.socket.send(payload.shared(), self.peer, DATA))?;
        Ok(())
    }

    /// A program does not enter its runtime anew for each message.
    fn send_several(&mut self, payloads: &mut Payloads, count: usize) -> Result<()> {
        self.end.runtime.block_on(async {
            for _ in 0..count {
                let payload = payloads.next();
                if payload.is_worth_sharing() {
                    self.end.socket.send(payload.shared(), self.peer, DATA).await?;
                } else {
                    self.end.socket.send_to(&payload, self.peer).await?;
                }
            }
            Ok(())
        })
    }

    fn finish(&mut self) -> Result<()> {
        self.send(end_marker(self.size))?;
        Ok(self.end.runtime.block_on(self.end.socket.flush())?)
    }

    fn frames(&self) -> Option<Frames> {
        Some(self.end.socket.counters().into())
    }
}

struct Receiver<F> {
    idle_timer: IdleTimer,
    end: Arc<End>,
    check_server: F,
}

impl<F: Fn(Instant) -> Result<()> + Send> RecvHalf for Receiver<F> {
    fn receive(&mut self, view: View<'_>) -> Result<Arrival> {
        let End { socket, runtime } = &*self.end;
        let mut silent_since = None;
        runtime.block_on(async {
            loop {
                tokio::select! {
                    biased;
                    viewed = socket.recv_with(|message, _, _| view(message)) => {
                        return viewed?.map(|()| Arrival::Data);
                    }
                    () = self.idle_timer.silence(socket) => {
                        (self.check_server)(*silent_since.get_or_insert_with(Instant::now))?;
                    }
                }
            }
        })
    }
}
