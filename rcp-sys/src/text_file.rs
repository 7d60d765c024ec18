//! The line-based files that users write: host tables and host lists.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

/// Reads a file, or fails with `FileTooLarge` past `max_bytes`. Bytes that are not UTF-8 become
/// U+FFFD, so that comments may be in any encoding.
pub fn read(path: &Path, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(ErrorKind::FileTooLarge.into());
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Each line that has content, with its number from 1, trimmed and without its `#` comment.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    // A lone CR ends a line too, or a comment would swallow the rest of such a file.
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let contents = lines.map(|line| {
        // Files that were joined have a byte order mark for each.
        let line = line.trim_start_matches('\u{feff}');
        line.split_once('#').map_or(line, |(content, _)| content).trim()
    });
    (1..).zip(contents).filter(|(_, content)| !content.is_empty())
}
