//! The outcome of a soak run.

use std::fmt;
use std::time::Duration;

const MIB: f64 = (1 << 20) as f64;
/// Before this, queues and pools are still growing to their working size.
const SHORTEST_RUN_TO_JUDGE_MEMORY: Duration = Duration::from_secs(120);
/// How far the last quarter's memory may lie above the second's.
const ALLOWED_GROWTH: f64 = 1.15;
const VIOLATIONS_SHOWN: usize = 20;

/// What happened in a soak run.
#[derive(Debug, Default)]
pub struct Report {
    /// The broken promises. The run has passed if there are none.
    pub violations: Vec<String>,
    pub(super) messages_delivered: u64,
    pub(super) streams_delivered: u64,
    pub(super) bytes_delivered: u64,
    /// The sum of the most lasting streams that each host has had working to each other.
    pub(super) streams_held: usize,
    pub(super) replies: u64,
    pub(super) reported_failed: u64,
    pub(super) died_unread: u64,
    pub(super) kills: u64,
    pub(super) stops: u64,
    pub(super) frames: u64,
    pub(super) frames_lost: u64,
    pub(super) frames_damaged: u64,
    /// The mean over the workers that are never killed, at even intervals.
    pub(super) resident_bytes: Vec<u64>,
}

impl Report {
    /// Adds what the figures themselves show.
    pub(super) fn check(&mut self, duration: Duration, streams: usize) {
        if self.streams_held < streams / 2 {
            self.violations
                .push(format!("only {} of {streams} lasting streams opened", self.streams_held));
        }
        let needed = [self.messages_delivered, self.streams_delivered, self.replies, self.kills];
        if needed.into_iter().chain([self.frames_lost, self.frames_damaged]).any(|count| count == 0)
        {
            self.violations.push("the run lacked traffic, kills, loss or damage".into());
        }
        let [_, second, _, last] = self.mebibytes_by_quarter();
        if duration >= SHORTEST_RUN_TO_JUDGE_MEMORY && last > second * ALLOWED_GROWTH {
            self.violations.push(format!("memory grew from {second:.1} to {last:.1} MiB"));
        }
    }

    fn mebibytes_by_quarter(&self) -> [f64; 4] {
        let count = self.resident_bytes.len();
        [0, 1, 2, 3].map(|quarter| {
            let samples = &self.resident_bytes[count * quarter / 4..count * (quarter + 1) / 4];
            samples.iter().sum::<u64>() as f64 / samples.len().max(1) as f64 / MIB
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages_delivered, streams_delivered, reported_failed, died_unread, .. } = self;
        let Self { kills, stops, frames, frames_lost, frames_damaged, .. } = self;
        let mebibytes = self.bytes_delivered as f64 / MIB;
        writeln!(
            f,
            "delivered   {messages_delivered} messages, {streams_delivered} streams, {mebibytes:.0} MiB"
        )?;
        writeln!(
            f,
            "undelivered {reported_failed} reported as failed, {died_unread} unread in a killed process"
        )?;
        let Self { streams_held, replies, .. } = self;
        writeln!(
            f,
            "clients     {streams_held} lasting streams, {replies} replies to fixed ports"
        )?;
        writeln!(f, "processes   {kills} killed and restarted, {stops} stopped and resumed")?;
        writeln!(
            f,
            "frames      {frames}, of which {frames_lost} lost and {frames_damaged} damaged"
        )?;
        writeln!(f, "memory      {:.1?} MiB a survivor, by quarter", self.mebibytes_by_quarter())?;
        write!(f, "violations  {}", self.violations.len())?;
        self.violations.iter().take(VIOLATIONS_SHOWN).try_for_each(|text| write!(f, "\n  {text}"))
    }
}
