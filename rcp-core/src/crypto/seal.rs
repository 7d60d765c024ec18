//! Finishing a frame for the wire, and undoing that.

use aws_lc_rs::aead::{Aad, LessSafeKey, Nonce};
use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use zerocopy::IntoBytes;

use super::Secret;
use crate::sequence::FrameNumber;
use crate::wire::{CHECKSUM_LEN, Flags, Frame, HEADER_LEN, Header, TAG_LEN};
use crate::{Addr, Batch, DropReason, Port};

/// A key seals 2^22 frames of at most 64 KiB, which is well inside the limits of AES-GCM.
const EPOCH_BITS: u32 = 22;
/// Below this, one more part costs the kernel more than the copy costs us.
const MIN_GATHERED: usize = 256;

/// The bytes that end a frame's body.
#[derive(Clone, Debug)]
pub(crate) enum Payload<'a> {
    Borrowed(&'a [u8]),
    /// A part of memory that a link may read after the call has returned.
    Shared(&'a Bytes, std::ops::Range<usize>),
}

impl Payload<'_> {
    pub const NONE: Self = Self::Borrowed(&[]);

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(whole, range) => &whole[range.clone()],
        }
    }
}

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

fn nonce(number: FrameNumber) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&number.0.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

/// Numbers and seals one direction's frames. It alone counts them, so no nonce comes twice.
#[derive(Debug)]
pub(crate) struct Sealer {
    next: FrameNumber,
    cipher: Option<(Secret, EpochKey)>,
}

impl Sealer {
    pub fn new(secret: Option<Secret>) -> Self {
        Self { next: FrameNumber::FIRST, cipher: Opener::new(secret).0 }
    }

    pub fn next_number(&self) -> FrameNumber {
        self.next
    }

    pub fn trailer_len(&self) -> usize {
        if self.cipher.is_some() { TAG_LEN } else { CHECKSUM_LEN }
    }

    /// Completes the frame whose body fills the batch's space up to `head_end`, and adds it
    /// to the batch. Returns its length.
    #[inline]
    pub fn seal(
        &mut self,
        mut header: Header,
        head_end: usize,
        payload: Payload<'_>,
        (from, to): (Port, Addr),
        batch: &mut Batch,
    ) -> usize {
        let number = self.next;
        self.next = number + 1;
        let body_end = head_end + payload.bytes().len();
        let len = body_end + self.trailer_len();
        header.flags = header.flags | Flags::KEYED.when(self.cipher.is_some());
        header.len.set(len as u16);
        header.number.set(number.wire());

        let gathers = batch.profile().gathers && self.cipher.is_none();
        let frame = &mut batch.space()[..len];
        frame[..HEADER_LEN].copy_from_slice(header.as_bytes());
        match payload {
            Payload::Shared(whole, range) if gathers && range.len() >= MIN_GATHERED => {
                let payload = whole.slice(range);
                let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
                digest.update(&frame[..head_end]);
                digest.update(&payload);
                let checksum = (digest.finalize() as u32).to_be_bytes();
                frame[head_end..][..CHECKSUM_LEN].copy_from_slice(&checksum);
                batch.commit(from, to, head_end + CHECKSUM_LEN, Some((head_end, payload)));
            }
            _ => {
                let (covered, trailer) = frame.split_at_mut(body_end);
                covered[head_end..].copy_from_slice(payload.bytes());
                self.protect(number, covered, trailer);
                batch.commit(from, to, len, None);
            }
        }
        len
    }

    #[inline]
    fn protect(&mut self, number: FrameNumber, covered: &mut [u8], trailer: &mut [u8]) {
        let Some((secret, current)) = &mut self.cipher else {
            return trailer.copy_from_slice(&crc_fast::crc32_iscsi(covered).to_be_bytes());
        };
        if !current.serves(number) {
            *current = EpochKey::of(number, secret);
        }
        let (header, body) = covered.split_at_mut(HEADER_LEN);
        let tag = current.key.seal_in_place_separate_tag(nonce(number), Aad::from(header), body);
        trailer.copy_from_slice(tag.expect("a frame is within the cipher's length limit").as_ref());
    }
}

/// Verifies and decrypts one direction's frames.
#[derive(Debug)]
pub(crate) struct Opener(Option<(Secret, EpochKey)>);

