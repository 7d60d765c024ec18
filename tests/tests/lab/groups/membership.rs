//! Members and senders come, go and die.

use rcp_sys::lab::Pipe;
use rcp_sys::{Cause, Error};

use super::*;
use crate::bed::{Settings, Setup};

on_every_interface! {
    a_late_joiner_starts_at_a_message_and_knows_which,
    a_member_that_leaves_is_reported_and_not_waited_for,
    a_dead_member_is_named_and_the_others_go_on,
    a_dead_sender_is_an_error_once_and_its_successor_is_followed,
    a_sender_that_closes_has_delivered_and_is_no_error,
}

/// A member that reads for ever.
pub fn reader((settings, ()): (Settings, ()), mut parent: Pipe) {
    let member = GroupReceiver::join_with(GROUP, &settings.config().name("reader")).unwrap();
    parent.send(&()).unwrap();
    loop {
        if let Err(error) = member.recv_bytes() {
            parent.send(&error.to_string()).unwrap();
        }
    }
}

#[test]
fn those_who_do_not_come_are_named() {
    Setup::PACKET.test(|bed| {
        let (sender, _members) = bed.group(Slow::Wait);
        let absent = Error::MembersAbsent { missing: 1, names: vec!["h7".into()] };
        assert_eq!(failure::<Error>(sender.wait_for(&["h1", "h7", "h2"], MOMENT)), absent);
        let absent = Error::MembersAbsent { missing: 3, names: vec![] };
        assert_eq!(failure::<Error>(sender.wait_for_count(5, MOMENT)), absent);
    });
}

fn a_late_joiner_starts_at_a_message_and_knows_which(bed: &Bed) {
    const LEN: usize = 100 * KIB;
    let sender = bed.near.sender(GROUP, Slow::Wait);
    send_all(&sender, &[LEN; 2]);
    sender.flush().unwrap();
    assert_eq!(sender.counters().messages_unheard, 2);

    let early = bed.far.member(GROUP);
    sender.wait_for_count(1, PATIENCE).unwrap();
    // The cap keeps a message half sent at almost any moment.
    sender.set_max_rate(Some(100_000_000)).unwrap();
    send_all(&sender, &[LEN; 15]);
    assert_hears(&early, 2, &[LEN]);
    let late = bed.third.member(GROUP);
    sender.wait_for_count(2, PATIENCE).unwrap();
    send_all(&sender, &[LEN]);

    let (message, origin) = late.recv_bytes().unwrap();
    assert!((3..=17).contains(&origin.index), "{origin:?}");
    assert_same(&message, &payload(origin.index, LEN));
    assert_hears(&late, origin.index + 1, &vec![LEN; 17 - origin.index as usize]);
    assert_hears(&early, 3, &[LEN; 15]);
}

fn a_member_that_leaves_is_reported_and_not_waited_for(bed: &Bed) {
    let (sender, mut members) = bed.group(Slow::Wait);
    let leaver = members.pop().unwrap().local_addr().unwrap();
    await_event(
        &sender,
        |event| matches!(event, GroupEvent::Joined { addr, .. } if *addr == leaver),
    );
    await_event(&sender, |event| matches!(event, GroupEvent::Left { addr, .. } if *addr == leaver));
    fan_out(&sender, &members, &[MIB]);
    assert_eq!(sender.members().len(), 1);
}

fn a_dead_member_is_named_and_the_others_go_on(bed: &Bed) {
    let bed = bed.impatient();
    let (living, mut doomed) = (bed.far.member(GROUP), bed.third.start((), reader));
    let sender = bed.near.sender(GROUP, Slow::Wait);
    sender.wait_for_count(2, PATIENCE).unwrap();
    doomed.kill().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_hears(&living, 0, &[MIB; 4]));
        send_all(&sender, &[MIB; 4]);
        let behind = Error::MembersBehind { names: vec!["reader".into()] };
        assert_eq!(failure::<Error>(sender.flush()), behind);
    });
    await_event(
        &sender,
        |event| matches!(event, GroupEvent::Died { name, .. } if name == "reader"),
    );
    fan_out(&sender, &[living], &[100]);
}

fn a_dead_sender_is_an_error_once_and_its_successor_is_followed(bed: &Bed) {
    let bed = bed.impatient();
    let member = bed.far.member(GROUP);
    let mut doomed = bed.near.start((), |(settings, ()), mut parent| {
        let sender = GroupSender::bind_with(GROUP, Slow::Wait, &settings.config()).unwrap();
        sender.wait_for_count(1, PATIENCE).unwrap();
        send_all(&sender, &[100]);
        sender.flush().unwrap();
        sender.set_max_rate(Some(100_000)).unwrap();
        send_all(&sender, &[MIB]);
        parent.send(&()).unwrap();
        thread::sleep(PATIENCE);
    });
    doomed.kill().unwrap();
    assert_hears(&member, 0, &[100]);
    assert_eq!(lost_peer(member.recv_bytes()).1, Cause::Silent);

    let successor = bed.near.sender(GROUP, Slow::Wait);
    successor.wait_for_count(1, PATIENCE).unwrap();
    fan_out(&successor, &[member], &[200]);
}

fn a_sender_that_closes_has_delivered_and_is_no_error(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    send_all(&sender, &[MIB, 0]);
    drop(sender);
    for member in &members {
        assert_hears(member, 0, &[MIB, 0]);
        eventually(|| member.senders().is_empty());
        assert_hears_nothing(member);
    }
}
