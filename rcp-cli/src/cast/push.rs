//! `rcp-cast push`: starts a receiver on each node through a remote shell, and sends to them.
//!
//! The receivers get a key that exists for this transfer only. It goes over their standard input,
//! so it is in no file or process list. They end when that input closes, so none outlives `push`.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use humantime::format_duration;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rcp_sys::Key;
use tracing::info;

use super::args::PushArgs;
use super::hosts::{HostList, find_outside_brackets};
use super::protocol::TransferId;
use super::send::{self, Audience, Sender};
use crate::command::{Misuse, Status};
use crate::output::printable;
use crate::settings::Settings;

/// How long a remote shell may take to end by itself.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);
const MAX_LINE_BYTES: u64 = 1000;

pub fn run(args: PushArgs) -> Result<Status> {
    let (hosts, dir) = split_destination(args.destination.as_os_str())?;
    let Some(rsh) = shlex::split(&args.rsh).filter(|words| !words.is_empty()) else {
        bail!(Misuse(format!("--rsh '{}' is not a command", args.rsh)));
    };
    if args.dry_run {
        return send::dry_run(&args.paths, &args.selection, Some(&hosts), args.sending);
    }
    if !args.device && args.paths == [Path::new("-")] {
        bail!(Misuse("standard input (-) can be pushed only with --device".into()));
    }
    let audience = Audience::of(&hosts);
    let payload = send::prepare(&args.paths, &args.selection, &audience, args.sending)?;

    let key = Key::generate();
    let group = format!("push-{}", hex::encode(&TransferId::random()?.0[..8]));
    let config =
        Settings { key: None, open: false, ..args.settings.clone() }.config().key(key.clone());
    let sender = Sender::open(payload, audience, &group, args.sending, &config)?;

    // Each shell takes two descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let mut shells = Shells(Vec::new());
    for (seat, (login, name)) in hosts.logins().iter().zip(hosts.names()).enumerate() {
        let mut command = Command::new(&rsh[0]);
        command.args(&rsh[1..]).arg(login).arg(remote_script(&args, &group, name, dir)?);
        let errors =
            shells.start(command, &key).with_context(|| format!("cannot run {}", rsh[0]))?;
        let (excuse, name) = (sender.excuser(), name.to_owned());
        super::spawn("shell", move || {
            excuse(seat, format!("the receiver did not start: {}", last_words(errors, &name)));
        })?;
    }
    let absence = format!(
        "did not come within {}; if {} can log in there, the node may be on another network \
         (see --interface and --link udp)",
        format_duration(args.sending.max_wait),
        rsh[0]
    );
    let report = sender.run(&absence);
    drop(shells);
    report.print(args.sending.json)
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

/// The command line for the remote shell, which may be any of the sh or csh families.
fn remote_script(args: &PushArgs, group: &str, name: &str, dir: &Path) -> Result<OsString> {
    let mut words = vec![OsString::from("recv"), format!("--group={group}").into()];
    words.push(format!("--pushed-as={name}").into());
    words.extend(network_flags(&args.settings)?);
    words.extend(args.privileges.owners.then(|| "--owners".into()));
    words.extend(args.privileges.special_files.then(|| "--special-files".into()));
    words.extend(args.device.then(|| "--device".into()));
    // Led by `./`, no DIR is taken for an option or for standard output.
    words.push(Path::new(".").join(dir).into());

    let mut script = match &args.remote_command {
        Some(command) => command.into(),
        None => {
            let folder = env::current_exe()?.parent().unwrap_or(Path::new("/")).to_owned();
            let search = r#"PATH=$PATH:$0 exec rcp-cast "$@""#;
            quote(["sh".into(), "-c".into(), search.into(), folder.into()])?
        }
    };
    script.push(" ");
    script.push(quote(words)?);
    Ok(script)
}

/// The settings that both ends must share, whether typed or taken from the environment. As flags
/// they outlast `sudo`, and beat whatever the remote environment says.
fn network_flags(settings: &Settings) -> Result<Vec<OsString>> {
    let config = settings.config();
    let shared = Settings {
        interface: config.wanted_interface()?,
        link: Some(config.chosen_link()?),
        ether_type: settings.ether_type,
        peer_timeout: settings.peer_timeout,
        verbose: settings.verbose,
        ..Settings::default()
    };
    // The library does not tell what it takes from these, but the flags read the same text.
    let untyped = [
        settings.ether_type.is_none().then_some(("--ether-type", "RCP_ETHER_TYPE")),
        settings.peer_timeout.is_none().then_some(("--peer-timeout", "RCP_PEER_TIMEOUT")),
    ];
    let inherited = untyped.into_iter().flatten().filter_map(|(flag, variable)| {
        let value = env::var(variable).ok().filter(|value| !value.is_empty())?;
        Some(format!("{flag}={}", value.trim()).into())
    });
    Ok(shared.to_args().into_iter().chain(inherited).collect())
}

fn quote(words: impl IntoIterator<Item = OsString>) -> Result<OsString> {
    let words: Vec<_> = words.into_iter().collect();
    Ok(OsString::from_vec(shlex::bytes::try_join(words.iter().map(|word| word.as_bytes()))?))
}

/// Reads a remote shell's standard error to its end. The last line says why it ended.
fn last_words(errors: ChildStderr, name: &str) -> String {
    let mut errors = BufReader::new(errors);
    let (mut line, mut last) = (Vec::new(), "the remote shell ended without a word".to_owned());
    while (&mut errors).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        let text = String::from_utf8_lossy(&line).trim().to_owned();
        if !text.is_empty() {
            info!("{name}: {}", printable(&text));
            last = text;
        }
        line.clear();
    }
    last
}

/// The running remote shells. Dropping this ends them.
struct Shells(Vec<Child>);

impl Shells {
    fn start(&mut self, mut command: Command, key: &Key) -> io::Result<ChildStderr> {
        let mut shell =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        if let Some(input) = &mut shell.stdin {
            // A shell that has ended already will say why.
            let _ = writeln!(input, "{}", key.to_text().trim());
        }
        let errors = shell.stderr.take().expect("standard error is piped");
        self.0.push(shell);
        Ok(errors)
    }
}

impl Drop for Shells {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|shell| shell.stdin = None);
        let deadline = Instant::now() + EXIT_PATIENCE;
        for shell in &mut self.0 {
            while matches!(shell.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(2));
            }
            let _ = shell.kill().and_then(|()| shell.wait());
        }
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
