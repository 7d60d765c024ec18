//! Which link a sender multicasts on. Raw frames are the quickest for a lone message, and need no
//! IP. UDP carries bulk at a fraction of the cost, if every member has shown that it hears it.

use crate::{Host, LinkId, LinkProfile, Medium, Nanos, Time};

/// With this much waiting to be sent, a group is in bulk.
pub(super) const BULK_BYTES: usize = 64 << 10;
const TRIAL_INTERVAL: Nanos = Nanos::from_millis(50);

/// How much a sender has to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Demand {
    /// Every member has everything.
    None,
    Light,
    Bulk,
}

/// What the members on other hosts have in common.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reach {
    pub all_hear_udp: bool,
    pub some_lack_raw: bool,
}

#[derive(Debug)]
pub(super) struct LinkChoice {
    usual: Host,
    /// The same set by UDP on the same interface, if the usual link is raw.
    udp: Option<Host>,
    next_trial: Time,
}

impl LinkChoice {
    /// `audience` is the members' set on each link.
    pub fn new(audience: &[Host], links: &[LinkProfile]) -> Self {
        let link = |host: &Host| &links[host.link.index()];
        let usual =
            *audience.iter().min_by_key(|host| link(host).medium).expect("a driver has a link");
        let is_beside = |host: &&Host| {
            (link(&usual).medium, link(host).medium, link(host).interface)
                == (Medium::Ethernet, Medium::Ip, 0)
        };
        Self { usual, udp: audience.iter().find(is_beside).copied(), next_trial: Time(0) }
    }

    pub fn usual(&self) -> Host {
        self.usual
    }

    /// The links that it may choose. A segment must fit them all, since it is resent as it is.
    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        [Some(self.usual), self.udp].into_iter().flatten().map(|host| host.link)
    }

    /// Where to multicast from now on. It leaves UDP only at rest, unless it must, since the next
    /// frames would overtake the last.
    pub fn choose(&self, current: Host, demand: Demand, reach: Reach) -> Host {
        let is_wanted = match demand {
            Demand::None => false,
            Demand::Light => current != self.usual,
            Demand::Bulk => true,
        };
        self.udp
            .filter(|_| reach.all_hear_udp && (is_wanted || reach.some_lack_raw))
            .unwrap_or(self.usual)
    }

    /// Where to announce the sender now, so that members can say that they hear it.
    pub fn trial(&mut self, now: Time, demand: Demand, reach: Reach) -> Option<Host> {
        let is_due = demand == Demand::Bulk && !reach.all_hear_udp && now >= self.next_trial;
        self.udp.filter(|_| is_due).inspect(|_| self.next_trial = now + TRIAL_INTERVAL)
    }
}
