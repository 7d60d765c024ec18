//! Ranks as threads, each on a host of the lab.

mod collectives;
mod failures;
mod messages;
mod windows;

use std::thread;

use rcp_cluster::{Communicator, Job};
use rcp_sys::lab::{self, Direction, Ip, Lab};
use rcp_sys::{Config, Key};

/// Runs `program` on so many ranks, which take the hosts in turn.
fn run_on(lab: &Lab, size: usize, program: impl Fn(Communicator) + Sync) {
    let config = Config::new().key(Key::generate());
    let leader = lab[0].ipv4().to_string();
    thread::scope(|scope| {
        for rank in 0..size {
            let (job, config, program) =
                (Job::new(rank, size, &leader, "test").unwrap(), &config, &program);
            let host = &lab[rank % lab.hosts().len()];
            scope.spawn(move || host.run(|| program(Communicator::join(&job, config).unwrap())));
        }
    });
}

/// Four hosts, each of which loses 1% of what it is sent.
fn lossy_lab() -> Lab {
    let lab = Lab::switch(4).ip(Ip::V4).build().unwrap();
    lab.hosts().iter().for_each(|host| host.set_loss(Direction::ToHost, 0.01).unwrap());
    lab
}

fn run(size: usize, program: impl Fn(Communicator) + Sync) {
    lab::test(|| run_on(&lossy_lab(), size, program));
}

fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}
