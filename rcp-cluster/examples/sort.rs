//! A bulk-synchronous sample sort of 100-byte records, from disk to disk, in the manner of MinuteSort.
//! A record's key is its first 10 bytes, and each rank's share must fit in its memory twice.
//!
//! ```sh
//! srun --ntasks=8 target/release/examples/sort make /scratch 1000000   # records for each rank
//! srun --ntasks=8 target/release/examples/sort sort /scratch
//! ```
//!
//! Rank R reads `in.R` and writes `out.R`. It then reads that back, and the ranks check it together.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::Path;
use std::time::Instant;
use std::{env, iter};

use anyhow::{Context, Result, bail, ensure};
use rcp_cluster::{Communicator, Op};

const SAMPLES_PER_RANK: usize = 1024;

type Record = [u8; 100];

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    let file = |dir: &str, name: &str| Path::new(dir).join(format!("{name}.{}", world.rank()));
    match &Vec::from_iter(env::args())[1..] {
        [verb, dir, count] if verb == "make" => {
            let mut records = vec![[0; 100]; count.parse()?];
            fastrand::Rng::with_seed(world.rank() as u64).fill(records.as_flattened_mut());
            write(&file(dir, "in"), &records)
        }
        [verb, dir] if verb == "sort" => {
            let began = Instant::now();
            write(&file(dir, "out"), &sort(&world, read(&file(dir, "in"))?)?)?;
            world.barrier()?;
            let seconds = began.elapsed().as_secs_f64();
            let count = check(&world, &read(&file(dir, "in"))?, &read(&file(dir, "out"))?)?;
            if world.rank() == 0 {
                println!("sorted {count} records in {seconds:.2} s, and checked them");
            }
            Ok(())
        }
        _ => bail!("usage: sort make DIR RECORDS | sort DIR"),
    }
}

/// Whole records are compared, so that equal keys still spread over the ranks.
fn sort(world: &Communicator, mut own: Vec<Record>) -> Result<Vec<Record>> {
    own.sort_unstable();
    let sample = |at| own.get(at * own.len() / SAMPLES_PER_RANK).copied().unwrap_or([0; 100]);
    let mut samples = vec![[0; 100]; SAMPLES_PER_RANK * world.size()];
    world.all_gather(&Vec::from_iter((0..SAMPLES_PER_RANK).map(sample)), &mut samples)?;
    samples.sort_unstable();

    let (mut parts, mut rest) = (Vec::new(), &own[..]);
    for splitter in samples.iter().step_by(SAMPLES_PER_RANK).skip(1) {
        parts.extend(rest.split_off(..rest.partition_point(|record| record < splitter)));
    }
    parts.push(rest);

    let (sent, mut coming) =
        (Vec::from_iter(parts.iter().map(|it| it.len())), vec![0; world.size()]);
    world.all_to_all(&Vec::from_iter(sent.chunks(1)), &mut Vec::from_iter(coming.chunks_mut(1)))?;
    let mut sorted = vec![[0; 100]; coming.iter().sum()];
    let mut room = &mut sorted[..];
    world.all_to_all(
        &parts,
        &mut Vec::from_iter(coming.iter().filter_map(|&len| room.split_off_mut(..len))),
    )?;
    // This merges the runs that it finds.
    sorted.sort();
    Ok(sorted)
}

/// Returns how many records all the ranks have.
fn check(world: &Communicator, input: &[Record], output: &[Record]) -> Result<u64> {
    let hash = |record| BuildHasherDefault::<DefaultHasher>::default().hash_one(record);
    let sum = |records: &[Record]| records.iter().copied().map(hash).fold(0, u64::wrapping_add);
    let mut totals = [
        input.len() as u64,
        output.len() as u64,
        sum(input),
        sum(output),
        (!output.is_sorted()).into(),
    ];
    world.all_reduce(&mut totals, Op::Sum)?;
    ensure!(
        totals[0] == totals[1] && totals[2] == totals[3],
        "the output has other records than the input"
    );

    let (mut ends, mut lengths) = (vec![[0; 100]; 2 * world.size()], vec![0; world.size()]);
    world.all_gather(
        &[output.first(), output.last()].map(|it| it.copied().unwrap_or([0; 100])),
        &mut ends,
    )?;
    world.all_gather(&[output.len()], &mut lengths)?;
    let ends =
        iter::zip(ends.chunks(2), lengths).filter(|(_, len)| *len > 0).flat_map(|(ends, _)| ends);
    ensure!(totals[4] == 0 && ends.is_sorted(), "the output is out of order");
    Ok(totals[0])
}

fn read(path: &Path) -> Result<Vec<Record>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (records, rest) = bytes.as_chunks();
    ensure!(rest.is_empty(), "{} is not made of 100-byte records", path.display());
    Ok(records.to_vec())
}

fn write(path: &Path, records: &[Record]) -> Result<()> {
    let written = File::create(path)
        .and_then(|mut file| file.write_all(records.as_flattened()).and_then(|()| file.sync_all()));
    written.with_context(|| format!("cannot write {}", path.display()))
}
