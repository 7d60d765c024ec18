//! What a process spends on a measurement.

use std::time::{Duration, Instant};
use std::{fs, io};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

/// Counts the processor time of this whole process, so the library's own thread is included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stopwatch {
    pub(super) started: Instant,
    cpu: Duration,
}

impl Stopwatch {
    pub(super) fn start() -> io::Result<Self> {
        Ok(Self { cpu: cpu_time()?, started: Instant::now() })
    }

    /// How many cores the process has kept busy since the start, on average.
    pub(super) fn cores(&self) -> io::Result<f64> {
        Ok((cpu_time()? - self.cpu).div_duration_f64(self.started.elapsed()))
    }
}

/// What this process has used so far.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Usage {
    pub(super) cpu_seconds: f64,
    pub(super) resident_bytes: u64,
}

impl Usage {
    pub(super) fn now() -> io::Result<Self> {
        let cpu_seconds = cpu_time()?.as_secs_f64();
        // Unlike `status`, this file is counted when it is read, and so is exact.
        let memory = fs::read_to_string("/proc/self/smaps_rollup")?;
        let resident =
            memory.lines().find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB"));
        let kib = resident.and_then(|kib| kib.trim().parse::<u64>().ok());
        let kib =
            kib.ok_or_else(|| io::Error::other("the kernel does not report resident memory"))?;
        Ok(Self { cpu_seconds, resident_bytes: kib << 10 })
    }
}

fn cpu_time() -> io::Result<Duration> {
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}

/// Lets the process open as many files as it may. Each socket takes some.
pub(super) fn allow_many_files() -> io::Result<()> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}
