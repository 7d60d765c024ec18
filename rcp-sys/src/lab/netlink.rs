//! Requests to the kernel's network configuration, and its answers.

use std::io;
use std::iter;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use nix::sys::socket::{recv, send, socket};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Makes the thing, or replaces the one that is there.
pub(super) const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;

const ALIGNMENT: usize = 4;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// The body of a request: a fixed part, and then attributes, which may hold further ones.
#[derive(Clone, Default)]
pub(super) struct Body(Vec<u8>);

impl Body {
    pub(super) fn new(fixed: impl IntoBytes + Immutable) -> Self {
        Self(fixed.as_bytes().to_vec())
    }

    pub(super) fn with(mut self, kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        let length = (ALIGNMENT + size_of_val(value)) as u16;
        self.0.extend([length, kind].as_bytes().iter().chain(value.as_bytes()));
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub(super) fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, format!("{text}\0").as_bytes())
    }

    pub(super) fn with_nested(self, kind: u16, inner: Self) -> Self {
        self.with(kind | libc::NLA_F_NESTED as u16, inner.0.as_slice())
    }
}

/// Reads the start of the attribute of this kind.
pub(super) fn attribute<T: FromBytes>(mut attributes: &[u8], wanted: u16) -> Option<T> {
    let mut all = iter::from_fn(|| {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(ALIGNMENT..length.into())?;
        attributes =
            attributes.get(usize::from(length).next_multiple_of(ALIGNMENT)..).unwrap_or(&[]);
        Some((kind, value))
    });
    let (_, value) = all.find(|(kind, _)| *kind == wanted)?;
    Some(T::read_from_prefix(value).ok()?.0)
}

/// A netlink socket. It speaks to the namespace that it was opened in, from any thread.
#[derive(Debug)]
pub(super) struct Netlink(Mutex<OwnedFd>);

impl Netlink {
    pub(super) fn open(protocol: SockProtocol) -> io::Result<Self> {
        let socket =
            socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol);
        Ok(Self(Mutex::new(socket?)))
    }

    /// Sends a request, and returns the bodies of the answers.
    pub(super) fn request(&self, kind: u16, flags: i32, body: Body) -> io::Result<Vec<Vec<u8>>> {
        let socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let length = (size_of::<Header>() + body.0.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let header = Header { length, kind, flags, sequence: 0, port: 0 };
        send(socket.as_raw_fd(), &[header.as_bytes(), &body.0].concat(), MsgFlags::empty())?;

        let mut answers = Vec::new();
        let mut buffer = vec![0; 32 << 10];
        loop {
            let received = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            let mut rest = &buffer[..received];
            while let Ok((header, after)) = Header::read_from_prefix(rest) {
                let body = &after[..header.length as usize - size_of::<Header>()];
                if matches!(header.kind.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match i32::read_from_prefix(body) {
                        Ok((code, _)) if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(answers),
                    };
                }
                answers.push(body.to_vec());
                rest = after.get(body.len().next_multiple_of(ALIGNMENT)..).unwrap_or(&[]);
            }
        }
    }
}
