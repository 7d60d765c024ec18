//! Several addresses in one word: `node[1-8]:7000`.

use rcp_sys::{Config, Interface, RcpAddr};

use crate::host_list::HostList;

/// One address, or a list of hosts with one port for all. The port may be left out.
#[derive(Clone, Debug)]
pub struct Addresses(Vec<String>);

impl Addresses {
    /// Expands a list. Whether each address is sound is for the library to say.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (hosts, port) = match text.rsplit_once(':') {
            Some((hosts, port)) if port.parse::<u16>().is_ok() => (hosts, Some(port)),
            _ => (text, None),
        };
        // Brackets around a MAC or IPv6 address are no range.
        let is_literal = hosts.contains(':') && !hosts.starts_with('@');
        if is_literal || hosts.is_empty() {
            return Ok(Self(vec![text.into()]));
        }
        let address = |host: &str| match port {
            Some(port) if host.contains(':') => format!("[{host}]:{port}"),
            Some(port) => format!("{host}:{port}"),
            None => host.to_owned(),
        };
        Ok(Self(HostList::parse(hosts)?.names().map(address).collect()))
    }

    /// All that these words name, in order.
    pub fn flatten(words: Vec<Self>) -> Vec<String> {
        words.into_iter().flat_map(|word| word.0).collect()
    }
}

/// The host part of an address, as text.
pub fn host_of(addr: RcpAddr) -> String {
    addr.with_port(0).to_string().trim_end_matches(":0").into()
}

/// The interface that RCP uses, or the first of them, unless it goes by the routes alone.
pub fn own_interface(config: &Config) -> Option<Interface> {
    Interface::choose(config.wanted_interface().ok()?.as_deref()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Vec<String> {
        Addresses::parse(text).unwrap().0
    }

    #[test]
    fn every_host_of_a_list_gets_the_port() {
        assert_eq!(parse("n[1-2],login:70"), ["n1:70", "n2:70", "login:70"]);
        assert_eq!(parse("n[1-2]"), ["n1", "n2"]);

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "n1\nfd00::1\n").unwrap();
        assert_eq!(parse(&format!("@{}:70", file.path().display())), ["n1:70", "[fd00::1]:70"]);
    }

    #[test]
    fn one_address_stays_as_it_is() {
        for text in ["n1:70", ":70", "10.0.0.1:70", "::1", "[fd00::1]:70", "[02:00:00:00:00:02]"] {
            assert_eq!(parse(text), [text]);
        }
    }
}
