//! Byte streams. Those between two ports share one session, as in QUIC, each with its own credit.
//!
//! | File | Job |
//! |---|---|
//! | `multiplexer` | Takes messages from the sessions to their streams, and gives the streams turns |
//! | `connection`, `channels` | One session as its streams share it |
//! | `stream`, `outgoing`, `incoming` | One stream's life cycle, and its two directions |
//! | `store`, `backlog` | All the streams, and those that wait to be accepted |
//! | `inquiry` | Finds out that nobody listens |
//! | `segment` | The messages |

mod backlog;
mod channels;
mod connection;
mod deque;
mod id;
mod incoming;
mod inquiry;
mod multiplexer;
mod outgoing;
mod segment;
mod store;
mod stream;

use std::any::Any;
use std::io::IoSlice;

use bytes::BufMut;

use self::channels::Sessions;
use self::connection::Connection;
pub use self::id::StreamId;
use self::inquiry::Inquiry;
use self::multiplexer::{MAX_COPY, Multiplexer};
use self::stream::Stream;
use crate::Hint;
use crate::endpoint::Endpoint;
use crate::{Addr, Batch, Cause, Counters, Failure, FlowStats, Frame, Host, Job, JobOutput, Limit};
use crate::{
    LinkProfile, Machine, MachineConfig, PathStats, Pool, Port, Role, SendError, SendMode, Time,
    Work,
};

/// The protocol behind a listener and its streams, or behind a port that opens streams.
///
/// A stream that has been [released](Self::release) and has gone reads as one that was reset.
#[derive(Debug)]
pub struct StreamEndpoint {
    endpoint: Endpoint<Sessions>,
    multiplexer: Multiplexer,
    /// `None` if streams wait for a listener to come.
    inquiry: Option<Inquiry>,
    /// Of the application's writes and reads.
    counters: Counters,
    /// If this is set, the endpoint closes with its last session.
    keeper: Option<Box<dyn Any + Send>>,
}

impl StreamEndpoint {
    /// An endpoint with no streams yet.
    pub fn new(role: Role, config: MachineConfig<'_>) -> Self {
        let endpoint = Endpoint::new(Sessions::default(), role, config);
        let (max_streams, pool) = (endpoint.settings().max_peers, endpoint.table().pool().clone());
        let multiplexer = Multiplexer::new(role, max_streams, pool);
        Self { endpoint, multiplexer, inquiry: None, counters: Counters::default(), keeper: None }
    }

    /// Starts to open a stream, and a session if there is none. It stays until [`Self::release`].
    pub fn connect(&mut self, now: Time, to: Addr) -> Result<StreamId, SendError> {
        if self.is_closed() {
            return Err(SendError::Closed);
        }
        self.endpoint.table_mut().set_time(now);
        let entry = self.endpoint.table().entries().find(&to);
        let session = match entry.filter(|entry| entry.data().connection.is_some()) {
            Some(entry) => entry.id(),
            None => self.endpoint.connect(to)?,
        };
        let own = self.endpoint.port();
        let id = self.multiplexer.open((now, own), session, self.endpoint.table_mut());
        if self.is_open(id) == Ok(false)
            && let Some(inquiry) = &mut self.inquiry
        {
            inquiry.on_opened(now, id);
        }
        Ok(id)
    }

    /// From now on a stream is refused as soon as it is known that nobody has its listener's port.
    /// Otherwise it waits for a listener for as long as the peer timeout.
    pub fn heed_refusals(&mut self) {
        self.inquiry.get_or_insert_default();
    }

    /// A link has found that nobody has this address.
    pub fn handle_refusal(&mut self, addr: Addr) {
        if self.inquiry.as_mut().is_some_and(|inquiry| inquiry.on_refusal(addr, &mut self.endpoint))
        {
            self.refuse(Some(addr));
        }
    }

    /// Gives the sessions another port at this end. Their peers follow, and no stream notices.
    pub fn move_to(&mut self, port: Port) {
        self.endpoint.move_to(port);
    }

