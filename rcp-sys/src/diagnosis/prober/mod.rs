//! Sending echoes, and collecting the replies.
//!
//! A prober opens links of its own and has no driver, so it answers nothing itself.

mod probe;
mod reply;
mod search;

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use rcp_core::echo::{self, Addressee};
use rcp_core::query::{Target, Topic};
use rcp_core::{Addr, Batch, Frame, Host, Multicast, Port};

use self::probe::{Probe, nonce, request};
pub use self::reply::{Reply, Sought};
use self::search::Search;
use crate::addr::{Named, Node, Written};
use crate::config::Choices;
use crate::host_table::parse_mac;
use crate::link::{LOCAL, Link, NETWORK, local_ports};
use crate::link::{LinkSettings, Openers, Reach};
use crate::{Config, Interface, LinkKind, RcpAddr};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// A frame does not pass if it is lost in this many rounds in which a control frame is answered.
const MAX_LOSSES: u32 = 10;
/// Bounds on one burst of requests.
const HOSTS_AT_ONCE: usize = 256;
const MAX_LOCAL_PORTS: usize = 64;

/// How a frame is addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cast {
    /// To the host alone.
    Unicast,
    /// To a multicast address that every RCP process listens to.
    Multicast,
}

/// Asks other processes about themselves. Any process that has an RCP socket replies.
pub struct Prober {
    choices: Choices,
    settings: LinkSettings,
    links: Vec<Box<dyn Link>>,
    batches: Vec<Batch>,
    description: String,
    caveat: Option<String>,
    port: Port,
    timeout: Duration,
}

