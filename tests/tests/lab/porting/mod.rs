//! Ordinary programs, each compiled and run twice: on the kernel's sockets, and on RCP's under the
//! kernel's names. They have a key in the usual place, and no setting.
#![allow(clippy::duplicate_mod, reason = "the programs are built twice")]
#![allow(clippy::needless_borrows_for_generic_args, reason = "`std::net` needs them")]

use rcp_sys::Key;
use rcp_sys::lab::{Ip, Lab};

use crate::keys::with_key_folder;

/// Runs `$program` on the first of two hosts.
macro_rules! programs {
    ($($program:ident),* $(,)?) => {$(
        mod $program {
            #[test]
            fn runs() {
                $crate::porting::on_first_host(|lab| _ = super::$program(lab).unwrap());
            }
        }
    )*};
}

macro_rules! async_programs {
    ($($program:ident),* $(,)?) => {$(
        mod $program {
            #[test]
            fn runs() {
                $crate::porting::on_first_host(|_| {
                    let runtime = tokio::runtime::Runtime::new().unwrap();
                    // Spawning it shows that it is `Send`.
                    runtime.block_on(runtime.spawn(super::$program())).unwrap().unwrap();
                });
            }
        }
    )*};
}

fn on_first_host(program: fn(&Lab)) {
    with_key_folder(|folder| {
        Key::generate().write_new(folder.join("key")).unwrap();
        // This `/etc` is the test's own.
        std::fs::write("/etc/hosts", "127.0.0.1 localhost\n").unwrap();
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        lab[0].run(|| program(&lab));
    });
}

#[path = "."]
mod kernel {
    mod net {
        pub use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
    }

    mod tokio_net {
        pub use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
        pub use tokio::net::{TcpListener, TcpStream, UdpSocket};
    }

    /// The one method that has another name.
    macro_rules! send {
        ($socket:expr, $message:expr) => {
            $socket.send($message)
        };
    }

    mod tcp;
    mod tokio_tcp;
    mod tokio_udp;
    mod udp;
}

#[path = "."]
mod rcp {
    mod net {
        pub use rcp_sys::{
            RcpAddr as SocketAddr, RcpListener as TcpListener, RcpSocket as UdpSocket,
            RcpStream as TcpStream, ToRcpAddr as ToSocketAddrs,
        };
    }

    mod tokio_net {
        pub use rcp_sys::tokio::{
            OwnedReadHalf, OwnedWriteHalf, RcpListener as TcpListener, RcpSocket as UdpSocket,
            RcpStream as TcpStream,
        };
    }

    macro_rules! send {
        ($socket:expr, $message:expr) => {
            $socket.send_to_peer($message)
        };
    }

    mod tcp;
    mod tokio_tcp;
    mod tokio_udp;
    mod udp;
}
