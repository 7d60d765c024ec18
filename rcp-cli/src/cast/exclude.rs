//! The patterns of `--exclude`, which work like those of `.gitignore` and rsync.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::command::Misuse;

/// Receivers compile a sender's patterns, which takes stack for each level of braces.
const MAX_PATTERN_BYTES: usize = 4096;

/// A pattern matches the end of the path under which something arrives, or the whole of it if
/// it begins with `/`. If it ends with `/`, it matches only folders.
pub struct Excludes {
    anything: GlobSet,
    folders: GlobSet,
}

impl Excludes {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let (mut anything, mut folders) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        for pattern in patterns {
            ensure!(
                pattern.len() <= MAX_PATTERN_BYTES,
                Misuse(format!("a pattern of --exclude takes at most {MAX_PATTERN_BYTES} bytes"))
            );
            let set = if pattern.ends_with('/') { &mut folders } else { &mut anything };
            let stem = pattern.trim_start_matches("./").trim_end_matches('/');
            let whole = stem.strip_prefix('/').map_or_else(|| format!("**/{stem}"), str::to_owned);
            let glob = GlobBuilder::new(&whole).literal_separator(true).build();
            set.add(
                glob.map_err(|error| Misuse(format!("--exclude {pattern}: {}", error.kind())))?,
            );
        }
        Ok(Self { anything: anything.build()?, folders: folders.build()? })
    }

    pub fn matches(&self, arrival: impl FnOnce() -> PathBuf, is_folder: bool) -> bool {
        if self.anything.is_empty() && self.folders.is_empty() {
            return false;
        }
        let path = arrival();
        self.anything.is_match(&path) || is_folder && self.folders.is_match(&path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_names_tails_and_whole_paths() {
        let patterns = ["*.tmp", "doc/html", "/top/only", "cache/"].map(String::from);
        let excludes = Excludes::new(&patterns).unwrap();
        for (path, is_folder, expected) in [
            ("top/a/b.tmp", false, true),
            ("top/a.tmp.keep", false, false),
            ("top/share/doc/html", true, true),
            ("top/share/mydoc/html", true, false),
            ("top/only", false, true),
            ("top/top/only", false, false),
            ("top/cache", true, true),
            ("top/cache", false, false),
        ] {
            assert_eq!(excludes.matches(|| path.into(), is_folder), expected, "{path}");
        }
    }
}
