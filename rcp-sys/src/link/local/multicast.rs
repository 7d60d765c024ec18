//! Multicast among the processes of one host, for the rare frames by which they find each other.
//!
//! A set has numbered slots, each an abstract datagram socket. A listener takes the first that is
//! free, and a sender tries them all.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, SockType, bind, recv, sendto};
use rcp_core::Multicast;
use slab::Slab;

use super::address::{Scope, unix_socket};
use super::events::{Events, Source};
use crate::link::LinkError;
use crate::os::shared_ring::MAX_FRAME;

const MEMBER_SLOTS: u16 = 128;
const MAX_WAITING_FRAMES: usize = 64;

/// Takes the first free slot of a set.
pub(super) fn open_member(scope: Scope, set: Multicast) -> io::Result<OwnedFd> {
    let socket = unix_socket(SockType::Datagram)?;
    (0..MEMBER_SLOTS)
        .map(|slot| bind(socket.as_raw_fd(), &scope.member_name(set, slot)?))
        .find(|result| *result != Err(Errno::EADDRINUSE))
        .ok_or(LinkError::TooManyLocalMembers { limit: MEMBER_SLOTS })??;
    Ok(socket)
}

#[derive(Debug)]
pub(super) struct MulticastSockets {
    scope: Scope,
    members: Slab<(Multicast, OwnedFd)>,
    waiting: VecDeque<Vec<u8>>,
}

impl MulticastSockets {
    pub(super) fn new(scope: Scope) -> Self {
        Self { scope, members: Slab::new(), waiting: VecDeque::new() }
    }

    /// `socket` comes from [`open_member`].
    pub(super) fn join(
        &mut self,
        set: Multicast,
        socket: OwnedFd,
        events: &Events,
    ) -> io::Result<()> {
        events.add(&socket, Source::Multicast(self.members.vacant_key()))?;
        self.members.insert((set, socket));
        Ok(())
    }

    pub(super) fn leave(&mut self, set: Multicast, events: &Events) -> Option<OwnedFd> {
        let (key, _) = self.members.iter().find(|(_, slot)| slot.0 == set)?;
        Some(self.members.remove(key).1).inspect(|socket| events.remove(socket))
    }

    #[cold]
    pub(super) fn send(&self, set: Multicast, frame: [&[u8]; 3]) -> nix::Result<()> {
        if set == Multicast::EVERYONE {
            return Ok(());
        }
        // Unread datagrams count against their socket. With a new one for each frame, a
        // listener that has stopped cannot silence us.
        let socket = unix_socket(SockType::Datagram)?;
        let frame = frame.concat();
        for slot in 0..MEMBER_SLOTS {
            let name = self.scope.member_name(set, slot)?;
            let _ = sendto(socket.as_raw_fd(), &frame, &name, MsgFlags::MSG_NOSIGNAL);
        }
        Ok(())
    }

    /// Takes frames from a socket that is readable, as far as there is room for them.
    pub(super) fn on_readable(&mut self, key: usize) {
        let Some((_, socket)) = self.members.get(key) else { return };
        let mut frame = [0; MAX_FRAME];
        while self.waiting.len() < MAX_WAITING_FRAMES
            && let Ok(len) = recv(socket.as_raw_fd(), &mut frame, MsgFlags::empty())
        {
            self.waiting.push_back(frame[..len].to_vec());
        }
    }

    pub(super) fn has_frame(&self) -> bool {
        !self.waiting.is_empty()
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Vec<u8>> {
        self.waiting.pop_front()
    }
}
