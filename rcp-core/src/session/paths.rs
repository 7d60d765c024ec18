//! A session's paths: which there are, which carries what, and what happens when one falls silent.

use std::{iter, mem};

use super::failover::{Suspect, is_long_silent, shares_fate};
use super::spread::{ROUTED_LANES, Spread, is_same_way, may_spread, passes_by};
use crate::addr::LinkSet;
use crate::handshake::Agreement;
use crate::link::is_multihomed;
use crate::path::{Load, Opened, Path, Reason};
use crate::wire::{AddressList, Addresses, PathId, Record};
use crate::{Addr, Batch, DropReason, Frame, Host, LinkId, LinkProfile, Medium, Nanos, PathStats};
use crate::{Port, Time};

/// A session that has begun over IP and is still in use after this long looks for a raw path.
const TRY_RAW_AFTER: Nanos = Nanos::from_millis(1);

#[derive(Debug)]
pub(super) struct Paths {
    /// The valid path with the shortest round trip: a raw one if there is one, and of equals that
    /// with the lowest id, so that both ends choose the same. It carries all but bulk.
    lead: Path,
    /// None is ever removed, since its id must not be used again.
    others: Vec<Path>,
    /// The links of the valid paths.
    links: LinkSet,
    /// Those that challenges or responses wait for.
    validation_links: LinkSet,
    /// From then on, sending anything has paths opened and challenged.
    explore_at: Time,
    /// Whether each link that could have a path has one.
    are_all_open: bool,
    /// Whether this end has more than one way in, which a sender cannot know.
    is_multihomed: bool,
    /// The one that data has come by last.
    incoming: PathId,
    next_id: PathId,
    peer_addresses: Addresses,
    suspect: Suspect,
    /// Set once bulk has had to cross a router.
    spread: Option<Box<Spread>>,
    /// Whether several paths for bulk leave by one link.
    share_a_link: bool,
}

impl Paths {
    pub fn new(
        now: Time,
        route: (Port, Addr),
        agreed: &Agreement,
        links: &[LinkProfile],
        peer_timeout: Nanos,
    ) -> Self {
        let link = &links[route.1.host.link.index()];
        let has_raw = Medium::Ethernet.first_link(links).is_some();
        let may_gain = link.medium == Medium::Ip && has_raw;
        let mut lead = Path::first(route, agreed, link, peer_timeout);
        if agreed.called.is_some() {
            lead.validation_mut().leave_to_peer();
        }
        Self {
            lead,
            others: Vec::new(),
            links: LinkSet::of(route.1.host.link),
            validation_links: LinkSet::default(),
            explore_at: if may_gain { now + TRY_RAW_AFTER } else { Time::NEVER },
            are_all_open: false,
            is_multihomed: is_multihomed(links),
            incoming: PathId::FIRST,
            next_id: PathId(if agreed.called.is_none() { 2 } else { 1 }),
            peer_addresses: agreed.peer_addresses.clone(),
            suspect: Suspect::NONE,
            spread: None,
            share_a_link: false,
        }
    }

    #[inline(always)]
    pub fn lead(&self) -> &Path {
        &self.lead
    }

    #[inline(always)]
    pub fn lead_mut(&mut self) -> &mut Path {
        &mut self.lead
    }

    #[inline]
    pub fn len(&self) -> usize {
        1 + self.others.len()
    }

