//! What an endpoint keeps about one peer, for the length of one session.

use super::{Commons, PeerId};
use crate::handshake::Dial;
use crate::limits::{MIN_ADMITTED_BYTES, credit_cost};
use crate::receive::{Chunk, Grant, Inbox, Reassembly, Receipt, Request, Standing, Update};
use crate::send::Outbox;
use crate::session::{Opened, Session};
use crate::wire::{Ask, Flags, Record, Service};
use crate::{Addr, Cause, DropReason, Failure, Time};

/// The state of a peer that the application holds by its id, as it does a stream.
#[derive(Debug, Default)]
pub(super) struct Connection {
    pub inbox: Inbox<()>,
    pub is_owned: bool,
    pub has_finished_writing: bool,
    pub has_stopped_reading: bool,
}

#[derive(Debug)]
pub(super) struct Peer {
    pub addr: Addr,
    pub dial: Option<Box<Dial>>,
    pub session: Option<Session>,
    /// Why the session ended, once it has.
    pub ending: Option<Cause>,
    /// Set if data was left unacknowledged.
    pub loss: Option<Failure>,
    /// The session is to be closed once the outbox is empty.
    pub is_leaving: bool,
    pub outbox: Outbox,
    /// How much of the outbox the endpoint's total includes.
    pub counted_bytes: usize,
    pub reassembly: Reassembly,
    pub grant: Grant,
    pub connection: Connection,
    /// When an admitted chunk was last begun or added to.
    pub last_progress: Time,
    unread_chunks: usize,
    unread_admitted_bytes: u64,
}

impl Peer {
    pub fn new(addr: Addr) -> Box<Self> {
        Box::new(Self {
            addr,
            dial: None,
            session: None,
            ending: None,
            loss: None,
            is_leaving: false,
            outbox: Outbox::default(),
            counted_bytes: 0,
            reassembly: Reassembly::default(),
            grant: Grant::default(),
            connection: Connection::default(),
            last_progress: Time(0),
            unread_chunks: 0,
            unread_admitted_bytes: 0,
        })
    }

    /// A peer stays while its messages wait, so that coming and going cannot evade its credit.
    pub fn is_removable(&self) -> bool {
        self.ending.is_some() && self.unread_chunks == 0 && !self.connection.is_owned
    }

    /// Whether a new session with the same address would leave no entry behind.
    pub fn would_make_way(&self) -> bool {
        self.session.is_none() || (self.unread_chunks == 0 && !self.connection.is_owned)
    }

    /// Whether its death must be noticed, even while the session is quiet.
    #[inline]
    pub fn is_needed(&self, service: Service) -> bool {
        service != Service::Messages || !self.outbox.is_empty()
    }

    /// Whether there is nothing to send to it.
    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        self.dial.is_none()
            && !self.is_leaving
            && self.session.as_ref().is_some_and(|session| session.is_quiet(now, &self.outbox))
    }

    pub fn standing(&self, request: &Request) -> Standing {
        Standing {
            is_next: self.reassembly.is_next(request.channel, request.chunk),
            filling_bytes: self.reassembly.filling_bytes(),
            unread_bytes: self.unread_admitted_bytes,
        }
    }

    /// Acts on an opened frame. Chunks go to `shared_inbox` if there is one.
    #[inline]
    pub fn on_frame(
        &mut self,
        now: Time,
        id: PeerId,
        opened: &Opened<'_>,
        mut shared_inbox: Option<&mut Inbox<(PeerId, Addr)>>,
        commons: &mut Commons,
    ) -> Result<(), DropReason> {
        let session = self
            .session
            .as_mut()
            .filter(|session| !session.is_closing())
            .ok_or(DropReason::UnknownSession)?;
        session.on_ack(now, opened, &mut self.outbox)?;
        if opened.flags.has(Flags::HUNGRY) {
            self.grant.on_hunger();
            if opened.record == Some(Record::Ping) {
                self.grant.on_starvation();
            }
        }
        match &opened.record {
            Some(Record::Fragment(head, bytes)) => {
                let mut delivered_cost = 0;
                let deliver = |chunk: Chunk| {
                    self.unread_chunks += 1;
                    if chunk.receipt.admitted {
                        self.unread_admitted_bytes += u64::from(chunk.receipt.len);
                    } else {
                        delivered_cost += credit_cost(chunk.receipt.len);
                    }
                    // The next chunk of its channel may be waiting for admission.
                    commons.admissions.release(0);
                    match &mut shared_inbox {
                        Some(inbox) => inbox.push((id, self.addr), chunk),
                        None => self.connection.inbox.push((), chunk),
                    }
                };
                let stored = self.reassembly.on_fragment(
                    head,
                    bytes,
                    &mut self.grant,
                    &commons.pool,
                    deliver,
                );
                self.grant.on_delivered(delivered_cost);
                stored?;
                if head.admitted {
                    self.last_progress = now;
                }
            }
            // Connections spend credit only, so that an unread one cannot hold up the others.
            Some(Record::Ask(_)) if shared_inbox.is_none() => return Err(DropReason::Violation),
            Some(Record::Ask(ask)) => {
                session.check_room_to_answer()?;
                on_ask(id, ask, &mut self.reassembly, commons)?;
            }
            Some(Record::Admission(admission)) => self.outbox.on_admission(admission),
            Some(Record::Release(total)) => self.grant.on_release(*total)?,
            Some(Record::Close(watermarks)) => {
                watermarks.iter().for_each(|mark| self.outbox.on_watermark(*mark))
            }
            Some(Record::Ping | Record::Note(_)) | None => {}
        }
        session.on_accepted(now, opened);
        Ok(())
    }

    /// A chunk has been read or thrown away. Returns whether the peer is owed a frame.
    #[inline]
    pub fn on_consumed(&mut self, now: Time, receipt: Receipt, commons: &mut Commons) -> bool {
        self.unread_chunks -= 1;
        if receipt.admitted {
            self.unread_admitted_bytes -= u64::from(receipt.len);
            commons.admissions.release(receipt.len.into());
            return false;
        }
        let update = self.grant.on_consumed(credit_cost(receipt.len));
        let Some(session) = self.session.as_mut().filter(|_| update != Update::Needless) else {
            return false;
        };
        session.send_credit(now, update);
        true
    }

    pub fn shrink(&mut self) {
        self.outbox.shrink();
        self.reassembly.shrink();
        self.connection.inbox.shrink();
    }
}

fn on_ask(
    peer: PeerId,
    ask: &Ask,
    reassembly: &mut Reassembly,
    commons: &mut Commons,
) -> Result<(), DropReason> {
    if !(MIN_ADMITTED_BYTES..=commons.settings.max_message).contains(&(ask.len as usize)) {
        return Err(DropReason::Violation);
    }
    commons.admissions.check_room_to_wait()?;
    if let Some(chunk) = reassembly.on_ask(ask)? {
        commons.admissions.enqueue(Request {
            peer,
            channel: ask.chunk.channel(),
            chunk,
            len: ask.len,
        });
    }
    Ok(())
}
