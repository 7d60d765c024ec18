//! Serves one receiver's control stream. Each has a thread, so none waits for another.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rcp_sys::{RcpAddr, RcpStream};
use tracing::{debug, info};

use super::compression::{Backlogged, Compression};
use super::roster::{Identity, ReceiverState, SlotKey};
use super::shared::{Connection, Payload, Phase, Shared};
use super::source::Source;
use crate::addresses::host_of;
use crate::cast::blocks::Blocks;
use crate::cast::control::{ControlStream, protocol_error};
use crate::cast::packing::SHORT_WINDOW_LOG;
use crate::cast::pieces::PieceSet;
use crate::cast::protocol::{
    Digest, Hello, MAX_PATCH_PIECES, Particulars, RelayTerms, Reply, Request, Ticket, VERSION,
};
use crate::output::printable;

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a receiver that fell behind waits for the pass to end before it may rejoin.
const FETCH_WAIT: Duration = Duration::from_secs(1);
/// How often a receiver that waits for the start is checked for signs of death.
const START_POLL: Duration = Duration::from_millis(200);
/// Short, because the receiver's result is known by then and nothing depends on the last frame.
pub const CLOSE_TIMEOUT: Duration = Duration::from_millis(300);

pub fn answer(shared: &Shared, stream: RcpStream, peer: RcpAddr) {
    let control = shared.streams.add(stream);
    if let Err(error) = open(shared, &control, peer) {
        debug!("{peer} connected, but {error}");
    }
    control.close(Instant::now() + CLOSE_TIMEOUT);
    shared
        .update(|state| state.connected.retain(|_, other| !Arc::ptr_eq(&other.control, &control)));
}

/// Serves a stream in the way that its first request asks for.
fn open(shared: &Shared, control: &Arc<ControlStream>, peer: RcpAddr) -> io::Result<()> {
    control.set_read_timeout(Some(HELLO_TIMEOUT))?;
    let (request, attached) = control.recv()?;
    control.set_read_timeout(None)?;
    match (request, shared.chain.get()) {
        (Request::Hello(hello), _) => {
            // A receiver of another version is told so.
            serve(
                shared,
                control,
                peer,
                hello,
                postcard::from_bytes(&attached).unwrap_or_default(),
            );
            Ok(())
        }
        (Request::Relay { transfer, ticket, port, site }, Some(chain))
            if transfer == shared.transfer =>
        {
            chain.guide(control, ticket, peer.with_port(port), site)
        }
        (Request::Subscribe { transfer, offset }, Some(chain)) if transfer == shared.transfer => {
            chain.feeds.to_stream(control, offset)
        }
        _ => Err(protocol_error()),
    }
}

fn serve(
    shared: &Shared,
    control: &Arc<ControlStream>,
    peer: RcpAddr,
    hello: Hello,
    particulars: Particulars,
) {
    let is_in_group = hello.member_port != 0;
    let member = if is_in_group { peer.with_port(hello.member_port) } else { peer };
    let connection = Connection {
        control: Arc::clone(control),
        member,
        is_in_group,
        overwrites_device: hello.overwrites_device,
    };
    match admit(shared, connection, &hello, particulars) {
        Ok(slot_key) => {
            let mut service = Service {
                shared,
                control,
                slot_key,
                member,
                ticket: None,
                wanted_bytes: None,
                compared: Vec::new(),
                patches: HashMap::new(),
                compression: None,
            };
            let result = service.run().unwrap_or_else(|error| {
                let damage =
                    shared.state().device_warning(&shared.payload, hello.overwrites_device);
                ReceiverState::Failed(format!("{error:#}{damage}"))
            });
            let has_finished = matches!(result, ReceiverState::Done { .. });
            shared.update(|state| state.roster.update(slot_key, result));
            match (shared.chain.get(), service.ticket) {
                (Some(chain), Some(ticket)) => chain.release(ticket, has_finished),
                (Some(chain), None) => chain.forget(member),
                (None, _) => {}
            }
        }
        Err(reason) => {
            info!("turned {} away: {reason}", printable(&hello.name));
            control.send_final(&Reply::Refused(reason), Instant::now() + CLOSE_TIMEOUT);
        }
    }
    // A receiver that has restarted has the same address in the group as its former self.
    let is_successor = |it: &Connection| it.member == member && !Arc::ptr_eq(&it.control, control);
    if !shared.state().connected.values().any(is_successor) {
        shared.group.evict(member);
    }
}

