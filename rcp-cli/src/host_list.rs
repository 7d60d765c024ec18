//! Host lists as pdsh and Slurm write them: `node[01-16,20],login1`, or `@FILE`.
//! A file may also be in the form of Open MPI (`node1 slots=4`) or MPICH (`node1:4`).

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indexmap::IndexMap;
use rcp_sys::text_file;

/// The most receivers of one transfer.
pub const MAX_HOSTS: usize = 4096;
/// Repeats count here, so that a pattern like `n[1,1][1,1]...` comes to an end.
const MAX_MENTIONS: usize = 1 << 20;
const MAX_PATTERN_BYTES: usize = 8192;
const MAX_NAME_BYTES: usize = 255;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// At least one host, each once, in the order given. A host may be written `user@host`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostList(Vec<String>);

impl HostList {
    /// Reads a list as it is typed. The error is text for clap, which shows no causes.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut hosts = Gathered::default();
        let read = match text.strip_prefix('@') {
            Some(path) => read_file(path, &mut hosts),
            None => read_list(text, &mut hosts),
        };
        read.map_err(|error| format!("{error:#}"))?;
        if hosts.logins.is_empty() {
            return Err("the list names no host".to_owned());
        }
        hosts.merge_spellings();
        Ok(Self(hosts.logins.into_values().collect()))
    }

    /// The hosts as a remote shell takes them.
    pub fn logins(&self) -> &[String] {
        &self.0
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|login| without_user(login))
    }
}

/// The hosts read so far. A batch system's node file repeats each one for every core.
#[derive(Default)]
struct Gathered {
    /// The first login of each host, by its name in lower case.
    logins: IndexMap<String, String>,
    mentions: usize,
}

impl Gathered {
    fn add(&mut self, login: String) -> Result<()> {
        self.logins.entry(without_user(&login).to_ascii_lowercase()).or_insert(login);
        self.mentions += 1;
        ensure!(self.logins.len() <= MAX_HOSTS, "a transfer takes at most {MAX_HOSTS} hosts");
        ensure!(self.mentions <= MAX_MENTIONS, "with its repeats it has over {MAX_MENTIONS} names");
        Ok(())
    }

    /// Keeps the earlier of `node1` and `node1.cluster`. Beside `node1.east` and `node1.west`,
    /// `node1` may be either, so those two are kept.
    fn merge_spellings(&mut self) {
        let mut full_names: HashMap<usize, Vec<usize>> = HashMap::new();
        for (at, name) in self.logins.keys().enumerate() {
            if let Some((label, _)) = name.split_once('.')
                && name.parse::<IpAddr>().is_err()
                && let Some(short) = self.logins.get_index_of(label)
            {
                full_names.entry(short).or_default().push(at);
            }
        }
        let mut is_kept = vec![true; self.logins.len()];
        for (short, full) in full_names {
            is_kept[if let [only] = full[..] { only.max(short) } else { short }] = false;
        }
        let mut is_kept = is_kept.into_iter();
        self.logins.retain(|_, _| is_kept.next() == Some(true));
    }
}

fn without_user(login: &str) -> &str {
    login.rsplit_once('@').map_or(login, |(_, host)| host)
}

/// The position of the first of `separators` that is not inside brackets.
pub fn find_outside_brackets(text: &[u8], separators: &[u8]) -> Option<usize> {
    let mut inside = false;
    text.iter().position(|&byte| {
        inside = (inside || byte == b'[') && byte != b']';
        !inside && separators.contains(&byte)
    })
}

fn read_file(path: &str, hosts: &mut Gathered) -> Result<()> {
    let text =
        text_file::read(path.as_ref(), MAX_FILE_BYTES).map_err(|error| match error.kind() {
            ErrorKind::FileTooLarge => anyhow!("{path} is over 1 MiB, too long for a host list"),
            _ => anyhow!("cannot read {path}: {error}"),
        })?;
    for (number, line) in text_file::lines(&text) {
        (without_mpi_settings(line).and_then(|list| read_list(list, hosts)))
            .with_context(|| format!("{path}, line {number}"))?;
    }
    Ok(())
}

