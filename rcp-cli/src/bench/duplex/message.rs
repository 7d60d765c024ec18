//! Sending RCP messages to one peer.

use anyhow::Result;
use rcp_sys::{RcpAddr, RcpSocket};

use super::{Frames, SendHalf};
use crate::bench::payload::Payload;
use crate::bench::protocol::{DATA, end_marker};

pub(in crate::bench) struct MessageSender {
    pub(in crate::bench) socket: RcpSocket,
    pub(in crate::bench) peer: RcpAddr,
    /// Of the run's messages.
    pub(in crate::bench) size: usize,
}

impl SendHalf for MessageSender {
    #[inline]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.socket.send_to(message, self.peer)?;
        Ok(())
    }

    fn send_payload(&mut self, payload: Payload<'_>) -> Result<()> {
        if !payload.is_worth_sharing() {
            return self.send(&payload);
        }
        self.socket.send(payload.shared(), self.peer, DATA)?;
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.send(end_marker(self.size))
    }

    fn frames(&self) -> Option<Frames> {
        Some(self.socket.counters().into())
    }
}
