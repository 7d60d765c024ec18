//! Settings, from code and from the environment.

use std::panic::RefUnwindSafe;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;
use std::{env, fmt, io};

use rcp_core::{MAX_MESSAGE_LIMIT, MIN_MESSAGE_LIMIT, Settings};

use crate::host_table::Hosts;
use crate::wait::{Interrupt, WaitSettings};
use crate::wording::{ETHER_TYPE, LINK, NAME, PEER_TIMEOUT};
use crate::{Error, Key, Wait};

/// The first of the two EtherTypes that IEEE 802 sets aside for local experiments.
const DEFAULT_ETHER_TYPE: u16 = 0x88B5;
/// In an Ethernet header, a smaller number is a length.
const MIN_ETHER_TYPE: u16 = 0x0600;
const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(10);
const MAX_NAME_BYTES: usize = 253;

/// The way frames reach other hosts. Peers on the same host use shared memory on any of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    /// Raw Ethernet alone, through a packet socket. It needs `CAP_NET_RAW`.
    Packet,
    /// The same frames through AF_XDP.
    Xdp,
    /// UDP alone, which needs no privilege and crosses routers.
    Udp,
    /// Raw frames where they are permitted, and UDP beside or instead of them.
    #[default]
    Auto,
}

impl FromStr for LinkKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut kinds = [Self::Auto, Self::Packet, Self::Xdp, Self::Udp].into_iter();
        let kind = kinds.find(|kind| text.trim().eq_ignore_ascii_case(&kind.to_string()));
        kind.ok_or_else(|| bad_setting(LINK.text(), text, "auto, packet, xdp or udp"))
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Packet => "packet",
            Self::Xdp => "xdp",
            Self::Udp => "udp",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Protection {
    Key(Key),
    KeyFile(PathBuf),
    Open,
}

/// Settings for a socket. What is not set here is read from the environment when it binds.
///
/// ```no_run
/// use rcp_sys::{Config, RcpSocket, Wait};
///
/// let config = Config::new().interface("eth1").key_file("/run/job/key").wait(Wait::Spin);
/// let socket = RcpSocket::bind_with(":7000", &config)?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Config {
    interface: Option<String>,
    link: Option<LinkKind>,
    ether_type: Option<u16>,
    protection: Option<Protection>,
    hosts_file: Option<PathBuf>,
    name: Option<String>,
    peer_timeout: Option<Duration>,
    max_message: Option<usize>,
    max_peers: Option<usize>,
    wait: WaitSettings,
    worker: usize,
    without_background: bool,
    waits_for_listener: bool,
}

impl Config {
    /// Leaves everything to the environment and the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The interface, by name or by subnet, or up to eight with commas between (`RCP_INTERFACE`).
    ///
    /// The default is the only Ethernet interface that is up, or else the one with the default route.
    pub fn interface(self, name_or_subnet: impl Into<String>) -> Self {
        Self { interface: Some(name_or_subnet.into()), ..self }
    }

    /// The link (`RCP_LINK`). The default is [`LinkKind::Auto`].
    pub fn link(self, link: LinkKind) -> Self {
        Self { link: Some(link), ..self }
    }

    /// The EtherType of raw frames (`RCP_ETHER_TYPE`, in hexadecimal). The default is 0x88B5.
    pub fn ether_type(self, ether_type: u16) -> Self {
        Self { ether_type: Some(ether_type), ..self }
    }

    /// The cluster key.
    pub fn key(self, key: Key) -> Self {
        Self { protection: Some(Protection::Key(key)), ..self }
    }

    /// The key's file (`RCP_KEY_FILE`). The default is `~/.config/rcp/key`, then `/etc/rcp/key`.
    pub fn key_file(self, path: impl Into<PathBuf>) -> Self {
        Self { protection: Some(Protection::KeyFile(path.into())), ..self }
    }

    /// Uses no key (`RCP_OPEN=1`): anyone on the link can read, forge and disrupt the traffic.
    pub fn open(self) -> Self {
        Self { protection: Some(Protection::Open), ..self }
    }

    /// The table of names and MAC addresses (`RCP_HOSTS`). The default is `/etc/ethers`, if present.
    pub fn hosts_file(self, path: impl Into<PathBuf>) -> Self {
        Self { hosts_file: Some(path.into()), ..self }
    }

    /// The name that this node answers to (`RCP_NAME`). The default is the host name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How long a peer may be silent before it counts as dead (`RCP_PEER_TIMEOUT`). The default is 10 s.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// The longest message to send or accept, from 32 KiB to 2 GiB. The default is 64 MiB.
    pub fn max_message(self, bytes: usize) -> Self {
        Self { max_message: Some(bytes), ..self }
    }

    /// The most peers, streams or members that one port has at a time. The default is 16,384.
    pub fn max_peers(self, peers: usize) -> Self {
        Self { max_peers: Some(peers), ..self }
    }

