//! RCP messages through the socket for Tokio, on a runtime of one thread at each end.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::Result;
use rcp_sys::tokio::RcpSocket;
use rcp_sys::{Config, RcpAddr};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Interval, MissedTickBehavior};

use super::{Arrival, Frames, Inlet, Outlet, Pipe, View};
use crate::bench::client::control::{Control, PATIENCE};
use crate::bench::payload::{Payload, Payloads};
use crate::bench::protocol::{DATA, end_marker};

/// How often an end that waits looks whether anything has come. A timeout for each receive would
/// be part of what is measured.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// A socket, and the runtime that its calls are made on.
pub(in crate::bench) struct End {
    pub(in crate::bench) socket: RcpSocket,
    pub(in crate::bench) runtime: Runtime,
}

impl End {
    pub(in crate::bench) fn towards(config: &Config, peer: RcpAddr) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_time().build()?;
        Ok(Self { socket: runtime.block_on(RcpSocket::bind_for(config, peer))?, runtime })
    }

    pub(in crate::bench) fn watch(&self) -> Watch {
        let _inside = self.runtime.enter();
        let mut ticks = tokio::time::interval(WATCH_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        Watch { ticks, messages: 0 }
    }

    /// This as the client's end of a run, which `control` has arranged with the port `peer`.
    pub(in crate::bench) fn pipe(self, control: Control, peer: RcpAddr, size: usize) -> Pipe {
        let (watch, end) = (self.watch(), Arc::new(self));
        Pipe::new(Sender { end: Arc::clone(&end), peer, size }, Receiver { watch, end, control })
    }
}

pub(in crate::bench) struct Watch {
    ticks: Interval,
    messages: u64,
}

impl Watch {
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

impl Sender {
    #[inline]
    async fn queue(&self, payload: Payload<'_>) -> Result<()> {
        if payload.is_worth_sharing() {
            self.end.socket.send(payload.shared(), self.peer, DATA).await?;
        } else {
            self.end.socket.send_to(&payload, self.peer).await?;
        }
        Ok(())
    }
}

impl Outlet for Sender {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.end.runtime.block_on(self.end.socket.send_to(message, self.peer))?;
        Ok(())
    }

    fn send_payload(&mut self, payload: Payload<'_>) -> Result<()> {
        self.end.runtime.block_on(self.queue(payload))
    }

    /// A program does not enter its runtime anew for each message.
    fn send_several(&mut self, payloads: &mut Payloads, count: usize) -> Result<()> {
        self.end.runtime.block_on(async {
            for _ in 0..count {
                self.queue(payloads.next()).await?;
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

struct Receiver {
    watch: Watch,
    end: Arc<End>,
    control: Control,
}

impl Inlet for Receiver {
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
                    () = self.watch.silence(socket) => {
                        self.control.probe(*silent_since.get_or_insert_with(Instant::now), PATIENCE)?;
                    }
                }
            }
        })
    }
}
