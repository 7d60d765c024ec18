//! The static table of node names, in the format of `/etc/ethers`.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::wording::HOSTS;
use crate::{open_files, text_file};

const SYSTEM_TABLE: &str = "/etc/ethers";
/// The longest table, which is room for about half a million nodes.
const MAX_TABLE_BYTES: u64 = 16 << 20;
/// How much of a bad line an error repeats.
const QUOTED_CHARS: usize = 80;
const REMEMBERED_BAD_LINES: usize = 1024;

/// Why a host table cannot be used.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum HostTableError {
    /// The file cannot be read.
    #[error("cannot read the host table {path:?}: {cause}; check {HOSTS}")]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file is longer than 16 MiB.
    #[error(
        "the host table {path:?} is longer than {} MiB; check {HOSTS}",
        MAX_TABLE_BYTES >> 20
    )]
    TooLong {
        /// The file.
        path: PathBuf,
    },
    /// A line is not one node's MAC address and name.
    #[error(
        "{}:{line}: {text:?} is not a node's MAC address and name; \
         write it like `02:00:00:00:00:01 node1`",
        printable(path)
    )]
    BadLine {
        /// The file.
        path: PathBuf,
        /// The line's number, from 1.
        line: usize,
        /// How the line starts.
        text: String,
    },
    /// The name that was looked up has two addresses.
    #[error(
        "{}:{line}: {name:?} has another MAC address on line {first_line}; remove one of the two, \
         give the address in place of the name, or name another table with {HOSTS}",
        printable(path)
    )]
    Conflict {
        /// The file.
        path: PathBuf,
        /// The later line's number.
        line: usize,
        /// The earlier line's number.
        first_line: usize,
        /// The name on both.
        name: String,
    },
}

debug_as_display!(HostTableError);

fn printable(path: &Path) -> String {
    path.to_string_lossy().escape_debug().to_string()
}

impl From<HostTableError> for io::Error {
    fn from(error: HostTableError) -> Self {
        let kind = match &error {
            HostTableError::Unreadable { cause, .. } => match open_files::shortage_in(cause) {
                Some(shortage) => return shortage.into(),
                None => cause.kind(),
            },
            _ => io::ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}

/// The table that a socket looks in.
#[derive(Clone, Debug)]
pub(crate) enum Hosts {
    Named(HostTable),
    /// Other programs use this file too, so it is read only when needed, and bad lines are skipped.
    System(OnceLock<HostTable>),
}

impl Hosts {
    /// The table in `path`, or else the system's.
    pub fn open(path: Option<PathBuf>) -> io::Result<Self> {
        match path.filter(|path| path != Path::new(SYSTEM_TABLE)) {
            Some(path) => HostTable::read(path).map(Self::Named),
            None => Ok(Self::System(OnceLock::new())),
        }
    }

    pub fn look_up(&self, name: &str) -> Result<Option<[u8; 6]>, HostTableError> {
        match self {
            Self::Named(table) => table.look_up(name),
            Self::System(table) => match table.get() {
                Some(table) => table.look_up(name),
                None => {
                    HostTable::of_system().and_then(|read| table.get_or_init(|| read).look_up(name))
                }
            },
        }
    }
}

/// Node names and their MAC addresses.
///
/// Each line has an address and a name, in either order, and `#` starts a comment. Case does not
/// matter. An address may have several names, each on its own line. Lines for NIS, which start
/// with `+`, are passed over.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostTable {
    path: PathBuf,
    entries: HashMap<String, Entry>,
    /// Each line that is not just an address and a name, by its number and its start.
    bad_lines: Vec<(usize, String)>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    mac: [u8; 6],
    line: usize,
    /// The first line that has another address for the name.
    conflicting_line: Option<usize>,
}

impl HostTable {
    /// Reads a table of at most 16 MiB, with no bad line. An error holds a [`HostTableError`].
    fn read(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::load(path.as_ref())?.without_bad_lines()?)
    }

