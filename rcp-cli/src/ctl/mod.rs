//! `rcp-ctl`: setting RCP up and looking into it.

mod doctor;
mod keygen;
mod manual;
mod stat;

use clap::{CommandFactory, Parser, Subcommand};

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
    Doctor(doctor::Doctor),
    Stat(stat::Stat),
    Manual(manual::Manual),
}

/// Runs the command.
pub fn run(cli: Cli) -> anyhow::Result<Status> {
    match cli.action {
        Action::Keygen(keygen) => keygen.run(),
        Action::Doctor(doctor) => doctor.run(),
        Action::Stat(stat) => stat.run(),
        Action::Manual(manual) => manual.run(Cli::command()),
    }
}
