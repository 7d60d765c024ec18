//! One incarnation of a peer, from the end of the handshake on: its liveness, its paths, what is
//! queued for it and what has come from it.

mod failover;
mod idle_timer;
mod liveness;
mod packetizer;
mod paths;
mod resources;
mod signals;
mod spread;

pub(crate) use self::idle_timer::IdleTimer;
pub(crate) use self::liveness::Keepalive;
use self::liveness::{IdleAction, Liveness};
use self::packetizer::{Duties, Packetizer};
use self::paths::Paths;
pub(crate) use self::resources::Resources;
use self::signals::Signals;
use crate::addr::LinkSet;
use crate::handshake::Agreement;
use crate::limits::{ACK_DELAY, MIN_MESSAGE_LIMIT};
use crate::path::{Load, Opened, Path, Ping};
use crate::receive::{Charge, CreditBudget, CreditUpdate, Inbox, Progress, Reassembly, Request};
use crate::send::{Outbox, SendCredit};
use crate::wire::{Ack, Address, Control, Flags, PathId, Record, SessionId};
use crate::{Addr, Batch, Cause, DropReason, FlowStats, Frame, Host, Limit, LinkId, LinkProfile};
use crate::{Medium, Nanos, PathStats, Pool, Port, Time};

/// With this many frames' worth unacknowledged, data goes by the paths for bulk.
const BULK_FRAMES: usize = 4;
/// For how long a close is repeated, so that the acknowledgement it carries gets through.
const CLOSE_TIMEOUT: Nanos = Nanos::from_millis(500);

/// What a timeout has led to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum TimeoutOutcome {
    Continues,
    /// The session has been quiet for a while, and has given back its spare memory.
    Shrunk,
    Ended(Cause),
}

#[derive(Debug)]
pub(crate) struct Session {
    local_id: SessionId,
    peer_id: SessionId,
    peer_max_message: usize,
    liveness: Liveness,
    paths: Paths,
    outbox: Outbox,
    credit: SendCredit,
    signals: Signals,
    reassembly: Reassembly,
    peer_instance: u64,
    called: Option<Address>,
    handshakes_overlap_until: Time,
    aliases: Box<[Addr]>,
    /// The port that the peer has last left, from which late frames may still come.
    former_port: Option<Port>,
}

impl Session {
    pub fn new(
        now: Time,
        route: (Port, Addr),
        agreed: &Agreement,
        links: &[LinkProfile],
        peer_timeout: Nanos,
    ) -> Self {
        let paths = Paths::new(now, route, agreed, links, peer_timeout);
        // Behind a translator, many hosts may have the same addresses.
        let (addresses, Addr { host, port }) = (paths.peer_addresses(), route.1);
        let aliases = addresses.iter().filter(|_| addresses.has(host, links));
        let aliases =
            aliases.filter_map(|address| Some(Addr { host: address.known_as(links)?, port }));
        Self {
            local_id: agreed.local,
            peer_id: SessionId(agreed.peer.session.get()),
            peer_max_message: (agreed.peer.max_message.get() as usize).max(MIN_MESSAGE_LIMIT),
            liveness: Liveness::new(now, peer_timeout),
            outbox: Outbox::default(),
            credit: SendCredit::default(),
            signals: Signals::default(),
            reassembly: Reassembly::default(),
            peer_instance: agreed.peer.instance.get(),
            called: agreed.called,
            handshakes_overlap_until: now + peer_timeout,
            aliases: aliases.collect(),
            former_port: None,
            paths,
        }
    }

    /// The id on the frames for this end.
    #[inline]
    pub fn local_id(&self) -> SessionId {
        self.local_id
    }

    /// The id on the frames for the peer.
    pub fn peer_id(&self) -> SessionId {
        self.peer_id
    }

    #[inline]
    pub fn peer_max_message(&self) -> usize {
        self.peer_max_message
    }

    /// Tells the peer's endpoint from one that had its address before.
    pub fn peer_instance(&self) -> u64 {
        self.peer_instance
    }

    /// If the peer has opened the session, the address of this end that it named.
    pub fn called(&self) -> Option<Address> {
        self.called
    }

    /// Until when a handshake that the peer began before this session's ended may still succeed.
    pub fn handshakes_overlap_until(&self) -> Time {
        self.handshakes_overlap_until
    }

    /// The addresses that the peer had when the session began.
    pub fn aliases(&self) -> &[Addr] {
        &self.aliases
    }

