//! The sender to a group.

use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rcp_core::group::{Change, Event, MemberStats, Sender};

use crate::addr::{Named, Written};
use crate::driver::{Call, Length, WaitError, WaitMode};
use crate::socket::{Close, Handle, Outgoing};
use crate::worker::{Interest, Protocol, Quorum};
use crate::{Channel, Config, Error, Group, Message, RcpAddr, Slow};

/// A member, as its sender sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Member {
    /// The name of its node. It comes from the member, so escape it before showing it.
    pub name: String,
    /// Its receiver's `local_addr`.
    pub addr: RcpAddr,
    /// The indexes of the messages that its library has, from its first on, as of its last report.
    pub messages: Range<u64>,
    /// How much of what was sent its application had yet to read, as of its last report.
    pub lag_bytes: u64,
    /// The recent share of multicast frames that it lost.
    pub loss: f64,
    /// Whether it gets a copy of its own, being on this host or beyond the reach of multicast.
    pub by_unicast: bool,
}

/// A change in a group. Each has the member's [`name`](Member::name) and [`addr`](Member::addr).
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "every variant has the same two fields")]
#[non_exhaustive]
pub enum GroupEvent {
    /// It gets every message from now on.
    Joined { name: String, addr: RcpAddr },
    /// It has closed its receiver.
    Left { name: String, addr: RcpAddr },
    /// It was too slow, or was evicted, and has been told.
    Dropped { name: String, addr: RcpAddr },
    /// It has stopped answering, or has restarted.
    Died { name: String, addr: RcpAddr },
    /// Multicast does not reach it well enough, so it gets a copy of its own.
    ServedByUnicast { name: String, addr: RcpAddr },
}

/// Sends each message once, and every member of the group gets it.
///
/// The rate adapts by itself. Members come and go at any time, and a message sent while there
/// are none is counted in [`Counters::messages_unheard`](crate::Counters::messages_unheard).
/// The descriptor is readable while [`next_event`](Self::next_event) has something.
///
/// ```no_run
/// use std::time::Duration;
///
/// use rcp_sys::{GroupSender, Slow};
///
/// let feed = GroupSender::bind("prices", Slow::Wait)?;
/// feed.wait_for_count(8, Duration::from_secs(30))?;
/// feed.send(b"tick")?;
/// feed.flush()?; // every member has it
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct GroupSender(pub(crate) Arc<Publisher>);

common_methods!(GroupSender);
sending_methods!(GroupSender);

impl GroupSender {
    /// Starts to send to a group, with the settings of the environment.
    pub fn bind(group: impl Into<Group>, slow: Slow) -> io::Result<Self> {
        Self::bind_with(group, slow, &Config::new())
    }

    /// Like [`bind`](Self::bind), with these settings.
    pub fn bind_with(group: impl Into<Group>, slow: Slow, config: &Config) -> io::Result<Self> {
        let binding = group.into().bind(
            config,
            |name| name.senders,
            |_, _| Vec::new(),
            |name, _, config| Protocol::Sender(Sender::new(name, slow, config)),
        )?;
        Ok(Self(Arc::new(Publisher { handle: Handle::new(binding, None) })))
    }

