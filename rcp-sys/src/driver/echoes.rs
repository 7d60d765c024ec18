//! Replying to the echoes that `rcp-ctl doctor` sends.

use rcp_core::echo::{Addressee, Request, Responder};
use rcp_core::{Addr, Batch, Frame, Host, Port};

use super::Slot;
use super::switchboard::Switchboard;

const MAX_WAITING_REPLIES: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Echoes {
    waiting: Vec<Owed>,
    /// If this grows while the asker hears nothing, frames pass one way only.
    pub answered: u64,
}

#[derive(Debug)]
struct Owed {
    request: Request,
    responder: Responder,
    from: Port,
    to: Addr,
}

impl Echoes {
    pub fn owes_replies(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// A reply that does not fit is dropped, and the request will come again.
    pub fn send_replies(&mut self, batches: &mut [Batch]) {
        while let Some(Owed { request, responder, from, to }) = self.waiting.pop() {
            let batch = &mut batches[to.host.link.index()];
            if let Some(reply) = request.reply(&responder, (from, to.port), batch.profile()) {
                self.answered += u64::from(batch.push(from, to, &reply));
            }
        }
    }
}

impl Switchboard {
    #[cold]
    pub(super) fn on_echo(&mut self, host: Host, frame: &Frame<'_>) {
        let Some(request) = Request::made_by(frame) else { return };
        if let Some(slot) = self.responder(&request)
            && self.echoes.waiting.len() < MAX_WAITING_REPLIES
        {
            let responder = slot.identity.responder();
            let to = Addr { host, port: frame.source() };
            self.echoes.waiting.push(Owed { request, responder, from: frame.destination(), to });
        }
    }

    /// One socket replies for the process: the one that is asked about, or else any.
    fn responder(&self, request: &Request) -> Option<&Slot> {
        let ids = self.by_port.get(&request.port).into_iter().chain(self.by_port.values());
        let mut slots = ids.map(|&id| &self.slots[id]);
        match request.addressee {
            Addressee::Host(_) => slots.next(),
            // Most are for other nodes, and those must not cost a walk over every port.
            Addressee::Name(name) if !self.names.has_name(name) => None,
            Addressee::Name(name) => slots.find(|slot| slot.identity.has_name(name)),
        }
    }
}
