//! Put, get and atomics.

use std::sync::Barrier;

use rcp_cluster::{Error, Op, Refusal};

use crate::{noise, run};

#[test]
fn puts_and_gets_complete_while_the_target_makes_no_call() {
    const LEN: usize = 9 << 20;
    let done = Barrier::new(2);
    run(2, |world| {
        let window = world.window::<u8>(LEN).unwrap();
        if world.rank() == 0 {
            for len in [0, 8, 70_000, LEN - 3] {
                let mut back = vec![0; len];
                window.put(1, 3, &noise(len, len)).unwrap();
                window.get(1, 3, &mut back).unwrap();
                assert!(back == noise(len, len), "{len}");
            }
        }
        done.wait();
        let is_written = window.with_local(|own| own[3..] == noise(LEN - 3, LEN - 3)).unwrap();
        assert_eq!(is_written, world.rank() == 1);
    });
}

#[test]
fn what_lies_outside_a_window_is_refused_and_changes_nothing() {
    run(2, |world| {
        let (window, other) = (world.window::<u32>(100_000).unwrap(), 1 - world.rank());
        for (offset, len) in [(99_999, 2), (1, 100_000), (usize::MAX, 1)] {
            for result in [
                window.put(other, offset, &vec![1; len]),
                window.get(other, offset, &mut vec![0; len]),
            ] {
                assert!(matches!(result, Err(Error::Refused(Refusal::OutOfBounds))), "{result:?}");
            }
        }
        world.barrier().unwrap();
        assert!(window.with_local(|own| own.iter().all(|it| *it == 0)).unwrap());
        let window = Some(window).filter(|_| world.rank() == 0);
        world.barrier().unwrap();
        if let Some(window) = window {
            assert!(matches!(window.put(1, 0, &[1]), Err(Error::Refused(Refusal::UnknownKey))));
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_counter_gives_each_number_once_and_a_swap_has_one_winner() {
    run(5, |world| {
        let window = world.window::<u64>(2).unwrap();
        let drawn = Vec::from_iter((0..100).map(|_| window.fetch_and(Op::Sum, 0, 0, 1).unwrap()));
        let mut all = [0; 500];
        world.all_gather(&drawn, &mut all).unwrap();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..500));

        let mut winners =
            [u8::from(window.compare_and_swap(3, 1, 0, 1 + world.rank() as u64).unwrap() == 0)];
        world.all_reduce(&mut winners, Op::Sum).unwrap();
        assert_eq!(winners, [1]);
    });
}
