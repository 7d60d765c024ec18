//! Sends each line of its input once, and every member of a group prints it.
//!
//! ```sh
//! node2$ cargo run --example group -- listen news
//! node3$ cargo run --example group -- listen news
//! node1$ ls | cargo run --example group -- announce news 2
//! ```

use std::time::Duration;
use std::{env, io};

use anyhow::{Result, bail};
use rcp_sys::{GroupReceiver, GroupSender, Slow};

fn main() -> Result<()> {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, role, group] if role == "listen" => listen(group),
        [_, role, group, members] if role == "announce" => announce(group, members.parse()?),
        _ => bail!("usage: group listen NAME | group announce NAME MEMBERS"),
    }
}

fn announce(group: &str, members: usize) -> Result<()> {
    // With `Slow::Drop`, a member that lags would be left behind, and told.
    let sender = GroupSender::bind(group, Slow::Wait)?;
    sender.wait_for_count(members, Duration::from_secs(30))?;
    for line in io::stdin().lines() {
        sender.send(line?.as_bytes())?;
    }
    // This returns when every member has every line, or names those that do not.
    Ok(sender.close()?)
}

/// Follows any number of senders, which may come and go.
fn listen(group: &str) -> Result<()> {
    let member = GroupReceiver::join(group)?;
    loop {
        let (line, origin) = member.recv_bytes()?;
        println!("{} {} {:?}", origin.sender, origin.index, String::from_utf8_lossy(&line));
    }
}