    /// The lead comes first.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = &Path> + Clone {
        iter::once(&self.lead).chain(&self.others)
    }

    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Path> {
        iter::once(&mut self.lead).chain(&mut self.others)
    }

    #[inline]
    pub fn at_mut(&mut self, index: usize) -> &mut Path {
        index.checked_sub(1).map_or(&mut self.lead, |index| &mut self.others[index])
    }

    /// The path of a frame that has been opened.
    #[inline(always)]
    pub fn of(&mut self, id: PathId) -> &mut Path {
        self.others.iter_mut().find(|path| path.id() == id).unwrap_or(&mut self.lead)
    }

    /// The path on which the peer waits for acknowledgements and credit.
    #[inline]
    pub fn incoming(&mut self) -> &mut Path {
        let is_incoming = |path: &&mut Path| path.id() == self.incoming && path.is_valid();
        self.others.iter_mut().find(is_incoming).unwrap_or(&mut self.lead)
    }

    /// The links that it may have frames for.
    #[inline(always)]
    pub fn links(&self) -> LinkSet {
        self.links.with(self.validation_links)
    }

    #[inline(always)]
    pub fn validation_links(&self) -> LinkSet {
        self.validation_links
    }

    pub fn peer_addresses(&self) -> &Addresses {
        &self.peer_addresses
    }

    /// Whether no frame waits for its acknowledgement.
    #[inline]
    pub fn are_idle(&self) -> bool {
        self.lead.is_idle() && self.others.iter().all(Path::is_idle)
    }

    /// Whether a frame must leave, whatever the windows say.
    #[inline]
    pub fn owe_frame(&self, now: Time) -> bool {
        self.lead.owes_frame(now)
            || self.others.iter().any(|path| path.owes_frame(now))
            || !self.validation_links.is_empty()
    }

    /// Whether a short message can leave with no thought of other paths.
    #[inline(always)]
    pub fn are_settled(&self, now: Time) -> bool {
        now < self.explore_at
    }

    /// A path whose link is `blocked` needs only its probes, and those only if another could take over.
    #[inline]
    pub fn deadline(&self, blocked: LinkSet) -> Time {
        let of = |path: &Path| match blocked.contains(path.link()) {
            false => path.deadline(),
            true if self.others.is_empty() => Time::NEVER,
            true => path.probe().deadline(),
        };
        self.others.iter().map(of).fold(of(&self.lead).min(self.suspect.deadline()), Time::min)
    }

    pub fn stats(&self) -> impl Iterator<Item = PathStats> {
        self.iter().map(|path| path.stats(path.id() == self.lead.id()))
    }

    /// Verifies and parses a frame. The first authentic one of a path that the peer has opened adds it.
    #[inline(always)]
    pub fn open<'a>(
        &mut self,
        from: Host,
        frame: &Frame<'a>,
        links: &[LinkProfile],
        scratch: &'a mut Vec<u8>,
    ) -> Result<Opened<'a>, DropReason> {
        let other = || self.others.iter().find(|path| path.id() == frame.path());
        match Some(&self.lead).filter(|lead| lead.id() == frame.path()).or_else(other) {
            Some(path) => path.open(frame, scratch),
            None => self.accept(from, frame, links, scratch),
        }
    }

    /// A link that takes no strangers takes a session's frames only from the peer's own addresses.
    pub fn check_source(&self, from: Host, links: &[LinkProfile]) -> Result<(), DropReason> {
        let is_allowed =
            links[from.link.index()].opens_sessions || self.peer_addresses.has(from, links);
        if is_allowed { Ok(()) } else { Err(DropReason::Misdirected) }
    }

    /// Data has come, which is `part_of_more` if its chunk has several frames.
    #[inline(always)]
    pub fn on_data(&mut self, now: Time, path: PathId, part_of_more: bool, links: &[LinkProfile]) {
        self.incoming = path;
        if part_of_more && self.is_multihomed {
            self.on_bulk(now, links);
        }
    }

    /// Bulk is moving, so every path is wanted.
    #[inline]
    pub fn on_bulk(&mut self, now: Time, links: &[LinkProfile]) {
        if !self.are_all_open || !self.are_settled(now) {
            self.explore(now, Reason::Traffic, links);
        }
    }

    /// Bulk is being sent, which may gain from further source ports.
    #[inline]
    pub fn spread_bulk(&mut self, now: Time, links: &[LinkProfile]) {
        if self.spread.as_ref().is_some_and(|spread| spread.is_round_due(now)) {
            self.compare_routes(now, links);
        }
    }

    /// Acts on a challenge or a response, and on any frame from an address that is not proved.
    /// What is lost when a path moves goes to `on_lost`.
    #[cold]
    pub fn validate(
        &mut self,
        now: Time,
        (from, frame): (Host, &Opened<'_>),
        links: &[LinkProfile],
        on_lost: impl FnMut(Load),
    ) {
        let path = self.of(frame.path);
        if path.medium() == Medium::Memory || path.medium() != links[from.link.index()].medium {
            return;
        }
        match frame.record {
            Some(Record::Response(token, terms)) => {
                path.on_response(now - frame.waited, (token, terms), links, on_lost);
                let others = self.iter().filter(|path| path.id() != frame.path);
                self.suspect = self.suspect.or_any_of(now, others);
                return self.assign(now, links);
            }
            Some(Record::Challenge(token)) => path.validation_mut().on_challenge(from, token),
            _ => {}
        }
        // A challenge may be one of a search, and an older frame from where the peer was before.
        let may_have_moved = !(path.is_valid()
            && matches!(frame.record, Some(Record::Challenge(_))))
            && path.received().is_newest(frame.number);
        if may_have_moved && !path.is_valid_to(from) {
            let own = path.host();
            path.validation_mut().on_heard_from(now, from, own);
        }
        self.update_validation();
    }

    pub fn on_peer_addresses(&mut self, now: Time, addresses: &AddressList, links: &[LinkProfile]) {
        if mem::replace(&mut self.peer_addresses, addresses.into()) != self.peer_addresses {
            self.on_addresses_changed(now, links);
        }
    }

    /// Tries that host if nothing answers, since the peer may have lost the addresses it listed.
    pub fn on_peer_seen_at(&mut self, now: Time, host: Host, medium: Medium) {
        let is_stranded = self.lead.probe().is_long_overdue() && self.lead.host() != host;
        let path = self.iter_mut().find(|path| path.medium() == medium);
        if let Some(path) = path.filter(|_| is_stranded) {
            let own = path.host();
            path.validation_mut().on_heard_from(now, host, own);
            self.update_validation();
        }
    }

    /// Either end has gained, lost or changed an address.
    pub fn on_addresses_changed(&mut self, now: Time, links: &[LinkProfile]) {
        self.iter_mut().for_each(|path| path.validation_mut().reset_pause());
        (self.are_all_open, self.explore_at) = (false, now);
        self.is_multihomed = is_multihomed(links);
    }

    /// Probes the paths whose answers are overdue, and gives up those that are silent while another
    /// is not. What they were to deliver goes to `on_lost`.
    pub fn on_timeout(&mut self, now: Time, links: &[LinkProfile], mut on_lost: impl FnMut(Load)) {
        if let Some(id) = self.suspect.take_if_due(now)
            && self.of(id).probe().is_briefly_overdue()
        {
            self.fail(now, id, links, &mut on_lost);
        }
        let has_choice =
            self.is_multihomed || self.peer_addresses.on(self.lead.medium()).nth(1).is_some();
        let (mut failed, mut is_silent) = (Vec::new(), false);
        for index in 0..self.len() {
            if !self.at_mut(index).probe_if_overdue(now) {
                continue;
            }
            let path = self.iter().nth(index).expect("it has just been probed");
            if self.iter().any(|other| path.has_failed_beside(other)) {
                failed.push(path.id());
            } else if has_choice {
                is_silent |= path.probe().is_briefly_overdue();
            } else {
                is_silent |= is_long_silent(path);
            }
            if !self.others.is_empty() {
                self.at_mut(index).keep_probing(now);
            }
        }
        for id in failed {
            self.fail(now, id, links, &mut on_lost);
        }
        if is_silent {
            self.explore(now, Reason::Silence, links);
        }
    }

    /// Sends the challenges and responses that wait for this link.
    #[cold]
    pub fn transmit_validation(&mut self, now: Time, link: LinkId, batch: &mut Batch) {
        self.iter_mut().for_each(|path| path.transmit_validation(now, link, batch));
        self.update_validation();
    }

    /// Lets the next of the other paths have the first turn at a link that several share.
    pub fn rotate(&mut self) {
        if self.share_a_link {
            self.others.rotate_left(1);
        }
    }

    #[cold]
    fn accept<'a>(
        &mut self,
        from: Host,
        frame: &Frame<'a>,
        links: &[LinkProfile],
        scratch: &'a mut Vec<u8>,
    ) -> Result<Opened<'a>, DropReason> {
        let link = &links[from.link.index()];
        let is_in_memory = link.medium == Medium::Memory || self.lead.medium() == Medium::Memory;
        if is_in_memory || frame.path().0 % 2 == self.next_id.0 % 2 {
            return Err(DropReason::UnknownSession);
        }
        self.check_source(from, links)?;
        let mut path = self.lead.further(frame.path(), from, link);
        path.validation_mut().leave_to_peer();
        let opened = path.open(frame, scratch)?;
        self.add(path);
        Ok(opened)
    }

    fn add(&mut self, path: Path) {
        self.others.reserve_exact(1);
        self.others.push(path);
    }

    /// Opens the paths that are missing, and challenges those whose time has come.
    #[cold]
    fn explore(&mut self, now: Time, reason: Reason, links: &[LinkProfile]) {
        // In silence, look again: a link's only path may have followed the peer to another link.
        let were_open = mem::replace(&mut self.are_all_open, true) && reason == Reason::Traffic;
        if !were_open && self.lead.medium() != Medium::Memory {
            self.open_missing(links);
            self.look_for_router(now, links);
        }
        let lead_round_trip = self.lead.round_trip();
        for path in iter::once(&mut self.lead).chain(&mut self.others) {
            if reason == Reason::Silence || path.validation().next_challenge() <= now {
                let (Host { link, lane, .. }, addresses) =
                    (path.host(), self.peer_addresses.on(path.medium()));
                let hosts = Vec::from_iter(addresses.map(|it| Host { lane, ..it.via(link) }));
                path.challenge(now, reason, &hosts, lead_round_trip.max(path.round_trip()) * 2);
            }
        }
        self.update_validation();
    }

    /// Each lane of each link gets a path, which first tries the peer's address of the same rank.
    fn open_missing(&mut self, links: &[LinkProfile]) {
        let is_wide = self.spread.as_ref().is_some_and(|spread| spread.wants_lanes());
        let lanes_of = |(id, link): (LinkId, &LinkProfile)| {
            let is_routed = |path: &Path| path.link() == id && may_spread(path, links);
            if is_wide && self.iter().any(is_routed) { ROUTED_LANES } else { link.lanes }
        };
        let lanes = Vec::from_iter(LinkId::with(links).map(lanes_of));
        for lane in 0..lanes.iter().copied().max().unwrap_or(0) {
            for (id, link) in LinkId::with(links) {
                let has_lane = |path: &Path| (path.link(), path.host().lane) == (id, lane);
                let is_wanted = lane < lanes[id.index()] && link.address.is_some();
                if !is_wanted || self.next_id > PathId::LAST || self.iter().any(has_lane) {
                    continue;
                }
                let rank = link.medium.links(links).take_while(|other| *other != id).count();
                let Some(address) = self.peer_addresses.on(link.medium).cycle().nth(rank) else {
                    continue;
                };
                // An address that is proved beats one that is advertised, which may be translated.
                let proved = self.iter().find(|path| path.link() == id && path.is_valid());
                let host = Host { lane, ..proved.map_or(address.via(id), Path::host) };
                self.add(self.lead.further(self.next_id, host, link));
                self.next_id.0 += 2;
            }
        }
    }

    /// Chooses the lead, and the paths for bulk: on each interface those over IP, or else the raw ones.
    fn assign(&mut self, now: Time, links: &[LinkProfile]) {
        let rank = |path: &Path| (!path.is_valid(), path.medium() != Medium::Ethernet, path.id());
        if let Some(best) = self.others.iter_mut().min_by_key(|path| rank(path))
            && rank(best) < rank(&self.lead)
        {
            mem::swap(best, &mut self.lead);
        }
        let interface = |path: &Path| links[path.link().index()].interface;
        let displaces = |better: &Path, path: &Path| match (better.medium(), path.medium()) {
            (Medium::Ip, Medium::Ethernet) => interface(better) == interface(path),
            _ if may_spread(path, links) => {
                let [first, second] = [better, path].map(|it| (it.host().lane, it.id()));
                is_same_way(better.host(), path.host())
                    && first < second
                    && !self.spread.as_ref().is_some_and(|it| it.uses(path.id()))
            }
            _ => better.host() == path.host() && better.id() < path.id(),
        };
        let valid = self.iter().filter(|path| path.is_valid());
        let bulk = valid.clone().filter(|path| !valid.clone().any(|other| displaces(other, path)));
        let (bulk, bulk_links): (Vec<_>, Vec<_>) = bulk.map(|it| (it.id(), it.link())).unzip();
        self.links = valid.map(Path::link).collect();
        self.share_a_link = LinkSet::from_iter(bulk_links).count() < bulk.len();
        self.iter_mut().for_each(|path| path.set_bulk(bulk.contains(&path.id()), bulk.len()));
        self.look_for_router(now, links);
        self.update_validation();
    }

    fn look_for_router(&mut self, now: Time, links: &[LinkProfile]) {
        if self.spread.is_none() {
            let routed = self.iter().find(|path| may_spread(path, links));
            self.spread = routed.map(|path| Box::new(Spread::new(now, path.round_trip())));
        }
    }

    /// Judges the last round of challenges to a peer beyond a router, and starts the next.
    #[cold]
    fn compare_routes(&mut self, now: Time, links: &[LinkProfile]) {
        let routed = self.iter().filter(|path| may_spread(path, links));
        let used = routed.clone().filter(|path| path.carries_bulk());
        let faster = routed.filter(|path| passes_by(path, used.clone())).map(Path::id).collect();
        let round_trip = used.map(Path::round_trip).max();
        let (Some(spread), Some(round_trip)) = (&mut self.spread, round_trip) else {
            return self.spread = None;
        };
        spread.on_round(now, round_trip, faster);
        if spread.wants_lanes() {
            self.open_missing(links);
            for path in self.iter_mut().filter(|path| may_spread(path, links)) {
                let host = path.host();
                path.validation_mut().measure(host);
            }
            self.assign(now, links);
        }
    }

    /// Gives up a path, and those that share its fate, but never the last valid one.
    fn fail(
        &mut self,
        now: Time,
        id: PathId,
        links: &[LinkProfile],
        mut on_lost: impl FnMut(Load),
    ) {
        let valid = self.iter().filter(|path| path.is_valid());
        let Some(first) = valid.clone().find(|path| path.id() == id) else { return };
        let others = valid.clone().filter(|it| it.id() != id && shares_fate(now, it, first, links));
        let failed = iter::once(id).chain(others.map(Path::id)).take(valid.count() - 1);
        for id in Vec::from_iter(failed) {
            self.of(id).fail(&mut on_lost);
        }
        self.assign(now, links);
    }

    fn update_validation(&mut self) {
        self.validation_links = self.iter().flat_map(|path| path.validation().links()).collect();
        let retries = self.iter().map(|path| path.validation().next_challenge());
        let unopened = if self.are_all_open { Time::NEVER } else { self.explore_at };
        self.explore_at = retries.fold(unopened, Time::min);
    }
}