    /// Whether the peer has a link of this medium.
    pub fn peer_has(&self, medium: Medium) -> bool {
        match self.lead().medium() {
            Medium::Memory => medium == Medium::Memory,
            lead => lead == medium || self.paths.peer_addresses().on(medium).next().is_some(),
        }
    }

    /// The path that carries all but bulk.
    #[inline(always)]
    pub fn lead(&self) -> &Path {
        self.paths.lead()
    }

    /// The links that it may have frames for.
    #[inline(always)]
    pub fn links(&self) -> LinkSet {
        self.paths.links()
    }

    /// The links that it surely has frames for.
    #[inline]
    pub fn pending_links(&self) -> LinkSet {
        self.paths.validation_links()
    }

    /// How many bytes its paths may hold.
    #[inline]
    pub fn capacity_bytes(&self) -> usize {
        self.paths.iter().map(Path::capacity_bytes).sum()
    }

    /// For how long probes have gone unanswered.
    pub fn silence(&self) -> Nanos {
        self.paths.iter().map(|path| path.probe().silence()).max().unwrap_or_default()
    }

    /// When the peer last had room for more of the outbox.
    pub fn last_progress(&self) -> Time {
        self.liveness.last_progress()
    }

    /// The peer has taken this long over the handshake, and may be as slow with the first frames.
    pub fn assume_slowness(&mut self, wait: Nanos) {
        self.paths.lead_mut().probe_mut().assume_slowness(wait);
    }

    /// Asks whether the peer lives, unless an answer is awaited anyway.
    pub fn ping_if_idle(&mut self) {
        if self.paths.are_idle() {
            self.paths.lead_mut().request_ping(Ping::Probe);
        }
    }

    /// Whether an answer is overdue.
    pub fn is_overdue(&self) -> bool {
        self.paths.iter().any(|path| path.probe().has_fired())
    }

