//! Loss, filters and rate limits inside the kernel: what `tc` would do.

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::devices::Device;
use super::error::Result;
use super::netlink::{Body, CREATE, attribute};

const TC_H_ROOT: u32 = 0xFFFF_FFFF;
const TC_H_CLSACT: u32 = 0xFFFF_FFF1;
const CLSACT_HANDLE: u32 = 0xFFFF_0000;
const TC_ACT_UNSPEC: u32 = u32::MAX;
const TC_ACT_SHOT: u32 = 2;
const TC_ACT_STOLEN: u32 = 4;
const TC_LINKLAYER_ETHERNET: u8 = 1;
const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_TBF_BURST: u16 = 6;
const TCA_BPF_ACT: u16 = 1;
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;
const TCA_EGRESS_REDIR: u32 = 1;

/// What may pass at once after a pause. It exceeds the longest jumbo frame.
const BURST_BYTES: u32 = 32 << 10;

/// A bottleneck: frames leave at a rate, wait in a queue, and are dropped when that is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// How fast frames leave, Ethernet headers included.
    pub bits_per_second: u64,
    /// How much may wait. A frame that is longer than this never passes.
    pub queue_bytes: u32,
}

/// Where on a device a filter sits.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Hook {
    Ingress = 0xFFFF_FFF2,
    Egress = 0xFFFF_FFF3,
}

/// The filters of a hook, in the order in which a frame meets them.
#[derive(Clone, Copy)]
enum Filter {
    Loss = 1,
    Multicast,
    Detour,
}

/// The kernel's `tcmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TcHeader {
    family: u32,
    index: u32,
    handle: u32,
    parent: u32,
    priority_and_protocol: u32,
}

/// The kernel's `tc_tbf_qopt`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct TokenBucket {
    cell_log: u8,
    link_layer: u8,
    overheads: [u16; 3],
    bytes_per_second: u32,
    peak_rate: [u32; 3],
    queue_bytes: u32,
    buffer_and_mtu: [u32; 2],
}

/// The start of the kernel's `tc_stats`.
#[derive(FromBytes)]
#[repr(C)]
struct QueueCounts {
    _bytes: u64,
    _frames: u32,
    drops: u32,
}

/// An instruction of classic BPF, which needs no privilege beyond the namespace.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct Instruction {
    code: u16,
    skip_if: [u8; 2],
    operand: u32,
}

const fn op(code: u32, operand: u32) -> Instruction {
    Instruction { code: code as u16, skip_if: [0, 0], operand }
}

const fn jump(test: u32, operand: u32, if_true: u8, if_false: u8) -> Instruction {
    Instruction { skip_if: [if_true, if_false], ..op(BPF_JMP | test, operand) }
}

const DROP: Instruction = op(BPF_RET, TC_ACT_SHOT);
const GO_ON: Instruction = op(BPF_RET, TC_ACT_UNSPEC);

