//! The standard input of a receiver that `push` has started.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use rcp_sys::Key;
use zeroize::Zeroizing;

use super::exit::Exit;
use crate::cast::protocol::Invitation;
use crate::cast::threads;

/// Reads the two lines that `push` sends, and arranges to end when `push` does.
pub fn serve(exit: Arc<Exit>) -> Result<(Key, Invitation)> {
    let read_line = || {
        let mut line = Zeroizing::new(String::new());
        io::stdin().read_line(&mut line).map(|_| line)
    };
    let key = read_line()?.parse();
    let key = key.context("no key came on standard input; is the remote shell run with -n?")?;
    let invitation = serde_json::from_str(&read_line()?)
        .context("the sender is of another version; run the same rcp-cast on both")?;
    threads::spawn("push", move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        exit.now("rcp-cast push has ended");
    })?;
    Ok((key, invitation))
}