    #[inline]
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    #[inline]
    pub fn outbox_mut(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    pub fn reassembly_mut(&mut self) -> &mut Reassembly {
        &mut self.reassembly
    }

    /// Whether the peer has shown that it has the session too.
    #[inline]
    pub fn is_confirmed(&self) -> bool {
        self.liveness.has_heard()
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.signals.closing_until().is_some()
    }

    /// `link_limit` is what holds data back if the window does not: the link, or credit.
    pub fn stats(&self, addr: Addr, link_limit: Limit) -> FlowStats {
        let valid = self.paths.iter().filter(|path| path.is_valid());
        let busiest = valid.max_by_key(|path| path.frames_sent()).unwrap_or(self.lead());
        let limit = if !self.outbox.has_unsent() {
            Limit::Application
        } else if !self.is_confirmed() || busiest.is_window_limited() {
            Limit::Window
        } else {
            link_limit
        };
        let PathStats { window_frames, round_trip, loss, frame_size, .. } = busiest.stats(true);
        FlowStats {
            addr,
            window_frames,
            round_trip,
            loss,
            frame_size,
            frames_sent: self.paths.iter().map(Path::frames_sent).sum(),
            frames_resent: self.paths.iter().map(Path::frames_resent).sum(),
            queued_bytes: self.outbox.unacked_bytes(),
            limit,
        }
    }

    pub fn path_stats(&self) -> impl Iterator<Item = PathStats> {
        self.paths.stats()
    }

    /// Verifies and parses a frame. It changes nothing that the peer could notice.
    #[inline(always)]
    pub fn open<'a>(
        &mut self,
        from: Host,
        frame: &Frame<'a>,
        links: &[LinkProfile],
        scratch: &'a mut Vec<u8>,
    ) -> Result<Opened<'a>, DropReason> {
        self.paths.open(from, frame, links, scratch)
    }

    /// Whether the answer to a frame that has just been handled may take the short path.
    #[inline(always)]
    pub fn invites_short_answer(&self, frame: &Opened<'_>) -> bool {
        frame.has_whole_chunk() && frame.path == self.lead().id() && self.pending_links().is_empty()
    }

    /// Acts on an opened frame, and moves the chunks that are now whole and in order to the inbox.
    /// `place` stands for the session in the rendezvous queue.
    #[inline(always)]
    pub fn on_frame<S: Copy>(
        &mut self,
        now: Time,
        place: usize,
        (from, frame): (Host, &Opened<'_>),
        resources: &mut Resources,
        inbox: (&mut Inbox<S>, S),
    ) -> Result<(), DropReason> {
        if self.is_closing() {
            return Err(DropReason::UnknownSession);
        }
        let is_validation =
            matches!(frame.record, Some(Record::Challenge(_) | Record::Response(..)));
        if is_validation || !self.paths.of(frame.path).is_valid_to(from) {
            self.paths.check_source(from, &resources.links)?;
            let on_lost = |load| requeue(load, &mut self.outbox, &mut self.signals);
            self.paths.validate(now, (from, frame), &resources.links, on_lost);
        }
        if let Some(ack) = &frame.ack {
            // The application may answer at once, and no data waits for the acknowledgement.
            let may_defer = self.invites_short_answer(frame) && !self.outbox.has_unsent();
            if !(may_defer && self.paths.lead_mut().defer_ack(now, ack, frame.waited)) {
                self.on_ack(now, frame.path, ack, frame.waited)?;
            }
            if self.credit.raise(ack.limit) {
                self.liveness.on_activity(now);
            }
        }
        if frame.flags.has(Flags::BLOCKED) {
            self.reassembly.credit_mut().on_sender_low();
            if matches!(frame.record, Some(Record::Ping)) {
                self.reassembly.credit_mut().on_sender_blocked();
            }
        }
        let ack_delay = match &frame.record {
            Some(Record::Fragment(head, bytes)) => {
                self.reassembly.on_fragment(now, head, bytes, &resources.pool, inbox)?;
                self.liveness.on_activity(now);
                self.paths.on_data(now, frame.path, !frame.has_whole_chunk(), &resources.links);
                Some(if frame.flags.has(Flags::ACK_NOW) { Nanos::ZERO } else { ACK_DELAY })
            }
            Some(Record::Control(control)) => {
                self.on_control(place, *control, resources)?;
                Some(Nanos::ZERO)
            }
            Some(Record::Ping) => Some(Nanos::ZERO),
            Some(Record::Addresses(addresses)) => {
                self.paths.on_peer_addresses(now, addresses, &resources.links);
                Some(Nanos::ZERO)
            }
            Some(Record::Close(watermarks)) => {
                watermarks.iter().for_each(|mark| self.outbox.on_watermark(*mark));
                None
            }
            Some(Record::Datagram(_) | Record::Challenge(_) | Record::Response(..)) | None => None,
        };
        // Only now does the frame count as received, since its record has been kept.
        self.liveness.on_heard(now, frame.waited_at_most);
        let received = self.paths.of(frame.path).received_mut();
        received.record(now - frame.waited, frame.number);
        if let Some(delay) = ack_delay {
            received.owe_ack(now, frame.number, delay);
        }
        Ok(())
    }

    /// A chunk has been read or thrown away. Returns whether the peer must be told of new credit.
    #[inline]
    pub fn on_consumed(&mut self, now: Time, charge: Charge) -> bool {
        match self.reassembly.on_consumed(charge) {
            CreditUpdate::None => return false,
            CreditUpdate::Soon => self.paths.incoming().received_mut().ack_by(now + ACK_DELAY),
            CreditUpdate::Reliably => self.paths.incoming().request_ping(Ping::Credit),
        }
        true
    }

    /// This end has gained, lost or changed an address.
    pub fn on_addresses_changed(&mut self, now: Time, links: &[LinkProfile]) {
        if self.lead().medium() != Medium::Memory {
            self.paths.on_addresses_changed(now, links);
            self.signals.announce_addresses();
        }
    }

    /// The peer has been heard from this host outside the session.
    pub fn on_peer_seen_at(&mut self, now: Time, host: Host, medium: Medium) {
        self.paths.on_peer_seen_at(now, host, medium);
    }

    /// Its frames leave from this port from now on, and the first at once.
    pub fn move_to(&mut self, own: Port) {
        self.paths.iter_mut().for_each(|path| path.set_ports(own, path.ports().1));
        self.paths.lead_mut().request_ping(Ping::Probe);
    }

    /// Its frames go to this port from now on, unless the peer has left it. Returns whether they do.
    pub fn follow(&mut self, port: Port) -> bool {
        let is_new = self.former_port != Some(port);
        if is_new {
            self.former_port = Some(self.paths.lead().ports().1);
            self.paths.iter_mut().for_each(|path| path.set_ports(path.ports().0, port));
            self.aliases.iter_mut().for_each(|alias| alias.port = port);
        }
        is_new
    }

    /// Makes room for a chunk that the peer has requested to send, and tells it.
    pub fn clear_to_send(&mut self, now: Time, request: &Request, pool: &Pool) {
        if let Some(attempt) = self.reassembly.clear_to_send(now, request, pool) {
            self.signals.push_control(Control::ClearToSend(attempt));
        }
    }

    /// Takes that room back if the peer does not use it, and tells it.
    pub fn revoke_if_stalled(&mut self, now: Time, pool: &Pool) -> Progress {
        let tell_peer = |next| self.signals.push_control(Control::Revoke(next));
        self.reassembly.revoke_if_stalled(now, pool, tell_peer)
    }

    /// Sends these bytes once, in place of any datagram that has not left yet.
    pub fn send_datagram(&mut self, datagram: &[u8]) {
        self.signals.set_datagram(datagram);
    }

    /// Tries a longer frame, though there is no data to fill one.
    pub fn try_longer_frames(&mut self) {
        self.signals.request_size_probe();
    }

    /// From now on the session sends only its close. A peer that is long silent gets it once.
    pub fn close(&mut self, now: Time) {
        if !self.is_closing() {
            let until = if self.liveness.is_fresh(now) { now + CLOSE_TIMEOUT } else { now };
            self.signals.close(until, self.reassembly.watermarks());
            self.paths.incoming().request_ping(Ping::Probe);
        }
    }

    /// Does the bookkeeping that the path has put off.
    #[inline]
    pub fn catch_up(&mut self) {
        self.paths.lead_mut().catch_up(|extent| self.outbox.on_acked(extent));
    }

    /// A path whose link is `blocked` needs no timer until it has had its next turn there.
    #[inline]
    pub fn deadline(&self, keepalive: Keepalive, blocked: LinkSet) -> Time {
        match self.signals.closing_until() {
            Some(until) => {
                self.paths.iter().map(|path| path.probe().deadline()).fold(until, Time::min)
            }
            None if self.paths.are_idle() && blocked.is_empty() => {
                self.paths.deadline(blocked).min(self.liveness.next(keepalive).0)
            }
            None => self.paths.deadline(blocked),
        }
    }

    pub fn on_timeout(
        &mut self,
        now: Time,
        keepalive: Keepalive,
        links: &[LinkProfile],
    ) -> TimeoutOutcome {
        if self.is_closing() {
            // The peer may hear it on any path.
            if self.paths.iter_mut().fold(false, |any, path| any | path.probe_if_overdue(now)) {
                self.paths.lead_mut().request_ping(Ping::Probe);
            }
        } else {
            let mut on_lost = |load| requeue(load, &mut self.outbox, &mut self.signals);
            self.paths.on_timeout(now, links, &mut on_lost);
            self.paths.iter_mut().for_each(|path| path.detect_losses(now, &mut on_lost));
        }
        match self.signals.closing_until() {
            _ if self.paths.iter().any(|path| path.probe().has_timed_out()) => {
                return TimeoutOutcome::Ended(Cause::Silent);
            }
            Some(until) if now < until => return TimeoutOutcome::Continues,
            Some(_) => return TimeoutOutcome::Ended(Cause::Abandoned),
            None => {}
        }
        match self.liveness.next(keepalive) {
            (at, _) if now < at || !self.paths.are_idle() => {}
            (_, IdleAction::Ping) => self.paths.lead_mut().request_ping(Ping::Probe),
            (_, IdleAction::Forget) => return TimeoutOutcome::Ended(Cause::Silent),
            (_, IdleAction::Shrink) => {
                self.shrink();
                return TimeoutOutcome::Shrunk;
            }
        }
        TimeoutOutcome::Continues
    }

    /// Whether [`Session::transmit`] would find nothing to do.
    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        !self.has_data()
            && !self.signals.has_urgent()
            && !self.paths.owe_frame(now)
            && self.is_confirmed()
    }

    /// Sends the one short message that waits, if that is all there is to do, and returns whether
    /// it has. Its bookkeeping is left to [`Self::catch_up`], which must be next.
    #[inline(always)]
    pub fn send_lone(&mut self, now: Time, budget: &mut CreditBudget, batch: &mut Batch) -> bool {
        let is_plain = self.signals.is_empty()
            && !self.lead().has_ping()
            && self.liveness.is_fresh(now)
            && self.paths.are_settled(now);
        is_plain
            && self.outbox.has_unsent()
            && self.paths.lead_mut().may_send_data(now)
            && self.packetizer(0, budget).send_lone(now, batch)
    }

    /// Adds the frames of its paths on one link, until there are no more or the batch is full.
    pub fn transmit(
        &mut self,
        now: Time,
        link: LinkId,
        resources: &mut Resources,
        batch: &mut Batch,
    ) {
        let may_carry_data = self.liveness.is_fresh(now) && !self.is_closing();
        let is_bulk = self.outbox.unacked_bytes() >= BULK_FRAMES * self.lead().frame_size();
        if may_carry_data && self.has_data() && (is_bulk || !self.paths.are_settled(now)) {
            self.paths.on_bulk(now, &resources.links);
            if is_bulk {
                self.paths.spread_bulk(now, &resources.links);
            }
        }
        if self.pending_links().contains(link) {
            self.paths.transmit_validation(now, link, batch);
        }
        if self.lead().link() == link {
            // Until the peer has shown that it has the session, it gets only pings.
            let needs_proof = !may_carry_data && (!self.is_confirmed() || self.has_data());
            if needs_proof {
                self.ping_if_idle();
            }
            if self.signals.take_lost_credit_ping() {
                self.paths.lead_mut().request_ping(Ping::Credit);
            }
        }
        for index in 0..self.paths.len() {
            let (is_lead, mut frames) = (index == 0, self.packetizer(index, &mut resources.credit));
            if frames.path.link() != link || !frames.path.is_valid() {
                continue;
            }
            let is_chosen = if is_bulk { frames.path.carries_bulk() } else { is_lead };
            let resent_before = frames.path.frames_resent();
            frames.transmit(
                now,
                Duties { data: may_carry_data && is_chosen, signals: is_lead },
                batch,
            );
            resources.counters.frames_resent += frames.path.frames_resent() - resent_before;
            if is_lead && !batch.is_full() && frames.signals.take_new_addresses() {
                frames.send_addresses(now, &resources.links, batch);
            }
            if is_lead && !batch.is_full() && may_carry_data && frames.signals.take_size_probe() {
                frames.probe_frame_size(now, batch);
            }
        }
        if batch.is_full() {
            self.paths.rotate();
        }
    }

    #[inline]
    fn has_data(&self) -> bool {
        self.outbox.has_unsent() || self.signals.has_controls()
    }

    #[inline(always)]
    fn packetizer<'a>(&'a mut self, path: usize, budget: &'a mut CreditBudget) -> Packetizer<'a> {
        Packetizer {
            path: self.paths.at_mut(path),
            outbox: &mut self.outbox,
            send_credit: &mut self.credit,
            receive_credit: self.reassembly.credit_mut(),
            budget,
            signals: &mut self.signals,
            liveness: &mut self.liveness,
        }
    }

    #[inline(never)]
    fn on_ack(
        &mut self,
        now: Time,
        path: PathId,
        ack: &Ack<'_>,
        waited: Nanos,
    ) -> Result<(), DropReason> {
        let path = self.paths.of(path);
        path.on_ack(now, ack, waited, |extent| self.outbox.on_acked(extent))?;
        path.detect_losses(now, |load| requeue(load, &mut self.outbox, &mut self.signals));
        Ok(())
    }

    #[inline(never)]
    fn on_control(
        &mut self,
        place: usize,
        control: Control,
        resources: &mut Resources,
    ) -> Result<(), DropReason> {
        match control {
            Control::RequestToSend(attempt, len) => {
                resources.rendezvous.check(len)?;
                self.signals.check_room_for_control()?;
                if let Some(chunk) = self.reassembly.on_request(attempt, len)? {
                    let channel = attempt.chunk.channel();
                    resources.rendezvous.enqueue(Request { peer: place, channel, chunk, len });
                }
            }
            Control::ClearToSend(attempt) => self.outbox.on_cleared(attempt),
            Control::Revoke(next) => self.outbox.on_revoked(next),
            Control::Release(total) => self.reassembly.credit_mut().on_release(total)?,
        }
        Ok(())
    }

    fn shrink(&mut self) {
        self.liveness.on_shrunk();
        self.paths.iter_mut().for_each(Path::shrink);
        self.signals.shrink();
        self.outbox.shrink();
        self.reassembly.shrink();
        if self.outbox.is_empty() && self.credit.has_surplus() {
            self.signals.push_control(Control::Release(self.credit.release_surplus()));
        }
    }
}

/// Has what a lost frame carried go again, on whichever path is next.
#[inline]
fn requeue(load: Load, outbox: &mut Outbox, signals: &mut Signals) {
    match load {
        Load::Data(extent) | Load::ResentData(extent) => outbox.on_lost(extent),
        Load::Control(control) => signals.push_control(control),
        Load::Ping(Ping::Credit) => signals.on_credit_ping_lost(),
        Load::Ping(Ping::Probe) => {}
        Load::Addresses => signals.announce_addresses(),
    }
}
