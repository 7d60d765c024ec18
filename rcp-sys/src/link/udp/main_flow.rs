//! Finding the flow that has nearly all of a link's sends, which then gets a connected socket.
//!
//! The kernel keeps such a socket's route and source address, and so spends about a microsecond
//! less on each send. But it is one more socket to poll, which only pays if the others are idle.

use std::net::IpAddr;

/// With so many sends saved, opening and closing a socket has paid many times over.
const LEAD_TO_WIN: u32 = 256;
const MAX_LEAD: u32 = 2 * LEAD_TO_WIN;
/// What a send to another flow takes off the lead.
const PENALTY: u32 = 16;

/// One of the link's sockets, by its key, and a peer's UDP address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Flow {
    pub socket: usize,
    pub peer: (IpAddr, u16),
}

/// A majority vote, as Boyer and Moore's, in which the others' sends weigh more.
#[derive(Debug, Default)]
pub(super) struct MainFlow {
    candidate: Option<Flow>,
    lead: u32,
    has_won: bool,
}

impl MainFlow {
    pub(super) fn get(&self) -> Option<Flow> {
        self.candidate.filter(|_| self.has_won)
    }

    #[inline]
    pub(super) fn on_send(&mut self, flow: Flow) {
        if self.candidate == Some(flow) {
            self.lead = MAX_LEAD.min(self.lead + 1);
            self.has_won |= self.lead >= LEAD_TO_WIN;
        } else if self.lead > PENALTY {
            self.lead -= PENALTY;
        } else {
            *self = Self { candidate: Some(flow), lead: 1, has_won: false };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_flow_wins_while_the_others_are_rare_and_loses_when_they_are_not() {
        let flow = |port| Flow { socket: 0, peer: (Ipv4Addr::LOCALHOST.into(), port) };
        let mut main = MainFlow::default();
        let winners = [4, 100, 17, 4].map(|period| {
            (1..=1000).for_each(|send| main.on_send(flow(u16::from(send % period == 0))));
            main.get()
        });
        assert_eq!(winners, [None, Some(flow(0)), Some(flow(0)), None]);
    }
}
