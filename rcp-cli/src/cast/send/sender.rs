//! One transfer from the sender's side: gather the receivers, start the pass, collect results.

use std::collections::HashMap;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::{Condvar, Mutex};
use rcp_sys::{Config, GroupEvent, GroupSender, RcpListener, Slow};
use tracing::info;

use super::display::Display;
use super::pass;
use super::report::{NodeResult, Report};
use super::roster::{Audience, Roster, Seat, State};
use super::serve::{FAREWELL, answer, host_of};
use super::shared::{Board, Payload, Phase, Shared};
use crate::cast::args::Sending;
use crate::cast::pieces::PieceSet;
use crate::cast::protocol::{Reply, TransferId, group_name};

/// How far a receiver of files may fall behind before it is left to catch up afterwards.
const MAX_LAG_BYTES: u64 = 64 << 20;
/// How often progress is drawn. Everything that matters wakes the main thread at once.
const REFRESH: Duration = Duration::from_millis(100);

pub struct Sender {
    shared: Arc<Shared>,
    options: Sending,
    began: Instant,
}

impl Sender {
    /// Joins the network, and admits receivers from now on.
    pub fn open(
        payload: Payload,
        audience: Audience,
        group: &str,
        options: Sending,
        config: &Config,
    ) -> Result<Self> {
        let began = Instant::now();
        let (slow, wanted) = match &payload {
            Payload::Files(source) => (Slow::Drop(MAX_LAG_BYTES), source.layout.no_pieces()),
            Payload::Pipe(_) => (Slow::Wait, PieceSet::new()),
        };
        let group = GroupSender::bind_with(group_name(group), slow, config)?;
        group.set_max_rate(options.max_rate)?;
        let listener = RcpListener::bind_with(":0", config)?;
        let board = Board {
            phase: Phase::Gathering,
            roster: Roster::new(audience.clone(), began + options.max_wait),
            connected: HashMap::new(),
            wanted,
            multicast_bytes: 0,
            catch_up_bytes: 0,
            next_catch_up: began,
            fault: None,
            has_news: false,
        };
        let shared = Arc::new(Shared {
            transfer: TransferId::random()?,
            payload,
            group,
            port: listener.local_addr()?.port(),
            max_rate: options.max_rate,
            board: Mutex::new(board),
            has_invited: Once::new(),
            news: Condvar::new(),
            next_phase: Condvar::new(),
        });
        crate::cast::on_interrupt({
            let shared = Arc::clone(&shared);
            move || shared.fail("interrupted".to_owned())
        })?;
        // The first read of a long file syncs it or reads it ahead, while the receivers gather.
        shared.spawn("read ahead", |shared| match &shared.payload {
            Payload::Files(source) => source.reader().head().map(drop),
            Payload::Pipe(_) => Ok(()),
        })?;
        shared.spawn("greet", |shared| greet(shared))?;
        shared.spawn("accept", move |shared| accept(shared, &listener))?;
        shared.spawn("invite", move |shared| {
            invite(shared, &audience);
            Ok(())
        })?;
        Ok(Self { shared, options, began })
    }

