//! Data-parallel k-means. In each round the ranks add up, by one all-reduce, the points that are
//! nearest to each centre.
//!
//! ```sh
//! srun --ntasks=8 target/release/examples/cluster-kmeans
//! ```
//!
//! Coordinates are integers, so any number of ranks prints exactly the same.

use std::{array, iter};

use anyhow::{Result, bail};
use rcp_cluster::{Communicator, Op};

const POINTS: usize = 200_000;
const CLUSTERS: usize = 6;
const MAX_ROUNDS: usize = 100;

type Point = [i64; 3];

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    let points = Vec::from_iter((world.rank()..POINTS).step_by(world.size()).map(point));
    let mut centres: [Point; CLUSTERS] = array::from_fn(point);
    for round in 1..=MAX_ROUNDS {
        // For each centre, the sum on each axis and then the count.
        let mut sums = [[0; 4]; CLUSTERS];
        for &own @ [x, y, z] in &points {
            let distance =
                |centre: &Point| iter::zip(centre, own).map(|(a, b)| (a - b).pow(2)).sum::<i64>();
            let nearest = (0..CLUSTERS).min_by_key(|&at| distance(&centres[at])).unwrap_or(0);
            iter::zip(&mut sums[nearest], [x, y, z, 1]).for_each(|(sum, value)| *sum += value);
        }
        world.all_reduce(sums.as_flattened_mut(), Op::Sum)?;
        let mean = |at: usize, axis: usize| sums[at][axis].checked_div(sums[at][3]);
        let moved =
            array::from_fn(|at| array::from_fn(|axis| mean(at, axis).unwrap_or(centres[at][axis])));
        if moved == std::mem::replace(&mut centres, moved) {
            if world.rank() == 0 {
                println!("settled in round {round}");
                iter::zip(sums, centres).for_each(|(sum, at)| println!("{} near {at:?}", sum[3]));
            }
            return Ok(());
        }
    }
    bail!("the centres still move after {MAX_ROUNDS} rounds")
}

/// A point in one of the overlapping clouds. A real program would read it from its disk.
fn point(index: usize) -> Point {
    let mut cloud = fastrand::Rng::with_seed((POINTS + index % CLUSTERS) as u64);
    let mut noise = fastrand::Rng::with_seed(index as u64);
    array::from_fn(|_| cloud.i64(0..1000) + noise.i64(-250..=250))
}