    /// Queues a slice, gathered parts or a `Bytes`, and returns how many messages came before it.
    pub fn send<'a>(&self, message: impl Into<Message<'a>>) -> io::Result<u64> {
        self.0.send(&self.0.handle.write_mode(), Channel::DEFAULT, &message.into())
    }

    /// Like [`send`](Self::send), but a member gets the message as soon as it is whole.
    pub fn send_unordered<'a>(&self, message: impl Into<Message<'a>>) -> io::Result<u64> {
        self.0.send(&self.0.handle.write_mode(), Channel::UNORDERED, &message.into())
    }

    /// Waits until every member has everything sent so far. [`Error::MembersBehind`] names those
    /// that died or were dropped without it, and when the write timeout passes those still behind.
    pub fn flush(&self) -> io::Result<()> {
        self.0.finish_flush(&self.0.handle.write_mode(), self.0.start_flush()?)
    }

    /// Waits until `count` members have the message for which a send returned `index`, and all
    /// their messages before it. A member that has left since still counts, and a dead one does not.
    ///
    /// It fails with [`Error::NoQuorum`] as soon as too few members are left, or when the write
    /// timeout passes.
    pub fn wait_confirmed(&self, index: u64, count: usize) -> io::Result<()> {
        self.0.ask_to_confirm(index)?;
        self.0.wait_confirmed(&self.0.handle.write_mode(), index, count)
    }

    /// Flushes, and ends the group. Dropping does the same.
    pub fn close(&self) -> io::Result<()> {
        self.0.close(&self.0.handle.close_mode())
    }

    /// Waits until the group has this many members.
    pub fn wait_for_count(&self, count: usize, timeout: Duration) -> io::Result<()> {
        self.0.wait_for_members(&WaitMode::block(Some(timeout.into())), Quorum::at_least(count))
    }

    /// Waits until the nodes with these names are members. [`Error::MembersAbsent`] names the rest.
    pub fn wait_for(&self, names: &[impl AsRef<str>], timeout: Duration) -> io::Result<()> {
        self.0.wait_for_members(&WaitMode::block(Some(timeout.into())), Quorum::named(names))
    }

    /// The members.
    pub fn members(&self) -> Vec<Member> {
        let show = |MemberStats { name, addr, messages, lag_bytes, loss, by_unicast }| Member {
            name,
            addr: self.0.handle.binding.settings().show(addr),
            messages,
            lag_bytes,
            loss,
            by_unicast,
        };
        self.0
            .handle
            .call()
            .map(|mut call| call.protocol().sender().members().map(show).collect())
            .unwrap_or_default()
    }

    /// The oldest change that has not been seen, without waiting. The last 4,096 are kept.
    pub fn next_event(&self) -> Option<GroupEvent> {
        self.0.next_event(&WaitMode::Try).ok()
    }

    /// Waits for the next change, failing with `WouldBlock` if `timeout` passes first.
    pub fn wait_event(&self, timeout: Option<Duration>) -> io::Result<GroupEvent> {
        self.0.next_event(&WaitMode::block(timeout.map(Into::into)))
    }

    /// Drops the member at this address, and tells it.
    pub fn evict(&self, member: RcpAddr) {
        if let Ok(member) = self.0.handle.binding.settings().route(member) {
            _ = self.0.change(|sender| sender.evict(member));
        }
    }

    /// Tells a host about this sender by unicast, now and from time to time, for networks that
    /// carry no multicast. It never waits for the host. Returns the host's address, with port 0,
    /// unless its name could be found only by asking the link, which needs no invitation.
    pub fn invite(&self, host: &str) -> io::Result<Option<RcpAddr>> {
        let (binding, written) = (&self.0.handle.binding, Written::HostAndPort(host, 0));
        let (settings, named) = (binding.settings(), written.parse()?.0);
        let found = settings.look_up(named, written, &binding.choices)?;
        // The network may carry no raw frames, though this host is allowed to send them.
        let in_dns = match named {
            Named::Name(name) if settings.has_raw() && settings.has_udp() => settings.ask_dns(name),
            _ => None,
        };
        for node in found.into_iter().chain(in_dns) {
            let host = settings.route(RcpAddr::on(node, 1))?.host;
            self.0.change(|sender| sender.invite(host))?;
        }
        Ok(found.or(in_dns).map(|node| RcpAddr::on(node, 0)))
    }

    /// Caps the group's rate, in bits per second on the wire, repairs included.
    pub fn set_max_rate(&self, bits_per_second: Option<u64>) -> io::Result<()> {
        let bad = Error::BadSetting {
            setting: "the rate cap",
            value: "0".into(),
            expected: "1 bit/s or more",
        };
        let cap = bits_per_second.map(|rate| NonZeroU64::new(rate).ok_or(bad)).transpose()?;
        self.0.change(|sender| sender.set_max_rate(cap))
    }
}

/// The sender itself, whose operations are told how to wait.
pub(crate) struct Publisher {
    pub handle: Handle,
}

impl Publisher {
    #[inline]
    pub fn send(
        &self,
        wait: &WaitMode<'_>,
        channel: Channel,
        message: &Message<'_>,
    ) -> io::Result<u64> {
        let (len, room, mut copy) = (message.len(), &Interest::Writable, None);
        let outgoing = Outgoing { len, length: Length::of(message), mode: None, room };
        self.handle.send(&mut self.handle.call_to_send(wait)?, wait, outgoing, |call, mode| {
            let message = call.copy_ahead(message, &mut copy, |it| it.sender().check_send(len))?;
            call.protocol().sender_mut().send(channel, message, mode)
        })
    }

    pub fn start_flush(&self) -> io::Result<u64> {
        let mut call = self.handle.call()?;
        let mark = call.protocol().sender_mut().start_flush();
        call.uncork();
        call.transmit();
        call.withdraw_flush_notices();
        Ok(mark)
    }

