//! Data-parallel k-means. In each round the leader multicasts the centres, and each worker sends
//! back the sums over its share of the points.
//!
//! ```sh
//! node1$ cargo run --example kmeans -- lead :7000 2
//! node2$ cargo run --example kmeans -- work node1:7000 0 2
//! node3$ cargo run --example kmeans -- work node1:7000 1 2
//! ```
//!
//! Coordinates are integers, so the order of adding does not matter, and `kmeans alone` prints
//! exactly the same.

use std::time::Duration;
use std::{array, env, iter};

use anyhow::{Context, Result, bail, ensure};
use rcp_sys::{Channel, GroupReceiver, GroupSender, RcpSocket, Slow};
use serde::{Deserialize, Serialize};

const POINTS: usize = 200_000;
const CLUSTERS: usize = 6;
const MAX_ROUNDS: usize = 100;
const PATIENCE: Duration = Duration::from_secs(30);

type Point = [i64; 3];
type Centres = [Point; CLUSTERS];
type Sums = [Sum; CLUSTERS];

/// The points that are nearest to one centre.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
struct Sum {
    total: Point,
    count: i64,
}

impl Sum {
    fn add(&mut self, other: Self) {
        self.total = array::from_fn(|axis| self.total[axis] + other.total[axis]);
        self.count += other.count;
    }

    fn mean(self) -> Option<Point> {
        (self.count > 0).then(|| self.total.map(|total| total / self.count))
    }
}

fn main() -> Result<()> {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, role] if role == "alone" => {
            let points = share(0, 1);
            converge(|centres| Ok(assign(&points, centres)))
        }
        [_, role, address, workers] if role == "lead" => lead(address, workers.parse()?),
        [_, role, leader, rank, workers] if role == "work" => {
            work(leader, rank.parse()?, workers.parse()?)
        }
        _ => bail!("usage: kmeans alone | lead :PORT WORKERS | work HOST:PORT RANK WORKERS"),
    }
}

fn lead(address: &str, workers: usize) -> Result<()> {
    let socket = RcpSocket::bind(address)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let group = GroupSender::bind(format!("kmeans/{}", socket.local_addr()?), Slow::Wait)?;
    group.wait_for_count(workers, PATIENCE)?;
    converge(|centres| {
        group.send(postcard::to_stdvec(&Some(centres))?)?;
        let mut sums = Sums::default();
        for _ in 0..workers {
            let (message, _) = socket.recv_bytes().context("a worker has sent nothing")?;
            let theirs: Sums = postcard::from_bytes(&message)?;
            iter::zip(&mut sums, theirs).for_each(|(sum, theirs)| sum.add(theirs));
        }
        Ok(sums)
    })?;
    group.send(postcard::to_stdvec(&None::<Centres>)?)?;
    Ok(group.close()?)
}

fn work(leader: &str, rank: usize, workers: usize) -> Result<()> {
    ensure!(rank < workers, "RANK counts from 0, and must be below WORKERS");
    let (points, socket) = (share(rank, workers), RcpSocket::bind(":0")?);
    let leader = socket.resolve(leader)?;
    let group = GroupReceiver::join(format!("kmeans/{leader}"))?;
    group.set_read_timeout(Some(PATIENCE))?;
    while let Some(centres) = postcard::from_bytes(&group.recv_bytes()?.0)? {
        socket.send(postcard::to_stdvec(&assign(&points, &centres))?, leader, Channel::DEFAULT)?;
    }
    Ok(socket.close()?)
}

/// Moves each centre to the mean of its points until none moves, and prints them.
fn converge(mut sum_up: impl FnMut(&Centres) -> Result<Sums>) -> Result<()> {
    let mut centres: Centres = array::from_fn(point);
    for round in 1..=MAX_ROUNDS {
        let sums = sum_up(&centres)?;
        let moved = array::from_fn(|cluster| sums[cluster].mean().unwrap_or(centres[cluster]));
        if moved == centres {
            println!("settled in round {round}");
            sums.iter().zip(centres).for_each(|(sum, at)| println!("{} near {at:?}", sum.count));
            return Ok(());
        }
        centres = moved;
    }
    bail!("the centres still move after {MAX_ROUNDS} rounds")
}

fn assign(points: &[Point], centres: &Centres) -> Sums {
    let distance = |a: Point, b: Point| iter::zip(a, b).map(|(a, b)| (a - b).pow(2)).sum::<i64>();
    let mut sums = Sums::default();
    for &point in points {
        let nearest = iter::zip(&mut sums, centres).min_by_key(|(_, at)| distance(point, **at));
        nearest.expect("there are clusters").0.add(Sum { total: point, count: 1 });
    }
    sums
}

/// One worker's points. A real program would read them from its disk.
fn share(rank: usize, workers: usize) -> Vec<Point> {
    (rank..POINTS).step_by(workers).map(point).collect()
}

/// A point in one of the overlapping clouds.
fn point(index: usize) -> Point {
    let mut cloud = fastrand::Rng::with_seed((POINTS + index % CLUSTERS) as u64);
    let mut noise = fastrand::Rng::with_seed(index as u64);
    array::from_fn(|_| cloud.i64(0..1000) + noise.i64(-250..=250))
}