/// The hosts of a line such as `node1 slots=4 max_slots=8` or `node1:4 binding=rr`.
fn without_mpi_settings(line: &str) -> Result<&str> {
    let mut hosts = line;
    if let Some((before, _)) = line.split_once('=') {
        let split = before.trim_end().rsplit_once([' ', '\t']);
        hosts = split.with_context(|| format!("'{line}' does not begin with a host"))?.0;
        let settings = line[hosts.len()..].replace('=', " = ");
        let words: Vec<_> = settings.split_whitespace().collect();
        for setting in words.chunks(3) {
            match setting {
                // To pass over these would log in as someone else, or somewhere else.
                [key @ ("user" | "username" | "user-name" | "user_name" | "port"), "=", _] => {
                    bail!("'{key}' is not taken from a host file; write USER@HOST, or use --rsh")
                }
                [_, "=", _] => {}
                _ => bail!("'{}' is not a setting like slots=4", setting.join(" ")),
            }
        }
    }
    let hosts = hosts.trim_end();
    Ok(match hosts.rsplit_once(':') {
        // Any other colon belongs to an IPv6 address.
        Some((host, count))
            if count.parse::<u32>().is_ok() && (!host.contains(':') || host.ends_with(']')) =>
        {
            host
        }
        _ => hosts,
    })
}

fn read_list(mut list: &str, hosts: &mut Gathered) -> Result<()> {
    while !list.is_empty() {
        let end = find_outside_brackets(list.as_bytes(), b", \t\r\n").unwrap_or(list.len());
        let pattern = list[..end].trim();
        let unbracketed = pattern.trim_start_matches('[').trim_end_matches(']');
        if unbracketed.parse::<Ipv6Addr>().is_ok() {
            hosts.add(unbracketed.to_owned())?;
        } else if !pattern.is_empty() {
            ensure!(
                pattern.len() <= MAX_PATTERN_BYTES,
                "a host pattern is longer than {MAX_PATTERN_BYTES} bytes"
            );
            expand(String::new(), pattern, hosts).with_context(|| format!("'{pattern}'"))?;
        }
        list = list.get(end + 1..).unwrap_or_default();
    }
    Ok(())
}

/// Adds every host that begins with `prefix` and goes on as `pattern` says.
fn expand(prefix: String, pattern: &str, hosts: &mut Gathered) -> Result<()> {
    ensure!(prefix.len() <= MAX_NAME_BYTES, "a host name is longer than {MAX_NAME_BYTES} bytes");
    let Some((literal, bracket)) = pattern.split_once('[') else {
        return hosts.add(checked_name(prefix + pattern)?);
    };
    let (ranges, rest) = bracket.split_once(']').context("the [ is never closed")?;
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (first.trim(), last.trim());
        let (Ok(low), Ok(high)) = (first.parse::<u32>(), last.parse::<u32>()) else {
            bail!("'{range}' is not a number or a range; write it like node[01-16,20]");
        };
        ensure!(low <= high, "the range {range} runs backwards");
        let width = first.len();
        for number in low..=high {
            expand(format!("{prefix}{literal}{number:0width$}"), rest, hosts)?;
        }
    }
    Ok(())
}

