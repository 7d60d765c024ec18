//! Pieces on their way: their numbers, their bytes, and a BLAKE3 hash of both.
//!
//! One hash covers many small files, which lets BLAKE3 use its vector instructions. It is keyed
//! by the transfer's id, so a batch of another transfer never passes.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use blake3::OUT_LEN;

use super::blocks::Blocks;
use super::packing::{Packer, Place, Unpacker};
use super::pieces::PIECE_BYTES;
use super::protocol::{BATCH_TAG, TransferId};

/// The most pieces in one batch. Their bytes together are no more than one full piece.
pub const MAX_BATCH_PIECES: usize = 1024;
/// No encoded batch is longer.
pub const MAX_BATCH_BYTES: usize = PIECE_BYTES + 16 * MAX_BATCH_PIECES;

/// A batch whose hash was right.
#[derive(Debug, PartialEq, Eq)]
pub struct Batch<'a> {
    pub numbers: Vec<usize>,
    /// Set if it has only these blocks of one piece.
    pub blocks: Option<Blocks>,
    /// The pieces' bytes, one after another.
    pub data: Cow<'a, [u8]>,
}

/// A batch as it is sent.
#[derive(Debug)]
pub struct Encoded {
    pub bytes: Vec<u8>,
    pub is_compressed: bool,
}

impl<'a> Batch<'a> {
    /// Encodes a batch of `len` bytes, which `fill` supplies.
    pub fn build(
        transfer: TransferId,
        (numbers, blocks): (&[usize], Option<Blocks>),
        len: usize,
        packer: Option<&mut Packer>,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Encoded> {
        let header =
            |place: Option<Place>| postcard::to_stdvec(&(BATCH_TAG, numbers, blocks, place));
        let mut bytes = header(None)?;
        let start = bytes.len();
        bytes.reserve_exact(len + OUT_LEN);
        bytes.resize(start + len, 0);
        fill(&mut bytes[start..])?;
        let packed = packer.map(|it| it.pack(&bytes[start..])).transpose()?.flatten();
        if let Some((place, packed)) = &packed {
            bytes = [&header(Some(*place))?[..], packed].concat();
        }
        bytes.extend(blake3::keyed_hash(&transfer.0, &bytes).as_bytes());
        Ok(Encoded { bytes, is_compressed: packed.is_some() })
    }

    /// There is none if it refers to a batch that the unpacker has missed.
    pub fn verify(
        transfer: TransferId,
        encoded: &'a [u8],
        unpacker: &mut Unpacker,
    ) -> Result<Option<Self>> {
        let (body, hash) = split_hash(encoded);
        ensure!(
            blake3::keyed_hash(&transfer.0, body) == *hash,
            "data arrived with a wrong BLAKE3 hash; suspect the memory of this node or the sender"
        );
        let ((_tag, numbers, blocks, place), data) =
            postcard::take_from_bytes::<(u8, _, _, Option<_>)>(body)?;
        let data = match place.map(|place| unpacker.unpack(place, data)) {
            Some(expanded) => {
                expanded.context("the sender's batch does not expand")?.map(Cow::Owned)
            }
            None => Some(data.into()),
        };
        Ok(data.map(|data| Self { numbers, blocks, data }))
    }
}

/// An encoded batch's body, and the hash that it claims to have.
pub fn split_hash(encoded: &[u8]) -> (&[u8], &[u8]) {
    encoded.split_at(encoded.len().saturating_sub(OUT_LEN))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::cast::packing::LONG_WINDOW_LOG;

    const TRANSFER: TransferId = TransferId([1; 32]);

    fn verify(encoded: &[u8]) -> Result<Batch<'_>> {
        Batch::verify(TRANSFER, encoded, &mut Unpacker::default()).map(Option::unwrap)
    }

    fn sample() -> Vec<u8> {
        encode(b"two pieces", None).bytes
    }

    fn encode(mut data: &[u8], packer: Option<&mut Packer>) -> Encoded {
        let len = data.len();
        Batch::build(TRANSFER, (&[3, 900], None), len, packer, |room| Ok(data.read_exact(room)?))
            .unwrap()
    }

    #[test]
    fn only_data_that_shrinks_is_compressed_and_none_expands_past_a_piece() {
        let packer = &mut Packer::new(LONG_WINDOW_LOG);
        let noise = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(PIECE_BYTES));
        for (data, shrinks) in [(noise, false), (b"text ".repeat(50_000), true), (vec![], false)] {
            let Encoded { bytes, is_compressed } = encode(&data, Some(packer));
            assert_eq!((is_compressed, bytes.len() < data.len()), (shrinks, shrinks));
            assert_eq!(verify(&bytes).unwrap().data, data);
        }
        let bomb = encode(&vec![0; PIECE_BYTES + 1], Some(packer)).bytes;
        assert!(verify(&bomb).unwrap_err().to_string().contains("expand"));
    }

    #[test]
    fn a_batch_gives_back_what_was_put_in() {
        let expected = Batch { numbers: vec![3, 900], blocks: None, data: b"two pieces".into() };
        assert_eq!(verify(&sample()).unwrap(), expected);
    }

    #[test]
    fn any_changed_or_missing_byte_is_caught() {
        for at in 0..sample().len() {
            let mut damaged = sample();
            damaged[at] ^= 1;
            assert!(verify(&damaged).is_err());
            assert!(verify(&sample()[..at]).is_err());
        }
    }

    #[test]
    fn another_transfers_batch_is_refused() {
        assert!(Batch::verify(TransferId([2; 32]), &sample(), &mut Unpacker::default()).is_err());
    }
}
