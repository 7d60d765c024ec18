//! Progress on standard error: a bar on a terminal, and a line now and then elsewhere.

use std::fmt::Display;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::{note_escaped, printable};
use crate::units::Size;

const LINE_INTERVAL: Duration = Duration::from_secs(10);

const WAITING: &str = "{spinner} {wide_msg}";
const KNOWN_TOTAL: &str =
    "{bar:20} {percent:>3}% {binary_bytes_per_sec:>12} {eta:>3} left  {wide_msg}";
const UNKNOWN_TOTAL: &str = "{spinner} {binary_bytes:>10} {binary_bytes_per_sec:>12}  {wide_msg}";

/// The bar disappears when this is dropped.
pub struct Progress {
    bar: ProgressBar,
    template: &'static str,
    next_line: Instant,
}

impl Progress {
    pub fn new() -> Self {
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        Self { bar, template: "", next_line: Instant::now() + LINE_INTERVAL }
    }

    /// Shows what the transfer is waiting for.
    pub fn waiting(&mut self, remark: &str) {
        self.use_template(WAITING);
        self.show(remark, remark);
    }

    /// Shows how far the transfer is. A pipe has no total.
    pub fn moving(&mut self, bytes: u64, total: Option<u64>, remark: &str) {
        self.use_template(if total.is_some() { KNOWN_TOTAL } else { UNKNOWN_TOTAL });
        total.inspect(|&total| self.bar.set_length(total));
        self.bar.set_position(bytes);
        let of_total = total.map(|total| format!(" of {}", Size(total))).unwrap_or_default();
        self.show(remark, format_args!("{}{of_total} {remark}", Size(bytes)));
    }

    /// Prints a line that stays, above the bar.
    pub fn note(&self, text: &str) {
        self.bar.suspend(|| note_escaped(text));
    }

    fn use_template(&mut self, template: &'static str) {
        if self.template != template {
            self.template = template;
            self.bar.set_style(ProgressStyle::with_template(template).expect("it is a constant"));
            self.bar.reset();
        }
    }

    fn show(&mut self, remark: &str, line: impl Display) {
        if !self.bar.is_hidden() {
            self.bar.set_message(printable(remark));
            self.bar.tick();
        } else if Instant::now() >= self.next_line {
            self.next_line = Instant::now() + LINE_INTERVAL;
            self.note(line.to_string().trim_end());
        }
    }
}
