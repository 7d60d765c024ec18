//! The typed causes inside this crate's `io::Error`s.

use std::io::{self, ErrorKind};

use rcp_core::{Cause, Hint};

use crate::RcpAddr;
use crate::wording::{HOSTS, INTERFACE, KEY_FILE, LINK, LINK_UDP, NAME, PEER_TIMEOUT};

/// What went wrong with a socket. Each message names the cause and the remedy.
///
/// Faults of the link, the key and the host table have types of their own:
/// [`LinkError`](crate::LinkError), [`KeyError`](crate::KeyError) and
/// [`HostTableError`](crate::HostTableError).
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot be used.
    #[error("{setting} cannot be {value:?}; give {expected}")]
    BadSetting {
        /// Which one.
        setting: &'static str,
        /// What it was.
        value: String,
        /// What would do.
        expected: &'static str,
    },
    /// An address cannot be used.
    #[error("cannot use the address {address:?}; {remedy}")]
    BadAddress {
        /// As it was given.
        address: String,
        /// What to give instead.
        remedy: &'static str,
    },
    /// Another socket has the port.
    #[error("port {0} is in use; stop the program that has it, or choose another")]
    PortInUse(u16),
    /// No port is free.
    #[error("every port from 32768 to 60999 is in use; close some sockets, or name a port")]
    NoFreePort,
    /// The process has as many descriptors as it may have (`EMFILE`).
    #[error(
        "Too many open files: this process has run out of descriptors; close some, or raise `ulimit -n`"
    )]
    TooManyOpenFiles,
    /// The system has as many open files as it may have (`ENFILE`).
    #[error("Too many open files in the system; stop some programs, or raise `sysctl fs.file-max`")]
    TooManyOpenFilesInSystem,
    /// Nobody answers to a name.
    #[error("no node answers to the name {name:?} on {link}{}", explain_silence(*hint, unknown_name))]
    UnknownName {
        /// The name.
        name: String,
        /// Where it was asked for.
        link: String,
        /// What was wrong with an answer that came.
        hint: Option<Hint>,
    },
    /// Two nodes answer to one name.
    #[error(
        "both {first} and {second} claim the name {name:?}; rename one with {NAME}, or list the right one in the host table ({HOSTS})"
    )]
    AmbiguousName {
        /// The name.
        name: String,
        /// One node's address.
        first: String,
        /// The other's.
        second: String,
    },
    /// A peer could not be reached, or was lost.
    #[error("{name} {}{}{}", explain(*cause), note_on_ip(*addr, *cause), if *in_doubt { " (it may or may not have received the last messages)" } else { "" })]
    #[non_exhaustive]
    Peer {
        /// Its address.
        addr: RcpAddr,
        /// Its address as this socket was given it, with control characters escaped.
        name: String,
        /// What happened.
        cause: Cause,
        /// Whether unacknowledged messages may have been delivered all the same.
        in_doubt: bool,
    },
    /// A sender has dropped this member, which has missed its messages from here on.
    #[error(
        "the sender {sender} has dropped this member, which fell too far behind or was evicted; read faster, and `rejoin` to go on from its next message"
    )]
    Dropped {
        /// The sender.
        sender: RcpAddr,
    },
    /// Some members do not have everything that was sent to their group.
    #[error(
        "these members lack messages, being dead, dropped or slow: {}; look at those nodes",
        quoted(names)
    )]
    MembersBehind {
        /// Their names.
        names: Vec<String>,
    },
    /// Too few members have confirmed a message.
    #[error(
        "only {confirmed} of the {wanted} members that were asked for have the message{}{}; look at those nodes, or at the group's events for members that have gone",
        if behind.is_empty() { "" } else { ", and these lack it: " },
        quoted(behind)
    )]
    #[non_exhaustive]
    NoQuorum {
        /// How many were asked for.
        wanted: usize,
        /// How many have it.
        confirmed: usize,
        /// The names of the members that may yet get it.
        behind: Vec<String>,
    },
    /// Some members have not joined in time.
    #[error("{missing} expected member(s) did not join in time{}{}; check that they run, with the same group, key, network and link ({LINK})", if names.is_empty() { "" } else { ": " }, quoted(names))]
    MembersAbsent {
        /// How many.
        missing: usize,
        /// Their names, if they were expected by name.
        names: Vec<String>,
    },
    /// A message is over the limit of this socket or its peer. Nothing was sent.
    #[error(
        "a message of {len} bytes is over the limit of {limit}; split it, or raise `Config::max_message` at both ends"
    )]
    TooLong {
        /// The message's length.
        len: usize,
        /// The limit.
        limit: usize,
    },
    /// The next message does not fit the buffer. It is still queued.
    #[error(
        "the next message has {needed} bytes and the buffer only {given}; receive it with a longer one, or with `recv_bytes`"
    )]
    BufferTooShort {
        /// The message's length.
        needed: usize,
        /// The buffer's.
        given: usize,
    },
    /// A reply was not queued, since waiting for room would have held up the socket's other peers.
    #[error(
        "{client} has stopped reading its replies, and other peers' messages wait; `disconnect` it, or `flush` and send again"
    )]
    #[non_exhaustive]
    Backlog {
        /// Whom it was for.
        client: RcpAddr,
    },
    /// The call is for a connected socket.
    #[error("the socket has no peer; call `connect` first, or use `send_to`")]
    NotConnected,
    /// The socket has as many peers as it may have.
    #[error(
        "the socket has its limit of {0} peers; read what they have sent, or raise `Config::max_peers`"
    )]
    TooManyPeers(usize),
    /// A read, write or accept timeout has passed. As in `std::net`, the kind is `WouldBlock`.
    #[error("the socket's timeout has passed")]
    Timeout,
    /// The check given to [`Config::interrupt_when`](crate::Config::interrupt_when) has ended a wait.
    #[error("the call was interrupted, and may be made again")]
    Interrupted,
    /// The socket has been closed, or the stream shut down.
    #[error("the socket is closed")]
    Closed,
    /// The socket was inherited across `fork`.
    #[error("the socket belongs to the parent process; bind a new one after fork")]
    Forked,
}

