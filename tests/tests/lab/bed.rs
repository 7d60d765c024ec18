//! The links that the conformance suite runs on, and the hosts that a case is given.

use std::io;
use std::time::Duration;

use rcp_sys::lab::{self, Builder, Host, Ip, Lab, Pipe, Process};
use rcp_sys::{Config, Key, LinkKind, RcpAddr, RcpListener, RcpSocket, RcpStream};
use serde::{Deserialize, Serialize};

/// The port of whatever a case serves.
pub const PORT: u16 = 7000;
/// The peer timeout of cases that wait for it. A busy machine does not stall for this long.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(1200);
/// The peer timeout of the other cases, and how long any of them waits for what must come.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Makes tests of cases that need a cable. `case: |plan| ..` changes the plan of its lab.
macro_rules! between_hosts {
    ($($case:ident $(: $plan:expr)?),* $(,)?) => {$(
        mod $case {
            network_tests!($case $(, $plan)?);
        }
    )*};
}

/// Makes tests of cases that hold on one host too.
macro_rules! on_every_link {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            network_tests!($case);
            link_test!(same_host, SAME_HOST, $case);
            link_test!(localhost, LOCALHOST, $case);
        }
    )*};
}

/// Makes tests of cases that hold on one host too, but not on `localhost`, which has no groups.
macro_rules! on_every_interface {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            network_tests!($case);
            link_test!(same_host, SAME_HOST, $case);
        }
    )*};
}

