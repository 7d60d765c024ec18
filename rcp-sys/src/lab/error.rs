//! Why the lab could not do something.

use std::io;

use super::MAX_HOSTS;

/// Why the lab could not do something. The text gives the remedy.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This user may not make namespaces.
    #[error(
        "the lab needs user namespaces, and this system refuses them: {0}. Run as root, or allow \
         them with `sudo sysctl user.max_user_namespaces=10000` (on Ubuntu \
         `kernel.apparmor_restrict_unprivileged_userns=0`, on older Debian \
         `kernel.unprivileged_userns_clone=1`); a container needs `--privileged`"
    )]
    Forbidden(io::Error),
    /// A lab was built outside the private namespaces.
    #[error("a lab needs private namespaces: call `lab::enter` or `lab::test` first")]
    NotEntered,
    /// The lab would have too many hosts.
    #[error("a lab has at most {MAX_HOSTS} hosts, not {0}")]
    TooManyHosts(usize),
    /// The fault or device needs a switch port, and the hosts of a pair have none.
    #[error("the hosts of a pair have no switch port: use `Lab::switch(2)`")]
    NoPort,
    /// The kernel refused a step.
    #[error("the lab could not {action}: {cause}")]
    Kernel {
        /// The step.
        action: String,
        /// The kernel's answer.
        cause: io::Error,
    },
}

debug_as_display!(Error);

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Forbidden(_) => io::ErrorKind::PermissionDenied,
            Error::Kernel { cause, .. } => cause.kind(),
            _ => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

/// Says which step failed.
pub(super) trait Doing<T> {
    fn doing(self, action: impl ToString) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: impl ToString) -> Result<T> {
        self.map_err(|cause| Error::Kernel { action: action.to_string(), cause: cause.into() })
    }
}
