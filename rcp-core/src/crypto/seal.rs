//! Finishing a frame for the wire, and undoing that.

use std::ops::Range;

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::Secret;
use super::cipher::Cipher;
use crate::sequence::FrameNumber;
use crate::wire::{
    CHECKSUM_LEN, Flags, Frame, HEADER_LEN, Header, PathId, TAG_LEN, Writer, checksum,
    checksum_of_parts,
};
use crate::{Addr, Batch, DropReason, Port};

/// Below this, one more part costs the kernel more than the copy costs us.
const MIN_GATHERED: usize = 256;

/// The bytes that end a frame's body.
#[derive(Clone, Debug)]
pub(crate) enum Payload<'a> {
    Borrowed(&'a [u8]),
    /// A part of memory that a link may read after the call has returned.
    Shared(&'a Bytes, Range<usize>),
}

impl Payload<'_> {
    pub const NONE: Self = Self::Borrowed(&[]);

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(whole, range) => &whole[range.clone()],
        }
    }

    #[inline]
    pub fn part(&self, part: Range<usize>) -> Self {
        match *self {
            Self::Borrowed(bytes) => Self::Borrowed(&bytes[part]),
            Self::Shared(whole, ref range) => {
                Self::Shared(whole, range.start + part.start..range.start + part.end)
            }
        }
    }
}

/// Numbers and seals the frames of one path or flow. It alone counts them, so no nonce comes twice.
#[derive(Debug)]
pub(crate) struct Sealer {
    next: FrameNumber,
    cipher: Option<Cipher>,
}

impl Sealer {
    pub fn new(secret: Option<Secret>) -> Self {
        Self { next: FrameNumber::FIRST, cipher: Opener::new(secret).0 }
    }

    /// The sealer for another path of the session. No two may be made for one id.
    pub fn for_path(&self, path: PathId) -> Self {
        Self { next: FrameNumber::FIRST, cipher: self.cipher.as_ref().map(|it| it.for_path(path)) }
    }

    pub fn next_number(&self) -> FrameNumber {
        self.next
    }

    pub fn trailer_len(&self) -> usize {
        if self.cipher.is_some() { TAG_LEN } else { CHECKSUM_LEN }
    }

    /// Completes the frame whose body fills the batch's space up to `head_end`, and adds it
    /// to the batch. Returns its length.
    #[inline(always)]
    pub fn seal(
        &mut self,
        header: Header,
        head_end: usize,
        payload: Payload<'_>,
        route: (Port, Addr),
        batch: &mut Batch,
    ) -> usize {
        let Payload::Borrowed(payload) = payload else {
            let len = self.lay_out(header, head_end, payload, route, batch);
            self.protect_recent(0, batch);
            return len;
        };
        let (number, body_end) = (self.next, head_end + payload.len());
        let (len, may_damage) = (body_end + self.trailer_len(), batch.profile().may_damage());
        let (covered, trailer) = batch.space()[..len].split_at_mut(body_end);
        covered[head_end..].copy_from_slice(payload);
        self.write_header(header, len, covered);
        self.protect(number, (covered, None, trailer), may_damage);
        batch.commit(route.0, route.1, len);
        len
    }

    /// Adds one or more frames, each with the body that `write` begins and the payload that it
    /// returns. Each is copied before the last is protected, which hides its cache misses.
    #[inline]
    pub fn seal_run<'a>(
        &mut self,
        header: Header,
        frames: usize,
        route: (Port, Addr),
        batch: &mut Batch,
        mut write: impl FnMut(usize, &mut Writer<'_>) -> Payload<'a>,
    ) {
        for index in 0..frames {
            let mut out = Writer::body(batch.space());
            let payload = write(index, &mut out);
            self.lay_out(header, out.position(), payload, route, batch);
            if index > 0 {
                self.protect_recent(1, batch);
            }
        }
        self.protect_recent(0, batch);
    }

    /// Numbers a frame and adds it to the batch, with a trailer that has yet to be filled.
    #[inline(always)]
    fn lay_out(
        &mut self,
        header: Header,
        head_end: usize,
        payload: Payload<'_>,
        (from, to): (Port, Addr),
        batch: &mut Batch,
    ) -> usize {
        let body_end = head_end + payload.bytes().len();
        let len = body_end + self.trailer_len();
        let gathers = batch.profile().gathers && self.cipher.is_none();
        let frame = batch.space();
        self.write_header(header, len, frame);
        match payload {
            Payload::Shared(whole, range) if gathers && range.len() >= MIN_GATHERED => {
                batch.commit(from, to, head_end + CHECKSUM_LEN);
                batch.splice_into_newest(head_end, whole, range);
            }
            _ => {
                frame[head_end..body_end].copy_from_slice(payload.bytes());
                batch.commit(from, to, len);
            }
        }
        len
    }