    pub fn finish_flush(&self, wait: &WaitMode<'_>, mark: u64) -> io::Result<()> {
        let mut call = self.handle.call()?;
        match call.wait(wait, &Interest::Flushed(mark)) {
            Ok(()) => self.outcome(&mut call),
            Err(WaitError::TimedOut) => name_casualties_and_laggards(&mut call),
            Err(error) => Err(error.into()),
        }
    }

    /// Has the members report at once, where they would otherwise wait for their slots.
    pub fn ask_to_confirm(&self, index: u64) -> io::Result<()> {
        let mut call = self.handle.call()?;
        let sender = call.protocol().sender_mut();
        if index >= sender.counters().messages_sent {
            let (setting, expected) = ("a message's index", "one that a send has returned");
            return Err(Error::BadSetting { setting, value: index.to_string(), expected }.into());
        }
        sender.start_flush();
        call.uncork();
        call.transmit();
        Ok(())
    }

    pub fn wait_confirmed(&self, wait: &WaitMode<'_>, index: u64, count: usize) -> io::Result<()> {
        let (mut call, decided) = (self.handle.call()?, Interest::Confirmed(index, count));
        match call.wait(wait, &decided) {
            Ok(()) | Err(WaitError::TimedOut) => call.withdraw_notice(|| decided),
            Err(error) => return Err(error.into()),
        }
        let sender = call.protocol().sender();
        let confirmed = sender.confirmations(index);
        if confirmed >= count {
            return Ok(());
        }
        let behind = sender.lacking(index).map(String::from).collect();
        Err(Error::NoQuorum { wanted: count, confirmed, behind }.into())
    }

    pub fn wait_for_members(&self, wait: &WaitMode<'_>, quorum: Quorum) -> io::Result<()> {
        let mut call = self.handle.call()?;
        match call.wait(wait, &Interest::Joined(quorum.clone())) {
            Err(WaitError::TimedOut) => {}
            waited => return Ok(waited?),
        }
        let sender = call.protocol().sender();
        let names: Vec<_> = quorum.absent(sender).cloned().collect();
        Err(Error::MembersAbsent { missing: names.len().max(quorum.shortfall(sender)), names }
            .into())
    }

    pub fn next_event(&self, wait: &WaitMode<'_>) -> io::Result<GroupEvent> {
        let event = self.handle.receive(wait, |call| {
            Ok(call.protocol().sender_mut().poll_event().ok_or(Error::Closed)?)
        });
        let Event { name, addr, change } = event?;
        let addr = self.handle.binding.settings().show(addr);
        Ok(match change {
            Change::Joined => GroupEvent::Joined { name, addr },
            Change::Left => GroupEvent::Left { name, addr },
            Change::Dropped => GroupEvent::Dropped { name, addr },
            Change::Died => GroupEvent::Died { name, addr },
            Change::ServedByUnicast => GroupEvent::ServedByUnicast { name, addr },
        })
    }

    fn change(&self, change: impl FnOnce(&mut Sender)) -> io::Result<()> {
        let mut call = self.handle.call()?;
        change(call.protocol().sender_mut());
        call.transmit();
        Ok(())
    }
}

impl Close for Publisher {
    fn handle(&self) -> &Handle {
        &self.handle
    }

    fn begin(&self, call: &mut Call<'_>) {
        call.protocol().sender_mut().close_when_flushed();
    }

    fn outcome(&self, call: &mut Call<'_>) -> io::Result<()> {
        name_members(call.protocol().sender_mut().take_casualties())
    }

    fn abort(&self, call: &mut Call<'_>) -> io::Result<()> {
        let behind = name_casualties_and_laggards(call);
        call.protocol().sender_mut().close();
        // Those that have everything are told so, once.
        call.transmit();
        call.protocol().sender_mut().abandon();
        self.handle.binding.unbind(call);
        behind
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if self.handle.call().is_ok_and(|call| !call.is_ready(&Interest::Closed)) {
            self.close_and_log();
        }
    }
}

fn name_casualties_and_laggards(call: &mut Call<'_>) -> io::Result<()> {
    let sender = call.protocol().sender_mut();
    let mut names = sender.take_casualties();
    names.extend(sender.laggards().map(String::from));
    name_members(names)
}

/// Fails if there are any, since these members lack messages.
fn name_members(names: Vec<String>) -> io::Result<()> {
    if names.is_empty() { Ok(()) } else { Err(Error::MembersBehind { names }.into()) }
}
