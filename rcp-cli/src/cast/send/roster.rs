//! Who is expected, who has come, and how each is doing.

use std::time::{Duration, Instant};

use rcp_sys::answers_to;

use crate::cast::protocol::Digest;
use crate::host_list::HostList;

/// The least time that ready receivers wait for one that is still looking through its files.
const MIN_PATIENCE: Duration = Duration::from_secs(2);
const MAX_NAME_CHARS: usize = 255;

/// Who a transfer is for.
#[derive(Clone, Debug)]
pub enum Audience {
    Named(Vec<String>),
    /// The first so many to come.
    Any(usize),
}

impl Audience {
    pub fn of(hosts: &HostList) -> Self {
        Self::Named(hosts.names().map(str::to_owned).collect())
    }

    pub fn names(&self) -> &[String] {
        match self {
            Self::Named(names) => names,
            Self::Any(_) => &[],
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Named(names) => names.len(),
            Self::Any(count) => *count,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Absent,
    /// It is finding out what it lacks.
    Planning,
    /// A pipe's length is not known.
    Receiving {
        received: u64,
        wanted: Option<u64>,
    },
    Done {
        remarks: Vec<String>,
    },
    Failed(String),
}

/// A receiver, as it introduced itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub name: String,
    /// Its address without the port.
    pub host: String,
    pub destination: Digest,
}

/// One expected receiver.
#[derive(Clone, Debug)]
pub struct Seat {
    pub name: String,
    pub state: State,
    /// Why a receiver that came for it was turned away. Another on its node may yet come.
    pub refusal: Option<String>,
    /// The address that the name stands for, on links that have such.
    host: Option<String>,
    caller: Option<Caller>,
    occupants: u32,
}

/// A caller's right to a seat. It lapses when the same receiver calls again after a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub seat: usize,
    occupant: u32,
}

#[derive(Debug)]
pub struct Roster {
    seats: Vec<Seat>,
    by_name: bool,
    deadline: Instant,
    gathered_at: Option<Instant>,
    first_ready_at: Option<Instant>,
}

impl Roster {
    /// Absent receivers are waited for until `deadline`.
    pub fn new(audience: Audience, deadline: Instant) -> Self {
        let by_name = matches!(audience, Audience::Named(_));
        let names = match audience {
            Audience::Named(names) => names,
            Audience::Any(count) => {
                (1..=count).map(|at| format!("receiver {at} of {count}")).collect()
            }
        };
        let seat = |name| Seat {
            name,
            state: State::Absent,
            refusal: None,
            host: None,
            caller: None,
            occupants: 0,
        };
        let seats = names.into_iter().map(seat).collect();
        Self { seats, by_name, deadline, gathered_at: None, first_ready_at: None }
    }

    pub fn seats(&self) -> &[Seat] {
        &self.seats
    }

    /// Lets whoever calls from `host` have this seat, whatever it calls itself.
    pub fn set_host(&mut self, seat: usize, host: String) {
        self.seats[seat].host = Some(host);
    }

    /// Seats a caller, or says why not.
    pub fn admit(&mut self, mut caller: Caller) -> Result<Ticket, String> {
        caller.name = caller.name.chars().take(MAX_NAME_CHARS).collect();
        let at = self.seat_for(&caller)?;
        let seat = &mut self.seats[at];
        match (&seat.caller, &seat.state) {
            (Some(earlier), _) if earlier.host != caller.host => {
                let clash = format!(
                    "{} and {} both claim the name {}; give one of them another --name",
                    earlier.host, caller.host, seat.name
                );
                // Nobody can tell which of the two was meant.
                seat.state = State::Failed(clash.clone());
                seat.occupants += 1;
                return Err(clash);
            }
            (_, State::Done { .. }) => return Err("this node has the data already".to_owned()),
            (Some(earlier), State::Planning | State::Receiving { .. }) if *earlier != caller => {
                return Err("another receiver on this node is taking the transfer".to_owned());
            }
            _ => {}
        }
        if !self.by_name {
            seat.name.clone_from(&caller.name);
        }
        (seat.state, seat.caller) = (State::Planning, Some(caller));
        seat.occupants += 1;
        Ok(Ticket { seat: at, occupant: seat.occupants })
    }

