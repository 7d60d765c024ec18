//! `rcp-cast push`: starts a receiver on each node through a remote shell, and sends to them.
//!
//! The receivers get a key that exists for this transfer only. It goes over their standard input,
//! so it is in no file or process list. They end when that input closes, so none outlives `push`.

mod bootstrap;
mod launch;
mod logins;
mod script;
mod shells;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use humantime::format_duration;
use rcp_sys::Key;
use zeroize::Zeroizing;

use self::bootstrap::Bootstrap;
use self::launch::{Launcher, Node};
use self::logins::Logins;
use self::script::remote_script;
use self::shells::Shells;
use super::args::PushArgs;
use super::protocol::{PipeEnd, TransferId, UNVERIFIED_PIPE, unreachable_remedy};
use super::send::{self, Job, Payload, Recipients, Report, Sender};
use crate::cast::threads;
use crate::command::{Misuse, Status};
use crate::host_list::{HostList, find_outside_brackets};
use crate::open_files::allow_many_files;
use crate::settings::Settings;

pub fn run(args: PushArgs) -> Result<Status> {
    let (destination, paths) = args.operands.split_last().expect("one is required");
    let (hosts, dir) = split_destination(destination.as_os_str())?;
    let Some(rsh) = shlex::split(&args.rsh).filter(|words| !words.is_empty()) else {
        bail!(Misuse(format!("--rsh '{}' is not a command", args.rsh)));
    };
    if !args.device && !args.dry_run && send::is_pipe(paths, &args.selection) {
        bail!(Misuse("standard input (-) and --exec can be pushed only with --device".into()));
    }
    let job = Job {
        paths,
        selection: &args.selection,
        recipients: &Recipients::of(&hosts),
        options: args.sending,
        is_dry_run: args.dry_run,
    };
    job.run(|payload| transfer(payload, &args, &rsh, &hosts, dir))
}

fn transfer(
    payload: Payload,
    args: &PushArgs,
    rsh: &[String],
    hosts: &HostList,
    dir: &Path,
) -> Result<Report> {
    if matches!(&payload, Payload::Pipe(pipe) if pipe.end == PipeEnd::Unverified) {
        bail!(Misuse(UNVERIFIED_PIPE.into()));
    }

    let key = Key::generate();
    let group = format!("push-{}", hex::encode(&TransferId::random()?.0[..8]));
    let config =
        Settings { key: None, open: false, ..args.settings.clone() }.config().key(key.clone());
    let recipients = Recipients::of(hosts);
    let sender = Sender::open(payload, recipients, &group, args.port, args.sending, &config)?;
    let invitation = serde_json::to_string(&sender.invitation())?;
    let launcher = Arc::new(Launcher {
        rsh: rsh.to_vec(),
        bootstrap: args.remote_command.is_none().then(Bootstrap::new).transpose()?,
        secrets: Zeroizing::new(format!("{}\n{invitation}\n", key.to_text().trim())),
        gathering: sender.gathering(),
        logins: Logins::new(),
        shells: Shells::new(),
    });

    // Each shell takes two descriptors.
    allow_many_files()?;
    for (slot, (login, name)) in hosts.logins().iter().zip(hosts.names()).enumerate() {
        let script = remote_script(args, &group, name, dir)?;
        let node = Node { slot, name: name.to_owned(), login: login.clone(), script };
        let launcher = Arc::clone(&launcher);
        threads::spawn("shell", move || launcher.run(&node))?;
    }
    let report = sender.run(&format!(
        "did not come within {}; if {} can log in there, {}",
        format_duration(args.sending.max_wait),
        rsh[0],
        unreachable_remedy(args.port)
    ));
    launcher.shells.end();
    Ok(report)
}

fn split_destination(destination: &OsStr) -> Result<(HostList, &Path), Misuse> {
    let bytes = destination.as_bytes();
    let Some(colon) = find_outside_brackets(bytes, b":") else {
        let shown = destination.display();
        return Err(Misuse(format!("'{shown}' is not HOSTS:DIR; write it like 'node[1-8]:/data'")));
    };
    let hosts = HostList::parse(&String::from_utf8_lossy(&bytes[..colon])).map_err(Misuse)?;
    // A remote shell starts in the home folder, which quoting would keep `~` from naming.
    let dir = Path::new(OsStr::from_bytes(&bytes[colon + 1..]));
    match dir.strip_prefix("~") {
        Ok(inside_home) => Ok((hosts, inside_home)),
        Err(_) if dir.as_os_str().as_bytes().starts_with(b"~") => Err(Misuse(format!(
            "'{}' is not expanded on the nodes; write its full path",
            dir.display()
        ))),
        Err(_) => Ok((hosts, dir)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(text: &str) -> (String, &Path) {
        let (hosts, dir) = split_destination(OsStr::new(text)).unwrap();
        (hosts.logins().join(" "), dir)
    }

    #[test]
    fn the_destination_splits_at_the_first_colon_outside_brackets() {
        assert_eq!(split("root@n[1-2]:/a:b"), ("root@n1 root@n2".into(), Path::new("/a:b")));
        assert_eq!(split("[fd00::1]:~/in"), ("fd00::1".into(), Path::new("in")));
        assert_eq!(split("n1:"), ("n1".into(), Path::new("")));
        assert!(split_destination(OsStr::new("n[1-2]")).unwrap_err().0.contains("HOSTS:DIR"));
    }
}
