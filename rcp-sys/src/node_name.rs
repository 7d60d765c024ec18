//! The names that a node answers to.

use std::net::IpAddr;

/// Whether a node called `full_name` is the one that `asked` means: by its whole name, or by its
/// first label unless the name is an IP address. ASCII case does not matter.
///
/// ```
/// use rcp_sys::answers_to;
///
/// assert!(answers_to("node2.example.org", "NODE2.example.org"));
/// assert!(answers_to("Node2.example.org", "node2"));
/// assert!(!answers_to("node2", "node2.example.org"));
/// assert!(!answers_to("10.0.0.2", "10"));
/// ```
#[doc(hidden)]
pub fn answers_to(full_name: &str, asked: &str) -> bool {
    spellings(full_name).iter().any(|name| name.eq_ignore_ascii_case(asked))
}

/// The name and its short form, which may be the same.
pub(crate) fn spellings(full_name: &str) -> [&str; 2] {
    match full_name.split_once('.') {
        Some((label, _)) if full_name.parse::<IpAddr>().is_err() => [full_name, label],
        _ => [full_name; 2],
    }
}