impl Device {
    /// Drops each frame at `hook` with the probability `share`.
    pub(super) fn set_loss(&self, hook: Hook, share: f64) -> Result<()> {
        let random = op(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_RANDOM) as u32);
        let threshold = (share * 2f64.powi(32)) as u32;
        let some = [random, jump(BPF_JGE, threshold, 1, 0), DROP, GO_ON];
        self.set_verdict(hook, Filter::Loss, if share < 1.0 { &some } else { &[DROP] })
    }

    /// Drops outgoing multicast, but not broadcast.
    pub(super) fn set_multicast_filtered(&self, filtered: bool) -> Result<()> {
        const GROUP_BIT: u32 = 0x0100_0000;
        let destination = op(BPF_LD | BPF_ABS, 0);
        let unless_broadcast = jump(BPF_JEQ, u32::MAX, 2, 0);
        let filter = [destination, unless_broadcast, jump(BPF_JSET, GROUP_BIT, 0, 1), DROP, GO_ON];
        self.set_verdict(Hook::Egress, Filter::Multicast, if filtered { &filter } else { &[GO_ON] })
    }

    /// Sends incoming frames through the queue of `ifb`, since only outgoing frames can wait.
    pub(super) fn detour_ingress(&self, ifb: &Device) -> Result<()> {
        const MATCH: u32 = u32::MAX;
        const FIRST_ACTION: u16 = 1;
        let tc_mirred = [0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, ifb.index()?];
        let redirect = Body::default()
            .with_text(TCA_ACT_KIND, "mirred")
            .with_nested(TCA_ACT_OPTIONS, Body::default().with(TCA_MIRRED_PARMS, &tc_mirred));
        let actions = Body::default().with_nested(FIRST_ACTION, redirect);
        let options = program(&[op(BPF_RET, MATCH)]).with_nested(TCA_BPF_ACT, actions);
        self.set_filter(Hook::Ingress, Filter::Detour, options)
    }

    /// Limits what leaves the device.
    pub(super) fn set_rate(&self, rate: Rate) -> Result<()> {
        let bytes_per_second = rate.bits_per_second / 8;
        let bucket = TokenBucket {
            link_layer: TC_LINKLAYER_ETHERNET,
            bytes_per_second: bytes_per_second.try_into().unwrap_or(u32::MAX),
            queue_bytes: rate.queue_bytes,
            ..TokenBucket::default()
        };
        let options = Body::default()
            .with(TCA_TBF_PARMS, &bucket)
            .with(TCA_TBF_RATE64, &bytes_per_second)
            .with(TCA_TBF_BURST, &BURST_BYTES);
        let header = TcHeader { handle: 1 << 16, parent: TC_H_ROOT, ..TcHeader::default() };
        self.configure(libc::RTM_NEWQDISC, header, "tbf", options)
    }

    /// How many frames the device's filters and queue have dropped.
    pub(super) fn dropped_frames(&self) -> Result<u64> {
        let index = self.index()?;
        let all = Body::new(TcHeader::default());
        let queues =
            self.request("list the queues of", libc::RTM_GETQDISC, libc::NLM_F_DUMP, all)?;
        let counts = queues
            .iter()
            .filter_map(|queue| TcHeader::read_from_prefix(queue).ok())
            .filter(|(header, _)| header.index == index)
            .filter_map(|(_, attributes)| attribute::<QueueCounts>(attributes, libc::TCA_STATS));
        Ok(counts.map(|counts| u64::from(counts.drops)).sum())
    }

    fn set_verdict(&self, hook: Hook, filter: Filter, code: &[Instruction]) -> Result<()> {
        self.set_filter(hook, filter, program(code).with(TCA_BPF_FLAGS, &TCA_BPF_FLAG_ACT_DIRECT))
    }

    fn set_filter(&self, hook: Hook, filter: Filter, options: Body) -> Result<()> {
        let hooks = TcHeader { handle: CLSACT_HANDLE, parent: TC_H_CLSACT, ..TcHeader::default() };
        self.configure(libc::RTM_NEWQDISC, hooks, "clsact", None)?;
        let every_protocol = u32::from((libc::ETH_P_ALL as u16).to_be());
        let header = TcHeader {
            handle: 1,
            parent: hook as u32,
            priority_and_protocol: (filter as u32) << 16 | every_protocol,
            ..TcHeader::default()
        };
        self.configure(libc::RTM_NEWTFILTER, header, "bpf", options)
    }

    fn configure(
        &self,
        request: u16,
        header: TcHeader,
        kind: &str,
        options: impl Into<Option<Body>>,
    ) -> Result<()> {
        let header = TcHeader { index: self.index()?, ..header };
        let mut body = Body::new(header).with_text(libc::TCA_KIND, kind);
        if let Some(options) = options.into() {
            body = body.with_nested(libc::TCA_OPTIONS, options);
        }
        let action = format!("use the kernel's traffic control {kind:?} on");
        self.request(&action, request, CREATE, body).map(drop)
    }
}

fn program(code: &[Instruction]) -> Body {
    Body::default().with(TCA_BPF_OPS_LEN, &(code.len() as u16)).with(TCA_BPF_OPS, code)
}
