//! The domain, and the memory that is registered in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rcp_cluster::endpoint::{Access, Region, Regions, Target};

use crate::abi::*;
use crate::info::Attributes;
use crate::object::{Errno, INVALID, Object, array, call, table, unsupported};
use crate::{address_vector, atomic, endpoint, queue_ops};

pub struct Domain {
    pub regions: Arc<Regions>,
    /// With `FI_MR_BASIC` the provider chooses the keys, and peers give virtual addresses.
    next_key: Option<AtomicU64>,
}

struct Registration {
    regions: Arc<Regions>,
    /// Memory for local use alone needs none, and its key may repeat.
    key: Option<u64>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.key.inspect(|&key| self.regions.deregister(key));
    }
}

pub unsafe extern "C" fn open(
    _fabric: usize,
    info: *const fi_info,
    out: *mut *mut Object<Domain>,
    context: usize,
) -> isize {
    let ops = table![
        address_vector::open,
        queue_ops::open_queue,
        endpoint::open,
        unsupported,
        queue_ops::open_counter,
        unsupported,
        unsupported,
        unsupported,
        atomic::query,
        unsupported,
    ];
    call(|| {
        let next_key =
            (Attributes::read(info).domain.mr_mode == FI_MR_BASIC).then_some(AtomicU64::new(1));
        let tables = [ops, table![register, register_vector, register_by_attributes]];
        let head = (FI_CLASS_DOMAIN, context, Object::<Domain>::plain_ops());
        Object::create(out, head, &tables, Domain { regions: Arc::default(), next_key })
    })
}

unsafe extern "C" fn register(
    domain: &Object<Domain>,
    iov_base: *mut u8,
    iov_len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut Object<Registration>,
    context: usize,
) -> isize {
    register_vector(
        domain,
        &iovec { iov_base, iov_len },
        1,
        access,
        offset,
        key,
        flags,
        out,
        context,
    )
}

unsafe extern "C" fn register_vector(
    domain: &Object<Domain>,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut Object<Registration>,
    context: usize,
) -> isize {
    let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context };
    register_by_attributes(domain, &attr, flags, out)
}

unsafe extern "C" fn register_by_attributes(
    domain: &Object<Domain>,
    attr: &fi_mr_attr,
    _flags: u64,
    out: *mut *mut Object<Registration>,
) -> isize {
    call(|| {
        let &[iovec { iov_base, iov_len }] = array(attr.mr_iov, attr.iov_count) else {
            return Err(INVALID);
        };
        let (key, base) = match &domain.next_key {
            Some(next) => (next.fetch_add(1, Relaxed), iov_base as u64),
            None => (attr.requested_key, attr.offset),
        };
        let access = Access {
            read: attr.access & FI_REMOTE_READ != 0,
            write: attr.access & FI_REMOTE_WRITE != 0,
        };
        let is_remote = access.read || access.write;
        if is_remote {
            let region = Region { memory: Target::new(iov_base, iov_len), base, access };
            domain.regions.register(key, region).map_err(|_| Errno(FI_ENOKEY))?;
        }
        let registration =
            Registration { regions: Arc::clone(&domain.regions), key: is_remote.then_some(key) };
        let head = (FI_CLASS_MR, attr.context, Object::<Registration>::plain_ops());
        Object::create(out, head, &[0, key as usize], registration)
    })
}
