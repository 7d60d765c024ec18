//! What the checks have found, for people and for scripts.

use std::fmt::{self, Display};

use serde::Serialize;

use crate::output::printable;

/// What is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum Check {
    Key,
    Interface,
    Privileges,
    Settings,
    Limits,
    Moderation,
    Xdp,
    Reach,
    Path,
    Port,
    Version,
    FrameSize,
    Multicast,
}

impl From<Check> for &str {
    fn from(check: Check) -> Self {
        match check {
            Check::Key => "key",
            Check::Interface => "interface",
            Check::Privileges => "privileges",
            Check::Settings => "settings",
            Check::Limits => "limits",
            Check::Moderation => "moderation",
            Check::Xdp => "xdp",
            Check::Reach => "reach",
            Check::Path => "path",
            Check::Port => "port",
            Check::Version => "version",
            Check::FrameSize => "frame_size",
            Check::Multicast => "multicast",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// RCP works, but not as well as it could.
    Warning,
    Failed,
}

/// The outcome of one check.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: Check,
    verdict: Verdict,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

impl Check {
    pub fn ok(self, detail: impl Display) -> Finding {
        Finding { check: self, verdict: Verdict::Ok, detail: detail.to_string(), remedy: None }
    }

    pub fn failed(self, cause: impl Display, remedy: impl Display) -> Finding {
        Finding { verdict: Verdict::Failed, remedy: Some(remedy.to_string()), ..self.ok(cause) }
    }

    pub fn warning(self, cause: impl Display, remedy: impl Display) -> Finding {
        self.failed(cause, remedy).tolerated()
    }

    /// The library's errors give their cause, a semicolon and their remedy.
    pub fn failed_with(self, error: impl Display) -> Finding {
        let text = error.to_string();
        match text.split_once("; ") {
            Some((cause, remedy)) => self.failed(cause, remedy),
            None => Finding { verdict: Verdict::Failed, ..self.ok(text) },
        }
    }
}

impl Finding {
    /// The same as a warning, if it is a failure.
    pub fn tolerated(self) -> Self {
        if self.has_failed() { Self { verdict: Verdict::Warning, ..self } } else { self }
    }

    pub fn has_failed(&self) -> bool {
        self.verdict == Verdict::Failed
    }
}

/// The findings about one host.
#[derive(Debug, Serialize)]
pub struct Report {
    host: String,
    pub ok: bool,
    pub checks: Vec<Finding>,
}

impl Report {
    pub fn new(host: &str, checks: Vec<Finding>) -> Self {
        Self { host: host.into(), ok: !checks.iter().any(Finding::has_failed), checks }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.host))?;
        for Finding { check, verdict, detail, remedy } in &self.checks {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warn",
                Verdict::Failed => "FAIL",
            };
            write!(f, "\n  {verdict:<4}  {:<10}  {}", <&str>::from(*check), printable(detail))?;
            if let Some(remedy) = remedy {
                write!(f, "\n{:20}remedy: {}", "", printable(remedy))?;
            }
        }
        Ok(())
    }
}
