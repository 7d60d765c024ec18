//! What every figure is labelled with.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Dialer;
use super::control::Control;
use crate::bench::transport::Transport;
use crate::units::Size;

/// One figure for each end of a run.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(in crate::bench) struct Ends<T> {
    pub(in crate::bench) client: T,
    pub(in crate::bench) server: T,
}

/// What was measured, and how.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(in crate::bench) struct Conditions {
    pub(in crate::bench) transport: Transport,
    /// TCP's congestion control.
    pub(super) congestion: Option<String>,
    /// The link under RCP.
    link: Option<String>,
    pub(in crate::bench) size: usize,
    pub(super) spin: Ends<bool>,
}

impl Conditions {
    pub(in crate::bench) fn new(dialer: &Dialer, control: &Control, size: usize) -> Self {
        let is_rcp =
            matches!(dialer.transport, Transport::Rcp | Transport::RcpStream | Transport::RcpAsync);
        let link = is_rcp.then(|| {
            if control.is_on_this_host() {
                "shared memory".to_owned()
            } else {
                control.socket.link().description
            }
        });
        let spin = Ends { client: dialer.spins, server: false };
        Self { transport: dialer.transport, congestion: None, link, size, spin }
    }

    /// All but the size, in words.
    pub(in crate::bench) fn setup(&self) -> String {
        let link = self.link.as_ref().map_or(String::new(), |link| format!(" over {link}"));
        let congestion = self.congestion.as_ref().map_or(String::new(), |it| format!(" with {it}"));
        let waiting = match (self.spin.client, self.spin.server) {
            (true, true) => "both ends spin",
            (true, false) => "only the client spins",
            (false, true) => "only the server spins",
            (false, false) => "default waiting",
        };
        format!("{}{link}{congestion}, {waiting}", self.transport)
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, messages of {}", self.setup(), Size(self.size as u64))
    }
}

impl fmt::Display for Ends<f64> {
    /// Shows the cores that each end kept busy.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [client, server] = [self.client, self.server].map(|cores| cores * 100.0);
        write!(f, "client {client:.0}% of a core, server {server:.0}%")
    }
}

impl Ends<f64> {
    /// Turns the cores kept busy into microseconds for each of so many events a second.
    pub(in crate::bench) fn micros_each(self, per_second: f64) -> Self {
        Self { client: self.client * 1e6 / per_second, server: self.server * 1e6 / per_second }
    }
}
