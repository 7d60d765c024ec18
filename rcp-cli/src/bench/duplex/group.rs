//! An RCP group. An empty message ends the run.

use std::time::Duration;

use anyhow::Result;
use rcp_sys::{GroupReceiver, GroupSender};

use super::message::MessageSender;
use super::{Arrival, Duplex, Frames, RecvHalf, SendHalf, View};
use crate::bench::payload::Payload;
use crate::bench::protocol::is_timeout;

/// A member that no sender has found yet has no peer whose death would end its wait.
const SILENCE: Duration = Duration::from_secs(1);

/// A member's end of a run. Its echoes go by unicast.
pub(in crate::bench) fn duplex(member: GroupReceiver, echoes: MessageSender) -> Result<Duplex> {
    member.set_read_timeout(Some(SILENCE))?;
    Ok(Duplex::new(echoes, member))
}

impl SendHalf for GroupSender {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        GroupSender::send(self, message)?;
        Ok(())
    }

    fn send_payload(&mut self, payload: Payload<'_>) -> Result<()> {
        if !payload.is_worth_sharing() {
            return SendHalf::send(self, &payload);
        }
        GroupSender::send(self, payload.shared())?;
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        SendHalf::send(self, &[])?;
        Ok(self.flush()?)
    }

    fn frames(&self) -> Option<Frames> {
        Some(self.counters().into())
    }
}

impl RecvHalf for GroupReceiver {
    fn receive(&mut self, view: View<'_>) -> Result<Arrival> {
        let seen = self.recv_with(|message, _| match message {
            [] => Ok(Arrival::End),
            _ => view(message).map(|()| Arrival::Data),
        });
        match seen {
            Err(error) if is_timeout(&error) => Ok(Arrival::Nothing),
            seen => seen?,
        }
    }
}
