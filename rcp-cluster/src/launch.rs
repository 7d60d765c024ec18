//! How the ranks of a job find each other: each calls rank 0, which tells them all the names.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use rcp_sys::{Config, RcpListener, RcpStream};

use crate::endpoint::Name;
use crate::{Error, Result};

/// The variables for a rank and their number, with the innermost launcher first.
const LAUNCHERS: [(&str, &str); 5] = [
    ("RCP_RANK", "RCP_RANKS"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];
/// Together they tell one job from the others.
const JOB_IDS: [&str; 6] = [
    "RCP_JOB",
    "TORCHELASTIC_RUN_ID",
    "MASTER_PORT",
    "PMIX_NAMESPACE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
];
const MAX_RANKS: usize = 16_384;
const MEETING_TIMEOUT: Duration = Duration::from_secs(300);
/// A rank says who it is as soon as it has connected.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// A process's place in a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    rank: usize,
    size: usize,
    /// The host of rank 0, or the name that it takes for the meeting.
    leader: String,
    takes_name: bool,
    /// A hash of the job's id.
    id: u64,
    timeout: Duration,
}

impl Job {
    /// The place that `srun`, `mpirun` or `torchrun` has given this process, or `RCP_RANK`, `RCP_RANKS`
    /// and `RCP_LEADER`. With none of those, it is the only rank.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// One rank on each of these hosts, in their order. `id` tells this job from others.
    pub fn on_hosts(hosts: &[impl AsRef<str>], id: &str, config: &Config) -> Result<Self> {
        let own = config.chosen_name()?;
        let is_own =
            |host: &str| rcp_sys::answers_to(&own, host) || rcp_sys::answers_to(host, &own);
        let rank = hosts.iter().position(|host| is_own(host.as_ref()));
        let rank =
            rank.ok_or_else(|| Error::Invalid(format!("this host, {own}, is not in the list")))?;
        Self::new(rank, hosts.len(), hosts[0].as_ref(), id)
    }

    /// So many ranks, of which the first runs on `leader`.
    pub fn new(rank: usize, size: usize, leader: &str, id: &str) -> Result<Self> {
        if rank >= size || size > MAX_RANKS {
            return Err(Error::Invalid(format!(
                "rank {rank} of {size} is impossible; ranks count from 0, and a job has at most {MAX_RANKS}"
            )));
        }
        // FNV-1a, which unlike the standard library's hash is the same in every build.
        let id = id.bytes().fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        Ok(Self {
            rank,
            size,
            leader: leader.into(),
            takes_name: false,
            id,
            timeout: MEETING_TIMEOUT,
        })
    }

