//! The event loop over a set of links and the ports that are bound on them.
//!
//! A [`Worker`] has no thread, lock or wait. Its owner calls [`Worker::progress`] when a frame may
//! have come or the [deadline](Worker::deadline) has passed, and then takes the
//! [events](Worker::next_event) and runs the [jobs](Worker::take_jobs). The `driver` module shares one among threads.

mod arrivals;
mod cork;
mod discovery;
mod interest;
mod job;
mod links;
mod port;
mod ports;
mod protocol;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use std::io;

use rcp_core::names::{Identity, LookupError, LookupId, Request};
use rcp_core::{
    Counters, DeferQueue, Host, MachineConfig, Multicast, Nanos, Port, Settings, Time, Work,
};

use self::cork::Cork;
use self::discovery::Discovery;
pub(crate) use self::interest::{Interest, Quorum, Source};
pub(crate) use self::job::{Job, JobResult};
pub(crate) use self::links::Links;
pub(crate) use self::port::PortId;
use self::port::{BoundPort, Phase};
use self::ports::Ports;
pub(crate) use self::protocol::Protocol;
use crate::Error;
use crate::diagnosis::{self, LinkStatus};
use crate::link::{Listener, Opened};

/// A caller that keeps finding what it wants still owes the other ports an iteration this often.
const PROGRESS_INTERVAL: Nanos = Nanos::from_micros(30);
/// The same while an iteration would send a whole batch, and so take about that long itself.
const PROGRESS_INTERVAL_IN_BULK: Nanos = Nanos::from_micros(100);
/// Timers wait for the frames that have already come, which may cancel them, but only this long.
const MAX_TIMER_DELAY: Nanos = Nanos::from_millis(20);

/// A port that has been opened for a worker's links, and perhaps a set that it listens to.
pub(crate) struct NewPort {
    pub number: Port,
    pub sockets: Opened,
    pub set: Option<(Multicast, Opened)>,
    pub identity: Identity,
    pub settings: Settings,
    pub seed: u64,
}

pub(crate) struct Worker {
    links: Links,
    ports: Ports,
    discovery: Discovery,
    cork: Cork,
    jobs: Vec<Job>,
    defer_queue: DeferQueue,
    last_progress: Time,
    /// A port for which the last iteration left frames unsent or unread.
    bulk_port: Option<PortId>,
}

impl Worker {
    pub fn new(links: Links) -> Self {
        let (ports, discovery, cork, jobs, defer_queue) = Default::default();
        Self {
            links,
            ports,
            discovery,
            cork,
            jobs,
            defer_queue,
            last_progress: Time(0),
            bulk_port: None,
        }
    }

    /// One iteration: receives, runs the timers and transmits, each for a bounded time.
    /// Returns whether any frame came or went.
    #[inline]
    pub fn progress(&mut self, now: Time) -> bool {
        let has_received = self.receive(now);
        self.finish_iteration(now) || has_received
    }

    /// The first half of an iteration. Returns whether any frame came.
    #[inline]
    pub fn receive(&mut self, now: Time) -> bool {
        self.links.receive(now, |host, frame, arrived| match frame {
            Ok(frame) if self.discovery.claims(host, frame, &self.ports) => {}
            Ok(frame) => self.ports.deliver(now, arrived, host, frame),
            Err(reason) => self.ports.count_drop(*reason),
        })
    }

    /// The second half. Returns whether any frame went.
    #[inline]
    pub fn finish_iteration(&mut self, now: Time) -> bool {
        self.last_progress = now;
        let due = if self.links.is_drained() { now } else { now - MAX_TIMER_DELAY };
        let flooded = self.ports.first_scheduled().filter(|_| !self.links.is_drained());
        self.ports.run_timers(due, now);
        if self.discovery.deadline() <= now {
            self.run_discovery(now);
        }
        let mut has_sent = false;
        for _ in 0..self.ports.scheduled() {
            let Some(id) = self.ports.next_scheduled() else { break };
            has_sent |= self.transmit(now, id);
        }
        has_sent |= self.links.flush(now);
        self.bulk_port = self.ports.first_scheduled().or(flooded);
        if self.links.is_maintenance_due(now) {
            self.maintain(now);
        }
        has_sent
    }