fn checked_name(login: String) -> Result<String> {
    let is_word = |word: &str| {
        // A leading dash would be an option to the remote shell.
        word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && word.len() <= MAX_NAME_BYTES
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    ensure!(
        login.splitn(2, '@').all(is_word),
        "not a host name; use letters, digits, '-', '_' and '.', and commas between names"
    );
    Ok(login)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn expanded(text: &str) -> String {
        HostList::parse(text).unwrap().logins().join(" ")
    }

    #[test]
    fn ranges_keep_their_padding_and_order() {
        assert_eq!(expanded("node[08-10,20],login"), "node08 node09 node10 node20 login");
        assert_eq!(expanded("n[9-10]"), "n9 n10");
        assert_eq!(expanded("r[1-2]n[1, 3].ib"), "r1n1.ib r1n3.ib r2n1.ib r2n3.ib");
        assert_eq!(expanded("10.0.0.[1-2] [fd00::1],fd00::2"), "10.0.0.1 10.0.0.2 fd00::1 fd00::2");
    }

    #[test]
    fn a_host_counts_once_whatever_its_case_or_user() {
        let hosts = HostList::parse("root@a,A,b,,a").unwrap();
        assert_eq!(hosts.logins(), ["root@a", "b"]);
        assert_eq!(hosts.names().collect::<Vec<_>>(), ["a", "b"]);
    }

    #[test]
    fn a_short_name_and_its_full_name_count_once() {
        assert_eq!(expanded("n1,n2.cluster,N1.cluster,root@n2"), "n1 n2.cluster");
        assert_eq!(expanded("a,a.east,a.west"), "a.east a.west");
        assert_eq!(expanded("10,10.0.0.1"), "10 10.0.0.1");
    }

    #[test]
    fn a_file_may_be_in_mpis_forms() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let argument = format!("@{}", file.path().display());
        let lines = "a slots=4 max_slots=8\nb\tslots = 2\nc:4\nd:2 binding=user:0,1\n\
                     fd00::1 slots=1\nfd00::2:4\n[fd00::3]:4";
        fs::write(&file, lines).unwrap();
        assert_eq!(expanded(&argument), "a b c d fd00::1 fd00::2:4 fd00::3");
        for (line, complaint) in [
            ("slots=4", "does not begin with a host"),
            ("a slots=4 b", "'b' is not a setting"),
            ("a slots=", "not a setting"),
            ("a username=bob", "USER@HOST"),
        ] {
            fs::write(&file, line).unwrap();
            let error = HostList::parse(&argument).unwrap_err();
            assert!(error.contains(complaint), "{line}: {error}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, complaint) in [
            ("node[1-4", "never closed"),
            ("node[4-1]", "backwards"),
            ("node[a-c]", "not a number"),
            ("node[]", "not a number"),
            ("node1]", "not a host name"),
            ("-oProxyCommand=x", "not a host name"),
            ("a;reboot", "not a host name"),
            (" , ", "no host"),
            ("n[0-4000000000][0-4000000000]", "at most 4096"),
            (&"[1,1]".repeat(99), "with its repeats"),
            ("@/no/such/file", "/no/such/file"),
            ("@/dev/zero", "over 1 MiB"),
        ] {
            let error = HostList::parse(text).unwrap_err();
            assert!(error.contains(complaint), "{text}: {error}");
        }
    }

    #[test]
    fn a_file_may_have_comments_and_come_from_windows() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let argument = format!("@{}", file.path().display());
        fs::write(&file, "\u{feff}n[1-2] # rack 1\r\n\r\n\tn7, n8 \r\n#n9").unwrap();
        assert_eq!(expanded(&argument), "n1 n2 n7 n8");

        fs::write(&file, "n1\nn2 n3!\n").unwrap();
        assert!(HostList::parse(&argument).unwrap_err().contains("line 2: 'n3!'"));
    }

    #[test]
    fn files_may_be_joined_and_their_comments_need_not_be_utf8() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, b"n1 # caf\xe9\n\xef\xbb\xbfn2\n").unwrap();
        assert_eq!(expanded(&format!("@{}", file.path().display())), "n1 n2");
    }

    #[test]
    fn every_kind_of_line_end_closes_a_comment_and_counts_once() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let argument = format!("@{}", file.path().display());
        for end in ["\n", "\r\n", "\r"] {
            fs::write(&file, ["n1 # rack 1", "n2"].join(end)).unwrap();
            assert_eq!(expanded(&argument), "n1 n2");

            fs::write(&file, ["n1", "", "n2 n3!"].join(end)).unwrap();
            assert!(HostList::parse(&argument).unwrap_err().contains("line 3: 'n3!'"));
        }
    }
}
