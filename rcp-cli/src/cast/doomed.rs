//! What a receiver would delete, as it tells the sender in a dry run.

use std::path::Path;

use serde::{Deserialize, Serialize};

/// It fits in one message of the control stream, and the sender holds one for each node.
const MAX_LISTED_BYTES: usize = 900 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Doomed {
    /// The first of them, relative to DIR. A folder's ends with `/`.
    paths: Vec<String>,
    /// How many there are in all.
    count: usize,
    #[serde(skip)]
    listed_bytes: usize,
}

impl Doomed {
    pub fn add(&mut self, path: &Path, is_folder: bool) {
        self.count += 1;
        if self.listed_bytes <= MAX_LISTED_BYTES {
            let path = format!("{}{}", path.display(), if is_folder { "/" } else { "" });
            // Each is encoded with its length.
            self.listed_bytes += path.len() + 3;
            self.paths.extend(Some(path).filter(|_| self.listed_bytes <= MAX_LISTED_BYTES));
        }
    }

    pub fn paths(&self) -> &[String] {
        &self.paths
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_cut_to_fit_a_message_and_still_counts_everything() {
        let mut doomed = Doomed::default();
        (0..300_000).for_each(|number| doomed.add(number.to_string().as_ref(), false));
        assert_eq!((doomed.count(), &*doomed.paths()[7]), (300_000, "7"));
        assert!(postcard::to_stdvec(&doomed).unwrap().len() <= MAX_LISTED_BYTES + 16);
    }
}
