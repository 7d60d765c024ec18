//! The `rcp-ctl` command.

fn main() -> std::process::ExitCode {
    rcp_cli::command::main(rcp_cli::ctl::run)
}