    /// Sends one batch of a port's frames. Returns whether any went.
    #[inline]
    pub fn transmit(&mut self, now: Time, id: PortId) -> bool {
        let Some(machine) = self.ports.machine(id) else { return false };
        let has_more = machine.poll_transmit(now, self.links.batches());
        let has_sent = self.links.flush(now);
        // The rest takes place while the frames are on their way.
        machine.catch_up();
        let first_job = machine.poll_job();
        let (deadline, is_finished) = (machine.deadline(), machine.is_finished());
        self.ports.on_transmitted(id, deadline, has_more);
        if let Some(job) = first_job {
            self.collect_key_agreements(id, job);
        }
        if is_finished {
            self.unbind(id);
        }
        has_sent
    }

    /// Whether [`Worker::finish_iteration`] would send nothing, and may wait for the caller's next call.
    /// That call mostly sends a reply, which then leaves sooner.
    #[inline]
    pub fn can_defer_rest(&mut self, now: Time, id: PortId) -> bool {
        !self.is_progress_due(now)
            && self.discovery.deadline() > now
            && self.ports.is_only_scheduled(id)
            && self.ports.machine(id).is_some_and(|machine| machine.is_quiet(now))
    }

    #[inline]
    pub fn is_progress_due(&self, now: Time) -> bool {
        let interval =
            if self.bulk_port.is_some() { PROGRESS_INTERVAL_IN_BULK } else { PROGRESS_INTERVAL };
        now - self.last_progress > interval
    }

    /// A call has had to wait for the worker. If that was for another port's bulk, batches get shorter.
    pub fn on_contention(&mut self, now: Time, id: PortId) {
        if self.bulk_port.is_some_and(|bulk| bulk != id) {
            self.links.on_contention(now);
        }
    }