fn admit(
    shared: &Shared,
    connection: Connection,
    hello: &Hello,
    Particulars { expected, ips }: Particulars,
) -> Result<SlotKey, String> {
    if hello.transfer != shared.transfer {
        return Err("that transfer has ended".to_owned());
    }
    let (host, new_member) = (host_of(connection.member), connection.member);
    let identity = Identity { name: hello.name.clone(), host, ips, destination: hello.destination };
    if shared.state().roster.needs_addresses_for(&identity) {
        shared.has_invited.wait();
    }
    if let Some(expected) = expected.filter(|name| Some(&**name) != shared.payload.name()) {
        let offered = match shared.payload.name() {
            Some(name) => format!("is '{}'", name.display()),
            None => "has no name; send one source, or a pipe with --as".to_owned(),
        };
        let reason = format!(
            "{} expects '{}', and this transfer {offered}",
            identity.name,
            expected.display()
        );
        shared.state().roster.refuse(&identity, reason.clone());
        return Err(reason);
    }
    let (slot_key, replaced) = shared.update(|state| {
        if matches!(shared.payload, Payload::Pipe(_)) && state.phase > Phase::Gathering {
            return Err("its pipe has begun, and cannot be read again".to_owned());
        }
        let slot_key = state.roster.admit(identity)?;
        if hello.version != VERSION {
            let reason = format!(
                "the receiver speaks version {} and the sender version {VERSION}; install the \
                 same rcp-cast on both",
                hello.version
            );
            state.roster.update(slot_key, ReceiverState::Failed(reason.clone()));
            return Err(reason);
        }
        Ok((slot_key, state.connected.insert(slot_key.slot, connection)))
    })?;
    if let Some(Connection { control, member, .. }) = replaced {
        if member != new_member {
            shared.group.evict(member);
        }
        control.send_final(
            &Reply::Aborted("a new receiver took this one's place".into()),
            Instant::now(),
        );
    }
    Ok(slot_key)
}

struct Service<'a> {
    shared: &'a Shared,
    control: &'a ControlStream,
    slot_key: SlotKey,
    /// Its address in the group.
    member: RcpAddr,
    /// Its place in the chain, once it has been given one.
    ticket: Option<Ticket>,
    wanted_bytes: Option<u64>,
    /// The hashes of the pieces that the receiver last announced.
    compared: Vec<Digest>,
    patches: HashMap<usize, Blocks>,
    /// For what it fetches.
    compression: Option<Compression>,
}