impl Opener {
    pub fn new(secret: Option<Secret>) -> Self {
        Self::starting_at(FrameNumber::FIRST, secret)
    }

    pub fn starting_at(number: FrameNumber, secret: Option<Secret>) -> Self {
        Self(secret.map(|secret| (secret.clone(), EpochKey::of(number, &secret))))
    }

    /// The frame's plain body: in place when open, in `scratch` when keyed.
    #[inline]
    pub fn open<'a>(
        &mut self,
        frame: &Frame<'a>,
        number: FrameNumber,
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], DropReason> {
        let ((secret, current), tag) = match (&mut self.0, frame.tag) {
            (None, None) => return Ok(frame.body),
            (Some(cipher), Some(tag)) => (cipher, tag),
            _ => return Err(DropReason::NotAuthentic),
        };
        if scratch.len() < frame.body.len() {
            scratch.resize(frame.body.len(), 0);
        }
        let plain = &mut scratch[..frame.body.len()];
        let other = (!current.serves(number)).then(|| EpochKey::of(number, secret));
        let key = &other.as_ref().unwrap_or(current).key;
        key.open_separate_gather(
            nonce(number),
            Aad::from(frame.header.as_bytes()),
            frame.body,
            tag,
            plain,
        )
        .map_err(|_| DropReason::NotAuthentic)?;
        if let Some(newer) = other.filter(|other| other.epoch > current.epoch) {
            *current = newer;
        }
        Ok(plain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{addr, batch};
    use crate::wire::{Kind, SessionId};

    fn sealed(sealer: &mut Sealer, payload: Payload<'_>) -> (FrameNumber, Vec<u8>) {
        let (mut batch, number) = (batch(), sealer.next_number());
        let header = Header::new(Kind::Session, Flags::NONE, Port(1), Port(2), SessionId(3));
        sealer.seal(header, HEADER_LEN, payload, (Port(1), addr(2)), &mut batch);
        (number, batch.frames().next().unwrap().parts.concat())
    }

    fn opened(
        opener: &mut Opener,
        (number, frame): &(FrameNumber, Vec<u8>),
    ) -> Result<Vec<u8>, DropReason> {
        opener.open(&Frame::parse(frame)?, *number, &mut Vec::new()).map(<[u8]>::to_vec)
    }

    #[test]
    fn a_gathered_frame_equals_a_copied_one() {
        let payload: Bytes = (0..=255).cycle().take(1000).collect();
        let gathered = sealed(&mut Sealer::new(None), Payload::Shared(&payload, 10..900));
        assert_eq!(gathered, sealed(&mut Sealer::new(None), Payload::Borrowed(&payload[10..900])));
    }

    #[test]
    fn the_key_changes_between_epochs_and_late_frames_still_open() {
        let secret = Some(Secret::random());
        let (mut sealer, mut opener) = (Sealer::new(secret.clone()), Opener::new(secret));
        let first_epoch = sealer.cipher.as_ref().unwrap().1.epoch;
        let frames: Vec<_> =
            (0..300).map(|_| sealed(&mut sealer, Payload::Borrowed(b"data"))).collect();
        assert_eq!(sealer.cipher.unwrap().1.epoch, first_epoch + 1);
        for frame in frames.iter().rev() {
            assert_eq!(opened(&mut opener, frame).unwrap(), b"data");
        }
    }

    #[test]
    fn only_the_same_secret_opens_a_frame() {
        let secret = Some(Secret::random());
        let mut keyed = sealed(&mut Sealer::new(secret.clone()), Payload::Borrowed(b"data"));
        let open = sealed(&mut Sealer::new(None), Payload::Borrowed(b"data"));
        let refused = Err(DropReason::NotAuthentic);
        assert_eq!(opened(&mut Opener::new(Some(Secret::random())), &keyed), refused);
        assert_eq!(opened(&mut Opener::new(None), &keyed), refused);
        assert_eq!(opened(&mut Opener::new(secret.clone()), &open), refused);
        keyed.1[crate::wire::FROM_PORT_OFFSET] ^= 1;
        assert_eq!(opened(&mut Opener::new(secret), &keyed), refused);
    }
}
