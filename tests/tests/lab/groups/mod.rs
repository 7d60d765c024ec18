//! Reliable multicast and broadcast.

mod cables;
mod delivery;
mod membership;
mod stragglers;

use std::{iter, thread};

use rcp_sys::{Group, GroupEvent, GroupReceiver, GroupSender, Slow};

use crate::bed::{Bed, Node, PATIENCE};
use crate::support::*;

const GROUP: &str = "prices";

impl Node {
    fn sender(&self, group: impl Into<Group> + Send, slow: Slow) -> GroupSender {
        let sender = self.host.run(|| GroupSender::bind_with(group, slow, &self.settings.config()));
        let sender = sender.unwrap();
        sender.set_write_timeout(Some(PATIENCE)).unwrap();
        sender.set_linger(Some(PATIENCE / 4)).unwrap();
        sender
    }

    fn member(&self, group: impl Into<Group> + Send) -> GroupReceiver {
        let member = self.host.run(|| GroupReceiver::join_with(group, &self.settings.config()));
        let member = member.unwrap();
        member.set_read_timeout(Some(PATIENCE)).unwrap();
        member
    }
}

impl Bed {
    /// A sender on the near host, which has admitted a member on each of the others.
    fn group(&self, slow: Slow) -> (GroupSender, Vec<GroupReceiver>) {
        let members: Vec<_> = self.nodes[1..].iter().map(|node| node.member(GROUP)).collect();
        let sender = self.near.sender(GROUP, slow);
        sender.wait_for_count(members.len(), PATIENCE).unwrap();
        (sender, members)
    }
}

/// Sends messages of these lengths, each made from its index.
fn send_all(sender: &GroupSender, lengths: &[usize]) {
    for (index, &len) in (sender.counters().messages_sent..).zip(lengths) {
        assert_eq!(sender.send(payload(index, len)).unwrap(), index);
    }
}

/// Checks that the next messages are those of [`send_all`], from the index `first` on.
#[track_caller]
fn assert_hears(member: &GroupReceiver, first: u64, lengths: &[usize]) {
    for (index, &len) in (first..).zip(lengths) {
        let (message, origin) = member.recv_bytes().unwrap();
        assert_eq!(origin.index, index);
        assert_same(&message, &payload(index, len));
    }
}

#[track_caller]
fn assert_hears_nothing(member: &GroupReceiver) {
    member.set_nonblocking(true).unwrap();
    assert_would_block(member.recv_bytes());
    member.set_nonblocking(false).unwrap();
}

/// Sends messages of these lengths, and checks that each member gets them once and in order.
fn fan_out(sender: &GroupSender, members: &[GroupReceiver], lengths: &[usize]) {
    let first = sender.counters().messages_sent;
    thread::scope(|scope| {
        for member in members {
            scope.spawn(move || assert_hears(member, first, lengths));
        }
        send_all(sender, lengths);
        sender.flush().unwrap();
    });
    members.iter().for_each(assert_hears_nothing);
}

/// Skips events until one is as wanted.
#[track_caller]
fn await_event(sender: &GroupSender, is_wanted: impl FnMut(&GroupEvent) -> bool) {
    iter::repeat_with(|| sender.wait_event(Some(PATIENCE)).unwrap()).find(is_wanted);
}
