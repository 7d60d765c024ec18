//! What senders and receivers say to each other.

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::anchor::Anchor;
use super::blocks::{BlockHashes, Blocks};
use super::relay::Site;

/// Changes with anything here, in the manifest, or in the way that files are cut into pieces.
pub const VERSION: u32 = 2;

/// The first byte of a [`Notice`] in the group.
pub const NOTICE_TAG: u8 = 0;
/// The first byte of a batch of pieces.
pub const BATCH_TAG: u8 = 1;

/// The most pieces that one request lists.
pub const MAX_REQUEST_PIECES: usize = 8192;

/// The same, where the answer has the hashes of their blocks.
pub const MAX_PATCH_PIECES: usize = 64;

/// How much of an image's start tells its format and its partition table.
pub const HEAD_BYTES: usize = 8192;

/// The BLAKE3 hash of one piece.
pub type Digest = [u8; blake3::OUT_LEN];

/// What `rcp-cast protocol` prints. Programs that print the same can work together.
pub fn protocol_line() -> String {
    let (release, wire) = (env!("CARGO_PKG_VERSION"), rcp_sys::diagnosis::WIRE_VERSION);
    format!("rcp-cast {release}, wire version {wire}, transfer version {VERSION}")
}

/// What to do if a node cannot reach `push`, which may be held to this port.
pub fn unreachable_remedy(port: Option<u16>) -> String {
    let ports = port.map_or("ports 32768-61999, or one port that --port names".into(), |port| {
        format!("port {port}")
    });
    format!(
        "a firewall may be in the way (open UDP {ports}), or the network differ (see --interface)"
    )
}

/// The library's group for the name that the user gave, apart from other programs' groups.
pub fn group_name(group: &str) -> String {
    format!("rcp-cast/{group}")
}

/// Random, and new for each run of a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransferId(pub [u8; 32]);

impl TransferId {
    pub fn random() -> Result<Self> {
        let mut id = [0; 32];
        getrandom::fill(&mut id).context("cannot get random numbers")?;
        Ok(Self(id))
    }
}

/// Sent to the group when a member joins, and when the pass ends. The same in every version.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Notice {
    pub version: u32,
    pub transfer: TransferId,
    /// The port that receivers connect to.
    pub port: u16,
    pub pass_is_over: bool,
}

impl Notice {
    pub fn encode(&self) -> Result<Vec<u8>> {
        Ok(postcard::to_stdvec(&(NOTICE_TAG, self))?)
    }

    /// The notice, if this group message is one.
    pub fn decode(message: &[u8]) -> Option<Self> {
        postcard::from_bytes(message.strip_prefix(&[NOTICE_TAG])?).ok()
    }
}

/// How a receiver that `push` has started finds it without the group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    pub notice: Notice,
    /// Where the sender listens.
    pub address: String,
    /// The one port that firewalls leave open. The group is then not even tried.
    pub held_port: Option<u16>,
}

/// How a receiver introduces itself. The same in every version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub transfer: TransferId,
    /// The port of its `GroupReceiver`, or 0 if it has come by an [`Invitation`].
    pub member_port: u16,
    pub name: String,
    /// A hash of its destination, by which it is recognised after a restart.
    pub destination: Digest,
    pub overwrites_device: bool,
}

/// The rest of a receiver's introduction, which may differ between versions.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Particulars {
    /// The name that the transfer must have, if it must have one.
    pub expected: Option<OsString>,
    /// Those of its interface, by which the sender's list may name it.
    pub ips: Vec<IpAddr>,
}

/// How the sender tells a pipe that is complete from one that was cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PipeEnd {
    /// It cannot: a producer that fails closes its pipe like one that has finished.
    Unverified,
    /// By its command's exit status.
    Exit,
    /// It must have so many bytes.
    Length(u64),
}

