//! `fi_getinfo`: what the provider offers, if that satisfies the hints.

use std::ffi::{CStr, c_char, c_int};

use rcp_cluster::endpoint::MAX_INLINE_BYTES;

use crate::abi::*;
use crate::object::{Errno, Result, call};

pub const NAME: &CStr = c"rcp";
pub const PROVIDER_VERSION: u32 = version(0, 1);
/// Longer lists of buffers would gain nothing, since they are copied into one.
pub const IOV_LIMIT: usize = 4;
const INJECT_BYTES: usize = 8 << 10;
/// Queues grow as needed, so any size will do that programs can allocate arrays by.
const QUEUE_SIZE: usize = 4096;
const OBJECTS: usize = 1024;

const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const TWO_SIDED: u64 = FI_SEND | FI_RECV;
const ONE_SIDED: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const CAPS: u64 =
    KINDS | TWO_SIDED | ONE_SIDED | REACH | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_REMOTE_CQ_DATA;
const ORDER: u64 = FI_ORDER_SAS
    | (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW)
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);

/// Null hints are as good as zeros.
#[derive(Default)]
pub struct Attributes {
    pub info: fi_info,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric: fi_fabric_attr,
}

impl Attributes {
    pub unsafe fn read(info: *const fi_info) -> Self {
        unsafe fn or_zeros<T: Copy + Default>(pointer: *const T) -> T {
            pointer.as_ref().copied().unwrap_or_default()
        }
        let info = or_zeros(info);
        Self {
            tx: or_zeros(info.tx_attr),
            rx: or_zeros(info.rx_attr),
            ep: or_zeros(info.ep_attr),
            domain: or_zeros(info.domain_attr),
            fabric: or_zeros(info.fabric_attr),
            info,
        }
    }

