//! Two requests to a block device. No other file of the commands has `unsafe`.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;

nix::ioctl_none!(blkrrpart, 0x12, 95);
nix::ioctl_read_bad!(blksszget, nix::request_code_none!(0x12, 104), c_int);

/// The size of its logical sectors, in which a partition table counts.
pub fn sector_bytes(device: &File) -> nix::Result<u64> {
    let mut bytes = 0;
    // SAFETY: the request writes one `int`.
    unsafe { blksszget(device.as_raw_fd(), &raw mut bytes) }?;
    Ok(bytes as u64)
}

pub fn reread_partitions(device: &File) -> nix::Result<()> {
    // SAFETY: the request has no argument.
    unsafe { blkrrpart(device.as_raw_fd()) }.map(drop)
}
