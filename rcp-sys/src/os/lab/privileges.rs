//! Capabilities of a thread.

use std::io;

use nix::errno::Errno;

/// Takes all capabilities but those in the bit set `kept` from the calling thread, and from the
/// threads and programs that it starts.
pub(crate) fn keep_capabilities(kept: u64) -> io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    const THIS_THREAD: u32 = 0;

    // A program that root starts gets the whole bounding set back.
    for capability in (0..64).filter(|bit| kept >> bit & 1 == 0) {
        // SAFETY: this `prctl` takes a number and no pointer.
        let result = unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability as libc::c_ulong) };
        match Errno::result(result) {
            Ok(_) | Err(Errno::EINVAL) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    let mut header = [VERSION_3, THIS_THREAD];
    let effective_permitted_inheritable =
        [kept as u32, (kept >> 32) as u32].map(|half| [half, half, 0]);
    // SAFETY: the arrays have the layout of the header and of the two halves of version 3.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_capset, &raw mut header, &raw const effective_permitted_inheritable)
    })?;
    Ok(())
}
