//! The `bpf` system call, as far as an XDP program needs it.

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use zerocopy::{Immutable, IntoBytes};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;

const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const F_XDP_HAS_FRAGS: u32 = 1 << 5;

/// `struct bpf_insn`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Instruction {
    pub code: u8,
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

/// Where in the receive path an XDP program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    /// After the kernel has made its own packet of the frame. Every device has this.
    Generic = 1 << 1,
    /// In the driver.
    Driver = 1 << 2,
}

/// A table of `V`s by number, which a program and this process share.
#[derive(Debug)]
pub(crate) struct Map<V> {
    descriptor: OwnedFd,
    values: PhantomData<V>,
}

impl Map<bool> {
    /// Flags, all clear.
    pub(crate) fn of_flags(entries: u32) -> nix::Result<Self> {
        Self::create(MAP_TYPE_ARRAY, entries)
    }
}

impl Map<RawFd> {
    /// `AF_XDP` sockets, by receive queue.
    pub(crate) fn of_sockets(entries: u32) -> nix::Result<Self> {
        Self::create(MAP_TYPE_XSKMAP, entries)
    }

    /// Empties an entry, whether or not it has a socket.
    pub(crate) fn remove(&self, key: u32) -> nix::Result<()> {
        self.change(MAP_DELETE_ELEM, key, None)
    }
}

impl<V: IntoBytes + Immutable> Map<V> {
    fn create(kind: u32, entries: u32) -> nix::Result<Self> {
        let attributes = [kind, size_of::<u32>() as u32, size_of::<V>() as u32, entries];
        // SAFETY: the attributes hold no address, and the command makes a descriptor.
        let descriptor = unsafe { OwnedFd::from_raw_fd(bpf(MAP_CREATE, &attributes)?) };
        Ok(Self { descriptor, values: PhantomData })
    }

    pub(crate) fn set(&self, key: u32, value: V) -> nix::Result<()> {
        self.change(MAP_UPDATE_ELEM, key, Some(&value))
    }

    fn change(&self, command: u32, key: u32, value: Option<&V>) -> nix::Result<()> {
        #[derive(IntoBytes, Immutable)]
        #[repr(C)]
        struct Attributes {
            map: RawFd,
            padding: u32,
            key: u64,
            value: u64,
        }
        let attributes = Attributes {
            map: self.as_raw_fd(),
            padding: 0,
            key: &raw const key as u64,
            value: value.map_or(0, |value| &raw const *value as u64),
        };
        // SAFETY: the key and the value have the sizes with which the map was made.
        unsafe { bpf(command, &attributes) }.map(drop)
    }
}

impl<V> AsRawFd for Map<V> {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }
}

/// An XDP program that the kernel has verified.
#[derive(Debug)]
pub(crate) struct Program(OwnedFd);

impl Program {
    /// With `multi_buffer`, the program also takes frames that lie in several pages.
    pub(crate) fn load(instructions: &[Instruction], multi_buffer: bool) -> nix::Result<Self> {
        #[derive(Default, IntoBytes, Immutable)]
        #[repr(C)]
        struct Attributes {
            kind: u32,
            count: u32,
            instructions: u64,
            license: u64,
            log: [u64; 2],
            kernel_version: u32,
            flags: u32,
            name: [u8; 16],
        }
        let attributes = Attributes {
            kind: PROG_TYPE_XDP,
            count: instructions.len() as u32,
            instructions: instructions.as_ptr() as u64,
            license: c"MIT OR Apache-2.0".as_ptr() as u64,
            flags: if multi_buffer { F_XDP_HAS_FRAGS } else { 0 },
            name: *b"rcp\0\0\0\0\0\0\0\0\0\0\0\0\0",
            ..Attributes::default()
        };
        // SAFETY: both addresses are valid for the call, and the command makes a descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &attributes)?) }))
    }

    /// Runs the program on an interface until the descriptor is closed, as it is when the process
    /// dies. This never replaces another program.
    pub(crate) fn attach(&self, interface: u32, hook: Hook) -> nix::Result<OwnedFd> {
        let attributes = [self.0.as_raw_fd() as u32, interface, ATTACH_TYPE_XDP, hook as u32];
        // SAFETY: the attributes hold no address, and the command makes a descriptor.
        Ok(unsafe { OwnedFd::from_raw_fd(bpf(LINK_CREATE, &attributes)?) })
    }
}

/// `attributes` is the start of the command's part of `union bpf_attr`. The rest counts as zero.
///
/// # Safety
///
/// Every address in `attributes` must be valid for what the command does with it.
unsafe fn bpf(command: u32, attributes: &(impl IntoBytes + Immutable)) -> nix::Result<RawFd> {
    let bytes = attributes.as_bytes();
    // SAFETY: these commands only read the attributes, and the caller vouches for their content.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, bytes.as_ptr(), bytes.len()) };
    Errno::result(result).map(|result| result as RawFd)
}