    unsafe fn can_be_met(&self) -> bool {
        let Self { info, tx, rx, ep, domain, fabric } = self;
        let is_own = |name: *mut c_char| name.is_null() || CStr::from_ptr(name) == NAME;
        (info.caps | tx.caps | rx.caps | domain.caps) & !CAPS == 0
            && (tx.msg_order | rx.msg_order) & !ORDER == 0
            && tx.comp_order | rx.comp_order == 0
            && matches!(ep.r#type, 0 | FI_EP_RDM)
            && info.addr_format == 0
            && ep.protocol == 0
            && ep.auth_key_size + domain.auth_key_size == 0
            && ep.tx_ctx_cnt.max(ep.rx_ctx_cnt).max(tx.rma_iov_limit).max(domain.mr_iov_limit) <= 1
            && domain.max_ep_tx_ctx.max(domain.max_ep_rx_ctx) <= 1
            && domain.max_ep_stx_ctx + domain.max_ep_srx_ctx == 0
            && tx.iov_limit.max(rx.iov_limit) <= IOV_LIMIT
            && tx
                .inject_size
                .max(ep.max_order_raw_size)
                .max(ep.max_order_war_size)
                .max(ep.max_order_waw_size)
                <= MAX_INLINE_BYTES
            && domain.cq_data_size.max(domain.mr_key_size) <= size_of::<u64>()
            && is_own(domain.name)
            && is_own(fabric.name)
    }

    /// A receive is directed only on request, since the others may pass any address.
    fn caps(&self) -> u64 {
        let wanted = self.info.caps;
        let of = |all: u64| if wanted & all == 0 { all } else { wanted & all };
        let kinds = of(KINDS);
        let two_sided = if kinds & (FI_MSG | FI_TAGGED) == 0 { 0 } else { of(TWO_SIDED) };
        let one_sided = if kinds & (FI_RMA | FI_ATOMIC) == 0 { 0 } else { of(ONE_SIDED) };
        let directed = if wanted == 0 { FI_DIRECTED_RECV } else { 0 };
        wanted | kinds | two_sided | one_sided | directed | REACH | FI_MULTI_RECV
    }

    unsafe fn offer(&self, api_version: u32) -> Result<*mut fi_info> {
        let (Self { tx, rx, ep, domain, .. }, caps) = (self, self.caps());
        let or = |wanted: c_int, usual| if wanted == 0 { usual } else { wanted };
        let receiving =
            FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_MULTI_RECV;
        let tx_attr = allocate(fi_tx_attr {
            caps: caps & !(receiving | REACH),
            op_flags: tx.op_flags,
            msg_order: ORDER,
            inject_size: tx.inject_size.max(INJECT_BYTES),
            size: tx.size.max(QUEUE_SIZE),
            iov_limit: IOV_LIMIT,
            rma_iov_limit: 1,
            ..Default::default()
        })?;
        let rx_attr = allocate(fi_rx_attr {
            caps: caps & (receiving | KINDS),
            op_flags: rx.op_flags,
            msg_order: ORDER,
            size: rx.size.max(QUEUE_SIZE),
            iov_limit: IOV_LIMIT,
            ..Default::default()
        })?;
        let ep_attr = allocate(fi_ep_attr {
            r#type: FI_EP_RDM,
            protocol_version: 1,
            max_msg_size: isize::MAX as usize,
            max_order_raw_size: MAX_INLINE_BYTES,
            max_order_war_size: MAX_INLINE_BYTES,
            max_order_waw_size: MAX_INLINE_BYTES,
            mem_tag_format: if ep.mem_tag_format == 0 {
                0xaaaa_aaaa_aaaa_aaaa
            } else {
                ep.mem_tag_format
            },
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        })?;
        let domain_attr = allocate(fi_domain_attr {
            name: libc::strdup(NAME.as_ptr()),
            threading: or(domain.threading, FI_THREAD_SAFE),
            control_progress: or(domain.control_progress, FI_PROGRESS_AUTO),
            data_progress: or(domain.data_progress, FI_PROGRESS_AUTO),
            resource_mgmt: FI_RM_ENABLED,
            av_type: or(domain.av_type, FI_AV_TABLE),
            mr_mode: match domain.mr_mode {
                old @ (FI_MR_BASIC | FI_MR_SCALABLE) => old,
                _ if api_version < version(1, 5) => FI_MR_SCALABLE,
                _ => 0,
            },
            mr_key_size: size_of::<u64>(),
            cq_data_size: size_of::<u64>(),
            cq_cnt: OBJECTS,
            ep_cnt: OBJECTS,
            tx_ctx_cnt: OBJECTS,
            rx_ctx_cnt: OBJECTS,
            cntr_cnt: OBJECTS,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            mr_iov_limit: 1,
            mr_cnt: 1 << 20,
            caps: REACH,
            ..Default::default()
        })?;
        let name = libc::strdup(NAME.as_ptr());
        let fabric_attr = allocate(fi_fabric_attr {
            name,
            prov_version: PROVIDER_VERSION,
            ..Default::default()
        })?;
        allocate(fi_info {
            caps,
            tx_attr,
            rx_attr,
            ep_attr,
            domain_attr,
            fabric_attr,
            ..Default::default()
        })
    }
}

/// The core frees it with `free`. Later versions read further fields, which are then zeros.
unsafe fn allocate<T>(value: T) -> Result<*mut T> {
    let memory = libc::calloc(1, size_of::<T>() + 512).cast::<T>();
    *memory.as_mut().ok_or(Errno(libc::ENOMEM))? = value;
    Ok(memory)
}

/// A node and a service are ignored: an endpoint can be reached only by the name that it gives.
pub unsafe extern "C" fn getinfo(
    api_version: u32,
    _node: *const c_char,
    _service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    out: &mut *mut fi_info,
) -> isize {
    call(|| match Attributes::read(hints) {
        hints if hints.can_be_met() => hints.offer(api_version).map(|info| *out = info),
        _ => Err(Errno(libc::ENODATA)),
    })
}
