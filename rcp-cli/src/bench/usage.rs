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

/// Something that a process has used so far.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) enum Usage {
    CpuNanos,
    ResidentBytes,
}

impl Usage {
    pub(super) fn now(self) -> io::Result<u64> {
        match self {
            Self::CpuNanos => Ok(cpu_time()?.as_nanos() as u64),
            Self::ResidentBytes => resident_bytes(),
        }
    }
}

fn resident_bytes() -> io::Result<u64> {
    // Unlike `status`, this file is counted when it is read, and so is exact.
    let memory = fs::read_to_string("/proc/self/smaps_rollup")?;
    let resident = memory.lines().find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB"));
    let kib = resident.and_then(|kib| kib.trim().parse::<u64>().ok());
    Ok(kib.ok_or_else(|| io::Error::other("the kernel does not report resident memory"))? << 10)
}

fn cpu_time() -> io::Result<Duration> {
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}
