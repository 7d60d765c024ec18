//! One transfer from the sender's side: gather the receivers, start the pass, collect results.

use std::collections::HashMap;
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::{Condvar, Mutex};
use rcp_sys::{Config, GroupEvent, GroupSender, RcpAddr, RcpListener, Slow};
use tracing::info;

use super::chain::Chain;
use super::display::Display;
use super::pass;
use super::report::{NodeResult, Report, Travel};
use super::roster::{ReceiverState, Recipients, Roster, Slot};
use super::serve::{CLOSE_TIMEOUT, answer};
use super::shared::{Audience, Gathering, Payload, Phase, Shared, TransferState};
use super::wanted::Wanted;
use crate::addresses::host_of;
use crate::cast::args::SendOptions;
use crate::cast::control::OpenStreams;
use crate::cast::protocol::{Invitation, Reply, TransferId, group_name};
use crate::cast::relay::Site;
use crate::cast::threads;

/// How far a receiver of files may fall behind before it is left to catch up afterwards.
const MAX_LAG_BYTES: u64 = 64 << 20;
/// How often progress is drawn. Everything that matters wakes the main thread at once.
const REFRESH: Duration = Duration::from_millis(100);

pub struct Sender {
    shared: Arc<Shared>,
    options: SendOptions,
    config: Config,
    began: Instant,
}

impl Sender {
    /// Joins the network, and admits receivers from now on.
    pub fn open(
        payload: Payload,
        recipients: Recipients,
        group: &str,
        held_port: Option<u16>,
        options: SendOptions,
        config: &Config,
    ) -> Result<Self> {
        let began = Instant::now();
        let (slow, wanted) = match &payload {
            Payload::Files(source) => {
                (Slow::Drop(MAX_LAG_BYTES), Wanted::nothing_of(&source.layout))
            }
            Payload::Pipe(_) => (Slow::Wait, Wanted::default()),
        };
        let group = GroupSender::bind_with(group_name(group), slow, config)?;
        group.set_max_rate(options.max_rate)?;
        let listener = RcpListener::bind_with(format!(":{}", held_port.unwrap_or(0)), config)?;
        let state = TransferState {
            phase: Phase::Gathering,
            roster: Roster::new(recipients.clone(), began + options.max_wait),
            connected: HashMap::new(),
            wanted,
            pass_bytes: 0,
            catch_up_bytes: 0,
            group_bytes: 0,
            fetched_bytes: 0,
            frame_size: 0,
            audience: Audience::default(),
            next_paced: began,
            fault: None,
            has_changed: false,
        };
        let shared = Arc::new(Shared {
            transfer: TransferId::random()?,
            payload,
            group,
            streams: OpenStreams::default(),
            chain: OnceLock::new(),
            port: listener.local_addr()?.port(),
            listener,
            held_port,
            max_rate: options.max_rate,
            state: Mutex::new(state),
            has_invited: Once::new(),
            changed: Condvar::new(),
            next_phase: Condvar::new(),
        });
        threads::on_interrupt({
            let shared = Arc::clone(&shared);
            move || shared.fail("interrupted".to_owned())
        })?;
        // The first read of a long file syncs it or reads it ahead, while the receivers gather.
        shared.spawn("read ahead", |shared| match &shared.payload {
            Payload::Files(source) => source.reader().head().map(drop),
            Payload::Pipe(_) => Ok(()),
        })?;
        shared.spawn("announce", |shared| announce_to_joiners(shared))?;
        shared.spawn("accept", accept)?;
        shared.spawn("invite", move |shared| {
            invite(shared, &recipients);
            Ok(())
        })?;
        Ok(Self { shared, options, config: config.clone(), began })
    }

    pub fn gathering(&self) -> Gathering {
        Gathering { shared: Arc::clone(&self.shared), max_wait: self.options.max_wait }
    }

    pub fn invitation(&self) -> Invitation {
        let Shared { port, held_port, group, .. } = &*self.shared;
        let by_ip = Site::of_this_node(&self.config).map(|site| RcpAddr::new(site.ip, *port));
        let address = by_ip.or(group.local_addr().ok().map(|own| own.with_port(*port)));
        let address = address.map(|it| it.to_string()).unwrap_or_default();
        Invitation { notice: self.shared.notice(), address, held_port: *held_port }
    }