impl Service<'_> {
    /// Answers requests until the receiver has a result.
    fn run(&mut self) -> Result<ReceiverState> {
        match &self.shared.payload {
            Payload::Files(source) => {
                self.control.send_with(&Reply::Files, &source.encoded_manifest)
            }
            Payload::Pipe(pipe) => self.control.send(&Reply::Pipe(pipe.end)),
        }
        .map_err(lost)?;
        loop {
            let (request, attachment) = self.control.recv().map_err(lost)?;
            let handled = match request {
                Request::Done(remarks) => return Ok(ReceiverState::Done { remarks }),
                Request::Failed(reason) => return Ok(ReceiverState::Failed(reason)),
                request => self.handle(request, attachment),
            };
            // A receiver that gives up says why before it hangs up.
            if let Err(error) = handled {
                return match self.control.is_readable().then(|| self.control.recv()) {
                    Some(Ok((Request::Failed(reason), _))) => Ok(ReceiverState::Failed(reason)),
                    _ => Err(error),
                };
            }
        }
    }

    fn handle(&mut self, request: Request, attachment: Vec<u8>) -> Result<()> {
        match (request, &self.shared.payload) {
            (Request::Compare(numbers), Payload::Files(source)) if are_pieces(source, &numbers) => {
                self.compared = self.or_abort(source.reader().digests(&numbers))?;
                Ok(())
            }
            (Request::Digests(theirs), _) => {
                let same =
                    self.compared.iter().zip(theirs).map(|(ours, theirs)| Some(*ours) == theirs);
                self.control.send(&Reply::Same(same.collect())).map_err(lost)
            }
            (Request::Anchors(numbers), Payload::Files(source)) if are_pieces(source, &numbers) => {
                self.control.send(&Reply::Anchors(source.reader().anchors(&numbers))).map_err(lost)
            }
            (Request::BlockHashes(numbers), Payload::Files(source))
                if numbers.len() <= MAX_PATCH_PIECES && are_pieces(source, &numbers) =>
            {
                let hashes = self.or_abort(source.reader().block_hashes(&numbers))?;
                self.control.send(&Reply::BlockHashes(hashes)).map_err(lost)
            }
            (Request::Patches(patches), Payload::Files(source)) => {
                self.patches
                    .extend(patches.into_iter().filter(|(it, _)| are_pieces(source, &[*it])));
                Ok(())
            }
            (Request::Head, Payload::Files(source)) => {
                let head = self.or_abort(source.reader().head())?;
                self.control.send_with(&Reply::Head, &head).map_err(lost)
            }
            (Request::Ready, Payload::Files(source)) => {
                self.or_abort(source.check_unread())?;
                let mut lacking = PieceSet::from_vec(attachment);
                lacking.resize(source.layout.count(), false);
                self.wanted_bytes = Some(source.layout.bytes_of(lacking.iter_ones()));
                self.shared.state().wanted.add(&lacking, &std::mem::take(&mut self.patches));
                self.start()
            }
            (Request::Ready, Payload::Pipe(_)) => self.start(),
            (Request::WouldDelete(doomed), _) => {
                self.shared.state().roster.set_doomed(self.slot_key, doomed);
                Ok(())
            }
            (Request::Progress(received), _) => {
                let state = ReceiverState::Receiving { received, wanted: self.wanted_bytes };
                self.shared.state().roster.update(self.slot_key, state);
                Ok(())
            }
            (Request::Fetch(numbers), Payload::Files(source)) if are_pieces(source, &numbers) => {
                self.fetch(source, &numbers)
            }
            _ => Err(lost(protocol_error())),
        }
    }

    fn start(&mut self) -> Result<()> {
        let ready = ReceiverState::Receiving { received: 0, wanted: self.wanted_bytes };
        self.shared.update(|state| state.roster.update(self.slot_key, ready));
        while !self.shared.await_phase(Phase::Casting, START_POLL) {
            if self.control.is_readable() {
                return Ok(());
            }
        }
        let terms = self.join_chain();
        self.control.send(&Reply::Start(terms)).map_err(lost)
    }

    /// Gives the receiver a place, if the pass is relayed and may still bring it something.
    fn join_chain(&mut self) -> Option<RelayTerms> {
        let chain = self
            .shared
            .chain
            .get()
            .filter(|_| self.ticket.is_none() && self.wanted_bytes != Some(0))?;
        let in_group = || self.shared.reaches().get(&self.member).copied();
        let reach = || in_group().unwrap_or_else(|| self.shared.unicast_reach(self.member));
        let is_over = self.shared.state().phase == Phase::CatchingUp;
        let terms = chain.admit(self.member, || (!is_over).then(reach))?;
        self.ticket = Some(terms.ticket);
        Some(terms)
    }

    fn fetch(&mut self, source: &Source, mut numbers: &[usize]) -> Result<()> {
        // Until then the sender's link belongs to the receivers that keep up.
        if !self.shared.await_phase(Phase::CatchingUp, FETCH_WAIT) {
            let present = self.shared.group.members().len();
            let most_have_left = 2 * present < self.shared.state().roster.busy();
            return self.control.send(&Reply::StillCasting { most_have_left }).map_err(lost);
        }
        let (mut reader, Shared { transfer, max_rate, .. }) = (source.reader(), self.shared);
        while !numbers.is_empty() {
            let next = source.next_batch(numbers.iter().copied());
            numbers = &numbers[next.len()..];
            let flow = Backlogged::among(self.control.stream().peers());
            let compression = self
                .compression
                .get_or_insert_with(|| Compression::new(*max_rate, SHORT_WINDOW_LOG));
            let batch = compression.encode(flow, |it| reader.batch(*transfer, &next, it));
            let batch = self.or_abort(batch)?;
            let mut state = self.shared.state();
            state.catch_up_bytes += source.layout.bytes_of(next);
            state.fetched_bytes += batch.len() as u64;
            drop(state);
            self.shared.pace(batch.len());
            self.control.send_with(&Reply::Batch, &batch).map_err(lost)?;
        }
        Ok(())
    }

    /// Aborts the whole transfer on an error, since a fault in the source affects every receiver.
    fn or_abort<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            let reason = format!("{error:#}");
            self.shared.fail(reason.clone());
            self.control.send_final(&Reply::Aborted(reason), Instant::now() + CLOSE_TIMEOUT);
        })
    }
}

fn are_pieces(source: &Source, numbers: &[usize]) -> bool {
    numbers.iter().all(|&number| number < source.layout.count())
}

fn lost(error: io::Error) -> anyhow::Error {
    anyhow::Error::new(error).context("lost the receiver")
}