    /// Notes why a caller is turned away, for the seat that would have been its own.
    pub fn refuse(&mut self, caller: &Caller, reason: String) {
        if let Ok(at) = self.seat_for(caller) {
            self.seats[at].refusal = Some(reason);
        }
    }

    /// Whether the listed hosts' addresses have a say in which seat is the caller's.
    pub fn needs_addresses_for(&self, caller: &Caller) -> bool {
        self.by_name && !self.seats.iter().any(|seat| seat.name.eq_ignore_ascii_case(&caller.name))
    }

    fn seat_for(&self, caller: &Caller) -> Result<usize, String> {
        let find = |test: &dyn Fn(&Seat) -> bool| self.seats.iter().position(test);
        if self.by_name {
            // Many hosts can be called `a`, so `a.east` goes by its address if that is known.
            let differs_by_domain = |seat: &Seat| {
                answers_to(&caller.name, &seat.name)
                    || seat.host.is_none() && answers_to(&seat.name, &caller.name)
            };
            find(&|seat| seat.name.eq_ignore_ascii_case(&caller.name))
                .or_else(|| find(&|seat| seat.host.as_ref() == Some(&caller.host)))
                .or_else(|| find(&differs_by_domain))
                .ok_or_else(|| format!("{} is not on its list", caller.name))
        } else {
            find(&|seat| seat.caller.as_ref() == Some(caller))
                .or_else(|| find(&|seat| seat.state == State::Absent))
                .ok_or_else(|| "it has all the receivers that it asked for".to_owned())
        }
    }

    pub fn is_valid(&self, ticket: Ticket) -> bool {
        let seat = &self.seats[ticket.seat];
        seat.occupants == ticket.occupant && seat.is_busy()
    }

    /// Records news of a seated receiver, unless its ticket has lapsed.
    pub fn update(&mut self, ticket: Ticket, state: State) {
        if self.is_valid(ticket) {
            self.seats[ticket.seat].state = state;
        }
    }

    /// Records that a receiver will never come. One that has come speaks for itself.
    pub fn give_up_on(&mut self, seat: usize, reason: String) {
        if self.seats[seat].state == State::Absent {
            self.seats[seat].state = State::Failed(reason);
        }
    }

    /// Whether the pass should start. Receivers that are still planning are waited for about as
    /// long again as the quickest took, or without limit while fewer than `needed` are ready.
    pub fn should_start(&mut self, now: Instant, needed: usize) -> bool {
        if self.count(|state| *state == State::Absent) > 0 && now < self.deadline {
            return false;
        }
        let gathered_at = *self.gathered_at.get_or_insert(now);
        if self.count(|state| *state == State::Planning) == 0 {
            return true;
        }
        if self.count(|state| matches!(state, State::Receiving { .. })) < needed {
            return false;
        }
        let first_ready_at = *self.first_ready_at.get_or_insert(now);
        now >= first_ready_at + MIN_PATIENCE.max(first_ready_at - gathered_at)
    }

    /// How many have come and have no result yet.
    pub fn busy(&self) -> usize {
        self.seats.iter().filter(|seat| seat.is_busy()).count()
    }

    pub fn count(&self, test: impl Fn(&State) -> bool) -> usize {
        self.seats.iter().filter(|seat| test(&seat.state)).count()
    }

    /// The receiver with the most still to come, with what it has and what it wants.
    pub fn slowest(&self) -> Option<(&str, u64, Option<u64>)> {
        let receiving = self.seats.iter().filter_map(|seat| match seat.state {
            State::Receiving { received, wanted } => Some((&*seat.name, received, wanted)),
            _ => None,
        });
        receiving.max_by_key(|&(_, received, wanted)| {
            wanted.unwrap_or(u64::MAX).saturating_sub(received)
        })
    }
}