    /// Runs the transfer to its end. `absence` is what to say of a node that never came.
    pub fn run(self, absence: &str) -> Report {
        let fault = self.supervise().err().map(|error| format!("{error:#}"));
        if let Payload::Pipe(pipe) = &self.shared.payload {
            pipe.stop();
        }
        let report = self.report(fault, absence);
        self.close(report.error.as_deref().unwrap_or("the transfer has ended"));
        report
    }

    fn supervise(&self) -> Result<()> {
        let (mut display, mut next_review) = (Display::new(), Instant::now());
        loop {
            let mut state = self.shared.await_change(REFRESH);
            if let Some(fault) = &state.fault {
                bail!("{fault}");
            }
            let needed = match self.shared.payload {
                Payload::Files(_) => self.options.min_receivers,
                Payload::Pipe(_) => state.roster.slots().len(),
            };
            if state.phase == Phase::Gathering && state.roster.should_start(Instant::now(), needed)
            {
                self.start(&mut state)?;
            }
            if state.phase > Phase::Gathering && state.roster.busy() == 0 {
                return Ok(());
            }
            if state.phase > Phase::Gathering && Instant::now() >= next_review {
                next_review = Instant::now() + REFRESH / 2;
                self.review(&mut state);
            }
            display.update(state);
        }
    }

    fn start(&self, state: &mut TransferState) -> Result<()> {
        let (ready, needed) = (state.roster.busy(), self.options.min_receivers);
        ensure!(ready > 0, "nothing was sent, because no receiver is ready");
        ensure!(
            ready >= needed,
            "nothing was sent, because --min-receivers is {needed} and only {ready} are ready"
        );
        self.choose_way(state)?;
        state.phase = Phase::Casting;
        self.shared.next_phase.notify_all();
        self.shared.spawn("pass", |shared| pass::cast(shared))
    }

    /// Has the receivers relay the pass, if the group would send more than one copy or miss a node.
    fn choose_way(&self, state: &mut TransferState) -> Result<()> {
        let (shared, slots) = (&self.shared, state.roster.slots());
        let waiting = state.connected.iter().filter_map(|(&slot, it)| match slots[slot].state {
            ReceiverState::Receiving { wanted, .. } if wanted != Some(0) => Some(it),
            _ => None,
        });
        let misses_a_node = waiting.clone().any(|it| !it.is_in_group);
        let reaches = shared.reaches();
        let reach =
            |addr| reaches.get(&addr).copied().unwrap_or_else(|| shared.unicast_reach(addr));
        let members = Vec::from_iter(waiting.map(|it| (reach(it.member), it.member)));
        state.audience.update(members.iter().map(|(reach, _)| *reach));
        // Each latecomer would be another copy.
        let may_grow = state.audience.by_unicast > 0
            && state
                .roster
                .count(|it| matches!(it, ReceiverState::Absent | ReceiverState::Planning))
                > 0;
        if state.audience.copies() > 1 || may_grow || misses_a_node || shared.held_port.is_some() {
            let length = match &self.shared.payload {
                Payload::Files(source) => Some(state.wanted.bytes(&source.layout)),
                Payload::Pipe(_) => None,
            };
            let chain =
                Chain::new(shared.transfer, members, length, shared.held_port, &self.config)?;
            self.shared.chain.get_or_init(|| chain);
        }
        Ok(())
    }

    fn review(&self, state: &mut TransferState) {
        if let Some(chain) = self.shared.chain.get() {
            chain.review();
        } else if state.phase == Phase::Casting {
            state.audience.update(self.shared.reaches().into_values());
        }
    }

