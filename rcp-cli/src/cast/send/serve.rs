//! The sender's end of one receiver's line. Each has a thread, so none waits for another.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rcp_sys::{RcpAddr, RcpStream};
use tracing::{debug, info};

use super::roster::{Caller, State, Ticket};
use super::shared::{Connection, Payload, Phase, Shared};
use super::source::Source;
use crate::cast::line::{Line, garbled};
use crate::cast::manifest::is_allowed_name;
use crate::cast::pieces::PieceSet;
use crate::cast::protocol::{Digest, Hello, Reply, Request, VERSION};
use crate::output::printable;

const HELLO_PATIENCE: Duration = Duration::from_secs(30);
/// How long a receiver that fell behind waits for the pass to end before it may rejoin.
const FETCH_PATIENCE: Duration = Duration::from_secs(1);
/// How often a receiver that waits for the start is checked for signs of death.
const START_POLL: Duration = Duration::from_millis(200);
/// The receiver's result is in, so only its peace of mind depends on our last frame.
pub const FAREWELL: Duration = Duration::from_millis(300);

pub fn answer(shared: &Shared, stream: RcpStream, peer: RcpAddr) {
    let line = Arc::new(Line::new(stream));
    match read_hello(&line) {
        Ok((hello, expected)) => serve(shared, &line, peer, hello, expected.as_deref()),
        Err(error) => debug!("{peer} called, but {error}"),
    }
    line.hang_up(Instant::now() + FAREWELL);
    shared.post(|board| board.connected.retain(|_, other| !Arc::ptr_eq(&other.line, &line)));
}

/// A node's address without the port.
pub fn host_of(addr: RcpAddr) -> String {
    let text = addr.to_string();
    text.rsplit_once(':').map_or(&*text, |(host, _)| host).to_owned()
}

/// Who is calling, and the name of the transfer that it waits for.
fn read_hello(line: &Line) -> io::Result<(Hello, Option<OsString>)> {
    line.set_patience(Some(HELLO_PATIENCE))?;
    let (Request::Hello(hello), attached) = line.recv()? else { return Err(garbled()) };
    let expected = Some(OsString::from_vec(attached)).filter(|name| is_allowed_name(name));
    line.set_patience(None).map(|()| (hello, expected))
}

fn serve(shared: &Shared, line: &Arc<Line>, peer: RcpAddr, hello: Hello, expected: Option<&OsStr>) {
    let member = peer.with_port(hello.member_port);
    let connection =
        Connection { line: Arc::clone(line), member, overwrites_device: hello.overwrites_device };
    match admit(shared, connection, &hello, expected) {
        Ok(ticket) => {
            let mut service =
                Service { shared, line, ticket, wanted_bytes: None, compared: Vec::new() };
            let result = service.converse().unwrap_or_else(|error| {
                let damage =
                    shared.board().device_warning(&shared.payload, hello.overwrites_device);
                State::Failed(format!("{error:#}{damage}"))
            });
            shared.post(|board| board.roster.update(ticket, result));
        }
        Err(reason) => {
            info!("turned {} away: {reason}", printable(&hello.name));
            line.say_last(&Reply::Refused(reason), Instant::now() + FAREWELL);
        }
    }
    shared.group.evict(member);
}

fn admit(
    shared: &Shared,
    connection: Connection,
    hello: &Hello,
    expected: Option<&OsStr>,
) -> Result<Ticket, String> {
    if hello.transfer != shared.transfer {
        return Err("that transfer has ended".to_owned());
    }
    let host = host_of(connection.member);
    let caller = Caller { name: hello.name.clone(), host, destination: hello.destination };
    if shared.board().roster.needs_addresses_for(&caller) {
        shared.has_invited.wait();
    }
    if let Some(expected) = expected.filter(|&name| Some(name) != shared.payload.name()) {
        let offered = match shared.payload.name() {
            Some(name) => format!("is '{}'", name.display()),
            None => "has no name; send one source, or a pipe with --as".to_owned(),
        };
        let reason = format!(
            "{} expects '{}', and this transfer {offered}",
            caller.name,
            expected.display()
        );
        shared.board().roster.refuse(&caller, reason.clone());
        return Err(reason);
    }
    let (ticket, replaced) = shared.post(|board| {
        if matches!(shared.payload, Payload::Pipe(_)) && board.phase > Phase::Gathering {
            return Err("its pipe has begun, and cannot be read again".to_owned());
        }
        let ticket = board.roster.admit(caller)?;
        if hello.version != VERSION {
            let reason = format!(
                "the receiver speaks version {} and the sender version {VERSION}; install the \
                 same rcp-cast on both",
                hello.version
            );
            board.roster.update(ticket, State::Failed(reason.clone()));
            return Err(reason);
        }
        Ok((ticket, board.connected.insert(ticket.seat, connection)))
    })?;
    if let Some(Connection { line, member, .. }) = replaced {
        shared.group.evict(member);
        line.say_last(
            &Reply::Aborted("a new receiver took this one's place".into()),
            Instant::now(),
        );
    }
    Ok(ticket)
}

