//! `rcp-ctl`: setting RCP up and looking into it.

mod keygen;
mod manual;

use clap::{Parser, Subcommand};

use crate::command::Status;

/// Set RCP up and look into it
#[derive(Debug, Parser)]
#[command(name = "rcp-ctl", version)]
pub struct Cli {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    Keygen(keygen::Keygen),
    Manual(manual::Manual),
}

/// Runs the command.
pub fn run(cli: Cli) -> anyhow::Result<Status> {
    match cli.action {
        Action::Keygen(keygen) => keygen.run(),
        Action::Manual(manual) => manual.run(),
    }
}
