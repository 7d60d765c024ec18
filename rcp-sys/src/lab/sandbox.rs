//! Entering the lab. A process with threads cannot enter a user namespace, so it runs itself again.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitCode, Stdio, Termination};
use std::time::Duration;
use std::{env, thread};

use super::error::{Doing, Error, Result};
use super::pipe::Pipe;
use crate::os;

/// Tells a process that was started again which part it plays.
const ROLE: &str = "RCP_LAB_ROLE";
/// The role of the process that builds labs.
const OWNER: &str = "owner";
/// The role of a process that runs one function on a host.
pub(super) const FUNCTION: &str = "function";

/// A test harness exits with 0 also when it ran nothing, so a test that ran says so otherwise.
const TEST_PASSED: i32 = 86;
const TEST_TIME_LIMIT: Duration = Duration::from_secs(180);

/// Moves this program into private namespaces, in which it is root and can build labs.
///
/// The program starts again from `main` with the same arguments, so call this before anything
/// with an effect. It returns `Ok` only there; the outer process exits with the inner one's
/// status. When the inner one ends, so does all that it has started.
///
/// # Errors
///
/// [`Error::Forbidden`] where this user may not make namespaces. The program can go on outside.
pub fn enter() -> Result<()> {
    run_function_if_asked();
    enter_without_processes()
}

/// Like [`enter`], for a program that never calls [`Host::process`](super::Host::process).
///
/// That call sends a function's address to a child. The code that jumps to such an address is not
/// linked into a program that enters this way, so use this in one that is given capabilities.
pub fn enter_without_processes() -> Result<()> {
    if is_inside() {
        return Ok(());
    }
    let mut program = this_program(OWNER, env::args_os().skip(1));
    os::lab::sandbox(&mut program);
    let status = program.spawn().map_err(Error::Forbidden)?.wait().doing("await the program")?;
    process::exit(status.code().unwrap_or(1))
}

/// Runs the body of a `#[test]` in private namespaces, in a process of its own.
///
/// The test starts again from its first line, so this call should be all of it. The body sees
/// no `RCP_*` variable of the user's, and has three minutes.
///
/// ```no_run
/// use rcp_sys::lab::{self, Lab};
///
/// # /*
/// #[test]
/// # */
/// fn hosts_have_names() {
///     lab::test(|| {
///         let lab = Lab::pair().build().unwrap();
///         assert_eq!(lab[1].command("hostname").output().unwrap().stdout, b"h1\n");
///     });
/// }
/// ```
///
/// # Panics
///
/// If the body fails, and where this user may not make namespaces.
#[track_caller]
pub fn test<T: Termination>(body: impl FnOnce() -> T) {
    run_function_if_asked();
    if is_inside() {
        thread::spawn(|| {
            thread::sleep(TEST_TIME_LIMIT);
            eprintln!("the test did not end within {TEST_TIME_LIMIT:?}");
            process::exit(1);
        });
        let passed = body().report() == ExitCode::SUCCESS;
        process::exit(if passed { TEST_PASSED } else { 1 });
    }
    match run_test_again() {
        Ok(code) => assert!(code == Some(TEST_PASSED), "the test failed in the lab"),
        Err(error) => panic!("{error}"),
    }
}

fn run_test_again() -> Result<Option<i32>> {
    // The harness names each test's thread after the test.
    let thread = thread::current();
    let name = thread.name().expect("`lab::test` is called on a test's own thread");
    let arguments = [name, "--exact", "--include-ignored", "--nocapture", "--quiet"];
    let mut test = this_program(OWNER, arguments.map(OsString::from));
    for (variable, _) in env::vars_os() {
        if variable != ROLE && variable.as_encoded_bytes().starts_with(b"RCP_") {
            test.env_remove(variable);
        }
    }
    let (mut reader, writer) = io::pipe().doing("make a pipe")?;
    test.stdin(Stdio::null()).stdout(writer.try_clone().doing("make a pipe")?).stderr(writer);
    os::lab::sandbox(&mut test);
    let mut child = test.spawn().map_err(Error::Forbidden)?;
    drop(test);

    let mut output = Vec::new();
    reader.read_to_end(&mut output).doing("read the test's output")?;
    print!("{}", String::from_utf8_lossy(&output));
    Ok(child.wait().doing("await the test")?.code())
}

/// Whether this process may build labs. What it starts inherits the role, but not the id 1.
pub(super) fn is_inside() -> bool {
    process::id() == 1 && has_role(OWNER)
}

/// In a process that was started for one function, runs that function and exits.
fn run_function_if_asked() {
    if has_role(FUNCTION) {
        let outcome = Pipe::to_parent().and_then(os::lab::Call::serve);
        process::exit(outcome.inspect_err(|error| eprintln!("{error}")).is_err().into());
    }
}

fn has_role(role: &str) -> bool {
    env::var_os(ROLE).is_some_and(|value| value == role)
}

pub(super) fn this_program(role: &str, arguments: impl IntoIterator<Item = OsString>) -> Command {
    // This link leads to the running code even after a rebuild has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(env::args_os().next().unwrap_or_default()).args(arguments).env(ROLE, role);
    command
}

/// What [`drop_privileges`] leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// No capability, like an ordinary user.
    Nothing,
    /// `CAP_NET_RAW` alone.
    NetRaw,
}

/// Takes root's capabilities for good from the calling thread, and from the threads and programs
/// that it starts. Call it inside [`Host::run`](super::Host::run).
pub fn drop_privileges(keep: Keep) -> Result<()> {
    const CAP_NET_RAW: u32 = 13;
    let kept = match keep {
        Keep::Nothing => 0,
        Keep::NetRaw => 1 << CAP_NET_RAW,
    };
    os::lab::keep_capabilities(kept).doing("drop privileges")
}

/// What [`refuse`] withholds from sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refuse {
    /// `SO_BINDTODEVICE`, which took `CAP_NET_RAW` before Linux 5.7.
    BindingToDevices,
    /// A send buffer above `net.core.wmem_default`, as under a kernel that nobody has tuned.
    LargerSendBuffers,
}

/// Has the kernel refuse something for good to the calling thread, and to the threads and
/// programs that it starts. Call it before [`drop_privileges`].
pub fn refuse(what: Refuse) -> Result<()> {
    let options = match what {
        Refuse::BindingToDevices => [libc::SO_BINDTODEVICE, libc::SO_BINDTOIFINDEX],
        Refuse::LargerSendBuffers => [libc::SO_SNDBUF, libc::SO_SNDBUFFORCE],
    };
    options.into_iter().try_for_each(os::lab::refuse_socket_option).doing("filter system calls")
}
