//! Members and senders come, go and die.

use std::time::Instant;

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
    a_member_that_restarts_replaces_its_former_self_and_not_its_namesake,
    a_sender_waits_for_some_members_and_sees_how_far_each_has_got,
    a_member_that_leaves_with_a_message_has_confirmed_it,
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

fn a_member_that_restarts_replaces_its_former_self_and_not_its_namesake(bed: &Bed) {
    let sender = bed.near.sender(GROUP, Slow::Wait);
    let mut doomed = bed.far.start((), reader);
    // The xdp link has room for one process on a host.
    let has_room = bed.far.settings.link() != rcp_sys::LinkKind::Xdp;
    let namesake = if has_room { &bed.far } else { &bed.third }.start((), reader);
    sender.wait_for_count(2, PATIENCE).unwrap();
    namesake.stop().unwrap();
    doomed.kill().unwrap();
    sender.send(b"for the former self").unwrap();

    let (_successor, start) = (bed.far.start((), reader), Instant::now());
    await_event(&sender, |event| matches!(event, GroupEvent::Died { .. }));
    await_event(&sender, |event| matches!(event, GroupEvent::Joined { .. }));
    namesake.resume().unwrap();
    send_all(&sender, &[MIB; 8]);
    let behind = Error::MembersBehind { names: vec!["reader".into()] };
    assert_eq!(failure::<Error>(sender.flush()), behind);
    assert!(start.elapsed() < PATIENCE / 2, "the restart was found only by the timeout");
    let mut progress: Vec<_> = sender.members().into_iter().map(|it| it.messages).collect();
    progress.sort_by_key(|messages| messages.start);
    assert_eq!(progress, [0..9, 1..9]);
}

fn a_sender_waits_for_some_members_and_sees_how_far_each_has_got(bed: &Bed) {
    let (_living, stopped) = (bed.far.member(GROUP), bed.third.start((), reader));
    let sender = bed.near.sender(GROUP, Slow::Wait);
    sender.wait_for_count(2, PATIENCE).unwrap();
    assert!(matches!(failure(sender.wait_confirmed(0, 1)), Error::BadSetting { .. }));
    sender.wait_confirmed(sender.send(b"for both").unwrap(), 2).unwrap();

    stopped.stop().unwrap();
    send_all(&sender, &[10, 50 * KIB]);
    sender.wait_confirmed(2, 1).unwrap();
    for member in sender.members() {
        assert_eq!(member.messages, if member.name == "reader" { 0..1 } else { 0..3 });
    }
    let start = Instant::now();
    assert!(matches!(failure(sender.wait_confirmed(2, 3)), Error::NoQuorum { confirmed: 1, .. }));
    assert!(start.elapsed() < PATIENCE, "it waited for a member that there is not");
    sender.set_write_timeout(Some(MOMENT)).unwrap();
    assert_mentions(&failure::<Error>(sender.wait_confirmed(2, 2)), &["1 of the 2", "reader"]);

    stopped.resume().unwrap();
    sender.set_write_timeout(Some(PATIENCE)).unwrap();
    sender.wait_confirmed(2, 2).unwrap();
}

fn a_member_that_leaves_with_a_message_has_confirmed_it(bed: &Bed) {
    let (sender, members) = bed.group(Slow::Wait);
    send_all(&sender, &[100]);
    members.into_iter().for_each(|member| assert_hears(&member, 0, &[100]));
    assert_eq!(sender.members().len(), 0);
    sender.wait_confirmed(0, 2).unwrap();
}