    fn look_up(&self, name: &str) -> Result<Option<[u8; 6]>, HostTableError> {
        let name = name.to_lowercase();
        match self.entries.get(&name) {
            Some(&Entry { line: first_line, conflicting_line: Some(line), .. }) => {
                Err(HostTableError::Conflict { path: self.path.clone(), line, first_line, name })
            }
            Some(entry) => Ok(Some(entry.mac)),
            None => {
                let has_name =
                    |text: &str| text.split_whitespace().any(|it| it.eq_ignore_ascii_case(&name));
                if let Some(bad) = self.bad_lines.iter().find(|(_, text)| has_name(text)) {
                    tracing::warn!("asking the link for {name:?}, since {}", self.error_for(bad));
                }
                Ok(None)
            }
        }
    }

    /// A table that cannot be used counts as empty, unless another attempt may do better.
    fn of_system() -> Result<Self, HostTableError> {
        Self::load(Path::new(SYSTEM_TABLE)).or_else(|error| {
            match &error {
                HostTableError::Unreadable { cause, .. }
                    if open_files::shortage_in(cause).is_some() =>
                {
                    return Err(error);
                }
                HostTableError::Unreadable { cause, .. }
                    if cause.kind() == io::ErrorKind::NotFound => {}
                error => tracing::warn!("asking the link for names, since {error}"),
            }
            Ok(Self::default())
        })
    }

    fn load(path: &Path) -> Result<Self, HostTableError> {
        match text_file::read(path, MAX_TABLE_BYTES) {
            Ok(text) => Ok(Self::parse(&text, path)),
            Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => {
                Err(HostTableError::TooLong { path: path.into() })
            }
            Err(cause) => Err(HostTableError::Unreadable { path: path.into(), cause }),
        }
    }

    fn parse(text: &str, path: &Path) -> Self {
        let mut table = Self { path: path.into(), ..Self::default() };
        for (line, text) in text_file::lines(text).filter(|(_, text)| !text.starts_with('+')) {
            // The C library too takes the first two columns, whatever follows.
            let mut columns = text.split_whitespace();
            let pair = columns.next().zip(columns.next()).and_then(parse_pair);
            if let Some((mac, name)) = pair {
                let new = Entry { mac, line, conflicting_line: None };
                let first = table.entries.entry(name.to_lowercase()).or_insert(new);
                if first.mac != mac {
                    first.conflicting_line.get_or_insert(line);
                }
            }
            let is_bad = pair.is_none() || columns.next().is_some();
            if is_bad && table.bad_lines.len() < REMEMBERED_BAD_LINES {
                table.bad_lines.push((line, text.chars().take(QUOTED_CHARS).collect()));
            }
        }
        table
    }

    fn without_bad_lines(self) -> Result<Self, HostTableError> {
        match self.bad_lines.first() {
            Some(bad) => Err(self.error_for(bad)),
            None => Ok(self),
        }
    }

    fn error_for(&self, (line, text): &(usize, String)) -> HostTableError {
        HostTableError::BadLine { path: self.path.clone(), line: *line, text: text.clone() }
    }
}

fn parse_pair<'a>((left, right): (&'a str, &'a str)) -> Option<([u8; 6], &'a str)> {
    let (mac, name) = match (parse_mac(left), parse_mac(right)) {
        (Some(mac), None) => (mac, right),
        (None, Some(mac)) => (mac, left),
        _ => return None,
    };
    let is_multicast = mac[0] & 1 != 0;
    let is_garbled = name.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER);
    (!is_multicast && !is_garbled).then_some((mac, name))
}