debug_as_display!(Error);

fn unknown_name() -> String {
    format!(
        "check the spelling and the interface ({INTERFACE}), and that an RCP program runs there, \
         or list it in the host table ({HOSTS})"
    )
}

fn unreachable() -> String {
    format!(
        "check that a program is bound to that port, that both ends use the same network \
         ({INTERFACE}) and link ({LINK}), and that frames pass both ways"
    )
}

/// A keyless server on the default link looks, from outside, like none.
fn note_on_ip(addr: RcpAddr, cause: Cause) -> String {
    match cause {
        Cause::Unreachable(None | Some(Hint::NotListening)) if addr.node().ip().is_some() => {
            format!(". A server with no key takes calls to its IP address only with {LINK_UDP}")
        }
        _ => String::new(),
    }
}

fn quoted(names: &[String]) -> String {
    names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ")
}

#[deny(clippy::wildcard_enum_match_arm, reason = "every known cause needs its own remedy")]
fn explain(cause: Cause) -> String {
    match cause {
        Cause::Unreachable(hint) => {
            format!("cannot be reached{}", explain_silence(hint, unreachable))
        }
        Cause::Silent => {
            format!(
                "stopped answering; check that it runs and that its link is up, or raise {PEER_TIMEOUT}"
            )
        }
        Cause::Restarted => "has restarted, or had given up on this end; start again".into(),
        Cause::Closed => "has closed its socket before the end; look there for the reason".into(),
        Cause::OtherService => {
            "refused: its port is bound by another kind of socket, is connected to another peer, or is closing; check the port"
                .into()
        }
        Cause::TooLong { limit } => {
            format!("takes no message over {limit} bytes; raise `Config::max_message` there")
        }
        Cause::Violation => "broke the protocol; run the same release of RCP at both ends".into(),
        Cause::Abandoned => "was given up by this end before it had acknowledged everything".into(),
        _ => format!("failed: {cause:?}"),
    }
}

#[deny(clippy::wildcard_enum_match_arm, reason = "every known hint needs its own remedy")]
fn explain_silence(hint: Option<Hint>, otherwise: fn() -> String) -> String {
    let Some(hint) = hint else { return format!("; {}", otherwise()) };
    match hint {
        Hint::OtherVersion => {
            ": it speaks another wire version; run the same release of RCP at both ends"
        }
        Hint::OtherKey => ": it has another key; copy one key file to both ends",
        Hint::NeedsKey => {
            return format!(
                ": it needs a key and this end is open; give its key file to {KEY_FILE}"
            );
        }
        Hint::HasNoKey => ": it runs open and this end has a key; give it the same key",
        Hint::NotListening => {
            ": nothing listens on that port; start the server first, or check the port"
        }
        Hint::Busy => ": it has as many peers as it may have; try again later",
        _ => return format!(": {hint:?}"),
    }
    .into()
}

impl Error {
    /// The cause inside an error of this crate, if it is of this type.
    pub fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    /// The kind of the [`io::Error`] that carries this cause.
    #[deny(clippy::wildcard_enum_match_arm, reason = "every known cause needs its own kind")]
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::BadSetting { .. } | Self::BadAddress { .. } | Self::AmbiguousName { .. } => {
                ErrorKind::InvalidInput
            }
            Self::TooLong { .. } | Self::BufferTooShort { .. } => ErrorKind::InvalidInput,
            Self::PortInUse(_) | Self::NoFreePort => ErrorKind::AddrInUse,
            Self::UnknownName { .. } => ErrorKind::NotFound,
            Self::TooManyPeers(_) | Self::TooManyOpenFiles | Self::TooManyOpenFilesInSystem => {
                ErrorKind::QuotaExceeded
            }
            Self::Dropped { .. } => ErrorKind::ConnectionAborted,
            Self::MembersBehind { .. } | Self::MembersAbsent { .. } | Self::NoQuorum { .. } => {
                ErrorKind::TimedOut
            }
            Self::Backlog { .. } => ErrorKind::QuotaExceeded,
            Self::NotConnected => ErrorKind::NotConnected,
            Self::Timeout => ErrorKind::WouldBlock,
            Self::Interrupted => ErrorKind::Interrupted,
            Self::Closed | Self::Forked => ErrorKind::BrokenPipe,
            Self::Peer { cause, .. } => match cause {
                Cause::Unreachable(None) | Cause::Silent => ErrorKind::TimedOut,
                Cause::Unreachable(_) | Cause::OtherService => ErrorKind::ConnectionRefused,
                Cause::Restarted | Cause::Closed => ErrorKind::ConnectionReset,
                Cause::TooLong { .. } => ErrorKind::InvalidInput,
                Cause::Violation => ErrorKind::InvalidData,
                Cause::Abandoned => ErrorKind::ConnectionAborted,
                _ => ErrorKind::Other,
            },
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}
