//! The other end of the cable: a bare worker that answers each request after the delay that it names.

use std::collections::HashMap;

use rcp_core::{Addr, Channel, Nanos, SendMode, Ticket, Time};

use super::client::QUICK_TAKEOVER;
use super::platform::{CABLE, Flag};
use super::{Background, world};
use crate::worker::Interest;
use crate::worker::testing::bind;

pub const PORT: u16 = 100;
/// A call may find a frame just before the takeover and leave its acknowledgement to the next one,
/// which is then delayed as any is.
const LONGEST_UNACKNOWLEDGED: Nanos = Nanos::from_micros(2050);

/// A port's first requests leave once the welcome and the first acknowledgement have been polled for.
const HANDSHAKE_FRAMES: u64 = 2;

/// A message that tells how much idle time had passed when it was sent.
#[derive(Clone, Copy, Debug)]
pub struct Stamped {
    pub idle: Nanos,
    delay: Nanos,
}

impl Stamped {
    pub fn now(delay: Nanos) -> Self {
        Self { idle: world::idle(), delay }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [self.idle.0, self.delay.0].map(u64::to_le_bytes).concat()
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let (&[idle, delay], []) = bytes.as_chunks() else { panic!("{bytes:?}") };
        Self { idle: Nanos(u64::from_le_bytes(idle)), delay: Nanos(u64::from_le_bytes(delay)) }
    }
}

pub fn run(background: Background, is_over: &Flag) {
    let mut worker = CABLE.far_worker();
    let source = bind(&mut worker, PORT, None);
    worker.links_mut().watch();
    let mut opened = HashMap::new();
    let mut owed: Vec<(Time, Addr)> = Vec::new();
    let mut unacknowledged: Vec<(Nanos, Ticket)> = Vec::new();
    while !is_over.is_raised() {
        let now = world::now();
        worker.progress(now);
        let messages = worker.protocol(source.port).messages_mut();
        while let Some(((request, from), _)) =
            messages.receive(|body, from, _| (Stamped::parse(&body), from))
        {
            let left_for = world::idle() - request.idle;
            let takeovers = if request.idle <= *opened.entry(from).or_insert(world::idle()) {
                HANDSHAKE_FRAMES
            } else {
                1
            };
            assert!(
                left_for <= QUICK_TAKEOVER * takeovers,
                "a request was left unsent for {left_for:?}"
            );
            owed.push((now + request.delay, from));
        }
        for (_, to) in owed.extract_if(.., |(due, _)| *due <= now) {
            let reply = Stamped::now(Nanos::ZERO).to_bytes();
            messages.send(to, Channel::DEFAULT, &(&reply).into(), SendMode::Now).unwrap();
            unacknowledged
                .extend(messages.ticket(to, Channel::DEFAULT).map(|it| (world::idle(), it)));
        }
        worker.transmit(now, source.port);

        unacknowledged.retain(|(sent, ticket)| {
            let left_for = world::idle() - *sent;
            assert!(
                background == Background::Off || left_for <= LONGEST_UNACKNOWLEDGED,
                "a reply was left unacknowledged for {left_for:?}"
            );
            !worker.is_ready(source, &Interest::Settled(ticket.clone()))
        });
        let until = owed.iter().map(|(due, _)| *due).fold(worker.deadline(), Time::min);
        world::block_until(|| world::unless(CABLE.far.is_readable() || is_over.is_raised(), until));
    }
}