    /// Whether a port may have frames that have not been sent yet.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.ports.scheduled() > 0
    }

    #[inline]
    pub fn has_backlog_at(&self, id: PortId) -> bool {
        self.ports.is_scheduled(id)
    }

    /// When the next iteration is needed, if no frame comes before.
    #[inline]
    pub fn deadline(&self) -> Time {
        match self.links.retry_at() {
            Time::NEVER if self.has_backlog() => Time(0),
            retry_at => retry_at.min(self.ports.deadline()).min(self.discovery.deadline()),
        }
    }

    /// Whether there may be an event or a job.
    #[inline]
    pub fn has_events(&self) -> bool {
        self.ports.has_changes() || !self.jobs.is_empty() || self.defer_queue.is_pending()
    }

    /// A source whose readiness may have changed. Each is reported once, however often it changed.
    #[inline]
    pub fn next_event(&mut self) -> Option<Source> {
        self.ports.next_changed()
    }

    /// Whether a call that waits for `interest` could go on.
    #[inline(always)]
    pub fn is_ready(&self, source: Source, interest: &Interest) -> bool {
        match interest {
            Interest::Resolved(lookup) => self.discovery.result(*lookup).is_some(),
            _ => interest.is_ready(&self.ports[source.port], source.stream),
        }
    }

    /// Whether nothing can happen at this port any more. [`Worker::check_open`] says why.
    #[inline]
    pub fn is_dead(&self, id: PortId) -> bool {
        self.links.have_failed() || self.ports[id].phase() == Phase::Closed
    }

    pub fn check_open(&self, id: PortId) -> io::Result<()> {
        self.links.check()?;
        if self.is_dead(id) { Err(Error::Closed.into()) } else { Ok(()) }
    }

    #[inline]
    pub fn port(&self, id: PortId) -> &BoundPort {
        &self.ports[id]
    }

    /// A change that calls for frames must be followed by [`Worker::transmit`].
    #[inline]
    pub fn protocol(&mut self, id: PortId) -> &mut Protocol {
        self.ports.protocol(id)
    }

    #[inline]
    pub fn links(&self) -> &Links {
        &self.links
    }

    pub fn links_mut(&mut self) -> &mut Links {
        &mut self.links
    }

    /// Whether a short message that is sent at `now` should wait to share a frame with the next.
    #[inline]
    pub fn should_cork(&self, now: impl FnOnce() -> Time) -> bool {
        self.cork.is_corked() || self.cork.is_back_to_back(now())
    }

    /// A port has corked a message, with this result.
    pub fn on_corked(&mut self, now: Time, id: PortId, work: Work) {
        self.cork.add(now, id, work);
        if self.cork.is_overdue(now) {
            self.uncork();
            self.finish_iteration(now);
        }
    }

    /// A send call has done its work.
    #[inline]
    pub fn on_sent(&mut self, now: Time) {
        self.cork.on_sent(now);
    }

    /// When the last send call ended.
    #[inline]
    pub fn last_sent(&self) -> Time {
        self.cork.last_sent()
    }

    /// When the oldest corked message was queued, if there is one.
    #[inline]
    pub fn corked_since(&self) -> Option<Time> {
        self.cork.since()
    }

    /// Lets the corked messages go in the next iteration. Returns whether there were any.
    #[inline(always)]
    pub fn uncork(&mut self) -> bool {
        let was_corked = self.cork.end();
        if was_corked {
            self.uncork_ports();
        }
        was_corked
    }

    /// Puts the protocol that `make` builds behind a port.
    pub fn bind(
        &mut self,
        NewPort { number, sockets, set, identity, settings, seed }: NewPort,
        make: impl FnOnce(MachineConfig<'_>) -> Protocol,
    ) -> io::Result<PortId> {
        self.links.attach(sockets)?;
        let (set, sockets) = set.unzip();
        if let Some(sockets) = sockets {
            let spare = self.links.attach(sockets);
            let spare = spare.inspect_err(|_| _ = self.links.detach(Listener::Port(number)))?;
            self.jobs.extend(spare.map(Job::Discard));
        }
        let protocol = make(MachineConfig {
            port: number,
            settings,
            links: &self.links.profiles_for(number),
            multicast_hosts: &|set| self.links.multicast_hosts(set),
            defer_queue: &self.defer_queue,
            seed,
        });
        self.discovery.add(&identity);
        Ok(self.ports.insert(BoundPort::new(number, set, protocol, identity)))
    }

    /// Has a port's streams refused as soon as it is known that nobody listens.
    pub fn heed_refusals(&mut self, id: PortId) {
        self.links.report_refusals(self.ports[id].number());
        self.protocol(id).streams_mut().heed_refusals();
    }

    /// Gives a port's streams another number. Returns the sockets that are left over, to be closed.
    pub fn renumber(
        &mut self,
        id: PortId,
        number: Port,
        sockets: Opened,
        identity: Identity,
    ) -> io::Result<Option<Opened>> {
        let Some(old) = self.bound_port(id).map(BoundPort::number) else {
            return Ok(Some(sockets));
        };
        self.links.attach(sockets)?;
        self.discovery.add(&identity);
        self.discovery.remove(self.ports[id].identity());
        self.ports.renumber(id, number, identity);
        let links = self.links.profiles_for(number);
        self.protocol(id).streams_mut().move_to(number);
        self.protocol(id).machine().handle_links(&links);
        Ok(self.links.detach(Listener::Port(old)))
    }

    /// Closes a port, whether or not its protocol has finished.
    pub fn unbind(&mut self, id: PortId) {
        let port = &self.ports[id];
        if port.phase() == Phase::Bound {
            self.discovery.remove(port.identity());
            let set = port.set().and_then(|set| self.links.detach(Listener::Set(set)));
            let own = self.links.detach(Listener::Port(port.number()));
            self.ports.unbind(id);
            self.ports.hold(id);
            self.jobs.push(Job::Close(id, [set, own]));
        }
    }

    /// The application has done with a port, which goes once it is closed.
    pub fn release(&mut self, id: PortId) {
        if let Some(port) = self.ports.release(id) {
            self.jobs.push(Job::Free(port.into(), self.defer_queue.clone()));
        }
    }

    /// Moves the jobs that wait to `jobs`. They are to be run with no lock held.
    pub fn take_jobs(&mut self, jobs: &mut Vec<Job>) {
        jobs.append(&mut self.jobs);
        if self.defer_queue.is_pending() {
            jobs.push(Job::Deferred(self.defer_queue.clone()));
        }
    }

    /// A job has been run.
    pub fn complete(&mut self, now: Time, result: JobResult) {
        match result {
            JobResult::Agreed(id, output) => {
                if let Some(machine) = self.ports.machine(id) {
                    machine.handle_job(now, *output);
                    self.transmit(now, id);
                }
                self.release(id);
            }
            JobResult::Closed(id) => {
                self.ports.on_closed(id);
                self.release(id);
            }
        }
    }

    pub fn has_ports(&self) -> bool {
        !self.ports.is_empty()
    }

    /// The ports that are bound, in the order of their numbers.
    pub fn bound_ports(&self) -> Vec<PortId> {
        self.ports.bound()
    }

    /// The port, if the id still names a bound one.
    pub fn bound_port(&self, id: PortId) -> Option<&BoundPort> {
        self.ports.get(id).filter(|port| port.phase() == Phase::Bound)
    }

    /// Starts to ask the link for a name, on behalf of a port.
    pub fn start_lookup(&mut self, now: Time, id: PortId, request: &Request<'_>) -> LookupId {
        self.discovery.start_lookup(now, id, request)
    }

    /// Ends a look-up, and returns its result if it had finished.
    pub fn end_lookup(&mut self, lookup: LookupId) -> Option<Result<Host, LookupError>> {
        self.discovery.end_lookup(lookup)
    }

    /// A host has stopped answering, so its names may have moved.
    pub fn forget_host(&mut self, host: Host) {
        self.discovery.forget_host(host);
    }

    /// A port's totals, with the damaged frames that could have been for it.
    pub fn counters(&self, id: PortId) -> Counters {
        let mut counters = self.ports[id].protocol().counters();
        counters.drops.merge(self.ports.drops());
        counters
    }

    /// The figures that belong to no port.
    pub fn status(&mut self) -> LinkStatus {
        LinkStatus {
            link: self.links.description().into(),
            counters: self.links.counters(),
            drops: diagnosis::drops_by_name(self.ports.drops()),
            echoes_answered: self.discovery.echoes_answered(),
            endpoints: Vec::new(),
        }
    }

    fn uncork_ports(&mut self) {
        while let Some(id) = self.cork.next_port() {
            if let Some(machine) = self.ports.machine(id) {
                machine.uncork();
                self.ports.schedule(id);
            }
        }
    }

    #[cold]
    fn collect_key_agreements(&mut self, id: PortId, first: rcp_core::Job) {
        let mut next = Some(first);
        while let Some(job) = next {
            self.ports.hold(id);
            self.jobs.push(Job::KeyAgreement(id, job.into()));
            next = self.protocol(id).machine().poll_job();
        }
    }

    #[cold]
    fn run_discovery(&mut self, now: Time) {
        // Answers tell this host's address, which may have changed while the process slept.
        self.maintain(now);
        self.discovery.transmit(now, &mut self.links, |asker| self.ports.mark_changed(asker));
    }

    #[cold]
    fn maintain(&mut self, now: Time) {
        if self.links.maintain(now) {
            self.ports.on_links_changed(|port| self.links.profiles_for(port));
        }
        if self.links.have_failed() {
            self.ports.bound().into_iter().for_each(|id| self.ports.mark_changed(id));
        }
        while let Some((from, to)) = self.links.poll_refusal() {
            self.ports.on_refusal(from, to);
        }
        self.jobs.extend(self.links.poll_logs().map(Job::Log));
    }
}
