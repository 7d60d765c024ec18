//! Broadcast by reliable multicast, where that reaches every rank.

use std::io::{self, ErrorKind};
use std::time::Duration;

use foldhash::HashMap;
use rcp_sys::{GroupReceiver, GroupSender, Slow};

use super::collectives::{Collective, same_length};
use super::members::Members;
use super::network::IDLE_INTERVAL;
use crate::Result;

/// If a member has not been heard by then, multicast does not reach it.
const JOIN_TIMEOUT: Duration = Duration::from_millis(100);
/// Each root has a group, and so a port on every rank.
const MAX_ROOTS: usize = 8;
const MESSAGE_BYTES: usize = 256 << 10;

enum Role {
    Root(GroupSender),
    Member(GroupReceiver),
}

#[derive(Default)]
pub(super) struct Multicast {
    by_root: HashMap<usize, Role>,
    has_failed: bool,
}

impl Multicast {
    /// Returns false, at every rank alike, if the data must go another way.
    pub fn broadcast(&mut self, members: &Members, root: usize, data: &mut [u8]) -> Result<bool> {
        let may_add = !self.has_failed && members.hosts > 2 && self.by_root.len() < MAX_ROOTS;
        if may_add && !self.by_root.contains_key(&root) {
            let role = form_group(members, root)?;
            self.has_failed = role.is_none();
            self.by_root.extend(role.map(|role| (root, role)));
        }
        let Some(role) = self.by_root.get(&root) else { return Ok(false) };
        if members.rank != root {
            members
                .network
                .endpoint
                .lock()
                .watch(members.peer(root)?)
                .map_err(|it| members.explain(it))?;
        }
        for part in data.chunks_mut(MESSAGE_BYTES) {
            match role {
                Role::Root(group) => _ = persist(members, || group.send(&*part))?,
                Role::Member(group) => {
                    same_length(root, persist(members, || group.recv(part))?, part.len())?
                }
            }
        }
        Ok(true)
    }
}

fn form_group(members: &Members, root: usize) -> Result<Option<Role>> {
    let (name, config) =
        (format!("rcp-cluster/{:x}/{root}", members.context), &members.network.config);
    let timeout = Some(IDLE_INTERVAL * 10);
    let role = if members.rank == root {
        GroupSender::bind_with(name, Slow::Wait, config)
            .and_then(|group| group.set_write_timeout(timeout).map(|()| Role::Root(group)))
    } else {
        GroupReceiver::join_with(name, config)
            .and_then(|group| group.set_read_timeout(timeout).map(|()| Role::Member(group)))
    };
    let collective = Collective::of(members);
    collective.barrier()?;
    let has_all =
        |group: &GroupSender| group.wait_for_count(members.size() - 1, JOIN_TIMEOUT).is_ok();
    let mut verdict = [u8::from(matches!(&role, Ok(Role::Root(group)) if has_all(group)))];
    collective.broadcast_short(root, &mut verdict)?;
    Ok(role.ok().filter(|_| verdict == [1]))
}

/// Repeats a call that times out, until a rank has died.
fn persist<T>(members: &Members, mut call: impl FnMut() -> io::Result<T>) -> Result<T> {
    loop {
        match call() {
            Ok(value) => return Ok(value),
            Err(error) => {
                members.check(&members.network.endpoint.lock())?;
                let is_death =
                    matches!(rcp_sys::Error::of(&error), Some(rcp_sys::Error::Peer { .. }));
                // The endpoint is about to notice a death too, and knows the rank.
                if error.kind() != ErrorKind::WouldBlock && !is_death {
                    return Err(error.into());
                }
                members.network.idle();
            }
        }
    }
}
