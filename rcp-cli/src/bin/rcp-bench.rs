//! The `rcp-bench` command.

fn main() -> std::process::ExitCode {
    rcp_cli::command::main(rcp_cli::bench::run)
}
