//! libfabric's constants and structs as of 1.17, so that a build needs neither it nor libclang.
//! Later versions have only added fields at the ends. A pointer that is never followed is a `usize`.
#![allow(non_camel_case_types, missing_docs)]

use std::ffi::{c_char, c_int};
use std::mem::offset_of;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        /// For the test that compares them with the headers.
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(#[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        })*

        /// The struct, name, offset and size of each field, for the same test.
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[
            $($((stringify!($name), stringify!($field), offset_of!($name, $field), size_of::<$type>()),)*)*
        ];
    };
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_TAGGED: u64 = 1 << 3;
    FI_ATOMIC: u64 = 1 << 4;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_MULTI_RECV: u64 = 1 << 16;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_PEEK: u64 = 1 << 19;
    FI_COMPLETION: u64 = 1 << 24;
    FI_INJECT: u64 = 1 << 25;
    FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_MATCH_COMPLETE: u64 = 1 << 31;
    FI_LOCAL_COMM: u64 = 1 << 51;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_DIRECTED_RECV: u64 = 1 << 59;
    FI_CLAIM: u64 = 1 << 59;
    FI_DISCARD: u64 = 1 << 58;
    FI_SELECTIVE_COMPLETION: u64 = 1 << 59;
    FI_ORDER_RAR: u64 = 1 << 0;
    FI_ORDER_RAW: u64 = 1 << 1;
    FI_ORDER_WAR: u64 = 1 << 3;
    FI_ORDER_WAW: u64 = 1 << 4;
    FI_ORDER_SAS: u64 = 1 << 8;
    FI_ORDER_RMA_RAR: u64 = 1 << 32;
    FI_ORDER_RMA_RAW: u64 = 1 << 33;
    FI_ORDER_RMA_WAR: u64 = 1 << 34;
    FI_ORDER_RMA_WAW: u64 = 1 << 35;
    FI_ORDER_ATOMIC_RAR: u64 = 1 << 36;
    FI_ORDER_ATOMIC_RAW: u64 = 1 << 37;
    FI_ORDER_ATOMIC_WAR: u64 = 1 << 38;
    FI_ORDER_ATOMIC_WAW: u64 = 1 << 39;
    FI_FETCH_ATOMIC: u64 = 1 << 58;
    FI_COMPARE_ATOMIC: u64 = 1 << 59;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_EP_RDM: c_int = 3;
    FI_AV_TABLE: c_int = 2;
    FI_MR_BASIC: c_int = 1;
    FI_MR_SCALABLE: c_int = 2;
    FI_PROGRESS_AUTO: c_int = 1;
    FI_THREAD_SAFE: c_int = 1;
    FI_RM_ENABLED: c_int = 2;
    FI_GETOPSFLAG: c_int = 2;
    FI_SETOPSFLAG: c_int = 3;
    FI_ENABLE: c_int = 6;
    FI_OPT_MIN_MULTI_RECV: c_int = 0;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_UNSPEC: c_int = 1;
    FI_WAIT_YIELD: c_int = 5;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_CQ_FORMAT_DATA: c_int = 3;
    FI_CQ_FORMAT_TAGGED: c_int = 4;
    FI_EOTHER: c_int = 256;
    FI_ETOOSMALL: c_int = 257;
    FI_EAVAIL: c_int = 259;
    FI_EBADFLAGS: c_int = 260;
    FI_ETRUNC: c_int = 265;
    FI_ENOKEY: c_int = 266;
    FI_ENOAV: c_int = 267;
    FI_CLASS_FABRIC: usize = 1;
    FI_CLASS_DOMAIN: usize = 2;
    FI_CLASS_EP: usize = 3;
    FI_CLASS_AV: usize = 11;
    FI_CLASS_MR: usize = 12;
    FI_CLASS_EQ: usize = 13;
    FI_CLASS_CQ: usize = 14;
    FI_CLASS_CNTR: usize = 15;
}

structs! {
    iovec {
        iov_base: *mut u8,
        iov_len: usize,
    }
    fid {
        fclass: usize,
        context: usize,
        ops: *const (),
    }
    fi_provider {
        version: u32,
        fi_version: u32,
        context: [usize; 4],
        name: *const c_char,
        getinfo: *const (),
        fabric: *const (),
        cleanup: *const (),
    }
    fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
        tclass: u32,
    }
    fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }
    fi_ep_attr {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        auth_key_size: usize,
        auth_key: usize,
    }
    fi_domain_attr {
        domain: usize,
        name: *mut c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
        mr_key_size: usize,
        cq_data_size: usize,
        cq_cnt: usize,
        ep_cnt: usize,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize,
        cntr_cnt: usize,
        mr_iov_limit: usize,
        caps: u64,
        mode: u64,
        auth_key: usize,
        auth_key_size: usize,
        max_err_data: usize,
        mr_cnt: usize,
        tclass: u32,
    }
    fi_fabric_attr {
        fabric: usize,
        name: *mut c_char,
        prov_name: *mut c_char,
        prov_version: u32,
        api_version: u32,
    }
    fi_info {
        next: usize,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: usize,
        dest_addr: usize,
        handle: usize,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
        nic: usize,
    }
    fi_av_attr {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: usize,
        flags: u64,
    }
    fi_mr_attr {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: usize,
    }
    fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
    }
    fi_cntr_attr {
        events: c_int,
        wait_obj: c_int,
    }
    fi_cq_tagged_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
    }
    fi_cq_err_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: usize,
        err_data_size: usize,
    }
    fi_msg {
        msg_iov: *const iovec,
        desc: usize,
        iov_count: usize,
        addr: u64,
        context: usize,
        data: u64,
    }
    fi_msg_tagged {
        msg_iov: *const iovec,
        desc: usize,
        iov_count: usize,
        addr: u64,
        tag: u64,
        ignore: u64,
        context: usize,
        data: u64,
    }
    fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }
    fi_msg_rma {
        msg_iov: *const iovec,
        desc: usize,
        iov_count: usize,
        addr: u64,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: usize,
        data: u64,
    }
    fi_ioc {
        addr: *mut u8,
        count: usize,
    }
    fi_rma_ioc {
        addr: u64,
        count: usize,
        key: u64,
    }
    fi_msg_atomic {
        msg_iov: *const fi_ioc,
        desc: usize,
        iov_count: usize,
        addr: u64,
        rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize,
        datatype: c_int,
        op: c_int,
        context: usize,
        data: u64,
    }
    fi_atomic_attr {
        count: usize,
        size: usize,
    }
}