macro_rules! network_tests {
    ($($case:tt)*) => {
        link_test!(auto, AUTO, $($case)*);
        link_test!(packet, PACKET, $($case)*);
        link_test!(packet_open, PACKET_OPEN, $($case)*);
        link_test!(udp, UDP, $($case)*);
        link_test!(#[ignore = "needs root"] xdp, XDP, $($case)*);
        link_test!(#[ignore = "needs root"] xdp_to_packet, XDP_TO_PACKET, $($case)*);
    };
}

macro_rules! link_test {
    ($(#[$mark:meta])? $name:ident, $setup:ident, $case:ident $(, $plan:expr)?) => {
        #[test]
        $(#[$mark])?
        fn $name() {
            $crate::bed::Setup::$setup.test_on(&[$($plan)?], super::$case);
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Switch,
    OneInterface,
    Localhost,
}

/// Which links the two ends use, and where they are.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    links: [LinkKind; 2],
    keyed: bool,
    place: Place,
}

impl Setup {
    pub const AUTO: Self = Self::on(LinkKind::Auto);
    pub const PACKET: Self = Self::on(LinkKind::Packet);
    pub const PACKET_OPEN: Self = Self { keyed: false, ..Self::PACKET };
    pub const UDP: Self = Self::on(LinkKind::Udp);
    pub const XDP: Self = Self::on(LinkKind::Xdp);
    pub const XDP_TO_PACKET: Self =
        Self { links: [LinkKind::Xdp, LinkKind::Packet], ..Self::PACKET_OPEN };
    pub const SAME_HOST: Self = Self { place: Place::OneInterface, ..Self::PACKET };
    pub const LOCALHOST: Self = Self { place: Place::Localhost, ..Self::PACKET_OPEN };

    const fn on(link: LinkKind) -> Self {
        Self { links: [link; 2], keyed: true, place: Place::Switch }
    }

    /// Runs `case` on the near host of a new lab.
    pub fn test(self, case: fn(&Bed)) {
        self.test_on(&[], case);
    }

    /// The same, with changes to the lab's plan.
    pub fn test_on(self, changes: &[fn(Builder) -> Builder], case: fn(&Bed)) {
        lab::test(|| {
            let ip = if matches!(self.links[0], LinkKind::Auto | LinkKind::Udp) {
                Ip::V4
            } else {
                Ip::None
            };
            let plan = changes.iter().fold(Lab::switch(3).ip(ip), |plan, change| change(plan));
            let bed = self.furnish(plan.build().unwrap());
            bed.near.host.run(|| case(&bed));
        });
    }

    fn furnish(self, lab: Lab) -> Bed {
        let key = self.keyed.then(|| Key::generate().to_text().to_string());
        let node = |index: usize| Node {
            host: lab[if self.place == Place::Switch { index } else { 0 }].clone(),
            settings: Settings {
                link: self.links[index.min(1)].to_string(),
                key: key.clone(),
                peer_timeout: PATIENCE,
                on_localhost: self.place == Place::Localhost,
            },
        };
        let nodes: Vec<_> = (0..lab.hosts().len()).map(node).collect();
        let [near, far, third] = [0, 1, 2].map(node);
        Bed { near, far, third, nodes }
    }
}

/// The hosts of a case. On the same-host links they are all one.
#[derive(Clone)]
pub struct Bed {
    pub near: Node,
    pub far: Node,
    pub third: Node,
    /// Those three, and any more.
    pub nodes: Vec<Node>,
}

impl Bed {
    /// A socket on the near host, one on the far host, and the far one's address.
    pub fn sockets(&self) -> (RcpSocket, RcpSocket, RcpAddr) {
        (self.near.socket(0), self.far.socket(PORT), self.far.addr(PORT))
    }

    /// The near and the far end of a stream.
    pub fn streams(&self) -> (RcpStream, RcpStream) {
        let listener = self.far.listener();
        let near = self.near.connect(&self.far).unwrap();
        let (far, _) = listener.accept().unwrap();
        far.set_read_timeout(Some(PATIENCE)).unwrap();
        (near, far)
    }

    /// The same hosts, with [`SHORT_TIMEOUT`].
    pub fn impatient(&self) -> Self {
        let [near, far, third] = [&self.near, &self.far, &self.third].map(Node::impatient);
        Self { near, far, third, nodes: self.nodes.iter().map(Node::impatient).collect() }
    }
}

/// A [`Config`] in a form that can be sent to another process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    link: String,
    pub key: Option<String>,
    pub peer_timeout: Duration,
    on_localhost: bool,
}

impl Settings {
    pub fn config(&self) -> Config {
        let config = Config::new().link(self.link()).peer_timeout(self.peer_timeout);
        match &self.key {
            Some(key) => config.key(key.parse().unwrap()),
            None => config.open(),
        }
    }

    pub fn link(&self) -> LinkKind {
        self.link.parse().unwrap()
    }

    /// What to bind for this port.
    pub fn local(&self, port: u16) -> String {
        format!("{}:{port}", if self.on_localhost { "localhost" } else { "" })
    }

    pub fn socket(&self, port: u16) -> RcpSocket {
        RcpSocket::bind_with(self.local(port), &self.config()).unwrap()
    }

    pub fn listener(&self) -> RcpListener {
        RcpListener::bind_with(self.local(PORT), &self.config()).unwrap()
    }
}

/// A host, and the settings of its sockets.
#[derive(Clone, Debug)]
pub struct Node {
    pub host: Host,
    pub settings: Settings,
}

impl Node {
    pub fn addr(&self, port: u16) -> RcpAddr {
        let host = match self.settings.link() {
            _ if self.settings.on_localhost => "localhost".into(),
            LinkKind::Udp => self.host.ipv4().to_string(),
            _ => format!("[{}]", self.host.mac()),
        };
        format!("{host}:{port}").parse().unwrap()
    }

    pub fn socket(&self, port: u16) -> RcpSocket {
        self.socket_with(port, |config| config)
    }

    pub fn socket_with(&self, port: u16, change: impl FnOnce(Config) -> Config) -> RcpSocket {
        let socket = self.try_socket(port, &change(self.settings.config())).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        // A case that has failed must not wait for its peers.
        socket.set_linger(Some(PATIENCE / 4)).unwrap();
        socket
    }

    pub fn try_socket(&self, port: u16, config: &Config) -> io::Result<RcpSocket> {
        self.host.run(|| RcpSocket::bind_with(self.settings.local(port), config))
    }

    pub fn listener(&self) -> RcpListener {
        let listener = self.host.run(|| self.settings.listener());
        listener.set_accept_timeout(Some(PATIENCE)).unwrap();
        listener
    }

    pub fn connect(&self, to: &Self) -> io::Result<RcpStream> {
        let stream =
            self.host.run(|| RcpStream::connect_with(to.addr(PORT), &self.settings.config()))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// Runs `function` as a process, and waits for it to send `()`, which says that it is ready.
    pub fn start<A>(&self, argument: A, function: fn((Settings, A), Pipe)) -> Process
    where
        A: Serialize + serde::de::DeserializeOwned,
    {
        let mut process = self.host.process((self.settings.clone(), argument), function).unwrap();
        process.recv::<()>().unwrap();
        process
    }

    pub fn impatient(&self) -> Self {
        let settings = Settings { peer_timeout: SHORT_TIMEOUT, ..self.settings.clone() };
        Self { settings, ..self.clone() }
    }

    pub fn with_key(&self, key: Option<Key>) -> Self {
        let key = key.map(|key| key.to_text().to_string());
        Self { settings: Settings { key, ..self.settings.clone() }, ..self.clone() }
    }
}
