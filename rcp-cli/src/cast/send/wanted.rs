//! What the pass is to bring: the union of what the receivers lack.

use std::collections::HashMap;

use super::source::Source;
use crate::cast::blocks::Blocks;
use crate::cast::pieces::{Layout, PieceSet, numbers_from};

#[derive(Default)]
pub struct Wanted {
    pieces: PieceSet,
    /// Those of which everyone needs only some blocks.
    patches: HashMap<usize, Blocks>,
}

impl Wanted {
    pub fn nothing_of(layout: &Layout) -> Self {
        Self { pieces: layout.no_pieces(), patches: HashMap::new() }
    }

    /// Adds what one receiver lacks. Its `patches` are among those pieces.
    pub fn add(&mut self, lacking: &PieceSet, patches: &HashMap<usize, Blocks>) {
        self.patches.retain(|number, blocks| {
            !lacking[*number] || patches.get(number).map(|more| *blocks |= *more).is_some()
        });
        let new = patches.iter().filter(|(number, _)| lacking[**number] && !self.pieces[**number]);
        self.patches.extend(new);
        self.pieces |= lacking;
    }

    pub fn bytes(&self, layout: &Layout) -> u64 {
        let spared = |(&number, blocks): (&usize, &Blocks)| {
            let len = layout.piece(number).len;
            (len - blocks.bytes(len)) as u64
        };
        layout.bytes_of(self.pieces.iter_ones()) - self.patches.iter().map(spared).sum::<u64>()
    }

    /// The pieces of the next batch from `first` on. A patch is a batch of its own.
    pub fn next_batch(&self, source: &Source, first: usize) -> (Vec<usize>, Option<Blocks>) {
        let mut numbers = numbers_from(&self.pieces, first).peekable();
        match numbers.peek().and_then(|number| self.patches.get_key_value(number)) {
            Some((&number, &blocks)) => (vec![number], Some(blocks)),
            None => {
                (source.next_batch(numbers.take_while(|it| !self.patches.contains_key(it))), None)
            }
        }
    }
}