struct Service<'a> {
    shared: &'a Shared,
    line: &'a Line,
    ticket: Ticket,
    wanted_bytes: Option<u64>,
    /// The hashes of the pieces that the receiver last announced.
    compared: Vec<Digest>,
}

impl Service<'_> {
    /// Answers requests until the receiver has a result.
    fn converse(&mut self) -> Result<State> {
        match &self.shared.payload {
            Payload::Files(source) => self.line.send_with(&Reply::Files, &source.encoded_manifest),
            Payload::Pipe(pipe) => self.line.send(&Reply::Pipe(pipe.end)),
        }
        .map_err(lost)?;
        loop {
            let (request, attachment) = self.line.recv().map_err(lost)?;
            let handled = match request {
                Request::Done(remarks) => return Ok(State::Done { remarks }),
                Request::Failed(reason) => return Ok(State::Failed(reason)),
                request => self.handle(request, attachment),
            };
            // A receiver that gives up says why before it hangs up.
            if let Err(error) = handled {
                return match self.line.has_news().then(|| self.line.recv()) {
                    Some(Ok((Request::Failed(reason), _))) => Ok(State::Failed(reason)),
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
                self.line.send(&Reply::Same(same.collect())).map_err(lost)
            }
            (Request::Head, Payload::Files(source)) => {
                let head = self.or_abort(source.reader().head())?;
                self.line.send_with(&Reply::Head, &head).map_err(lost)
            }
            (Request::Ready, Payload::Files(source)) => {
                self.or_abort(source.check_unread())?;
                let mut lacking = PieceSet::from_vec(attachment);
                lacking.resize(source.layout.count(), false);
                self.wanted_bytes = Some(source.layout.bytes_of(lacking.iter_ones()));
                self.shared.board().wanted |= lacking;
                self.start()
            }
            (Request::Ready, Payload::Pipe(_)) => self.start(),
            (Request::Progress(received), _) => {
                let state = State::Receiving { received, wanted: self.wanted_bytes };
                self.shared.board().roster.update(self.ticket, state);
                Ok(())
            }
            (Request::Fetch(numbers), Payload::Files(source)) if are_pieces(source, &numbers) => {
                self.fetch(source, &numbers)
            }
            _ => Err(lost(garbled())),
        }
    }

    fn start(&self) -> Result<()> {
        let ready = State::Receiving { received: 0, wanted: self.wanted_bytes };
        self.shared.post(|board| board.roster.update(self.ticket, ready));
        while !self.shared.await_phase(Phase::Casting, START_POLL) {
            if self.line.has_news() {
                return Ok(());
            }
        }
        self.line.send(&Reply::Start).map_err(lost)
    }

    fn fetch(&self, source: &Source, mut numbers: &[usize]) -> Result<()> {
        // Until then the sender's link belongs to the receivers that keep up.
        if !self.shared.await_phase(Phase::CatchingUp, FETCH_PATIENCE) {
            let present = self.shared.group.members().len();
            let most_are_away = 2 * present < self.shared.board().roster.busy();
            return self.line.send(&Reply::StillCasting { most_are_away }).map_err(lost);
        }
        let mut reader = source.reader();
        while !numbers.is_empty() {
            let next = source.next_batch(numbers.iter().copied());
            numbers = &numbers[next.len()..];
            let batch = self.or_abort(reader.batch(self.shared.transfer, &next))?;
            self.shared.pace_catch_up(source.layout.bytes_of(next));
            self.line.send_with(&Reply::Batch, &batch).map_err(lost)?;
        }
        Ok(())
    }

    /// A fault in the source is everyone's, not this receiver's.
    fn or_abort<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            let reason = format!("{error:#}");
            self.shared.fail(reason.clone());
            self.line.say_last(&Reply::Aborted(reason), Instant::now() + FAREWELL);
        })
    }
}

fn are_pieces(source: &Source, numbers: &[usize]) -> bool {
    numbers.iter().all(|&number| number < source.layout.count())
}

fn lost(error: io::Error) -> anyhow::Error {
    anyhow::Error::new(error).context("lost the receiver")
}