impl Prober {
    /// A prober on one link of `config`, which waits for a silent host for `timeout`. Of several
    /// interfaces it takes the first, and of raw frames and UDP the former.
    ///
    /// The xdp link has room for one process. If it is taken, the packet link stands in, whose
    /// frames are the same, and [`Prober::caveat`] says so.
    pub fn open(config: &Config, timeout: Duration) -> io::Result<Self> {
        let config = &match config.wanted_interface()? {
            Some(list) => config.clone().interface(Interface::choose(Some(&list))?.name),
            None => config.clone(),
        };
        let packet = || Self::open_exactly(&config.clone().link(LinkKind::Packet), timeout);
        if config.chosen_link()? == LinkKind::Auto {
            return packet().or_else(|_| Self::open_exactly(config, timeout));
        }
        match Self::open_exactly(config, timeout) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                Ok(Self { caveat: Some(error.to_string()), ..packet()? })
            }
            opened => opened,
        }
    }

    fn open_exactly(config: &Config, timeout: Duration) -> io::Result<Self> {
        let choices = config.settle()?;
        let mut settings = LinkSettings::locate(&choices, Reach::Network)?;
        let (mut links, description) = settings.open_links()?;
        let (port, opened) = Openers::of(&links).open_port(0)?;
        opened.attach(&mut links)?;
        links.iter_mut().for_each(|link| link.set_watched(true));
        let batches = links.iter().map(|link| Batch::new(link.profile())).collect();
        let caveat = links[NETWORK.index()].caveat();
        Ok(Self { choices, settings, links, batches, description, caveat, port, timeout })
    }

    /// Whether its frames go by UDP.
    pub fn is_udp(&self) -> bool {
        self.settings.has_udp()
    }

    /// The link in words, such as "the packet link of eth0".
    pub fn description(&self) -> &str {
        &self.description
    }

    /// Why the link is not all that was asked for: a cause, a semicolon and a remedy.
    pub fn caveat(&self) -> Option<&str> {
        self.caveat.as_deref()
    }

    /// The longest frame that the link takes.
    pub fn max_frame(&self) -> usize {
        self.batches[NETWORK.index()].profile().max_frame
    }

    /// How many frames can wait for a process on this link before some are dropped.
    pub fn receive_frames(&self) -> u32 {
        self.batches[NETWORK.index()].profile().receive_frames
    }

    /// Looks up `HOST` or `HOST:PORT`, as a socket would before it asks the link.
    pub fn locate(&self, text: &str) -> io::Result<Sought> {
        let is_bare = text.parse::<IpAddr>().is_ok() || parse_mac(text).is_some();
        let has_port = text.contains(':') && !text.ends_with(']') && !is_bare;
        let written = if has_port { Written::Text(text) } else { Written::HostAndPort(text, 0) };
        let (host, port) = written.parse()?;
        let node = self.settings.look_up(host, written, &self.choices)?;
        let routed = node.map(|node| self.settings.route(RcpAddr::on(node, port.max(1))));
        let is_this_host = routed.transpose()?.is_some_and(|to| to.host.link == LOCAL);
        let name = match host {
            Named::Name(name) if !is_this_host => Some(Topic::node(name)),
            _ => None,
        };
        Ok(Sought {
            addr: node.map(|node| RcpAddr::on(node, 0)),
            port: (port != 0).then_some(port),
            is_this_host,
            name,
        })
    }

    /// The replies of the processes at each of these, or under its name. It asks until one
    /// has the port and the key, or the timeout passes.
    pub fn find(&mut self, sought: &[&Sought]) -> io::Result<Vec<Vec<Reply>>> {
        let mut found = Vec::new();
        for some in sought.chunks(HOSTS_AT_ONCE) {
            found.extend(self.find_at_once(some)?);
        }
        Ok(found)
    }

    /// Whether a frame of `len` bytes gets to the process that has replied, and one as long back.
    ///
    /// The request that it answered before goes along as a control, so a process that is slow, or a link
    /// that loses a little, is not taken for a barrier. If neither passes, that is `TimedOut`.
    pub fn reaches(&mut self, process: &Reply, cast: Cast, len: usize) -> io::Result<bool> {
        let port = Port(process.addr.port());
        let mut trial = match cast {
            Cast::Unicast => Probe::unicast(process.host, Target::Owned(port), port),
            Cast::Multicast => self.by_name(Multicast::ECHOES, process.name, port),
        };
        trial.request.len = len.max(echo::MIN_LEN);
        let (mut losses, mut last_heard) = (0, Instant::now());
        while losses < MAX_LOSSES {
            let mut control = process.answered_probe;
            control.request.nonce = nonce();
            self.send([&trial, &control]);
            let (mut has_passed, mut is_alive) = (false, false);
            let round_ends = Instant::now() + LONGEST_PAUSE;
            let mut until = round_ends;
            while Instant::now() < until {
                for (host, reply) in self.receive(until)? {
                    // A namesake must not reply in its place, but on UDP a host has many addresses.
                    let answers = |probe: &Probe| {
                        probe
                            .source_of(&reply, host)
                            .is_some_and(|source| source == process.host || self.settings.has_udp())
                    };
                    has_passed |= answers(&trial);
                    is_alive |= answers(&control);
                }
                if has_passed {
                    return Ok(true);
                } else if is_alive && until == round_ends {
                    // The two may take different queues.
                    until = Instant::now() + FIRST_PAUSE;
                }
            }
            if is_alive {
                (losses, last_heard) = (losses + 1, Instant::now());
            } else if last_heard.elapsed() > self.timeout.max(MAX_LOSSES * LONGEST_PAUSE) {
                return Err(io::Error::new(ErrorKind::TimedOut, "it has stopped replying"));
            }
        }
        Ok(false)
    }

    fn find_at_once(&mut self, sought: &[&Sought]) -> io::Result<Vec<Vec<Reply>>> {
        let searches = sought.iter().map(|sought| Ok(Search::new(sought, self.probes(sought)?)));
        let mut searches = searches.collect::<io::Result<Vec<_>>>()?;
        let (give_up_at, mut pause) = (Instant::now() + self.timeout, FIRST_PAUSE);
        while Instant::now() < give_up_at && searches.iter().any(Search::is_open) {
            self.send(searches.iter_mut().flat_map(Search::next_round));
            let until = give_up_at.min(Instant::now() + pause);
            while Instant::now() < until {
                for (host, reply) in self.receive(until)? {
                    searches
                        .iter_mut()
                        .for_each(|search| search.note(&reply, host, &self.settings));
                }
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Ok(searches.into_iter().map(|search| search.replies).collect())
    }

    /// One probe for each way in which the host might be reached.
    fn probes(&self, sought: &Sought) -> io::Result<Vec<Probe>> {
        let port = Port(sought.port.unwrap_or(0));
        let host_of = |node| self.settings.route(RcpAddr::on(node, 1)).map(|to| to.host);
        let host = sought.addr.map(|addr| host_of(addr.node())).transpose()?;
        let to_owner = |host, port| Probe::unicast(host, Target::Owned(port), port);
        if let Some(host) = host.filter(|_| sought.is_this_host) {
            // Shared memory has no port that everyone hears. `localhost` also leads to the sockets
            // of other links and interfaces.
            let hosts = [host, host_of(Node::localhost())?];
            let ports = if sought.port.is_some() { vec![port] } else { local_ports()? };
            let ports = ports.into_iter().filter(|&port| port != self.port).take(MAX_LOCAL_PORTS);
            let mut probes: Vec<_> =
                ports.flat_map(|port| hosts.map(|host| to_owner(host, port))).collect();
            if let Some(name) = sought.name {
                probes.iter_mut().for_each(|probe| probe.request.addressee = Addressee::Name(name));
            }
            return Ok(probes);
        }
        let everyone = Target::Shared(Multicast::EVERYONE.port);
        let probes = [
            host.map(|host| Probe::unicast(host, everyone, port)),
            // On UDP, only one process of a host gets what is sent to it for everyone.
            host.filter(|_| sought.port.is_some()).map(|host| to_owner(host, port)),
            sought.name.map(|name| self.by_name(Multicast::EVERYONE, name, port)),
        ];
        Ok(probes.into_iter().flatten().collect())
    }

    fn by_name(&self, set: Multicast, name: Topic, port: Port) -> Probe {
        Probe {
            request: request(Addressee::Name(name), port),
            host: self.links[NETWORK.index()].multicast_host(set),
            target: Target::Shared(set.port),
            is_unicast: false,
        }
    }

    /// What a link pushes back is lost like any other frame.
    fn send<'a>(&mut self, probes: impl IntoIterator<Item = &'a Probe>) {
        for &Probe { request, host, target, .. } in probes {
            let (Target::Owned(port) | Target::Shared(port)) = target;
            let batch = &mut self.batches[host.link.index()];
            batch.push(self.port, Addr { host, port }, &request.frame(self.port, target));
            self.links[host.link.index()].send(batch);
            batch.consume(batch.len());
        }
    }

    /// The replies that have come. If there are none, it sleeps until some may have.
    fn receive(&mut self, until: Instant) -> io::Result<Vec<(Host, echo::Reply)>> {
        let (key, mut replies) = (self.choices.protocol.key.as_ref(), Vec::new());
        let mut frames = 0;
        for link in &mut self.links {
            link.maintain()?;
            frames += link.receive(HOSTS_AT_ONCE, &mut |host, bytes, _| {
                let frame = Frame::parse(bytes).ok();
                let reply = frame.and_then(|frame| echo::Reply::given_by(&frame, host, key));
                replies.extend(reply.map(|reply| (host, reply)));
            });
        }
        if frames == 0 {
            let readable =
                |link: usize| PollFd::new(self.links[link].descriptor(), PollFlags::POLLIN);
            let mut polled = [LOCAL, NETWORK].map(|link| readable(link.index()));
            // A signal only ends the sleep early.
            _ = ppoll(&mut polled, Some((until - Instant::now()).into()), None);
        }
        Ok(replies)
    }
}

impl fmt::Debug for Prober {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Prober").field(&self.description).finish()
    }
}
