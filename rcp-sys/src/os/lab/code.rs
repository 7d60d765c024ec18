//! Names a function to another process of the same executable.

use std::io;
use std::mem::transmute;

use nix::unistd::{Pid, getppid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::lab::Pipe;

type Trampoline = fn(usize, Value, Pipe) -> io::Result<()>;

/// A function with its argument. Addresses count from [`origin`], as processes load anywhere.
#[derive(Serialize, Deserialize)]
pub(crate) struct Call {
    trampoline: usize,
    function: usize,
    argument: Value,
}

impl Call {
    pub(crate) fn new<A>(function: fn(A, Pipe), argument: A) -> io::Result<Self>
    where
        A: Serialize + DeserializeOwned,
    {
        Ok(Self {
            trampoline: (trampoline::<A> as Trampoline as usize).wrapping_sub(origin()),
            function: (function as usize).wrapping_sub(origin()),
            argument: serde_json::to_value(argument)?,
        })
    }

    /// Runs the call that the lab's first process sends on `parent`.
    pub(crate) fn serve(mut parent: Pipe) -> io::Result<()> {
        // SAFETY: `getauxval` only reads the table that the kernel gave this process.
        let gained_privileges = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        // Whoever starts a program with file capabilities must not choose which code it runs.
        if gained_privileges || getppid() != Pid::from_raw(1) {
            return Err(io::Error::other("this process was not started by a lab"));
        }
        let call: Self = parent.recv()?;
        let address = call.trampoline.wrapping_add(origin());
        // SAFETY: the parent runs this same executable, and took the offset from a `Trampoline`.
        let trampoline = unsafe { transmute::<usize, Trampoline>(address) };
        trampoline(call.function.wrapping_add(origin()), call.argument, parent)
    }
}

fn trampoline<A: DeserializeOwned>(address: usize, argument: Value, pipe: Pipe) -> io::Result<()> {
    // SAFETY: `Call::new` paired this instance of the trampoline with a function of this type.
    let function = unsafe { transmute::<usize, fn(A, Pipe)>(address) };
    function(serde_json::from_value(argument)?, pipe);
    Ok(())
}

fn origin() -> usize {
    static ORIGIN: u8 = 0;
    (&raw const ORIGIN).addr()
}