    /// A way to say, from any thread, that the receiver in a seat will never come.
    pub fn excuser(&self) -> impl Fn(usize, String) + Clone + Send + 'static {
        let shared = Arc::clone(&self.shared);
        move |seat, reason| shared.post(|board| board.roster.give_up_on(seat, reason))
    }

    /// Runs the transfer to its end. `absence` is what to say of a node that never came.
    pub fn run(self, absence: &str) -> Report {
        let fault = self.supervise().err().map(|error| format!("{error:#}"));
        if let Payload::Pipe(pipe) = &self.shared.payload {
            pipe.stop();
        }
        let report = self.report(fault, absence);
        self.hang_up(report.error.as_deref().unwrap_or("the transfer has ended"));
        report
    }

    fn supervise(&self) -> Result<()> {
        let mut display = Display::new();
        loop {
            let mut board = self.shared.await_news(REFRESH);
            if let Some(fault) = &board.fault {
                bail!("{fault}");
            }
            let needed = match self.shared.payload {
                Payload::Files(_) => self.options.min_receivers,
                Payload::Pipe(_) => board.roster.seats().len(),
            };
            if board.phase == Phase::Gathering && board.roster.should_start(Instant::now(), needed)
            {
                self.start(&mut board)?;
            }
            if board.phase > Phase::Gathering && board.roster.busy() == 0 {
                return Ok(());
            }
            display.update(board);
        }
    }

    fn start(&self, board: &mut Board) -> Result<()> {
        let (ready, needed) = (board.roster.busy(), self.options.min_receivers);
        ensure!(ready > 0, "nothing was sent, because no receiver is ready");
        ensure!(
            ready >= needed,
            "nothing was sent, because --min-receivers is {needed} and only {ready} are ready"
        );
        board.phase = Phase::Casting;
        self.shared.next_phase.notify_all();
        self.shared.spawn("pass", |shared| pass::cast(shared))
    }

    fn report(&self, error: Option<String>, absence: &str) -> Report {
        let board = self.shared.board();
        let result = |(at, seat): (usize, &Seat)| match &seat.state {
            State::Done { remarks } => NodeResult::success(&seat.name, remarks.clone()),
            State::Failed(reason) => NodeResult::failure(&seat.name, reason.clone()),
            State::Absent if seat.refusal.is_some() => {
                NodeResult::failure(&seat.name, seat.refusal.clone().unwrap_or_default())
            }
            State::Absent if self.began.elapsed() < self.options.max_wait => {
                NodeResult::failure(&seat.name, "had not come yet".to_owned())
            }
            State::Absent => NodeResult::failure(&seat.name, absence.to_owned()),
            State::Planning | State::Receiving { .. } => {
                let is_device = board.connected.get(&at).is_some_and(|it| it.overwrites_device);
                let damage = board.device_warning(&self.shared.payload, is_device);
                NodeResult::failure(
                    &seat.name,
                    format!("{}{damage}", error.as_deref().unwrap_or_default()),
                )
            }
        };
        let sent = board.multicast_bytes + board.catch_up_bytes;
        let (bytes, total_bytes) = match &self.shared.payload {
            Payload::Files(source) => (
                source.layout.bytes_of(board.wanted.iter_ones()).min(sent),
                source.layout.total_bytes(),
            ),
            Payload::Pipe(_) => (sent, sent),
        };
        Report {
            receivers: board.roster.seats().iter().enumerate().map(result).collect(),
            bytes,
            total_bytes,
            catch_up_bytes: board.catch_up_bytes,
            seconds: self.began.elapsed().as_secs_f64(),
            error,
        }
    }

    /// Tells whoever is left, so that none has to wait for a timeout.
    fn hang_up(&self, reason: &str) {
        let deadline = Instant::now() + FAREWELL;
        let board = self.shared.board();
        let unfinished = (board.connected.iter())
            .filter(|&(&seat, _)| !matches!(board.roster.seats()[seat].state, State::Done { .. }));
        let lines: Vec<_> =
            unfinished.map(|(_, connection)| Arc::clone(&connection.line)).collect();
        drop(board);
        thread::scope(|scope| {
            for line in &lines {
                // A line that is stuck must not use up the others' time.
                let _ = thread::Builder::new().spawn_scoped(scope, || {
                    line.say_last(&Reply::Aborted(reason.to_owned()), deadline);
                    line.hang_up(deadline);
                });
            }
        });
        let shared = &self.shared;
        shared.news.wait_while_until(
            &mut shared.board(),
            |board| !board.connected.is_empty(),
            deadline,
        );
        shared.group.members().iter().for_each(|member| shared.group.evict(member.addr));
        let _ = shared.group.set_linger(Some(FAREWELL)).and_then(|()| shared.group.close());
    }
}

/// Announces the transfer to each member that joins the group.
fn greet(shared: &Shared) -> Result<()> {
    loop {
        let first = shared.group.wait_event(None).context("cannot hear the group")?;
        let events = iter::once(first).chain(iter::from_fn(|| shared.group.next_event()));
        let logged = events.inspect(|event| info!("{event:?}"));
        if logged.filter(|event| matches!(event, GroupEvent::Joined { .. })).count() > 0 {
            shared.announce()?;
        }
    }
}

fn accept(shared: &Arc<Shared>, listener: &RcpListener) -> Result<()> {
    loop {
        let (stream, peer) = listener.accept().context("cannot take receivers' calls")?;
        shared.spawn("serve", move |shared| {
            answer(shared, stream, peer);
            Ok(())
        })?;
    }
}

/// Reaches listed hosts where multicast does not, and learns their addresses from DNS or the host
/// table. A name that neither has can still be claimed by the node itself.
fn invite(shared: &Shared, audience: &Audience) {
    for (seat, name) in audience.names().iter().enumerate() {
        match shared.group.invite(name) {
            Ok(Some(addr)) => shared.board().roster.set_host(seat, host_of(addr)),
            Ok(None) => {}
            Err(error) => info!("cannot invite {name}: {error}"),
        }
    }
    shared.has_invited.call_once(|| ());
}
