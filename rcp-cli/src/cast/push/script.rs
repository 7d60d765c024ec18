//! What a remote shell is told to run.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::Result;

use super::bootstrap::{LOADER, MARKER};
use crate::cast::args::PushArgs;
use crate::settings::Settings;

/// The command line for the remote shell, which may be any of the sh or csh families.
pub fn remote_script(args: &PushArgs, group: &str, name: &str, dir: &Path) -> Result<OsString> {
    let mut words = vec![OsString::from("recv"), format!("--group={group}").into()];
    words.push(format!("--pushed-as={name}").into());
    words.extend(network_flags(&args.settings)?);
    words.extend(args.privileges.owners.then(|| "--owners".into()));
    words.extend(args.privileges.special_files.then(|| "--special-files".into()));
    words.extend(args.force.then(|| "--force".into()));
    words.extend(args.device.then(|| "--device".into()));
    // Led by `./`, no DIR is taken for an option or for standard output.
    words.push(Path::new(".").join(dir).into());

    let mut script = OsString::from(format!("echo {MARKER} in; "));
    match &args.remote_command {
        Some(command) => script.push(command),
        None => {
            let folder = env::current_exe()?.parent().unwrap_or(Path::new("/")).to_owned();
            script.push(quote(["sh".into(), "-c".into(), LOADER.into(), folder.into()])?);
        }
    }
    script.push(" ");
    script.push(quote(words)?);
    Ok(script)
}

/// The settings that both ends must share, whether typed or taken from the environment. As flags
/// they outlast `sudo`, and beat whatever the remote environment says.
fn network_flags(settings: &Settings) -> Result<Vec<OsString>> {
    let config = settings.config();
    let shared = Settings {
        interface: config.wanted_interface()?,
        link: Some(config.chosen_link()?),
        ether_type: config.wanted_ether_type()?,
        peer_timeout: config.wanted_peer_timeout()?,
        verbose: settings.verbose,
        ..Settings::default()
    };
    Ok(shared.to_args())
}

fn quote(words: impl IntoIterator<Item = OsString>) -> Result<OsString> {
    let words: Vec<_> = words.into_iter().collect();
    Ok(OsString::from_vec(shlex::bytes::try_join(words.iter().map(|word| word.as_bytes()))?))
}
