//! AEGIS-128X4 for the frames that go one way on one path.

use std::fmt;

use aegis::aegis128x4::Aegis128X4;
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

use super::Secret;
use crate::DropReason;
use crate::sequence::FrameNumber;
use crate::wire::{Frame, HEADER_LEN, PathId, TAG_LEN};

/// The paths of a session share a key, and their ids keep their nonces apart.
pub(super) struct Cipher {
    key: Zeroizing<[u8; 16]>,
    path: PathId,
}

impl Cipher {
    pub fn new(secret: &Secret) -> Self {
        Self { key: secret.frame_key(), path: PathId::FIRST }
    }

    pub fn for_path(&self, path: PathId) -> Self {
        Self { key: self.key.clone(), path }
    }

    #[inline]
    pub fn encrypt(&self, number: FrameNumber, covered: &mut [u8], trailer: &mut [u8]) {
        let (header, body) = covered.split_at_mut(HEADER_LEN);
        trailer.copy_from_slice(&self.of_frame(header, number).encrypt_in_place(body, &[]));
    }

    #[inline]
    pub fn decrypt<'a>(
        &self,
        number: FrameNumber,
        frame: &Frame<'_>,
        tag: &[u8; TAG_LEN],
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], DropReason> {
        frame.body.clone_into(scratch);
        match self.of_frame(frame.header.as_bytes(), number).decrypt_in_place(scratch, tag, &[]) {
            Ok(()) => Ok(scratch),
            Err(_) => Err(DropReason::NotAuthentic),
        }
    }

    /// The nonce authenticates the header, which as associated data would add a tenth to the time.
    /// It leaves out the length, which the tag covers, and the session, which chooses the key.
    #[inline]
    fn of_frame(&self, header: &[u8], number: FrameNumber) -> Aegis128X4<TAG_LEN> {
        let mut start: [u8; 8] = *header.first_chunk().expect("a header is longer");
        start[0] = self.path.0;
        let nonce = u128::from(u64::from_be_bytes(start)) << 64 | u128::from(number.0);
        Aegis128X4::new(&self.key, &nonce.to_be_bytes())
    }
}

impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cipher").field("path", &self.path).finish_non_exhaustive()
    }
}
