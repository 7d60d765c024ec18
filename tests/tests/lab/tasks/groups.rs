//! Groups in tasks.

use rcp_sys::tokio::{GroupReceiver, GroupSender};
use rcp_sys::{Cause, Error, GroupEvent, Slow};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{assert_pending, open};
use crate::bed::{Bed, Node};
use crate::support::*;

as_tasks! { on_every_interface:
    every_member_gets_every_message,
    a_drop_returns_at_once_and_the_group_gets_the_rest,
    a_sender_sees_members_come_and_go,
    a_dead_sender_wakes_its_member_with_an_error,
}

/// A name that the case has not used on its other runtime.
fn fresh_name() -> String {
    fastrand::u64(..).to_string()
}

fn sender(node: &Node, group: &str) -> GroupSender {
    open(node, async |config| GroupSender::bind_with(group, Slow::Wait, config).await)
}

fn member(node: &Node, group: &str) -> GroupReceiver {
    open(node, async |config| GroupReceiver::join_with(group, config).await)
}

async fn every_member_gets_every_message(bed: Bed) {
    let messages = || (0..).zip(mixed_lengths(3 * MIB)).map(|(seed, len)| payload(seed, len));
    let (group, mut members) = (fresh_name(), JoinSet::new());
    let sender = sender(&bed.near, &group);
    assert_pending(sender.wait_for_count(1)).await;
    for member in bed.nodes.iter().map(|node| member(node, &group)) {
        members.spawn(async move {
            for (index, expected) in (0..).zip(messages()) {
                let (message, origin) = member.recv_bytes().await.unwrap();
                assert_same(&message, &expected);
                assert_eq!(origin.index, index);
            }
            member
        });
    }
    sender.wait_for_count(bed.nodes.len()).await.unwrap();
    for (index, message) in (0..).zip(messages()) {
        assert_eq!(sender.send(message).await.unwrap(), index);
    }
    sender.flush().await.unwrap();
    let members = members.join_all().await;
    sender.close().await.unwrap();
    assert_pending(members[0].recv_bytes()).await;
}

async fn a_drop_returns_at_once_and_the_group_gets_the_rest(bed: Bed) {
    let group = fresh_name();
    let (sender, member) = (sender(&bed.near, &group), member(&bed.far, &group));
    sender.wait_for(&[bed.far.host.name()]).await.unwrap();
    let mut queued = 0;
    while let Ok(sent) = timeout(MOMENT, sender.send(payload(queued, MIB))).await {
        queued += 1;
        assert!(sent.is_ok() && queued < 64, "the sender is never held up: {sent:?}");
    }
    drop(sender);
    for seed in 0..queued {
        member.recv_with(|message, _| assert_same(message, &payload(seed, MIB))).await.unwrap();
    }
    // The send that was cancelled has queued nothing.
    assert_pending(member.recv_bytes()).await;
}

async fn a_sender_sees_members_come_and_go(bed: Bed) {
    let group = fresh_name();
    let sender = sender(&bed.near, &group);
    assert_pending(sender.next_event()).await;
    for closes in [true, false] {
        let member = member(&bed.far, &group);
        assert!(matches!(sender.next_event().await.unwrap(), GroupEvent::Joined { .. }));
        if closes {
            member.close().await.unwrap();
        }
        drop(member);
        assert!(matches!(sender.next_event().await.unwrap(), GroupEvent::Left { .. }));
    }
    sender.close().await.unwrap();
    assert_eq!(failure::<Error>(sender.next_event().await), Error::Closed);
}

async fn a_dead_sender_wakes_its_member_with_an_error(bed: Bed) {
    let group = fresh_name();
    let member = member(&bed.near.impatient(), &group);
    let sender = bed.far.start(group, |(settings, group), mut parent| {
        let sender =
            rcp_sys::GroupSender::bind_with(group, Slow::Wait, &settings.config()).unwrap();
        parent.send(&()).unwrap();
        sender.wait_for_count(1, crate::bed::PATIENCE).unwrap();
        sender.send(b"last words").unwrap();
        _ = parent.recv::<()>();
    });
    let (_, origin) = member.recv_bytes().await.unwrap();
    drop(sender);
    assert_eq!(lost_peer(member.recv(&mut [0; 64]).await), (origin.sender, Cause::Silent));
}