/// Why a device refuses a pipe whose end is [`PipeEnd::Unverified`].
pub const UNVERIFIED_PIPE: &str = "a device takes no bare pipe, which would pass for complete if \
    its producer failed; send with --exec COMMAND, or give the length with --size";

/// An Ed25519 key.
pub type PublicKey = [u8; 32];

/// Names one receiver among those that relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RackId(pub u128);

/// How a receiver takes part in a pass that is relayed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RelayTerms {
    pub ticket: Ticket,
    /// Of the sender's signatures.
    pub key: PublicKey,
    /// How many of the latest bytes it must keep.
    pub history: u64,
    /// The least time between two reports of its position.
    pub report_gap: Duration,
    /// The port at which it should listen for other nodes, or 0 for any.
    pub port: u16,
}

/// How far a node has come in the pass.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    pub received: u64,
    pub consumed: u64,
    /// It cannot reach its parent, or has been given wrong bytes.
    pub needs_sender: bool,
    pub hears_rack: bool,
}

/// Where a node gets the pass from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub parent: Parent,
    /// If it has come less far, it must skip to here.
    pub start: u64,
    /// Every node is done with the pass before this offset.
    pub keep_from: u64,
    pub rack: Option<(RackId, RackRole)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parent {
    Sender,
    /// The address at which it listens.
    Relay(String),
    /// It has yet to say where it listens.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RackRole {
    /// It multicasts to the others.
    Head,
    /// It needs no parent while it hears the head.
    Member,
}

/// From a receiver to the sender.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Its [`Particulars`] are attached.
    Hello(Hello),
    /// The receiver gives up, for this reason.
    Failed(String),
    /// The receiver may have these pieces. Both ends hash them at once, then `Digests` follows.
    Compare(Vec<usize>),
    /// The receiver's hashes, or `None` where it could not read. Answered by `Same`.
    Digests(Vec<Option<Digest>>),
    /// The receiver has an old version of these pieces' file. Answered by `Anchors`.
    Anchors(Vec<usize>),
    /// It has something like these pieces. Answered by `BlockHashes`.
    BlockHashes(Vec<usize>),
    /// Of these pieces, the pass need bring it only some blocks.
    Patches(Vec<(usize, Blocks)>),
    /// Asks for the start of the first file. Answered by `Head`.
    Head,
    /// The receiver can store the transfer, and attaches the set of pieces that it lacks.
    /// Answered by `Start`.
    Ready,
    /// It has so many bytes of those.
    Progress(u64),
    /// It missed these pieces. Answered by batches, or by `StillCasting`.
    Fetch(Vec<usize>),
    /// In a dry run, what `--delete` would remove.
    WouldDelete(super::doomed::Doomed),
    /// Everything is verified and stored, with these remarks for the user.
    Done(Vec<String>),
    /// Opens a further stream, on which the receiver sends [`Position`]s and gets [`Route`]s.
    Relay { transfer: TransferId, ticket: Ticket, port: u16, site: Option<Site> },
    /// Opens a stream, to the sender or a relay, that then carries the pass from this offset on.
    Subscribe { transfer: TransferId, offset: u64 },
}

/// From the sender to a receiver.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The transfer is not for this receiver, which may wait for another.
    Refused(String),
    /// The sender gives up, for this reason.
    Aborted(String),
    /// The receiver is admitted, and the manifest is attached.
    Files,
    /// The receiver is admitted to a pipe: batches numbered from 0, the last of them empty.
    Pipe(PipeEnd),
    Same(Vec<bool>),
    Anchors(Vec<Anchor>),
    BlockHashes(Vec<BlockHashes>),
    /// Up to [`HEAD_BYTES`] are attached.
    Head,
    /// The pass comes from the group, unless it is relayed.
    Start(Option<RelayTerms>),
    /// Fetching has to wait until the pass is over. If most receivers have been dropped, the
    /// cause is not this one, and it should rejoin at once.
    StillCasting {
        most_have_left: bool,
    },
    /// A batch is attached.
    Batch,
}
