//! Loss, filters and rate limits inside the kernel: what `tc` would do.

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET};
use neli::consts::nl::NlmF;
use neli::consts::rtnl::{Rtm, Tca};
use neli::rtnl::{Rtattr, Tcmsg, TcmsgBuilder};
use neli::types::Buffer;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::devices::Device;
use super::error::Result;
use crate::interface::netlink::{attribute, complete, find};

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
    Redirect,
}

type Options = Vec<Rtattr<u16, Buffer>>;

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

/// The queue and the filters of one device.
pub(super) struct TrafficControl<'a>(pub(super) &'a Device);

impl TrafficControl<'_> {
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
    pub(super) fn redirect_ingress(&self, ifb: &Device) -> Result<()> {
        const MATCH: u32 = u32::MAX;
        const FIRST_ACTION: u16 = 1;
        let tc_mirred = [0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, ifb.index()? as u32];
        let redirect = vec![
            attribute(TCA_ACT_KIND, "mirred"),
            attribute(TCA_ACT_OPTIONS, attribute(TCA_MIRRED_PARMS, tc_mirred.as_bytes())),
        ];
        let mut options = program(&[op(BPF_RET, MATCH)]);
        options.push(attribute(TCA_BPF_ACT, attribute(FIRST_ACTION, redirect)));
        self.set_filter(Hook::Ingress, Filter::Redirect, options)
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
        let options = vec![
            attribute(TCA_TBF_PARMS, bucket.as_bytes()),
            attribute(TCA_TBF_RATE64, bytes_per_second),
            attribute(TCA_TBF_BURST, BURST_BYTES),
        ];
        self.add(Rtm::Newqdisc, self.message(1 << 16, TC_H_ROOT)?, "tbf", options)
    }

    /// How many frames the device's filters and queue have dropped.
    pub(super) fn dropped_frames(&self) -> Result<u64> {
        let (index, all) = (self.0.index()?, complete(self.message(0, 0)?.build()));
        let drops = |queue: &Tcmsg| {
            let (counts, _) =
                QueueCounts::read_from_prefix(find(queue.rtattrs(), Tca::Stats)?).ok()?;
            (*queue.tcm_ifindex() == index).then_some(u64::from(counts.drops))
        };
        Ok(self
            .0
            .request("list the queues of", Rtm::Getqdisc, NlmF::DUMP, all, drops)?
            .iter()
            .sum())
    }

    fn set_verdict(&self, hook: Hook, filter: Filter, code: &[Instruction]) -> Result<()> {
        let mut options = program(code);
        options.push(attribute(TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT));
        self.set_filter(hook, filter, options)
    }

    fn set_filter(&self, hook: Hook, filter: Filter, options: Options) -> Result<()> {
        self.add(Rtm::Newqdisc, self.message(CLSACT_HANDLE, TC_H_CLSACT)?, "clsact", vec![])?;
        let every_protocol = u32::from((libc::ETH_P_ALL as u16).to_be());
        let message =
            self.message(1, hook as u32)?.tcm_info((filter as u32) << 16 | every_protocol);
        self.add(Rtm::Newtfilter, message, "bpf", options)
    }

    fn message(&self, handle: u32, parent: u32) -> Result<TcmsgBuilder> {
        let message = TcmsgBuilder::default().tcm_family(0).tcm_info(0);
        Ok(message.tcm_ifindex(self.0.index()?).tcm_handle(handle).tcm_parent(parent))
    }

    fn add(&self, request: Rtm, message: TcmsgBuilder, kind: &str, options: Options) -> Result<()> {
        // A queue that takes no options refuses even an empty list of them.
        let options = (!options.is_empty()).then(|| attribute(Tca::Options, options));
        let attributes = [attribute(Tca::Kind, kind)].into_iter().chain(options).collect();
        let action = format!("use the kernel's traffic control {kind:?} on");
        self.0.add(&action, request, complete(message.rtattrs(attributes).build()))
    }
}

fn program(code: &[Instruction]) -> Options {
    vec![attribute(TCA_BPF_OPS_LEN, code.len() as u16), attribute(TCA_BPF_OPS, code.as_bytes())]
}
