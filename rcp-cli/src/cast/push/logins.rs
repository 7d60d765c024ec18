//! How many logins may be in progress at once, and which failures are worth another try.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// By default, sshd drops connections at random while 10 others have yet to log in.
const FIRST_LIMIT: usize = 8;
const LEAST_LIMIT: usize = 2;
const MOST_LIMIT: usize = 64;
/// A login that takes longer, as to a host that is down, no longer holds up the rest.
const COUNTED_FOR: Duration = Duration::from_secs(3);

/// What ssh says when a server hangs up before the login.
const DROPPED: [&str; 4] =
    ["_exchange_identification", "Connection closed by", "Connection reset by", "banner exchange"];
/// Through a jump host, those words also follow causes that another try would not mend.
const LASTING: [&str; 5] = [
    "open failed",
    "Permission denied",
    "verification failed",
    "Could not resolve",
    "connect to host",
];

/// The limit grows with each login, until a server drops one. From then on each drop halves it.
pub struct Logins {
    state: Mutex<State>,
    ended: Condvar,
}

struct State {
    limit: usize,
    may_grow: bool,
    /// When those in progress began, the oldest first.
    began: VecDeque<Instant>,
    halved_at: Instant,
}

/// A login that is in progress until this is dropped.
pub struct Login<'a> {
    logins: &'a Logins,
    began: Instant,
}

impl Logins {
    pub fn new() -> Self {
        let (began, halved_at) = (VecDeque::new(), Instant::now());
        let state = State { limit: FIRST_LIMIT, may_grow: true, began, halved_at };
        Self { state: Mutex::new(state), ended: Condvar::new() }
    }

    /// Waits until another may begin.
    pub fn begin(&self) -> Login<'_> {
        let mut state = self.state.lock();
        loop {
            state.began.retain(|began| began.elapsed() < COUNTED_FOR);
            match state.began.front().filter(|_| state.began.len() >= state.limit) {
                Some(&oldest) => self.ended.wait_until(&mut state, oldest + COUNTED_FOR),
                None => break,
            };
        }
        let began = Instant::now();
        state.began.push_back(began);
        Login { logins: self, began }
    }
}

impl Login<'_> {
    pub fn succeed(self) {
        let mut state = self.logins.state.lock();
        state.limit = MOST_LIMIT.min(state.limit + usize::from(state.may_grow));
    }

    pub fn was_dropped(self) {
        let mut state = self.logins.state.lock();
        // Those that began under the old limit say nothing about the new one.
        if self.began >= state.halved_at {
            (state.limit, state.may_grow) = (LEAST_LIMIT.max(state.limit / 2), false);
            state.halved_at = Instant::now();
        }
    }
}

impl Drop for Login<'_> {
    fn drop(&mut self) {
        let began = &mut self.logins.state.lock().began;
        began.iter().position(|it| *it == self.began).map(|at| began.remove(at));
        self.logins.ended.notify_all();
    }
}

/// The line of a remote shell that names a cause which would not go away.
pub fn lasting_cause(lines: &[String]) -> Option<&String> {
    lines.iter().find(|line| LASTING.iter().any(|words| line.contains(words)))
}

pub fn is_dropped(lines: &[String]) -> bool {
    lasting_cause(lines).is_none()
        && lines.iter().any(|line| DROPPED.iter().any(|words| line.contains(words)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_that_hangs_up_is_tried_again() {
        let hung_up = "kex_exchange_identification: Connection closed by remote host";
        for (first, expected) in [
            ("Welcome", true),
            ("channel 0: open failed: connect failed: Connection refused", false),
            ("me@jump: Permission denied (publickey).", false),
        ] {
            assert_eq!(is_dropped(&[first.into(), hung_up.into()]), expected, "{first}");
        }
        assert!(!is_dropped(&["sh: ssh: not found".into()]));
    }

    #[test]
    fn the_limit_grows_until_a_drop_and_is_halved_once_for_a_burst() {
        let logins = Logins::new();
        (0..12).for_each(|_| logins.begin().succeed());
        Vec::from_iter((0..20).map(|_| logins.begin())).into_iter().for_each(Login::was_dropped);
        logins.begin().succeed();
        assert_eq!(logins.state.lock().limit, 10);
    }
}