    /// Makes the endpoint close when it has no session any more, and then defer dropping `keeper`.
    pub fn close_with_sessions(&mut self, keeper: Box<dyn Any + Send>) {
        self.keeper = Some(keeper);
        self.close_if_unused();
    }

    /// From now on a session ends with its last stream.
    pub fn stop_lingering(&mut self) {
        self.multiplexer.stop_lingering(self.endpoint.table_mut());
        self.close_if_unused();
    }

    /// Whether [`Self::accept`] has a stream to give.
    pub fn can_accept(&self) -> bool {
        !self.multiplexer.backlog().is_empty()
    }

    /// The next stream that a peer has opened. It stays until [`Self::release`].
    pub fn accept(&mut self) -> Option<StreamId> {
        self.multiplexer.accept(self.endpoint.table_mut())
    }

    /// Until when peers may take it for granted that this port accepts their streams.
    pub fn leases_end(&self) -> Time {
        self.multiplexer.backlog().leases_end()
    }

    /// A stream that something has happened to since it was last returned here.
    #[inline]
    pub fn poll_changed(&mut self) -> Option<StreamId> {
        self.multiplexer.poll_changed()
    }

    /// The other end of a stream, which must not have been released. No two streams that a
    /// listener has at a time have the same.
    pub fn addr_of(&self, id: StreamId) -> Addr {
        self.stream(id).expect("the stream has not been released").peer()
    }

    /// The port under which the other end knows a stream, which must not have been released.
    pub fn local_port(&self, id: StreamId) -> Port {
        self.stream(id).expect("the stream has not been released").local_port()
    }

    /// Whether the listener has the stream or is known to take it, or why the stream has ended.
    pub fn is_open(&self, id: StreamId) -> Result<bool, Cause> {
        self.stream(id).ok_or(Cause::Abandoned)?.is_open()
    }

    /// Whether a stream is over.
    pub fn has_ended(&self, id: StreamId) -> bool {
        self.is_open(id).is_err()
    }

    /// Whether this end has finished its direction of a stream.
    pub fn has_finished(&self, id: StreamId) -> bool {
        self.stream(id).is_some_and(Stream::has_finished)
    }

    /// Whether a stream's finish has been acknowledged, with all before it, or never will be.
    pub fn is_settled(&self, id: StreamId) -> bool {
        self.stream(id).is_none_or(Stream::is_settled)
    }

    /// Why bytes that were written to a stream will never be acknowledged, if some will not.
    pub fn loss_of(&self, id: StreamId) -> Option<Failure> {
        self.stream(id)?.loss()
    }

    /// Why a stream has ended, if that was neither after its peer's finish nor this end's doing.
    pub fn breakage(&self, id: StreamId) -> Option<Cause> {
        self.stream(id)?.breakage()
    }

    /// Whether any stream has yet to be released, or to deliver what was written to it.
    pub fn has_streams(&self) -> bool {
        self.multiplexer.streams().len() > 0
    }

    /// Whether [`Self::write`] would do something other than fail with [`SendError::Full`].
    pub fn can_write(&self, id: StreamId) -> bool {
        self.multiplexer.check_write(id) != Err(SendError::Full)
    }

