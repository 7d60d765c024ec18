//! One slow receiver: busy is not dead, the straggler is named, and there is never a silent gap.

use rcp_sys::Error;

use super::membership::reader;
use super::*;
use crate::bed::SHORT_TIMEOUT;

on_every_interface! {
    a_reader_that_sleeps_past_the_timeout_is_waited_for_and_named,
    a_slow_reader_is_dropped_and_told_and_may_rejoin,
    an_evicted_member_is_told,
    a_member_that_keeps_asking_to_rejoin_hears_the_answer,
    a_close_that_gives_up_names_the_straggler_to_every_flush,
    a_member_that_was_stopped_too_long_learns_of_its_gap,
}

fn a_reader_that_sleeps_past_the_timeout_is_waited_for_and_named(bed: &Bed) {
    const LENGTHS: [usize; 32] = [MIB; 32];
    let (sender, members) = bed.impatient().group(Slow::Wait);
    let sleeper = members[1].local_addr().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_hears(&members[0], 0, &LENGTHS));
        let sending = scope.spawn(|| send_all(&sender, &LENGTHS));
        let lag = || sender.members().iter().find(|it| it.addr == sleeper).unwrap().lag_bytes;
        eventually(|| lag() > 8 * MIB as u64);
        thread::sleep(SHORT_TIMEOUT * 5 / 4);
        assert!(!sending.is_finished(), "the sleeper's memory has no bound");
        assert_eq!(sender.members().iter().max_by_key(|it| it.lag_bytes).unwrap().addr, sleeper);
        assert_hears(&members[1], 0, &LENGTHS);
    });
    sender.flush().unwrap();
}

fn a_slow_reader_is_dropped_and_told_and_may_rejoin(bed: &Bed) {
    const LEN: usize = 256 * KIB;
    let (sender, members) = bed.group(Slow::Drop(2 * MIB as u64));
    let (quick, slow) = (&members[0], &members[1]);
    for index in 0..100 {
        send_all(&sender, &[LEN]);
        assert_hears(quick, index, &[LEN]);
    }
    let dropped = slow.local_addr().unwrap();
    await_event(
        &sender,
        |event| matches!(event, GroupEvent::Dropped { addr, .. } if *addr == dropped),
    );

    let error = (0..).find_map(|index| match slow.recv_bytes() {
        Ok((message, _)) => {
            assert_same(&message, &payload(index, LEN));
            None
        }
        failed => Some(failure::<Error>(failed)),
    });
    assert_eq!(error, Some(Error::Dropped { sender: sender.local_addr().unwrap() }));
    assert_hears_nothing(slow);

    // This names the member if it was dropped with a message under way.
    _ = sender.flush();
    slow.rejoin().unwrap();
    sender.wait_for_count(2, PATIENCE).unwrap();
    fan_out(&sender, &members, &[100]);
}

fn an_evicted_member_is_told(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    sender.evict(members[1].local_addr().unwrap());
    assert!(matches!(failure(members[1].recv_bytes()), Error::Dropped { .. }));
    send_all(&sender, &[MIB]);
    assert_hears(&members[0], 0, &[MIB]);
    assert_hears_nothing(&members[1]);
}

fn a_member_that_was_stopped_too_long_learns_of_its_gap(bed: &Bed) {
    let bed = bed.impatient();
    let (mut member, sender) = (bed.far.start((), reader), bed.near.sender(GROUP, Slow::Wait));
    sender.wait_for_count(1, PATIENCE).unwrap();
    member.stop().unwrap();
    send_all(&sender, &[MIB; 8]);
    assert!(matches!(failure(sender.flush()), Error::MembersBehind { .. }));
    member.resume().unwrap();
    assert_mentions(
        &member.recv::<String>().unwrap(),
        &[&sender.local_addr().unwrap().to_string()],
    );
}

fn a_member_that_keeps_asking_to_rejoin_hears_the_answer(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    sender.evict(members[0].local_addr().unwrap());
    assert!(matches!(failure(members[0].recv_bytes()), Error::Dropped { .. }));
    let start = std::time::Instant::now();
    while members[0].senders().is_empty() {
        assert!(start.elapsed() < PATIENCE);
        members[0].rejoin().unwrap();
    }
}

fn a_close_that_gives_up_names_the_straggler_to_every_flush(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    sender.set_linger(Some(MOMENT)).unwrap();
    // Nobody reads, so the members take 16 MiB, and the rest stays in the sender's queue.
    send_all(&sender, &[MIB; 18]);
    assert!(
        matches!(failure(sender.close()), Error::MembersBehind { names } if names.len() == members.len())
    );
    for _ in 0..2 {
        assert!(matches!(failure(sender.flush()), Error::MembersBehind { .. }));
    }
}
