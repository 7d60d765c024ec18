//! AES-GCM for one direction's frames, under a key that changes with their numbers.

use aws_lc_rs::aead::{Aad, LessSafeKey, Nonce};
use zerocopy::IntoBytes;

use super::Secret;
use crate::DropReason;
use crate::sequence::FrameNumber;
use crate::wire::{Frame, HEADER_LEN};

/// A key seals 2^22 frames of at most 64 KiB, which is well inside the limits of AES-GCM.
const EPOCH_BITS: u32 = 22;

#[derive(Debug)]
struct EpochKey {
    epoch: u64,
    key: LessSafeKey,
}

impl EpochKey {
    fn of(number: FrameNumber, secret: &Secret) -> Self {
        let epoch = number.0 >> EPOCH_BITS;
        Self { epoch, key: secret.frame_key(epoch) }
    }

    fn serves(&self, number: FrameNumber) -> bool {
        self.epoch == number.0 >> EPOCH_BITS
    }
}

/// A direction's secret, and the key of its latest epoch.
#[derive(Debug)]
pub(super) struct Cipher {
    secret: Secret,
    current: EpochKey,
}

impl Cipher {
    pub fn new(number: FrameNumber, secret: Secret) -> Self {
        Self { current: EpochKey::of(number, &secret), secret }
    }

    #[cfg(test)]
    pub fn epoch(&self) -> u64 {
        self.current.epoch
    }

    pub fn encrypt(&mut self, number: FrameNumber, covered: &mut [u8], trailer: &mut [u8]) {
        if !self.current.serves(number) {
            self.current = EpochKey::of(number, &self.secret);
        }
        let (header, body) = covered.split_at_mut(HEADER_LEN);
        let tag =
            self.current.key.seal_in_place_separate_tag(nonce(number), Aad::from(header), body);
        trailer.copy_from_slice(tag.expect("a frame is within the cipher's length limit").as_ref());
    }

    /// Moves on to a later epoch only for a frame that proves genuine.
    pub fn decrypt<'a>(
        &mut self,
        number: FrameNumber,
        frame: &Frame<'_>,
        tag: &[u8],
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], DropReason> {
        if scratch.len() < frame.body.len() {
            scratch.resize(frame.body.len(), 0);
        }
        let (header, plain) =
            (Aad::from(frame.header.as_bytes()), &mut scratch[..frame.body.len()]);
        let other = (!self.current.serves(number)).then(|| EpochKey::of(number, &self.secret));
        let key = &other.as_ref().unwrap_or(&self.current).key;
        key.open_separate_gather(nonce(number), header, frame.body, tag, plain)
            .map_err(|_| DropReason::NotAuthentic)?;
        if let Some(newer) = other.filter(|other| other.epoch > self.current.epoch) {
            self.current = newer;
        }
        Ok(plain)
    }
}

fn nonce(number: FrameNumber) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&number.0.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}
