//! A rank that goes is an error at the others.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use rcp_cluster::{Communicator, Error, Filter, Job, Op};
use rcp_sys::lab::{self, Ip, Lab};
use rcp_sys::{Config, Key};

use crate::run;

#[test]
fn a_rank_that_falls_silent_is_named_in_every_kind_of_wait() {
    type Call = fn(&Communicator) -> Result<(), Error>;
    let calls: [Call; 5] = [
        |world| world.all_reduce(&mut [1.0], Op::Sum),
        |world| world.broadcast(5, &mut vec![0_u8; 4 << 20]),
        |world| world.recv(Filter::ANY, &mut [0_u8]).map(drop),
        |world| world.send(5, 0, &vec![0_u8; 1 << 20]),
        |world| world.probe(Filter::new(5, 0)).map(drop),
    ];
    lab::test(|| {
        let (lab, steps) = (Lab::switch(6).ip(Ip::V4).build().unwrap(), Barrier::new(6));
        let config = Config::new().key(Key::generate()).peer_timeout(Duration::from_secs(3));
        let program = |rank: usize| {
            let job =
                Job::on_hosts(&["h0", "h1", "h2", "h3", "h4", "h5"], "test", &config).unwrap();
            let world = Communicator::join(&job, &config).unwrap();
            assert_eq!(world.rank(), rank);
            world.broadcast(5, &mut vec![0_u8; 4 << 20]).unwrap();
            steps.wait();
            let result = calls.get(rank).map(|call| call(&world));
            if rank == 5 {
                lab[5].set_carrier(false).unwrap();
            }
            steps.wait();
            result.inspect(|it| {
                assert!(it.as_ref().unwrap_err().to_string().starts_with("rank 5 at "), "{it:?}")
            });
        };
        thread::scope(|scope| {
            for (rank, host) in lab.hosts().iter().enumerate() {
                scope.spawn(move || host.run(|| program(rank)));
            }
        });
    });
}

#[test]
fn a_rank_that_closes_fails_only_what_waits_for_it() {
    run(3, |world| match world.rank() {
        0 => {
            let error = world.recv(Filter::new(1, 9), &mut [0_u8]).unwrap_err().to_string();
            assert!(error.starts_with("rank 1 at ") && error.contains("closed"), "{error}");
            world.send(2, 0, b"go").unwrap();
            let senders = [0; 2].map(|_| world.recv(Filter::ANY, &mut [0_u8; 4]).unwrap().from);
            assert_eq!(senders, [1, 2]);
        }
        1 => world.send(0, 0, b"last").unwrap(),
        _ => {
            world.recv(Filter::ANY, &mut [0_u8; 2]).and_then(|_| world.send(0, 0, b"late")).unwrap()
        }
    });
}

#[test]
fn a_rank_that_never_comes_is_named() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let job = Job::new(0, 3, "h0", "test").unwrap().timeout(Duration::from_millis(50));
        let error = lab[0].run(|| Communicator::join(&job, &Config::new().open()).err()).unwrap();
        assert!(error.to_string().contains("rank 1 and 1 more have not come"), "{error}");
    });
}