    fn report(&self, error: Option<String>, absence: &str) -> Report {
        let state = self.shared.state();
        let result = |(at, slot): (usize, &Slot)| match &slot.state {
            ReceiverState::Done { remarks } => NodeResult::success(slot, remarks.clone()),
            ReceiverState::Failed(reason) => NodeResult::failure(&slot.name, reason.clone()),
            ReceiverState::Absent if slot.refusal.is_some() => {
                NodeResult::failure(&slot.name, slot.refusal.clone().unwrap_or_default())
            }
            ReceiverState::Absent if !state.roster.is_overdue(Instant::now()) => {
                NodeResult::failure(&slot.name, "had not come yet".to_owned())
            }
            ReceiverState::Absent => NodeResult::failure(&slot.name, absence.to_owned()),
            ReceiverState::Planning | ReceiverState::Receiving { .. } => {
                let is_device = state.connected.get(&at).is_some_and(|it| it.overwrites_device);
                let damage = state.device_warning(&self.shared.payload, is_device);
                NodeResult::failure(
                    &slot.name,
                    format!("{}{damage}", error.as_deref().unwrap_or_default()),
                )
            }
        };
        // A group discards what is queued when its last member goes.
        let in_frames = self.shared.group.counters().frames_sent * state.frame_size as u64;
        let group_bytes = state.group_bytes.min(in_frames);
        let share = if group_bytes < state.group_bytes {
            group_bytes as f64 / state.group_bytes as f64
        } else {
            1.0
        };
        let sent = (state.pass_bytes as f64 * share) as u64 + state.catch_up_bytes;
        let (bytes, total_bytes) = match &self.shared.payload {
            Payload::Files(source) => {
                (state.wanted.bytes(&source.layout).min(sent), source.layout.total_bytes())
            }
            Payload::Pipe(_) => (sent, sent),
        };
        let chain = self.shared.chain.get();
        let travel = match (chain.map(Chain::multicast_nodes), state.audience) {
            (Some(0), _) => Travel::Relay,
            (Some(_), _) => Travel::RelayAndMulticast,
            (None, Audience { by_multicast: false, .. }) => Travel::Unicast,
            (None, Audience { by_unicast: 0, .. }) => Travel::Multicast,
            (None, _) => Travel::MulticastAndUnicast,
        };
        Report {
            travel: (sent > 0).then_some(travel),
            sent_bytes: group_bytes + state.fetched_bytes + chain.map_or(0, Chain::sent_bytes),
            receivers: state.roster.slots().iter().enumerate().map(result).collect(),
            bytes,
            total_bytes,
            catch_up_bytes: state.catch_up_bytes,
            seconds: self.began.elapsed().as_secs_f64(),
            error,
        }
    }

    /// Aborts the unfinished receivers, so that none has to wait for a timeout.
    fn close(&self, reason: &str) {
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        self.shared.chain.get().inspect(|chain| chain.close());
        let state = self.shared.state();
        let unfinished = (state.connected.iter()).filter(|&(&slot, _)| {
            !matches!(state.roster.slots()[slot].state, ReceiverState::Done { .. })
        });
        let controls: Vec<_> =
            unfinished.map(|(_, connection)| Arc::clone(&connection.control)).collect();
        drop(state);
        thread::scope(|scope| {
            for control in &controls {
                // A stream that is stuck must not use up the others' time.
                let _ = thread::Builder::new().spawn_scoped(scope, || {
                    control.send_final(&Reply::Aborted(reason.to_owned()), deadline);
                    control.close(deadline);
                });
            }
        });
        let shared = &self.shared;
        shared.changed.wait_while_until(
            &mut shared.state(),
            |state| !state.connected.is_empty(),
            deadline,
        );
        shared.streams.abort();
        shared.group.members().iter().for_each(|member| shared.group.evict(member.addr));
        let _ = shared.group.set_linger(Some(CLOSE_TIMEOUT)).and_then(|()| shared.group.close());
    }
}

const NOTICE_GAP_PER_MEMBER: Duration = Duration::from_micros(500);

/// Announces the transfer to each member that joins the group.
fn announce_to_joiners(shared: &Shared) -> Result<()> {
    loop {
        let first = shared.group.wait_event(None).context("cannot receive from the group")?;
        let events = iter::once(first).chain(iter::from_fn(|| shared.group.next_event()));
        let logged = events.inspect(|event| info!("{event:?}"));
        if logged.filter(|event| matches!(event, GroupEvent::Joined { .. })).count() > 0 {
            shared.announce()?;
            // Each notice wakes every member, so in a crowd one must serve many joiners.
            thread::sleep(NOTICE_GAP_PER_MEMBER * shared.group.members().len() as u32);
        }
    }
}

fn accept(shared: &Arc<Shared>) -> Result<()> {
    loop {
        let (stream, peer) = shared.listener.accept().context("cannot accept receivers")?;
        shared.spawn("serve", move |shared| {
            answer(shared, stream, peer);
            Ok(())
        })?;
    }
}

/// Reaches listed hosts where multicast does not, and learns their addresses from DNS or the host
/// table. A name that neither has can still be claimed by the node itself.
fn invite(shared: &Shared, recipients: &Recipients) {
    for (slot, name) in recipients.names().iter().enumerate() {
        match shared.group.invite(name) {
            Ok(Some(addr)) => shared.state().roster.set_host(slot, host_of(addr)),
            Ok(None) => {}
            Err(error) => info!("cannot invite {name}: {error}"),
        }
    }
    shared.has_invited.call_once(|| ());
}
