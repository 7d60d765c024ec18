//! The names of peers, by their `fi_addr_t`. That is an index, for both types of vector.

use std::ffi::CString;
use std::sync::Arc;

use parking_lot::RwLock;
use rcp_cluster::endpoint::Name;

use crate::abi::{FI_CLASS_AV, fi_av_attr};
use crate::object::{
    INVALID, Object, Result, UNSUPPORTED, array, call, copy_out, counting, table, unsupported,
};

/// An index is never used again, so endpoints can remember what it stands for.
#[derive(Default)]
pub struct AddressVector(RwLock<Vec<Option<Name>>>);

type Handle = Object<Arc<AddressVector>>;

impl AddressVector {
    pub fn name(&self, address: u64) -> Result<Name> {
        self.0.read().get(address as usize).copied().flatten().ok_or(INVALID)
    }
}

pub unsafe extern "C" fn open(
    _domain: usize,
    attr: &fi_av_attr,
    out: *mut *mut Handle,
    context: usize,
) -> isize {
    let ops = table![insert, unsupported, unsupported, remove, look_up, describe];
    call(|| {
        // Processes cannot share one.
        if !attr.name.is_null() {
            return Err(UNSUPPORTED);
        }
        Object::create(out, (FI_CLASS_AV, context, Handle::plain_ops()), &[ops], Arc::default())
    })
}

unsafe extern "C" fn insert(
    vector: &Handle,
    names: *const [u8; Name::LEN],
    count: usize,
    addresses: *mut u64,
) -> isize {
    counting(|| {
        let mut all = vector.0.write();
        for (at, name) in array(names, count).iter().enumerate() {
            if !addresses.is_null() {
                *addresses.add(at) = all.len() as u64;
            }
            all.push(Some(Name(*name)));
        }
        Ok(count)
    })
}

unsafe extern "C" fn remove(vector: &Handle, addresses: *const u64, count: usize) -> isize {
    let forget = |address: &u64| {
        vector.0.write().get_mut(*address as usize).map(|it| *it = None).ok_or(INVALID)
    };
    call(|| array(addresses, count).iter().try_for_each(forget))
}

unsafe extern "C" fn look_up(
    vector: &Handle,
    address: u64,
    name: *mut u8,
    room: &mut usize,
) -> isize {
    call(|| vector.name(address).map(|found| _ = copy_out(&found.0, name, room)))
}

unsafe extern "C" fn describe(
    _: &Handle,
    name: &[u8; Name::LEN],
    text: *mut u8,
    room: &mut usize,
) -> *mut u8 {
    let (own, given) =
        (CString::new(format!("rcp://{}", Name(*name).address())).unwrap_or_default(), *room);
    if !copy_out(own.as_bytes_with_nul(), text, room) && given > 0 {
        *text.add(given - 1) = 0;
    }
    text
}
