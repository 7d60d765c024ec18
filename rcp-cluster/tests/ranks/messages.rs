//! Tagged sends and receives.

use std::thread;

use rcp_cluster::{Error, Filter};

use crate::{noise, run};

const LENGTHS: [usize; 8] =
    [0, 1, 12 << 10, 64 << 10, (64 << 10) + 1, 256 << 10, 1_000_003, 70 << 20];

#[test]
fn messages_of_any_length_arrive_in_order_even_from_oneself() {
    run(2, |world| {
        for (to, len) in [1, 0].into_iter().flat_map(|to| LENGTHS.map(|len| (to, len))) {
            let (sent, mut room) = (noise(len, len), vec![0; len + 1]);
            let exchanged = world.scope(|scope| {
                if world.rank() == 0 {
                    scope.send(to, 7, &sent)?;
                }
                if world.rank() == to {
                    let (status, got) = scope.wait(scope.recv(Filter::ANY, &mut room)?)?;
                    assert_eq!((status.from, status.tag, status.len), (0, 7, len));
                    assert!(got[..len] == sent && got[len] == 0, "{len}");
                }
                Ok(())
            });
            exchanged.unwrap();
        }
    });
}

#[test]
fn the_last_of_far_more_than_the_credit_can_be_received_first() {
    run(2, |world| {
        let messages = Vec::from_iter((0..3000).map(|number| noise(number, 1000)));
        if world.rank() == 0 {
            let sent = world.scope(|scope| {
                messages.iter().try_for_each(|message| scope.send(1, 1, message).map(drop))?;
                scope.send(1, 2, b"last").map(drop)
            });
            return sent.unwrap();
        }
        assert_eq!(world.recv(Filter::new(0, 2), &mut [0_u8; 9]).unwrap().len, 4);
        for message in &messages {
            let mut room = [0_u8; 1000];
            world.recv(Filter::new(0, 1), &mut room).unwrap();
            assert_eq!(room, **message);
        }
    });
}

#[test]
fn probes_leave_a_message_and_a_short_buffer_is_an_error_at_the_receiver_alone() {
    run(2, |world| {
        for len in [100, 1 << 20] {
            if world.rank() == 0 {
                world.send(1, 3, &noise(0, len)).unwrap();
                continue;
            }
            assert_eq!(world.probe(Filter::ANY).unwrap().len, len);
            assert_eq!(world.try_probe(Filter::new(0, 4)).unwrap(), None);
            let mut room = [0_u8; 64];
            let error = world.recv(Filter::new(0, 3), &mut room).unwrap_err();
            assert!(
                matches!(error, Error::Truncated { len: told, room: 64 } if told == len),
                "{error}"
            );
            assert_eq!(room, noise(0, len)[..64]);
        }
    });
}

#[test]
fn a_cancelled_receive_takes_nothing() {
    run(2, |world| {
        let mut room = [0_u64];
        let cancelled = world.scope(|scope| {
            let incoming = scope.recv(Filter::ANY, &mut room)?;
            assert!(scope.cancel(&incoming));
            Ok(scope.wait(incoming).map(drop))
        });
        assert!(matches!(cancelled, Ok(Err(Error::Cancelled))));
        world.barrier().unwrap();
        world.send(1 - world.rank(), 0, &[9_u64]).unwrap();
        world.recv(Filter::ANY, &mut room).unwrap();
        assert_eq!(room, [9]);
    });
}

#[test]
fn threads_wait_side_by_side() {
    run(2, |world| {
        let converse = |tag| {
            for round in 0..200_u32 {
                let mut got = [0];
                world.send(1 - world.rank(), tag, &[round + tag]).unwrap();
                world.recv(Filter::new(1 - world.rank(), tag), &mut got).unwrap();
                assert_eq!(got, [round + tag]);
            }
        };
        thread::scope(|scope| (0..4).for_each(|tag| _ = scope.spawn(move || converse(tag))));
    });
}
