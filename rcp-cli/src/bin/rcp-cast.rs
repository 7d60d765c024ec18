//! Files, trees, disk images and pipes to many nodes at once.

use std::process::ExitCode;

fn main() -> ExitCode {
    rcp_cli::command::main(rcp_cli::cast::run)
}
