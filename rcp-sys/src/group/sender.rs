//! The sender to a group.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use rcp_core::SendError;
use rcp_core::group::{Change, Event, MemberStats, Sender};

use crate::addr::Written;
use crate::driver::{Call, Condition, Engine, Patience, Slot, Subject};
use crate::socket::{Handle, warn_of_unseen};
use crate::{Channel, Config, Error, Group, Message, RcpAddr, Slow, answers_to};

/// A member, as its sender sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Member {
    /// The name of its node. It comes from the member, so escape it before showing it.
    pub name: String,
    /// Its receiver's `local_addr`.
    pub addr: RcpAddr,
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
    /// It has stopped answering.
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
pub struct GroupSender(pub(crate) Arc<Broadcaster>);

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
            |name, _, foundation| Engine::Sender(Sender::new(name, slow, foundation)),
        )?;
        Ok(Self(Arc::new(Broadcaster { handle: Handle::new(binding, None, has_event) })))
    }

    /// Queues a slice, gathered parts or a `Bytes`, and returns how many messages came before it.
    pub fn send<'a>(&self, message: impl Into<Message<'a>>) -> io::Result<u64> {
        self.0.send(self.0.handle.write_patience(), Channel::DEFAULT, message.into())
    }

    /// Like [`send`](Self::send), but a member gets the message as soon as it is whole.
    pub fn send_unordered<'a>(&self, message: impl Into<Message<'a>>) -> io::Result<u64> {
        self.0.send(self.0.handle.write_patience(), Channel::UNORDERED, message.into())
    }

    /// Waits until every member has everything sent so far. [`Error::MembersBehind`] names those
    /// that died or were dropped without it, and when the write timeout passes those still behind.
    pub fn flush(&self) -> io::Result<()> {
        self.0.finish_flush(self.0.handle.write_patience(), self.0.start_flush()?)
    }

    /// Flushes, and ends the group. Dropping does the same.
    pub fn close(&self) -> io::Result<()> {
        self.0.close(self.0.handle.linger_patience())
    }

    /// Waits until the group has this many members.
    pub fn wait_for_count(&self, count: usize, timeout: Duration) -> io::Result<()> {
        self.0.wait_for_members(Patience::Block(Some(timeout.into())), Wanted::at_least(count))
    }

    /// Waits until the nodes with these names are members. [`Error::MembersAbsent`] names the rest.
    pub fn wait_for(&self, names: &[impl AsRef<str>], timeout: Duration) -> io::Result<()> {
        self.0.wait_for_members(Patience::Block(Some(timeout.into())), Wanted::named(names))
    }

    /// The members.
    pub fn members(&self) -> Vec<Member> {
        let show = |MemberStats { name, addr, lag_bytes, loss, by_unicast }| Member {
            name,
            addr: self.0.handle.binding.site().show(addr),
            lag_bytes,
            loss,
            by_unicast,
        };
        self.0
            .handle
            .call()
            .map(|mut call| call.slot().engine.sender().members().map(show).collect())
            .unwrap_or_default()
    }

    /// The oldest change that has not been seen, without waiting. The last 4,096 are kept.
    pub fn next_event(&self) -> Option<GroupEvent> {
        self.0.next_event(Patience::Try(None)).ok()
    }

    /// Waits for the next change, failing with `WouldBlock` if `timeout` passes first.
    pub fn wait_event(&self, timeout: Option<Duration>) -> io::Result<GroupEvent> {
        self.0.next_event(Patience::Block(timeout.map(Into::into)))
    }

    /// Drops the member at this address, and tells it.
    pub fn evict(&self, member: RcpAddr) {
        if let Ok(member) = self.0.handle.binding.site().route(member) {
            _ = self.0.change(|sender| sender.evict(member));
        }
    }

    /// Tells a host about this sender by unicast, now and from time to time, for networks that
    /// carry no multicast. It never waits for the host. Returns the host's address, with port 0,
    /// unless its name could be found only by asking the link, which needs no invitation.
    pub fn invite(&self, host: &str) -> io::Result<Option<RcpAddr>> {
        let (binding, written) = (&self.0.handle.binding, Written::HostAndPort(host, 0));
        let found = binding.site().look_up(written.parse()?.0, written, &binding.choices)?;
        let Some(node) = found else { return Ok(None) };
        let host = binding.site().route(RcpAddr { node, port: 1 })?.host;
        self.0.change(|sender| sender.invite(host))?;
        Ok(Some(RcpAddr { node, port: 0 }))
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

fn has_event(slot: &Slot, _: Subject) -> bool {
    slot.engine.sender().has_event() || slot.engine.sender().is_closed()
}

/// The members that somebody waits for.
#[derive(Clone)]
pub(crate) struct Wanted {
    count: usize,
    names: Arc<[String]>,
}

impl Wanted {
    pub fn at_least(count: usize) -> Self {
        Self { count, names: Arc::new([]) }
    }

    pub fn named(names: &[impl AsRef<str>]) -> Self {
        Self { count: 0, names: names.iter().map(|name| name.as_ref().into()).collect() }
    }

    fn absent<'a>(&'a self, sender: &'a Sender) -> impl Iterator<Item = &'a String> {
        self.names
            .iter()
            .filter(move |wanted| !sender.names().any(|member| answers_to(member, wanted)))
    }

    fn has_come(self) -> impl Condition {
        move |slot: &Slot| {
            slot.engine.sender().names().len() >= self.count
                && self.absent(slot.engine.sender()).next().is_none()
        }
    }
}

/// The sender itself, whose operations are told how patient to be.
pub(crate) struct Broadcaster {
    pub handle: Handle,
}

impl Broadcaster {
    #[inline]
    pub fn send(
        &self,
        patience: Patience<'_>,
        channel: Channel,
        mut message: Message<'_>,
    ) -> io::Result<u64> {
        let (len, is_short) = (message.len(), message.is_bundled());
        let mut call = self.handle.call()?;
        call.check_links()?;
        loop {
            match call.slot().engine.sender().check_send(len) {
                Ok(()) if message.is_worth_copying_ahead() => message = call.copy_ahead(message),
                Err(SendError::Full) => {
                    call.wait(patience, None, |slot| slot.engine.sender().has_room())?
                }
                _ => break,
            }
        }
        let haste = self.handle.haste(&mut call, is_short);
        let sent = call.slot().engine.sender_mut().send(channel, message, haste);
        let (index, work) =
            sent.map_err(|error| self.handle.binding.refusal(&mut call, error, len))?;
        call.after_send(work, haste, !is_short);
        Ok(index)
    }

    pub fn start_flush(&self) -> io::Result<u64> {
        let mut call = self.handle.call()?;
        let mark = call.slot().engine.sender_mut().start_flush();
        call.uncork();
        call.drive();
        Ok(mark)
    }

    pub fn finish_flush(&self, patience: Patience<'_>, mark: u64) -> io::Result<()> {
        let mut call = self.handle.call()?;
        let is_flushed =
            call.wait_for(patience, None, move |slot| slot.engine.sender().is_flushed(mark))?;
        Self::name_those_behind(&mut call, patience.postpone(is_flushed)?)
    }

    pub fn wait_for_members(&self, patience: Patience<'_>, wanted: Wanted) -> io::Result<()> {
        let mut call = self.handle.call()?;
        let has_come = call.wait_for(patience, None, wanted.clone().has_come())?;
        if patience.postpone(has_come)? {
            return Ok(());
        }
        let sender = call.slot().engine.sender();
        let (present, names) =
            (sender.names().len(), wanted.absent(sender).cloned().collect::<Vec<_>>());
        Err(Error::MembersAbsent {
            missing: names.len().max(wanted.count.saturating_sub(present)),
            names,
        }
        .into())
    }

    pub fn next_event(&self, patience: Patience<'_>) -> io::Result<GroupEvent> {
        let event = self.handle.receive(patience, |call| {
            Ok(call.slot().engine.sender_mut().poll_event().ok_or(Error::Closed)?)
        });
        let Event { name, addr, change } = event?;
        let addr = self.handle.binding.site().show(addr);
        Ok(match change {
            Change::Joined => GroupEvent::Joined { name, addr },
            Change::Left => GroupEvent::Left { name, addr },
            Change::Dropped => GroupEvent::Dropped { name, addr },
            Change::Died => GroupEvent::Died { name, addr },
            Change::ServedByUnicast => GroupEvent::ServedByUnicast { name, addr },
        })
    }

    fn name_those_behind(call: &mut Call<'_>, is_flushed: bool) -> io::Result<()> {
        let sender = call.slot().engine.sender_mut();
        let mut names = sender.take_casualties();
        names.extend(sender.laggards().filter(|_| !is_flushed).map(String::from));
        if names.is_empty() { Ok(()) } else { Err(Error::MembersBehind { names }.into()) }
    }

    pub fn close(&self, patience: Patience<'_>) -> io::Result<()> {
        let mut call = self.handle.call()?;
        call.slot().engine.sender_mut().close_when_flushed();
        call.drive();
        let waited = call.wait_for(patience, None, Slot::is_closed);
        let is_closed = waited.is_ok() && patience.postpone(call.slot().is_closed())?;
        let flushed = Self::name_those_behind(&mut call, is_closed);
        if !is_closed {
            call.slot().engine.sender_mut().close();
            // Those that have everything are told so, once.
            call.drive();
            call.slot().engine.sender_mut().abandon();
            call.drive();
            call.unbind();
        }
        flushed.map_err(|behind| waited.err().unwrap_or(behind))
    }

    fn change(&self, change: impl FnOnce(&mut Sender)) -> io::Result<()> {
        let mut call = self.handle.call()?;
        change(call.slot().engine.sender_mut());
        call.drive();
        Ok(())
    }
}

impl Drop for Broadcaster {
    fn drop(&mut self) {
        if self.handle.call().is_ok_and(|mut call| !call.slot().is_closed()) {
            warn_of_unseen(self.close(self.handle.drop_patience()));
        }
    }
}