    /// Queues the start of the joined `parts`, and returns how many bytes that is.
    #[inline]
    pub fn write(
        &mut self,
        id: StreamId,
        parts: &[IoSlice<'_>],
        mode: SendMode,
    ) -> Result<(usize, Work), SendError> {
        let written = self.multiplexer.write(id, parts, mode, self.endpoint.table_mut());
        written.inspect(|(len, _)| self.counters.count_sent(*len))
    }

    /// Ends this direction of a stream. The peer reads that as end of file.
    pub fn finish(&mut self, id: StreamId) {
        self.multiplexer.finish(id, self.endpoint.table_mut());
    }

    /// Throws away what the peer has sent and will send.
    pub fn stop_reading(&mut self, id: StreamId) {
        self.multiplexer.stop_reading(id, self.endpoint.table_mut());
    }

    /// The next bytes of a stream: `None` if they have yet to come, and empty at its finish.
    #[inline]
    pub fn peek(&self, id: StreamId) -> Result<Option<&[u8]>, Cause> {
        self.stream(id).ok_or(Cause::Abandoned)?.peek()
    }

    /// Copies a stream's next bytes into `buffer`, and returns how many that is.
    pub fn peek_into(&self, id: StreamId, buffer: impl BufMut) -> usize {
        self.stream(id).map_or(0, |stream| stream.incoming.copy_to(buffer, MAX_COPY))
    }

    /// Moves a stream's next bytes into `buffer`, and returns how many that is.
    #[inline]
    pub fn read(&mut self, id: StreamId, buffer: impl BufMut) -> (usize, Work) {
        let (len, work) = self.multiplexer.read(id, buffer, self.endpoint.table_mut());
        if len > 0 {
            self.counters.count_received(len);
        }
        (len, work)
    }

    /// Closes a stream once what was written to it is acknowledged.
    pub fn disconnect(&mut self, id: StreamId) {
        self.multiplexer.disconnect(id, self.endpoint.table_mut());
    }

    /// Closes a stream now. Unless it has read a finish, the peer sees an error.
    pub fn reset(&mut self, id: StreamId) {
        self.multiplexer.reset(id, Cause::Abandoned, self.endpoint.table_mut());
        self.close_if_unused();
    }

    /// The application has done with a stream, which is disconnected.
    pub fn release(&mut self, id: StreamId) {
        self.multiplexer.release(id, self.endpoint.table_mut());
        self.close_if_unused();
    }

    /// Opens and accepts no more streams, and resets those that wait to be accepted.
    /// The others go on.
    pub fn close(&mut self) {
        self.endpoint.table_mut().close();
        while let Some(id) = self.accept() {
            self.reset(id);
            self.release(id);
        }
        self.stop_lingering();
    }

    /// Closes, and disconnects every stream, after finishing it if that is asked for.
    pub fn close_all(&mut self, finish: bool) {
        self.close();
        for id in self.multiplexer.streams().ids() {
            if self.is_open(id) == Ok(false) {
                self.reset(id);
            } else if finish {
                self.finish(id);
            }
            self.disconnect(id);
        }
    }

    /// Whether [`Self::close`] has been called.
    pub fn is_closed(&self) -> bool {
        self.endpoint.table().is_closed()
    }

    /// Resets every stream, and closes every session.
    pub fn abandon(&mut self) {
        for place in Vec::from_iter(self.multiplexer.connections().iter().map(|(place, _)| place)) {
            self.multiplexer.end_connection(place, Cause::Abandoned, self.endpoint.table_mut());
        }
        self.close_if_unused();
    }

    /// The running totals of all its streams.
    pub fn counters(&self) -> Counters {
        self.counters.with_frames_of(self.endpoint.table().counters())
    }

    /// The pool that its streams' bytes are kept in.
    pub fn pool(&self) -> &Pool {
        self.endpoint.table().pool()
    }

    /// The flow of each session, with what its streams have queued.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        let connections = self.multiplexer.connections().iter();
        connections.filter_map(|(_, connection)| self.flow_of(connection, connection.streams()))
    }

    /// The flow of one stream's session, with what that stream has queued.
    pub fn flow(&self, id: StreamId) -> Option<FlowStats> {
        let stream = self.stream(id)?;
        let flow = self.flow_of(&self.multiplexer.connections()[stream.connection()?], [id])?;
        Some(FlowStats { addr: stream.peer(), ..flow })
    }

    fn flow_of(
        &self,
        connection: &Connection,
        streams: impl IntoIterator<Item = StreamId>,
    ) -> Option<FlowStats> {
        let mut flow = self.endpoint.table().flow(connection.session())?;
        for stream in streams.into_iter().filter_map(|id| self.stream(id)) {
            flow.queued_bytes += stream.outgoing.queued_bytes();
            if flow.limit == Limit::Application && stream.outgoing.is_blocked() {
                flow.limit = Limit::Credit;
            }
        }
        Some(flow)
    }

