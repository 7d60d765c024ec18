//! The `rcp-cat` command.

fn main() -> std::process::ExitCode {
    rcp_cli::command::main(rcp_cli::cat::run)
}