    /// How blocking calls wait.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait: WaitSettings { wait, ..self.wait }, ..self }
    }

    /// Lets blocking calls be interrupted. One that waits runs `check` every 50 ms, on its own
    /// thread and with no lock held, and fails with [`Interrupted`](io::ErrorKind::Interrupted) if
    /// that returns true. As after a timeout, what was queued stays queued.
    ///
    /// ```no_run
    /// use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    ///
    /// static STOP: AtomicBool = AtomicBool::new(false); // set by a signal handler or a thread
    /// let config = rcp_sys::Config::new().interrupt_when(|| STOP.load(Relaxed));
    /// ```
    pub fn interrupt_when(
        self,
        check: impl Fn() -> bool + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        let interrupt = Some(Interrupt::new(check));
        Self { wait: WaitSettings { interrupt, ..self.wait }, ..self }
    }

    /// Which of the process's workers on this interface runs the socket. The default is 0.
    ///
    /// A worker is an event loop with its own lock and receive queue, so threads whose sockets have
    /// different numbers do not hold each other up. The xdp link has room for only one.
    pub fn worker(self, number: usize) -> Self {
        Self { worker: number, ..self }
    }

    /// Whether a thread keeps the protocol going between calls, as it does by default. Without
    /// it no message is corked, and peers give up unless calls come within their timeout.
    pub fn background(self, enabled: bool) -> Self {
        Self { without_background: !enabled, ..self }
    }

    /// Whether `connect` keeps trying for the peer timeout when it is told that nobody has the port,
    /// so that either end may start first. By default it is refused at once, as with TCP.
    pub fn wait_for_listener(self, enabled: bool) -> Self {
        Self { waits_for_listener: enabled, ..self }
    }

    /// The link that a socket with these settings would use.
    #[doc(hidden)]
    pub fn chosen_link(&self) -> io::Result<LinkKind> {
        Ok(or_variable(self.link, "RCP_LINK", str::parse)?.unwrap_or_default())
    }

    /// The key that a socket with these settings would use; `None` if it would be open.
    #[doc(hidden)]
    pub fn chosen_key(&self) -> io::Result<Option<Key>> {
        let is_open = || or_variable(None, "RCP_OPEN", parse_switch);
        match self.wanted_protection() {
            Some(Protection::Key(key)) => Ok(Some(key)),
            Some(Protection::KeyFile(path)) => Key::read(path).map(Some),
            Some(Protection::Open) => Ok(None),
            None if is_open()? == Some(true) => Ok(None),
            None => Ok(Some(Key::find()?)),
        }
    }

    /// The file that a socket with these settings would look for its key in first.
    #[doc(hidden)]
    pub fn first_key_file(&self) -> Option<PathBuf> {
        match self.wanted_protection() {
            Some(Protection::KeyFile(path)) => Some(path),
            _ => Key::default_path(),
        }
    }

    fn wanted_protection(&self) -> Option<Protection> {
        self.protection.clone().or_else(|| path_variable("RCP_KEY_FILE").map(Protection::KeyFile))
    }

    /// The name or subnet of the interface that is asked for, if one is.
    #[doc(hidden)]
    pub fn wanted_interface(&self) -> io::Result<Option<String>> {
        Ok(or_variable(self.interface.clone(), "RCP_INTERFACE", |text| Ok(text.to_owned()))?)
    }

    /// The name that a socket with these settings would answer to.
    #[doc(hidden)]
    pub fn chosen_name(&self) -> io::Result<String> {
        let name = match or_variable(self.name.clone(), "RCP_NAME", |text| Ok(text.to_owned()))? {
            Some(name) => name,
            None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        };
        if !(1..=MAX_NAME_BYTES).contains(&name.len())
            || name.contains(|c: char| c.is_control() || c.is_whitespace() || c == ':')
        {
            let expected = "1 to 253 bytes without spaces, colons or control characters";
            return Err(bad_setting(NAME.text(), name, expected).into());
        }
        Ok(name)
    }

    /// Fills in the gaps, and checks the whole.
    pub(crate) fn settle(&self) -> io::Result<Choices> {
        let hosts_file = self.hosts_file.clone().or_else(|| path_variable("RCP_HOSTS"));
        let link = self.chosen_link()?;
        // The table holds MAC addresses, which are of no use on the UDP link.
        let hosts = Hosts::open(hosts_file.filter(|_| link != LinkKind::Udp))?;
        Ok(Choices {
            link,
            interface: self.wanted_interface()?,
            ether_type: self.chosen_ether_type()?,
            hosts,
            name: self.chosen_name()?,
            wait: self.wait.clone(),
            worker: self.worker,
            background: !self.without_background,
            waits_for_listener: self.waits_for_listener,
            protocol: self.protocol_settings()?,
        })
    }

    /// The EtherType that is asked for, if one is.
    #[doc(hidden)]
    pub fn wanted_ether_type(&self) -> Result<Option<u16>, Error> {
        let typed = self.ether_type.map(check_ether_type).transpose()?;
        or_variable(typed, "RCP_ETHER_TYPE", Self::parse_ether_type)
    }

    /// The peer timeout that is asked for, if one is.
    #[doc(hidden)]
    pub fn wanted_peer_timeout(&self) -> Result<Option<Duration>, Error> {
        let typed = self.peer_timeout.map(check_peer_timeout).transpose()?;
        or_variable(typed, "RCP_PEER_TIMEOUT", Self::parse_peer_timeout)
    }

    /// Reads an EtherType as its flag and its variable give it.
    #[doc(hidden)]
    pub fn parse_ether_type(text: &str) -> Result<u16, Error> {
        let number = u16::from_str_radix(text.trim().to_lowercase().trim_start_matches("0x"), 16);
        check_ether_type(number.map_err(|_| bad_ether_type(text))?)
    }

    /// Reads a peer timeout as its flag and its variable give it.
    #[doc(hidden)]
    pub fn parse_peer_timeout(text: &str) -> Result<Duration, Error> {
        check_peer_timeout(humantime::parse_duration(text).map_err(|_| bad_peer_timeout(text))?)
    }

    pub(crate) fn chosen_ether_type(&self) -> Result<u16, Error> {
        Ok(self.wanted_ether_type()?.unwrap_or(DEFAULT_ETHER_TYPE))
    }

    fn protocol_settings(&self) -> io::Result<Settings> {
        let mut settings = Settings::new(None);
        if let Some(timeout) = self.wanted_peer_timeout()? {
            settings.peer_timeout = timeout.into();
        }
        settings.max_message = self.max_message.unwrap_or(settings.max_message);
        if !(MIN_MESSAGE_LIMIT..=MAX_MESSAGE_LIMIT).contains(&settings.max_message) {
            return Err(bad_setting(
                "`Config::max_message`",
                settings.max_message,
                "32 KiB to 2 GiB",
            )
            .into());
        }
        settings.max_peers = self.max_peers.unwrap_or(settings.max_peers);
        if settings.max_peers == 0 {
            return Err(bad_setting("`Config::max_peers`", 0, "1 or more").into());
        }
        settings.key = self.chosen_key()?.map(|key| key.0);
        Ok(settings)
    }
}