    /// Protects the frame that has been laid out before so many `newer` ones.
    #[inline(always)]
    fn protect_recent(&self, newer: usize, batch: &mut Batch) {
        let (number, may_damage) = (self.next - 1 - newer as u64, batch.profile().may_damage());
        let (written, spliced) = batch.frame_mut(batch.len() - 1 - newer);
        let (covered, trailer) = written.split_at_mut(written.len() - self.trailer_len());
        self.protect(number, (covered, spliced, trailer), may_damage);
    }

    /// Gives a frame of `len` bytes the next number.
    #[inline(always)]
    fn write_header(&mut self, mut header: Header, len: usize, frame: &mut [u8]) {
        header.flags = header.flags | Flags::KEYED.when(self.cipher.is_some());
        header.len.set(len as u16);
        header.number.set(self.next.wire());
        self.next = self.next + 1;
        frame[..HEADER_LEN].copy_from_slice(header.as_bytes());
    }

    /// Fills the trailer of a frame, whose payload may be spliced in after the covered bytes.
    #[inline(always)]
    fn protect(
        &self,
        number: FrameNumber,
        (covered, spliced, trailer): (&mut [u8], Option<&[u8]>, &mut [u8]),
        may_damage: bool,
    ) {
        match (&self.cipher, spliced) {
            (Some(cipher), _) => cipher.encrypt(number, covered, trailer),
            (None, _) if !may_damage => trailer.copy_from_slice(&[0; CHECKSUM_LEN]),
            (None, Some(payload)) => trailer.copy_from_slice(&checksum_of_parts(covered, payload)),
            (None, None) => trailer.copy_from_slice(&checksum(covered)),
        }
    }
}

/// Verifies and decrypts one direction's frames.
#[derive(Debug)]
pub(crate) struct Opener(Option<Cipher>);

impl Opener {
    pub fn new(secret: Option<Secret>) -> Self {
        Self(secret.as_ref().map(Cipher::new))
    }

    pub fn for_path(&self, path: PathId) -> Self {
        Self(self.0.as_ref().map(|cipher| cipher.for_path(path)))
    }

    /// The frame's plain body: in place when open, in `scratch` when keyed.
    #[inline]
    pub fn open<'a>(
        &self,
        frame: &Frame<'a>,
        number: FrameNumber,
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], DropReason> {
        match (&self.0, frame.tag) {
            (None, None) => Ok(frame.body),
            (Some(cipher), Some(tag)) => cipher.decrypt(number, frame, tag, scratch),
            _ => Err(DropReason::NotAuthentic),
        }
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
        opener: &Opener,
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
    fn frames_with_one_number_on_two_paths_have_different_nonces() {
        let secret = Some(Secret::random());
        let (sealer, opener) = (Sealer::new(secret.clone()), Opener::new(secret));
        let [first, second] = [PathId(1), PathId(2)]
            .map(|path| sealed(&mut sealer.for_path(path), Payload::Borrowed(b"data")));
        assert_eq!(first.0, second.0);
        assert_ne!(first.1[HEADER_LEN..][..4], second.1[HEADER_LEN..][..4]);
        assert_eq!(opened(&opener.for_path(PathId(1)), &first).unwrap(), b"data");
        assert_eq!(opened(&opener.for_path(PathId(2)), &first), Err(DropReason::NotAuthentic));
    }

    #[test]
    fn only_the_same_secret_opens_a_frame() {
        let secret = Some(Secret::random());
        let keyed = sealed(&mut Sealer::new(secret.clone()), Payload::Borrowed(b"data"));
        let open = sealed(&mut Sealer::new(None), Payload::Borrowed(b"data"));
        let refused = Err(DropReason::NotAuthentic);
        assert_eq!(opened(&Opener::new(Some(Secret::random())), &keyed), refused);
        assert_eq!(opened(&Opener::new(None), &keyed), refused);
        assert_eq!(opened(&Opener::new(secret), &open), refused);
    }

    #[test]
    fn no_bit_can_be_changed_but_those_that_choose_the_key_and_the_number() {
        let secret = Some(Secret::random());
        let (number, frame) = sealed(&mut Sealer::new(secret.clone()), Payload::Borrowed(b"data"));
        let (opener, session_and_number) = (Opener::new(secret), HEADER_LEN - 8..HEADER_LEN);
        for bit in (0..frame.len() * 8).filter(|bit| !session_and_number.contains(&(bit / 8))) {
            let mut forged = frame.clone();
            forged[bit / 8] ^= 1 << (bit % 8);
            assert!(opened(&opener, &(number, forged)).is_err(), "bit {bit}");
        }
        assert_eq!(opened(&opener, &(number + 1, frame)), Err(DropReason::NotAuthentic));
    }
}
