//! How every command starts and ends: parsing, logging, errors and exit codes.

use std::process::ExitCode;
use std::{env, fmt, io};

use clap::{ArgMatches, Parser};
use serde_json::json;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::output::{self, printable};

/// How a command ended. The value is its exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It did all that was asked.
    Success = 0,
    /// It failed, and has said why.
    Failure = 1,
    /// It was called wrongly.
    Usage = 2,
    /// Some receivers failed while others succeeded.
    Partial = 3,
}

/// Wrong usage that shows only after parsing. It ends the command with [`Status::Usage`].
#[derive(Debug)]
pub struct Misuse(pub String);

impl fmt::Display for Misuse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Misuse {}

/// Runs a command on the arguments of this process, and reports its failure if it fails.
pub fn main<C: Parser>(run: impl FnOnce(C) -> anyhow::Result<Status>) -> ExitCode {
    rcp_sys::name_flags_in_errors();
    let definition = C::command();
    let name = definition.get_name().to_owned();
    let parsed = definition.try_get_matches().and_then(|matches| {
        start_logging(verbosity(&matches));
        C::from_arg_matches(&matches)
    });
    let status = match parsed {
        Ok(arguments) => run(arguments).unwrap_or_else(|error| report_failure(&name, &error)),
        Err(error) => report_usage(&error),
    };
    ExitCode::from(status as u8)
}

fn report_failure(name: &str, error: &anyhow::Error) -> Status {
    let message = format!("{error:#}");
    output::note(format_args!("{name}: {}", printable_lines(&message)));
    report_as_json(&message);
    if error.is::<Misuse>() { Status::Usage } else { Status::Failure }
}

fn report_usage(error: &clap::Error) -> Status {
    if !error.use_stderr() {
        // The "error" is the help or the version, which was asked for.
        return error.print().map_or(Status::Failure, |()| Status::Success);
    }
    let text = error.render().to_string();
    output::note(printable_lines(&text));
    let cause = text.split("\n\n").next().unwrap_or_default();
    report_as_json(cause.trim_start_matches("error: "));
    Status::Usage
}

fn report_as_json(message: &str) {
    // The raw arguments are searched because wrong usage leaves no parsed ones.
    if env::args_os().take_while(|word| word != "--").any(|word| word == "--json") {
        // If standard output is gone too, the message on standard error has to do.
        let _ = output::json(false, &json!({ "error": message }));
    }
}

fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

fn verbosity(matches: &ArgMatches) -> u8 {
    match matches.subcommand() {
        Some((_, inner)) => verbosity(inner),
        None => matches.try_get_one("verbose").ok().flatten().copied().unwrap_or(0),
    }
}

fn start_logging(verbosity: u8) {
    let filter = match verbosity {
        0 => EnvFilter::builder().with_default_directive(LevelFilter::WARN.into()).from_env_lossy(),
        1 => EnvFilter::new("info"),
        2 => EnvFilter::new("debug"),
        _ => EnvFilter::new("trace"),
    };
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false)
        // It would report a closed standard error with `eprintln!`, which panics.
        .log_internal_errors(false)
        .init();
}