    /// How long the ranks wait for each other, in place of five minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let id = Vec::from_iter(JOB_IDS.into_iter().filter_map(&variable)).join(" ");
        let Some((rank, size)) = LAUNCHERS.into_iter().find(|(rank, _)| variable(rank).is_some())
        else {
            return Self::new(0, 1, "localhost", &id);
        };
        let number = |name| {
            let value = variable(name).and_then(|value| value.trim().parse().ok());
            value.ok_or_else(|| {
                Error::Invalid(format!("{name} must be a number, since {rank} is set"))
            })
        };
        let by_launcher = match rank {
            "RANK" => variable("MASTER_ADDR"),
            "SLURM_PROCID" => variable("SLURM_STEP_NODELIST").map(|list| first_host(&list)),
            _ => None,
        };
        let leader = variable("RCP_LEADER").or(by_launcher);
        let job =
            Self::new(number(rank)?, number(size)?, leader.as_deref().unwrap_or_default(), &id)?;
        match leader {
            None if id.is_empty() && job.size > 1 => Err(Error::Invalid(
                "this launcher does not tell where rank 0 runs; set RCP_LEADER to that host".into(),
            )),
            None => Ok(Self { leader: format!("job-{:x}", job.id), takes_name: true, ..job }),
            Some(_) => Ok(job),
        }
    }

    /// Returns all the ranks' names, and a context for their communicator.
    pub(crate) fn meet(&self, own: Name, config: &Config) -> Result<(Vec<Name>, u64)> {
        let mut table = vec![0; size_of::<u64>() + self.size * Name::LEN];
        let met = match self.rank {
            0 => self.lead(own, &mut table, config),
            _ => self.follow(own, &mut table, config),
        };
        met?;
        let (context, names) = table.split_first_chunk().expect("it has room for that");
        Ok((names.as_chunks().0.iter().copied().map(Name).collect(), u64::from_le_bytes(*context)))
    }

    fn port(&self) -> u16 {
        20_000 + (self.id % 10_000) as u16
    }

    fn lead(&self, own: Name, table: &mut [u8], config: &Config) -> Result<()> {
        let (context, names) = table.split_at_mut(size_of::<u64>());
        getrandom::fill(context).map_err(io::Error::other)?;
        let names = names.as_chunks_mut().0;
        names[0] = own.0;
        if self.size == 1 {
            return Ok(());
        }
        let config =
            if self.takes_name { config.clone().name(&self.leader) } else { config.clone() };
        let listener = RcpListener::bind_with(("", self.port()), &config)?;
        let mut streams = Vec::from_iter((0..self.size).map(|_| None));
        thread::scope(|scope| {
            let (_meeting, over) = mpsc::channel::<()>();
            let listener = &listener;
            scope.spawn(move || {
                if over.recv_timeout(self.timeout) == Err(RecvTimeoutError::Timeout) {
                    _ = listener.close();
                }
            });
            for _ in 1..self.size {
                let (rank, name, stream) = self.next_rank(listener, &streams)?;
                (names[rank], streams[rank]) = (name.0, Some(stream));
            }
            Ok::<_, Error>(())
        })?;
        Ok(streams
            .iter()
            .flatten()
            .try_for_each(|mut stream: &RcpStream| stream.write_all(table))?)
    }

    fn next_rank(
        &self,
        listener: &RcpListener,
        come: &[Option<RcpStream>],
    ) -> Result<(usize, Name, RcpStream)> {
        loop {
            let Ok((mut stream, from)) = listener.accept() else {
                let mut absent = (1..self.size).filter(|&rank| come[rank].is_none());
                let (first, more) = (absent.next().unwrap_or_default(), absent.count());
                let message =
                    format!("rank {first} and {more} more have not come within {:?}", self.timeout);
                return Err(io::Error::new(ErrorKind::TimedOut, message).into());
            };
            let (mut words, mut name) = ([[0; 8]; 3], [0; Name::LEN]);
            stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
            let read = stream
                .read_exact(words.as_flattened_mut())
                .and_then(|()| stream.read_exact(&mut name));
            let [id, size, rank] = words.map(u64::from_le_bytes);
            match come.get(rank as usize) {
                _ if read.is_err() || id != self.id => {}
                Some(None) if size == self.size as u64 && rank > 0 => {
                    return Ok((rank as usize, Name(name), stream));
                }
                _ => {
                    return Err(Error::Invalid(format!(
                        "{from} calls itself rank {rank} of {size}, which is taken or does not fit; give each job \
                         its own RCP_JOB"
                    )));
                }
            }
        }
    }

    fn follow(&self, own: Name, table: &mut [u8], config: &Config) -> Result<()> {
        let (config, deadline) =
            (config.clone().wait_for_listener(true), Instant::now() + self.timeout);
        let explain = |error: io::Error| {
            let remedy = if self.takes_name {
                "; where no broadcast passes, set RCP_LEADER to its host"
            } else {
                ""
            };
            io::Error::new(error.kind(), format!("cannot meet rank 0: {error}{remedy}"))
        };
        let is_absent = |error: &io::Error| {
            use rcp_sys::Cause::Unreachable;
            use rcp_sys::Error::{Peer, UnknownName};
            use rcp_sys::Hint::{Busy, NotListening};
            matches!(
                rcp_sys::Error::of(error),
                Some(
                    UnknownName { .. }
                        | Peer { cause: Unreachable(None | Some(Busy | NotListening)), .. }
                )
            )
        };
        let mut stream = loop {
            match RcpStream::connect_with((&*self.leader, self.port()), &config) {
                Err(error) if is_absent(&error) && Instant::now() < deadline => {}
                connected => break connected.map_err(explain)?,
            }
        };
        let words = [self.id, self.size as u64, self.rank as u64].map(u64::to_le_bytes);
        stream.write_all(&[words.as_flattened(), &own.0].concat()).map_err(explain)?;
        Ok(stream.read_exact(table).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                explain(io::Error::other("it has given up, or leads another job"))
            }
            _ => explain(error),
        })?)
    }
}

/// The first of a list such as `rack[2-3]n[07-12,15],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut is_inside, mut skips) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' | ']' => (is_inside, skips) = (character == '[', false),
            ',' if !is_inside => break,
            ',' | '-' if is_inside => skips = true,
            _ if !skips => host.push(character),
            _ => {}
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(variables: &str) -> Result<(usize, usize, String)> {
        let value = |name: &str| {
            variables
                .split(' ')
                .find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        Job::from_variables(value).map(|job| (job.rank, job.size, job.leader))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let slurm = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_NODELIST=r[2-3]n-[07-12,15],login";
        assert_eq!(job(slurm).unwrap(), (1, 2, "r2n-07".into()));
        let torch = format!("{slurm} RANK=5 WORLD_SIZE=8 MASTER_ADDR=head");
        assert_eq!(job(&torch).unwrap(), (5, 8, "head".into()));
        let (.., leader) =
            job("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=77").unwrap();
        assert!(leader.starts_with("job-"));
        assert_eq!(job("").unwrap(), (0, 1, "localhost".into()));
    }

    #[test]
    fn what_is_missing_is_named() {
        for (variables, named) in [
            ("PMI_RANK=0 PMI_SIZE=2", "RCP_LEADER"),
            ("RANK=0", "WORLD_SIZE"),
            ("RCP_RANK=2 RCP_RANKS=2 RCP_LEADER=a", "count from 0"),
        ] {
            assert!(job(variables).unwrap_err().to_string().contains(named), "{variables}");
        }
    }
}
