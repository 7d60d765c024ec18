//! Every collective, on both sides of each choice of algorithm.

use rcp_cluster::{Communicator, Op};
use rcp_sys::lab::{self, Ip, Lab};

use crate::{lossy_lab, noise, run, run_on};

fn check_all(world: &Communicator, len: usize) {
    let (rank, size) = (world.rank(), world.size());
    let (root, part) = (len % size, |from: usize, to: usize| noise(from * 100 + to, len));
    let all = |to| (0..size).flat_map(|from| part(from, to)).collect::<Vec<_>>();

    let mut data = part(rank, 0);
    world.broadcast(root, &mut data).unwrap();
    assert!(data == part(root, 0), "broadcast of {len} among {size}");

    let sum = Vec::from_iter((0..size).fold(vec![0_u8; len], |sum, from| {
        sum.iter().zip(part(from, 0)).map(|(a, b)| a.wrapping_add(b)).collect()
    }));
    let (mut at_root, mut everywhere) = (part(rank, 0), part(rank, 0));
    world.reduce(root, &mut at_root, Op::Sum).unwrap();
    world.all_reduce(&mut everywhere, Op::Sum).unwrap();
    assert!(everywhere == sum && (rank != root || at_root == sum), "sum of {len} among {size}");

    let mut gathered = vec![0; len * size];
    world.gather(root, &part(rank, 1), &mut gathered).unwrap();
    assert!(rank != root || gathered == all(1), "gather of {len} among {size}");
    world.scatter(root, &gathered, &mut data).unwrap();
    assert!(data == part(rank, 1), "scatter of {len} among {size}");
    world.all_gather(&part(rank, 2), &mut gathered).unwrap();
    assert!(gathered == all(2), "all-gather of {len} among {size}");

    let (outgoing, mut incoming) =
        (Vec::from_iter((0..size).map(|to| part(rank, to))), vec![vec![0; len]; size]);
    let mut rooms = Vec::from_iter(incoming.iter_mut().map(Vec::as_mut_slice));
    world.all_to_all(&Vec::from_iter(outgoing.iter().map(Vec::as_slice)), &mut rooms).unwrap();
    assert!(incoming.concat() == all(rank), "all-to-all of {len} among {size}");
    world.barrier().unwrap();
}

#[test]
fn they_give_the_right_results_for_any_number_of_ranks() {
    lab::test(|| {
        let lab = lossy_lab();
        for size in [1, 2, 3, 4, 7] {
            run_on(&lab, size, |world| {
                [0, 1, 1001, 20_002, 600_003].into_iter().for_each(|len| check_all(&world, len))
            });
        }
    });
}

#[test]
fn every_rank_gets_the_same_bits_in_floating_point() {
    run(6, |world| {
        for (len, op) in [(100, Op::Sum), (100_000, Op::Sum), (100, Op::Max)] {
            let mut rng = fastrand::Rng::with_seed(world.rank() as u64);
            let mut data =
                Vec::from_iter((0..len).map(|_| (rng.f32() - 0.5) * 10_f32.powi(rng.i32(-9..9))));
            data[0] = [0.0, -0.0, f32::NAN][world.rank() % 3];
            world.all_reduce(&mut data, op).unwrap();
            let bits = Vec::from_iter(data.iter().map(|it| it.to_bits()));
            let mut first = bits.clone();
            world.broadcast(0, &mut first).unwrap();
            assert!(bits == first, "{len} {op:?}");
        }
    });
}

#[test]
fn a_long_broadcast_leaves_its_root_once_with_multicast_or_without() {
    const LEN: usize = 8 << 20;
    lab::test(|| {
        for has_multicast in [true, false] {
            let lab = Lab::switch(5).ip(Ip::V4).build().unwrap();
            lab.hosts()
                .iter()
                .for_each(|host| host.set_multicast_filtered(!has_multicast).unwrap());
            run_on(&lab, 5, |world| {
                let mut data = noise(world.rank(), LEN);
                world.broadcast(0, &mut data).unwrap();
                assert!(data == noise(0, LEN));
            });
            let copies = [0, 1].map(|host| lab[host].traffic().unwrap().bytes_sent as usize / LEN);
            assert_eq!(copies, [1, usize::from(!has_multicast)]);
        }
    });
}

#[test]
fn lengths_that_disagree_are_an_error() {
    run(2, |world| {
        let error =
            world.all_reduce(&mut vec![0_u8; 4 + world.rank()], Op::Sum).unwrap_err().to_string();
        assert!(error.contains(["5 bytes has come", "sent 4 bytes"][world.rank()]), "{error}");
    });
}
