//! Asynchronous groups.

use std::io;

use bytes::Bytes;

use super::open;
use crate::socket::{Close, Receive};
use crate::worker::Quorum;
use crate::{
    Channel, Config, Counters, Group, GroupEvent, LinkInfo, Member, Message, Origin, RcpAddr, Slow,
};

/// The asynchronous [`crate::GroupSender`].
#[derive(Debug)]
pub struct GroupSender(crate::GroupSender);

asynchronous!(GroupSender {
    fn local_addr() -> io::Result<RcpAddr>;
    fn members() -> Vec<Member>;
    fn evict(member: RcpAddr);
    fn set_max_rate(bits_per_second: Option<u64>) -> io::Result<()>;
    fn set_nodelay(nodelay: bool) -> io::Result<()>;
    fn counters() -> Counters;
    fn link() -> LinkInfo;
});

impl GroupSender {
    /// Starts to send to a group, with the settings of the environment.
    pub async fn bind(group: impl Into<Group>, slow: Slow) -> io::Result<Self> {
        Self::bind_with(group, slow, &Config::new()).await
    }

    /// Starts to send to a group, with these settings.
    pub async fn bind_with(
        group: impl Into<Group>,
        slow: Slow,
        config: &Config,
    ) -> io::Result<Self> {
        let group = group.into();
        open(config, move |config| crate::GroupSender::bind_with(group, slow, config).map(Self::of))
            .await
    }

    /// Queues a message, and returns how many came before it.
    pub async fn send<'a>(&self, message: impl Into<Message<'a>>) -> io::Result<u64> {
        self.send_on(Channel::DEFAULT, message.into()).await
    }

    /// Like [`send`](Self::send), but a member gets the message as soon as it is whole.
    pub async fn send_unordered<'a>(&self, message: impl Into<Message<'a>>) -> io::Result<u64> {
        self.send_on(Channel::UNORDERED, message.into()).await
    }

    /// Waits until every member has everything sent so far, or names those that were lost.
    pub async fn flush(&self) -> io::Result<()> {
        let mark = self.0.0.start_flush()?;
        self.complete(|wait| self.0.0.finish_flush(wait, mark)).await
    }

    /// See [`crate::GroupSender::wait_confirmed`].
    pub async fn wait_confirmed(&self, index: u64, count: usize) -> io::Result<()> {
        self.0.0.ask_to_confirm(index)?;
        self.complete(|wait| self.0.0.wait_confirmed(wait, index, count)).await
    }

    /// Flushes, and ends the group.
    pub async fn close(&self) -> io::Result<()> {
        self.complete(|wait| self.0.0.close(wait)).await
    }

    /// Waits until the group has this many members.
    pub async fn wait_for_count(&self, count: usize) -> io::Result<()> {
        self.wait_for_members(Quorum::at_least(count)).await
    }

    /// Waits until the nodes with these names are members.
    pub async fn wait_for(&self, names: &[impl AsRef<str>]) -> io::Result<()> {
        self.wait_for_members(Quorum::named(names)).await
    }

    /// Waits for the next change in the group.
    pub async fn next_event(&self) -> io::Result<GroupEvent> {
        self.complete(|wait| self.0.0.next_event(wait)).await
    }

    /// See [`crate::GroupSender::invite`].
    pub async fn invite(&self, host: &str) -> io::Result<Option<RcpAddr>> {
        let (sender, host) = (self.0.try_clone()?, host.to_owned());
        tokio::task::spawn_blocking(move || sender.invite(&host)).await?
    }

    async fn send_on(&self, channel: Channel, message: Message<'_>) -> io::Result<u64> {
        self.complete(|wait| self.0.0.send(wait, channel, &message)).await
    }

    async fn wait_for_members(&self, quorum: Quorum) -> io::Result<()> {
        self.complete(|wait| self.0.0.wait_for_members(wait, quorum.clone())).await
    }
}

/// The asynchronous [`crate::GroupReceiver`].
#[derive(Debug)]
pub struct GroupReceiver(crate::GroupReceiver);

asynchronous!(GroupReceiver {
    fn local_addr() -> io::Result<RcpAddr>;
    fn rejoin() -> io::Result<()>;
    fn senders() -> Vec<RcpAddr>;
    fn mismatch() -> Option<crate::Error>;
    fn counters() -> Counters;
    fn link() -> LinkInfo;
});

impl GroupReceiver {
    /// Joins a group with the settings of the environment. It does not wait for a sender.
    pub async fn join(group: impl Into<Group>) -> io::Result<Self> {
        Self::join_with(group, &Config::new()).await
    }

    /// Joins a group with these settings.
    pub async fn join_with(group: impl Into<Group>, config: &Config) -> io::Result<Self> {
        let group = group.into();
        open(config, |config| crate::GroupReceiver::join_with(group, config).map(Self::of)).await
    }

    /// Receives a message. If it does not fit the buffer, that is an error and it stays queued.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer).await?.0)
    }

    /// Like [`recv`](Self::recv), and says where the message comes from.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, Origin)> {
        self.complete(|wait| self.0.0.take_into(wait, buffer)).await
    }

    /// Receives a message of any length.
    pub async fn recv_bytes(&self) -> io::Result<(Bytes, Origin)> {
        self.complete(|wait| self.0.0.take_bytes(wait)).await
    }

    /// Lends the next message to `look`.
    pub async fn recv_with<T>(&self, look: impl FnOnce(&[u8], Origin) -> T) -> io::Result<T> {
        let (taken, origin) = self.complete(|wait| self.0.0.take_to_view(wait)).await?;
        Ok(taken.view(|payload| look(payload, origin)))
    }

    /// Leaves the group.
    pub async fn close(&self) -> io::Result<()> {
        self.complete(|wait| self.0.0.close(wait)).await
    }
}