/// Reads six hexadecimal numbers of one or two digits, joined by colons or dashes.
pub(crate) fn parse_mac(text: &str) -> Option<[u8; 6]> {
    let octet = |digits: &str| {
        let is_plain = digits.len() <= 2 && !digits.starts_with('+');
        u8::from_str_radix(digits, 16).ok().filter(|_| is_plain)
    };
    text.split([':', '-']).map(octet).collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    impl HostTable {
        /// The address of the node called `name`, if it has exactly one.
        fn mac_of(&self, name: &str) -> Option<[u8; 6]> {
            self.look_up(name).ok().flatten()
        }
    }

    fn parse(table: &str) -> Result<HostTable, String> {
        HostTable::parse(table, Path::new("ethers"))
            .without_bad_lines()
            .map_err(|error| error.to_string())
    }

    #[test]
    fn every_usual_way_to_write_a_table_works() {
        let table = parse(
            "\u{feff}02:00:00:00:00:01 one\r\n\
             # rack 2\r\n\
             \r\n\
             \t02-00-00-00-00-0A\tTWO # spare\r\
             three 2:0:0:0:0:b\n\
             +\n\
             \u{feff}02:00:00:00:00:01 alias\n\
             02:00:00:00:00:01 one",
        )
        .unwrap();
        for (name, last) in [("ONE", 1), ("two", 10), ("three", 11), ("alias", 1)] {
            assert_eq!(table.mac_of(name), Some([2, 0, 0, 0, 0, last]), "{name}");
        }
        assert_eq!(table.mac_of("spare"), None);
    }

    #[test]
    fn a_bad_line_is_named_by_file_and_number() {
        for line in [
            "node",
            "02:00:00:00:00 short",
            "02:00:00:00:00:01:02 long",
            "02:00:00:00:00:001 wide",
            "02:00:00:00:00:+1 signed",
            "02:00:00:00::01 gap",
            "ff:ff:ff:ff:ff:ff everyone",
            "02:00:00:00:00:01 two names",
            "02:00:00:00:00:01 02:00:00:00:00:02",
            "02:00:00:00:00:01 \x1b[2J",
        ] {
            let message = parse(&format!("# nodes\n{line}\n")).unwrap_err();
            assert!(message.starts_with("ethers:2: "), "{message}");
            assert!(!message.contains('\x1b'));
        }
    }

    #[test]
    fn a_conflict_names_both_lines_and_concerns_one_name() {
        let table = parse("2:0:0:0:0:1 node\n2:0:0:0:0:3 other\n2:0:0:0:0:2 NODE").unwrap();
        assert_eq!((table.mac_of("node"), table.mac_of("other")), (None, Some([2, 0, 0, 0, 0, 3])));
        let message = table.look_up("node").unwrap_err().to_string();
        assert!(message.starts_with("ethers:3: ") && message.contains("line 1"), "{message}");
    }

    #[test]
    fn no_noise_hides_a_good_line_or_reaches_the_terminal() {
        let pieces =
            ["2:0:0:0:0:2", "x", "İ", ":", "+", "#", " ", "\r", "\n", "\0", "\x1b", "\u{feff}"];
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut noise = || (0..30).map(|_| rng.choice(pieces).unwrap()).collect::<String>();
            let text = format!("{}\n2:0:0:0:0:1 node\n{}", noise(), noise());
            let table = HostTable::parse(&text, Path::new("ethers"));
            assert_eq!(table.mac_of("node"), Some([2, 0, 0, 0, 0, 1]), "seed {seed}");
            for message in table.bad_lines.iter().map(|bad| table.error_for(bad).to_string()) {
                assert!(!message.contains(char::is_control), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_comment_need_not_be_utf8() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"2:0:0:0:0:1 node # caf\xe9\n").unwrap();
        assert!(HostTable::read(&file).unwrap().mac_of("node").is_some());
    }

    #[test]
    fn a_missing_or_endless_file_is_refused() {
        assert_eq!(HostTable::read("/no/such/table").unwrap_err().kind(), io::ErrorKind::NotFound);
        assert!(HostTable::read("/dev/zero").unwrap_err().to_string().contains("16 MiB"));
    }
}
