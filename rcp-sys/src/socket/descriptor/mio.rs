//! The blocking sockets as sources of mio's events.

use std::io;
use std::os::fd::AsRawFd;

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::socket::Handle;
use crate::{Error, GroupReceiver, GroupSender, RcpListener, RcpSocket, RcpStream};

fn register(
    handle: &Handle,
    registry: &Registry,
    token: Token,
    interest: Interest,
) -> io::Result<()> {
    if !handle.binding.choices.background {
        let (setting, expected) = ("`Config::background`", "`true` for a socket that mio polls");
        return Err(Error::BadSetting { setting, value: "false".into(), expected }.into());
    }
    let descriptor = handle.descriptor()?.as_raw_fd();
    handle.call()?.separate_directions();
    handle.options.set_nonblocking(true);
    SourceFd(&descriptor).register(registry, token, interest)
}

macro_rules! sources {
    ($($socket:ty),*) => {$(
        /// Registering makes it non-blocking. It is readable when a receive would not wait, and
        /// writable when a send, wait or flush that failed with `WouldBlock` is worth repeating.
        impl Source for $socket {
            fn register(
                &mut self,
                registry: &Registry,
                token: Token,
                interest: Interest,
            ) -> io::Result<()> {
                register(&self.0.handle, registry, token, interest)
            }

            fn reregister(
                &mut self,
                registry: &Registry,
                token: Token,
                interest: Interest,
            ) -> io::Result<()> {
                SourceFd(&self.descriptor()?.as_raw_fd()).reregister(registry, token, interest)
            }

            fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
                SourceFd(&self.descriptor()?.as_raw_fd()).deregister(registry)
            }
        }
    )*};
}

sources!(RcpSocket, RcpListener, RcpStream, GroupSender, GroupReceiver);
