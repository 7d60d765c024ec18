//! Compressing batches. A run of them is one zstd frame, so that each can refer to those before it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use zstd::stream::raw::{CParameter, DParameter, Decoder, Encoder, InBuffer, Operation, OutBuffer};

use super::pieces::PIECE_BYTES;

/// How far back a batch of the pass may refer: 4 MiB.
pub const LONG_WINDOW_LOG: u32 = 22;
/// The same where many receivers may have a packer each.
pub const SHORT_WINDOW_LOG: u32 = PIECE_BYTES.ilog2();
/// A receiver that has missed a batch cannot use the rest of its run.
const BATCHES_PER_RUN: u32 = 64;
/// Compression must save this part of the bytes, or they go as they are.
const LEAST_SAVING: usize = 16;

/// A compressed batch's place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    run: u64,
    index: u32,
}

impl Place {
    fn next(self) -> Self {
        Self { index: self.index.wrapping_add(1), ..self }
    }
}

pub struct Packer {
    encoder: Option<Encoder<'static>>,
    window_log: u32,
    level: i32,
    next: Place,
}

impl Packer {
    pub fn new(window_log: u32) -> Self {
        Self { encoder: None, window_log, level: 0, next: Place::default() }
    }

    pub fn set_level(&mut self, level: i32) {
        if std::mem::replace(&mut self.level, level) != level {
            self.end_run();
        }
    }

    /// The compressed data, if it has shrunk. That must then be sent.
    pub fn pack(&mut self, data: &[u8]) -> Result<Option<(Place, Vec<u8>)>> {
        let encoder = match &mut self.encoder {
            Some(encoder) => encoder,
            none => none.insert(Encoder::new(self.level)?),
        };
        if self.next.index == 0 {
            encoder.reinit()?;
            encoder.set_parameter(CParameter::CompressionLevel(self.level))?;
            encoder.set_parameter(CParameter::WindowLog(self.window_log))?;
        }
        let mut packed = vec![0; data.len() - data.len() / LEAST_SAVING];
        let (mut input, mut output) = (InBuffer::around(data), OutBuffer::around(&mut packed[..]));
        encoder.run(&mut input, &mut output)?;
        let has_shrunk =
            !data.is_empty() && input.pos() == data.len() && encoder.flush(&mut output)? == 0;
        let (len, place) = (output.pos(), self.next);
        packed.truncate(len);
        self.next = place.next();
        if !has_shrunk || self.next.index == BATCHES_PER_RUN {
            self.end_run();
        }
        Ok(has_shrunk.then_some((place, packed)))
    }

    fn end_run(&mut self) {
        self.next = Place { run: self.next.run + 1, index: 0 };
    }
}

/// Expands what one [`Packer`] has made.
#[derive(Default)]
pub struct Unpacker(Option<(Decoder<'static>, Place)>);

impl Unpacker {
    /// There is no data if an earlier batch of the run has been missed.
    pub fn unpack(&mut self, place: Place, packed: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut decoder = match self.0.take() {
            Some((decoder, next)) if next == place => decoder,
            _ if place.index > 0 => return Ok(None),
            Some((mut decoder, _)) => decoder.reinit().map(|()| decoder)?,
            None => Decoder::new()?,
        };
        if place.index == 0 {
            decoder.set_parameter(DParameter::WindowLogMax(LONG_WINDOW_LOG))?;
        }
        let mut data = Vec::with_capacity(PIECE_BYTES + 1);
        let mut input = InBuffer::around(packed);
        decoder.run(&mut input, &mut OutBuffer::around(&mut data))?;
        ensure!(
            input.pos() == packed.len() && data.len() <= PIECE_BYTES,
            "it is longer than a piece"
        );
        self.0 = Some((decoder, place.next()));
        Ok(Some(data))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Noise in which every other byte is zero, and which is the same for every fourth number.
    fn data(number: u64) -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(number % 4);
        (0..PIECE_BYTES - number as usize).map(|at| rng.u8(..) * (at % 2) as u8).collect()
    }

    #[test]
    fn batches_refer_to_earlier_ones_and_a_gap_costs_the_rest_of_its_run() {
        let (mut packer, mut unpacker) = (Packer::new(LONG_WINDOW_LOG), Unpacker::default());
        packer.set_level(3);
        for number in 0..140 {
            let (place, packed) = packer.pack(&data(number)).unwrap().unwrap();
            assert_eq!(packed.len() < PIECE_BYTES / 10, number % 64 >= 4, "{number}");
            // The second gap ends at the index that was due, but in the next run.
            if !(10..74).contains(&number) {
                let expected = (!(74..128).contains(&number)).then(|| data(number));
                assert!(unpacker.unpack(place, &packed).unwrap() == expected, "{number}");
            }
        }
    }
}
