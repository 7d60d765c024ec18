//! What sending and waiting cost: copies, allocations and wake-ups.

use std::alloc::System;
use std::time::Duration;

use bytes::Bytes;
use rcp_sys::lab::Direction::ToHost;
use rcp_sys::lab::Process;
use rcp_sys::{Channel, RcpSocket, Wait};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, Stats, StatsAlloc};

use crate::bed::{Bed, PORT, Setup};
use crate::peers;
use crate::support::*;

/// Each test is a process of its own, so this counts one test's threads, the library's included.
#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

on_every_link! {
    the_steady_state_allocates_nothing_per_frame,
    an_idle_socket_wakes_nobody,
}

fn allocations_of(work: impl FnOnce()) -> Stats {
    let region = Region::new(ALLOCATOR);
    work();
    region.change()
}

#[test]
fn bytes_are_sent_and_resent_from_their_own_memory() {
    Setup::PACKET_OPEN.test(|bed| {
        let (_far, to) = (bed.far.start(PORT, peers::deaf), bed.far.addr(PORT));
        let (near, message) = (bed.near.socket(0), Bytes::from(payload(1, 16 * MIB)));
        near.send_to_sync(b"hello", to).unwrap();
        let allocated = allocations_of(|| {
            bed.far.host.set_loss(ToHost, 1.0).unwrap();
            let ticket = near.send(message.clone(), to, Channel::DEFAULT).unwrap();
            assert!(!message.is_unique(), "the socket holds on to the caller's memory");
            bed.far.host.set_loss(ToHost, 0.02).unwrap();
            near.wait(&ticket).unwrap();
        });
        assert!(near.counters().frames_resent > 0);
        assert!(allocated.bytes_allocated < message.len() / 16, "{allocated:?}");
        eventually(|| message.is_unique());
    });
}

fn the_steady_state_allocates_nothing_per_frame(bed: &Bed) {
    let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let near = bed.near.socket_with(0, |config| config.wait(Wait::Sleep));
    let mut buffer = payload(1, 4 * MIB);
    for (len, rounds) in [(64, 2000), (4 * MIB, 3)] {
        let mut exchange = |near: &RcpSocket| {
            for _ in 0..rounds {
                near.send_to(&buffer[..len], to).unwrap();
                assert_eq!(near.recv_from(&mut buffer).unwrap().0, len);
            }
        };
        let frames = || near.counters().frames_sent + near.counters().frames_received;
        exchange(&near);
        let frames_before = frames();
        let allocated = allocations_of(|| exchange(&near));
        let frames = (frames() - frames_before) as usize;
        let calls = allocated.allocations + allocated.reallocations;
        assert!(
            calls < 20 + frames / 100,
            "{calls} allocations for {frames} frames of {len} bytes"
        );
    }
}

fn an_idle_socket_wakes_nobody(bed: &Bed) {
    let idle = [bed.far.start(PORT, peers::echo), bed.third.start(PORT + 1, peers::deaf)];
    let near = bed.near.socket(0);
    assert_echoes(&near, bed.far.addr(PORT));
    near.send_to_sync(b"unread", bed.third.addr(PORT + 1)).unwrap();
    // Nor does traffic for another port of their hosts wake them.
    near.set_linger(Some(Duration::ZERO)).unwrap();
    near.send_to(b"for nobody", bed.far.addr(PORT + 2)).unwrap();
    // The last acknowledgements go out first, and buffers are given back.
    assert_falls_asleep(&idle.each_ref().map(Process::id));
}