/// A [`Config`] with nothing left open.
#[derive(Clone, Debug)]
pub(crate) struct Choices {
    pub link: LinkKind,
    pub interface: Option<String>,
    pub ether_type: u16,
    pub hosts: Hosts,
    pub name: String,
    pub wait: WaitSettings,
    pub worker: usize,
    pub background: bool,
    pub waits_for_listener: bool,
    pub protocol: Settings,
}

/// Every variable that can fill a gap in a [`Config`].
const VARIABLES: [&str; 9] = [
    "RCP_LINK",
    "RCP_INTERFACE",
    "RCP_ETHER_TYPE",
    "RCP_KEY_FILE",
    "RCP_OPEN",
    "RCP_HOSTS",
    "RCP_NAME",
    "RCP_PEER_TIMEOUT",
    "HOME",
];

/// Their values at one time.
#[derive(PartialEq)]
pub(crate) struct Environment([Option<PathBuf>; VARIABLES.len()]);

impl Environment {
    pub fn current() -> Self {
        Self(VARIABLES.map(path_variable))
    }
}

impl Choices {
    /// Whether a peer may open a session by UDP. That takes a key, unless UDP is asked for.
    pub fn takes_calls_over_ip(&self) -> bool {
        self.link == LinkKind::Udp || (self.link == LinkKind::Auto && self.protocol.key.is_some())
    }
}

/// `chosen`, or else the environment variable. An empty one counts as unset.
fn or_variable<T>(
    chosen: Option<T>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    match (chosen, path_variable(name)) {
        (None, Some(value)) => parse(value.to_string_lossy().trim()).map(Some),
        (chosen, _) => Ok(chosen),
    }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    debug_assert!(VARIABLES.contains(&name), "streams would share a port though {name} differs");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn check_ether_type(number: u16) -> Result<u16, Error> {
    if number < MIN_ETHER_TYPE { Err(bad_ether_type(format!("{number:#06x}"))) } else { Ok(number) }
}

fn bad_ether_type(value: impl ToString) -> Error {
    let expected = "a hexadecimal number from 0x0600 to 0xffff";
    bad_setting(ETHER_TYPE.text(), value, expected)
}

fn check_peer_timeout(timeout: Duration) -> Result<Duration, Error> {
    if timeout < MIN_PEER_TIMEOUT {
        Err(bad_peer_timeout(format!("{timeout:?}")))
    } else {
        Ok(timeout)
    }
}

fn bad_peer_timeout(value: impl ToString) -> Error {
    let expected = "10ms or more, with a unit, such as 10s";
    bad_setting(PEER_TIMEOUT.text(), value, expected)
}

fn parse_switch(text: &str) -> Result<bool, Error> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" => Ok(true),
        "0" | "false" | "no" => Ok(false),
        _ => Err(bad_setting("RCP_OPEN", text, "1 or 0")),
    }
}

fn bad_setting(setting: &'static str, value: impl ToString, expected: &'static str) -> Error {
    Error::BadSetting { setting, value: value.to_string(), expected }
}
