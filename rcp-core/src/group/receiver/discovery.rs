//! Finding a group's senders by multicast queries.

use crate::group::backoff::Backoff;
use crate::group::name::GroupName;
use crate::group::sessions::Sessions;
use crate::query::{Origin, Question, Target};
use crate::{Addr, Host, MachineConfig, Medium, Nanos, Time};

/// A switch may flood each query to every host, and all members may start at once. A sender that
/// starts later announces itself, so repeats only make up for a loss.
const FIRST_INTERVAL: Nanos = Nanos::from_millis(50);
/// A sender that has been asked alone has this long before everyone is asked again.
const ANSWER_TIME: Nanos = Nanos::from_millis(500);
/// While the member has no sender.
const MAX_INTERVAL_ALONE: Nanos = Nanos::from_secs(1);
/// Senders announce themselves, so later queries only serve a member that gets no multicast.
const MAX_INTERVAL: Nanos = Nanos::from_secs(8);

#[derive(Debug)]
pub(super) struct Discovery {
    name: GroupName,
    /// The address of the senders' set on each link.
    senders: Vec<Host>,
    timer: Backoff,
    /// Only an answer with this nonce starts a session, so a replayed one starts nothing.
    nonce: u64,
    /// The sender that was last asked alone, and when.
    asked: Option<(Origin, Time)>,
}

impl Discovery {
    pub fn new(name: GroupName, config: &MachineConfig<'_>) -> Self {
        Self {
            name,
            senders: (config.multicast_hosts)(name.senders),
            timer: Backoff::new(Time(0), FIRST_INTERVAL),
            nonce: fastrand::Rng::with_seed(!config.seed).u64(1..u64::MAX / 2),
            asked: None,
        }
    }

    pub fn question(&self) -> Question {
        Question { topic: self.name.topic(), nonce: self.nonce.to_be_bytes() }
    }

    pub fn deadline(&self) -> Time {
        self.timer.deadline()
    }

    /// Asks a sender that has announced itself. It does so on each link, and at first often.
    pub fn ask(&mut self, now: Time, (sender, origin): (Addr, Origin), sessions: &mut Sessions) {
        match self.asked {
            Some((last, at)) if last.is_same_as(origin) && now - at < FIRST_INTERVAL => return,
            Some(_) => {}
            None => self.timer = Backoff::new(now + ANSWER_TIME, ANSWER_TIME),
        }
        self.asked = Some((origin, now));
        self.send_query(sender, Target::Owned(sender.port), sessions);
    }

    pub fn on_timeout(&mut self, now: Time, known_senders: usize, sessions: &mut Sessions) {
        let max_interval = if known_senders == 0 { MAX_INTERVAL_ALONE } else { MAX_INTERVAL };
        let Some(repeats) = self.timer.fire(now, max_interval) else { return };
        // Raw frames get a head start, since a session that begins over IP goes on to open a raw path.
        let is_first = repeats == 0 && known_senders == 0;
        let skips_ip =
            is_first && Medium::Ethernet.first_link(sessions.endpoint().links()).is_some();
        let port = self.name.senders.port;
        for &host in &self.senders {
            if !(skips_ip && sessions.endpoint().links()[host.link.index()].medium == Medium::Ip) {
                self.send_query(Addr { host, port }, Target::Shared(port), sessions);
            }
        }
    }

    /// A sender has answered, so only others remain to be found.
    pub fn on_found(&mut self, now: Time) {
        self.timer = Backoff::new(now + MAX_INTERVAL_ALONE, MAX_INTERVAL_ALONE);
    }

    pub fn on_session_ended(&mut self) {
        (self.nonce, self.asked) = (self.nonce + 1, None);
    }

    pub fn stop(&mut self) {
        self.timer = Backoff::STOPPED;
    }

    fn send_query(&self, to: Addr, target: Target, sessions: &mut Sessions) {
        let frame = self.question().query(sessions.endpoint().port(), target);
        sessions.endpoint_mut().send_stateless(to, frame);
    }
}
