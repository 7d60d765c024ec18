//! System calls that fail as they would under another kernel or its settings.

use std::ffi::c_int;
use std::io;
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};
use nix::errno::Errno;

/// Makes setting this `SOL_SOCKET` option fail with `EPERM`, in the calling thread and in the
/// threads and programs that it starts. It takes `CAP_SYS_ADMIN`.
pub(crate) fn refuse_socket_option(option: c_int) -> io::Result<()> {
    let low_half = if cfg!(target_endian = "big") { 4 } else { 0 };
    let argument = |index: usize| offset_of!(seccomp_data, args) + 8 * index + low_half;
    let instruction = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let skip_unless = |value: c_int, count| instruction(BPF_JMP | BPF_JEQ, value as u32, count);
    let mut filter = [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_setsockopt as c_int, 5),
        load(argument(1)),
        skip_unless(libc::SOL_SOCKET, 3),
        load(argument(2)),
        skip_unless(option, 1),
        instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel copies `program`, and the instructions that it points to.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) })?;
    Ok(())
}
