//! What the lab needs: namespaces for children, functions named across processes, raw interfaces.

mod code;
mod namespaces;
mod privileges;
mod seccomp;
mod wiretap;

pub(crate) use code::Call;
pub(crate) use namespaces::{HostNamespaces, sandbox};
pub(crate) use privileges::keep_capabilities;
pub(crate) use seccomp::refuse_socket_option;
pub(crate) use wiretap::wiretap;
