//! `rcp-ctl manual`: man pages and shell completions, made from the commands' own definitions.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use clap::{Args, Command, CommandFactory};
use clap_complete::{Generator, Shell};

use crate::command::Status;
use crate::{bench, cast, cat};

/// Write the man pages and shell completions of all the commands
#[derive(Args, Debug)]
pub(super) struct Manual {
    /// A data folder: /usr/local/share, or ~/.local/share for one user
    #[arg(value_name = "DIR")]
    share: PathBuf,
}

impl Manual {
    /// `ctl` is the definition of `rcp-ctl` itself.
    pub(super) fn run(self, ctl: Command) -> anyhow::Result<Status> {
        for command in [bench::Cli::command(), cast::Cli::command(), cat::Cli::command(), ctl] {
            let written = write(command, &self.share);
            written.with_context(|| format!("cannot write in {}", self.share.display()))?;
        }
        Ok(Status::Success)
    }
}

fn write(mut command: Command, share: &Path) -> io::Result<()> {
    let folder = |name: &str| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;

    let name = command.get_name().to_owned();
    for (shell, place) in [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Fish, "fish/vendor_completions.d"),
        (Shell::Zsh, "zsh/site-functions"),
    ] {
        // Into memory first, because the generator panics if it cannot write.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        let mut script = String::from_utf8(script).map_err(io::Error::other)?;
        if shell == Shell::Bash {
            // The generator spells a name with a hyphen in two ways, which then never match.
            script = script.replace(&name.replace('-', "__subcmd__"), &name.replace('-', "__"));
        }
        fs::write(folder(place)?.join(shell.file_name(&name)), script)?;
    }
    Ok(())
}
