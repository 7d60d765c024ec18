//! Socket calls that `nix` lacks, or makes with an allocation.

use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use socket2::{MsgHdr, SockRef};

/// How many frames [`send_gathered`] takes in one call.
pub(crate) const GATHERED_FRAMES: usize = 32;
/// The kernel's limit on the descriptors in one message, `SCM_MAX_FD`.
const MAX_PASSED_DESCRIPTORS: usize = 253;

/// Sets an option to `value`, which must have the layout that the kernel expects of it.
pub(super) fn set_option<T>(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
    value: &T,
) -> nix::Result<()> {
    let (socket, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads at most `len` bytes of `value`.
    let result = unsafe { libc::setsockopt(socket, level, name, (&raw const *value).cast(), len) };
    Errno::result(result).map(drop)
}

/// Reads an option. What an older kernel does not fill in is zero.
///
/// # Safety
///
/// Every bit pattern must be a valid `T`.
pub(super) unsafe fn option<T>(socket: impl AsFd, level: c_int, name: c_int) -> nix::Result<T> {
    let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the kernel writes at most `len` bytes, and the caller vouches for them.
    unsafe {
        Errno::result(libc::getsockopt(socket, level, name, value.as_mut_ptr().cast(), &mut len))?;
        Ok(value.assume_init())
    }
}

/// Binds to `address`, one of the kernel's `sockaddr_*` structures.
pub(super) fn bind<T>(socket: impl AsFd, address: &T) -> nix::Result<()> {
    let (socket, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads at most `len` bytes of `address`.
    Errno::result(unsafe { libc::bind(socket, (&raw const *address).cast(), len) }).map(drop)
}

/// Has unicast leave by one interface, in IPv4 and, if the socket has that, in IPv6.
pub(crate) fn set_unicast_interface(socket: impl AsFd, index: u32, ipv6: bool) -> nix::Result<()> {
    set_option(&socket, libc::IPPROTO_IP, libc::IP_UNICAST_IF, &index.to_be())?;
    if ipv6 {
        set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_UNICAST_IF, &index.to_be())?;
    }
    Ok(())
}

/// Of the sockets that share a port by `SO_REUSEPORT`, has the oldest receive all unicast.
pub(crate) fn steer_to_oldest(socket: impl AsFd) -> nix::Result<()> {
    let mut first = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut first };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}

/// Whether something that the socket has sent still waits in a queue of this host.
pub(crate) fn has_queued_output(socket: impl AsFd) -> bool {
    let mut bytes: c_int = 0;
    // SAFETY: this request, which sockets know as SIOCOUTQ, writes one `int`.
    let result = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    result == 0 && bytes > 0
}

/// How many datagrams have found the socket's receive buffer full.
pub(crate) fn receive_overflows(socket: impl AsFd) -> u32 {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    // SAFETY: any bits are an array of integers.
    unsafe { option::<[u32; DROPS + 1]>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO) }
        .map_or(0, |memory| memory[DROPS])
}

/// Sends frames, each gathered from its parts, in one call that does not block. Returns how many
/// went, or the error of the first.
pub(crate) fn send_gathered<'a>(
    socket: impl AsFd,
    frames: impl Iterator<Item = [&'a [u8]; 4]>,
) -> nix::Result<usize> {
    let mut vectors = [const { MaybeUninit::<[libc::iovec; 4]>::uninit() }; GATHERED_FRAMES];
    let mut messages = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; GATHERED_FRAMES];
    let mut count = 0;
    for ((vector, message), parts) in vectors.iter_mut().zip(&mut messages).zip(frames) {
        let used = parts.iter().rposition(|part| !part.is_empty()).map_or(0, |last| last + 1);
        let vector = vector.write(parts.map(|part| libc::iovec {
            iov_base: part.as_ptr().cast_mut().cast(),
            iov_len: part.len(),
        }));
        // SAFETY: all zeros is a message with no address, data or control data.
        let header = &mut message.write(unsafe { mem::zeroed() }).msg_hdr;
        header.msg_iov = vector.as_mut_ptr();
        header.msg_iovlen = used as _;
        count += 1;
    }
    let (socket, messages) = (socket.as_fd().as_raw_fd(), messages.as_mut_ptr().cast());
    // SAFETY: `count` messages are initialised. They point into `vectors`, and those into
    // slices that outlive the call, which the kernel only reads.
    let sent = unsafe { libc::sendmmsg(socket, messages, count, libc::MSG_DONTWAIT as _) };
    Errno::result(sent).map(|sent| sent as usize)
}

/// Sends datagrams of `size` bytes, but for the last, that lie back to back, on a connected socket.
pub(crate) fn send_segmented(socket: impl AsFd, datagrams: &[u8], size: u16) -> io::Result<()> {
    // SAFETY: these two only compute lengths, and all zeros is a valid header.
    let (start, len, mut header) = unsafe {
        (libc::CMSG_LEN(0) as usize, libc::CMSG_LEN(2) as usize, mem::zeroed::<libc::cmsghdr>())
    };
    (header.cmsg_len, header.cmsg_level) = (len as _, libc::SOL_UDP);
    header.cmsg_type = libc::UDP_SEGMENT;
    let mut control = [0; 2 * size_of::<libc::cmsghdr>()];
    // SAFETY: the array is longer than the header, which has no gaps between its fields.
    unsafe { control.as_mut_ptr().cast::<libc::cmsghdr>().write_unaligned(header) };
    control[start..len].copy_from_slice(&size.to_ne_bytes());
    let parts = [IoSlice::new(datagrams)];
    let message = MsgHdr::new().with_buffers(&parts).with_control(&control[..len]);
    SockRef::from(&socket).sendmsg(&message, 0).map(drop)
}

/// Receives a message and the first descriptor that came with it. Any others are closed.
pub(crate) fn receive_with_descriptor(
    socket: impl AsFd,
    buffer: &mut [u8],
) -> nix::Result<(usize, Option<OwnedFd>)> {
    // With less room, descriptors could be installed in this process but not reported.
    let mut control = nix::cmsg_space!([RawFd; MAX_PASSED_DESCRIPTORS]);
    let mut buffers = [IoSliceMut::new(buffer)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let socket = socket.as_fd().as_raw_fd();
    let message = recvmsg::<()>(socket, &mut buffers, Some(&mut control), flags)?;
    let mut descriptors = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(passed) = control {
            // SAFETY: the kernel has just made these descriptors, and nothing else knows them.
            descriptors.extend(passed.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((message.bytes, descriptors.into_iter().next()))
}

/// Sends one frame without blocking. The C library's `send` adds two atomic operations, for
/// thread cancellation, which show in a round trip.
#[inline]
pub(crate) fn send_frame(socket: impl AsFd, frame: &[u8]) -> nix::Result<()> {
    let (socket, flags) = (socket.as_fd().as_raw_fd(), libc::MSG_DONTWAIT);
    // SAFETY: the kernel reads at most `frame.len()` bytes, and is given no address.
    let sent = unsafe {
        libc::syscall(libc::SYS_sendto, socket, frame.as_ptr(), frame.len(), flags, 0usize, 0usize)
    };
    Errno::result(sent).map(drop)
}