    #[inline]
    fn stream(&self, id: StreamId) -> Option<&Stream> {
        self.multiplexer.streams().get(id)
    }

    #[inline(always)]
    fn dispatch(&mut self) {
        self.multiplexer.dispatch(self.endpoint.port(), self.endpoint.table_mut());
        self.close_if_unused();
    }

    /// Ends the streams that wait for an address which nobody has.
    #[cold]
    fn refuse(&mut self, vacant: Option<Addr>) {
        let (Some(inquiry), Some(addr)) = (&self.inquiry, vacant) else { return };
        for id in inquiry.streams_to(addr, self.multiplexer.streams()) {
            let cause = Cause::Unreachable(Some(Hint::NotListening));
            self.multiplexer.reset(id, cause, self.endpoint.table_mut());
        }
        self.close_if_unused();
    }

    #[inline]
    fn close_if_unused(&mut self) {
        if let Some(keeper) = self.keeper.take_if(|_| self.multiplexer.connections().is_empty()) {
            self.endpoint.table_mut().close();
            self.pool().deferrer().discard(keeper);
        }
    }

    /// Gives the sessions bulk as fast as they send it.
    #[inline(never)]
    fn transmit_segments(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.multiplexer.feed(self.endpoint.table_mut());
        loop {
            let has_more = self.endpoint.poll_transmit(now, batches);
            if has_more || !self.multiplexer.feed(self.endpoint.table_mut()) {
                return has_more;
            }
        }
    }
}

impl Machine for StreamEndpoint {
    #[inline]
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        if frame.is_echo_reply()
            && let Some(inquiry) = &mut self.inquiry
        {
            let vacant = inquiry.on_reply(host, frame, &self.endpoint);
            return self.refuse(vacant);
        }
        self.endpoint.handle_frame(now, host, frame);
        self.dispatch();
    }

    fn handle_timeout(&mut self, now: Time) {
        self.endpoint.handle_timeout(now);
        self.dispatch();
        self.multiplexer.on_timeout(now, self.endpoint.table_mut());
        if let Some(inquiry) = self.inquiry.as_mut().filter(|inquiry| inquiry.deadline() <= now) {
            let vacant = inquiry.on_timeout(now, self.multiplexer.streams(), &mut self.endpoint);
            self.refuse(vacant);
        }
        self.close_if_unused();
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.endpoint.handle_links(links);
    }

    fn handle_job(&mut self, now: Time, output: JobOutput) {
        self.endpoint.handle_job(now, output);
        self.dispatch();
    }

    #[inline]
    fn uncork(&mut self) {
        self.multiplexer.uncork(self.endpoint.table_mut());
        self.endpoint.uncork();
    }

    #[inline]
    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        if self.multiplexer.has_segments() {
            return self.transmit_segments(now, batches);
        }
        self.endpoint.poll_transmit(now, batches)
    }

    #[inline]
    fn poll_job(&mut self) -> Option<Job> {
        self.endpoint.poll_job()
    }

    #[inline]
    fn catch_up(&mut self) {
        self.endpoint.catch_up();
    }

    #[inline]
    fn is_quiet(&self, now: Time) -> bool {
        !self.multiplexer.has_segments() && self.endpoint.is_quiet(now)
    }

    #[inline]
    fn deadline(&self) -> Time {
        let inquiry = self.inquiry.as_ref().map_or(Time::NEVER, Inquiry::deadline);
        self.endpoint.deadline().min(self.multiplexer.deadline()).min(inquiry)
    }

    #[inline]
    fn is_finished(&self) -> bool {
        self.endpoint.is_finished()
    }

    fn identify(&mut self, addr: Addr) -> Addr {
        self.endpoint.identify(addr)
    }

    fn paths(&self) -> Vec<(Addr, PathStats)> {
        self.endpoint.paths()
    }
}