impl Seat {
    pub fn is_busy(&self) -> bool {
        matches!(self.state, State::Planning | State::Receiving { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READY: State = State::Receiving { received: 0, wanted: Some(1) };
    const SECOND: Duration = Duration::from_secs(1);

    fn caller(name: &str, host: &str, destination: u8) -> Caller {
        Caller { name: name.into(), host: host.into(), destination: [destination; 32] }
    }

    fn named(names: &[&str], deadline: Instant) -> Roster {
        Roster::new(Audience::Named(names.iter().map(|&name| name.into()).collect()), deadline)
    }

    #[test]
    fn a_caller_is_known_by_name_short_name_or_address() {
        let mut roster = named(&["a", "b", "10.0.0.3"], Instant::now());
        roster.set_host(2, "10.0.0.3".into());
        assert_eq!(roster.admit(caller("c", "10.0.0.3", 0)).unwrap().seat, 2);
        assert_eq!(roster.admit(caller("b.cluster", "10.0.0.2", 0)).unwrap().seat, 1);
        assert_eq!(roster.admit(caller("A", "10.0.0.1", 0)).unwrap().seat, 0);
        assert!(roster.admit(caller("d", "10.0.0.4", 0)).unwrap_err().contains("not on its list"));
    }

    #[test]
    fn a_short_name_takes_the_seat_of_its_full_name_and_another_domain_does_not() {
        let mut roster = named(&["a.east"], Instant::now());
        assert!(roster.admit(caller("a.west", "x", 0)).is_err());
        assert!(roster.admit(caller("a", "x", 0)).is_ok());
    }

    #[test]
    fn namesakes_in_different_domains_are_told_apart_by_their_addresses() {
        let mut roster = named(&["a.east", "a.west"], Instant::now());
        roster.set_host(0, "10.0.0.1".into());
        roster.set_host(1, "10.0.1.1".into());
        assert!(roster.admit(caller("a", "10.0.2.1", 0)).unwrap_err().contains("not on its list"));
        assert_eq!(roster.admit(caller("a", "10.0.1.1", 0)).unwrap().seat, 1);
        assert_eq!(roster.admit(caller("a", "10.0.0.1", 0)).unwrap().seat, 0);
    }

    #[test]
    fn a_restarted_receiver_gets_its_seat_back_and_the_old_one_loses_its_voice() {
        let mut roster = Roster::new(Audience::Any(1), Instant::now());
        let old = roster.admit(caller("a", "x", 0)).unwrap();
        assert!(roster.admit(caller("a", "x", 1)).is_err());
        let new = roster.admit(caller("a", "x", 0)).unwrap();
        roster.update(new, READY);
        roster.update(old, State::Failed("timed out".into()));
        assert_eq!(roster.seats()[0].state, READY);
    }

    #[test]
    fn a_name_that_two_hosts_claim_is_never_reported_as_served() {
        let mut roster = named(&["a"], Instant::now());
        let first = roster.admit(caller("a", "x", 0)).unwrap();
        assert!(roster.admit(caller("a", "y", 0)).unwrap_err().contains("x and y both claim"));
        roster.update(first, State::Done { remarks: Vec::new() });
        assert!(matches!(roster.seats()[0].state, State::Failed(_)));
    }

    #[test]
    fn the_absent_are_awaited_until_the_deadline_and_the_failed_not_at_all() {
        let now = Instant::now();
        let mut roster = named(&["a", "b"], now + 30 * SECOND);
        let ticket = roster.admit(caller("a", "x", 0)).unwrap();
        roster.update(ticket, READY);
        assert!(!roster.should_start(now + 29 * SECOND, 1));
        assert!(roster.should_start(now + 30 * SECOND, 1));
        roster.give_up_on(1, "no route".into());
        assert!(roster.should_start(now, 1));
    }

    #[test]
    fn a_slow_planner_is_awaited_for_a_while_or_until_it_is_ready_if_it_is_needed() {
        let now = Instant::now();
        let mut roster = named(&["a", "b"], now + 30 * SECOND);
        let quick = roster.admit(caller("a", "x", 0)).unwrap();
        roster.admit(caller("b", "y", 0)).unwrap();
        assert!(!roster.should_start(now, 1));
        roster.update(quick, READY);
        assert!(!roster.should_start(now + 10 * SECOND, 1));
        assert!(!roster.should_start(now + 19 * SECOND, 1));
        assert!(roster.should_start(now + 20 * SECOND, 1));
        assert!(!roster.should_start(now + 900 * SECOND, 2));
    }
}
