//! The methods that several kinds of socket have alike. Each kind has a `handle()`.

macro_rules! common_methods {
    ($socket:ident) => {
        impl $socket {
            /// Another handle to the same socket, with the same settings. The last to go closes it.
            pub fn try_clone(&self) -> std::io::Result<Self> {
                Ok(Self(std::sync::Arc::clone(&self.0)))
            }

            /// The address under which peers reach this socket.
            pub fn local_addr(&self) -> std::io::Result<$crate::RcpAddr> {
                Ok(self.0.handle.local_addr())
            }

            /// Makes calls that would wait fail with [`WouldBlock`](std::io::ErrorKind::WouldBlock).
            pub fn set_nonblocking(&self, nonblocking: bool) -> std::io::Result<()> {
                self.0.handle.options.set_nonblocking(nonblocking);
                Ok(())
            }

            /// The descriptor for `poll` or `epoll`, which `AsFd` gives too, panicking where this
            /// fails. It is readable while a receive would not wait, until an end of file has been
            /// read, and writable unless a send would wait. It is both from when a send or flush
            /// that failed with `WouldBlock` is worth repeating until it is repeated.
            /// Without a background thread it is never writable, and is also readable
            /// whenever the protocol needs a call, so use it in non-blocking mode then.
            pub fn descriptor(&self) -> std::io::Result<std::os::fd::BorrowedFd<'_>> {
                self.0.handle.descriptor()
            }

            /// The running totals of the socket's port. A listener shares them with its streams.
            pub fn counters(&self) -> $crate::Counters {
                self.0.handle.binding.counters()
            }

            /// The link that the socket uses.
            pub fn link(&self) -> $crate::LinkInfo {
                self.0.handle.binding.link_info()
            }

            /// The flow to each peer that the socket has a session with.
            pub fn peers(&self) -> Vec<$crate::PeerStats> {
                self.0.handle.peers()
            }
        }

        // No code of the application's runs under a lock, so a panic leaves nothing half done.
        impl std::panic::UnwindSafe for $socket {}
        impl std::panic::RefUnwindSafe for $socket {}

        impl std::os::fd::AsFd for $socket {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.descriptor().expect("cannot make the socket's descriptor")
            }
        }

        impl std::os::fd::AsRawFd for $socket {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                std::os::fd::AsFd::as_fd(self).as_raw_fd()
            }
        }

        impl std::fmt::Debug for $socket {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($socket)).field(&self.0.handle.local_addr()).finish()
            }
        }
    };
}

macro_rules! receiving_methods {
    ($socket:ident) => {
        impl $socket {
            /// Limits how long a receive waits. As in `std::net`, it then fails with `WouldBlock`,
            /// and zero is refused.
            pub fn set_read_timeout(
                &self,
                timeout: Option<std::time::Duration>,
            ) -> std::io::Result<()> {
                self.0.handle.options.read_timeout.set_nonzero(timeout)
            }

            /// How long a receive waits at most.
            pub fn read_timeout(&self) -> std::io::Result<Option<std::time::Duration>> {
                Ok(self.0.handle.options.read_timeout.get().map(Into::into))
            }
        }
    };
}

macro_rules! sending_methods {
    ($socket:ident) => {
        impl $socket {
            /// Limits how long a send waits for room, or a call for acknowledgements. As in
            /// `std::net`, it then fails with `WouldBlock`, and zero is refused.
            pub fn set_write_timeout(
                &self,
                timeout: Option<std::time::Duration>,
            ) -> std::io::Result<()> {
                self.0.handle.options.write_timeout.set_nonzero(timeout)
            }

            /// How long a send waits at most.
            pub fn write_timeout(&self) -> std::io::Result<Option<std::time::Duration>> {
                Ok(self.0.handle.options.write_timeout.get().map(Into::into))
            }

            /// Stops all corking. By default a lone send leaves at once, and sends that follow it
            /// back to back share frames, leaving at the next receive or flush or within 200 us.
            pub fn set_nodelay(&self, nodelay: bool) -> std::io::Result<()> {
                self.0.handle.options.set_nodelay(nodelay);
                self.0.handle.call()?.uncork();
                Ok(())
            }

            /// Whether corking is switched off.
            pub fn nodelay(&self) -> std::io::Result<bool> {
                Ok(self.0.handle.options.nodelay())
            }

            /// Limits how long closing or dropping waits for what was sent to be acknowledged.
            /// By default that is for as long as the peers live.
            pub fn set_linger(&self, linger: Option<std::time::Duration>) -> std::io::Result<()> {
                self.0.handle.options.linger.set(linger);
                Ok(())
            }

            /// How long closing or dropping waits at most.
            pub fn linger(&self) -> std::io::Result<Option<std::time::Duration>> {
                Ok(self.0.handle.options.linger.get().map(Into::into))
            }
        }
    };
}
