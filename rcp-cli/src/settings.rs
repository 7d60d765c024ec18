//! The flags that every command takes.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};
use humantime::format_duration;
use rcp_sys::{Config, LinkKind};

/// How to reach the network. The library takes whatever is not typed from the environment.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Network", about = None, long_about = None)]
pub struct Settings {
    /// Interface to use, by name or by subnet, or several with commas between [env: RCP_INTERFACE]
    #[arg(short, long, value_name = "NAME|SUBNET")]
    pub interface: Option<String>,

    /// What carries the frames: auto, packet, xdp or udp [env: RCP_LINK] [default: auto]
    #[arg(long)]
    pub link: Option<LinkKind>,

    /// EtherType of raw frames, in hexadecimal [env: RCP_ETHER_TYPE] [default: 0x88b5]
    #[arg(long, value_name = "HEX", value_parser = Config::parse_ether_type)]
    pub ether_type: Option<u16>,

    /// The cluster key [env: RCP_KEY_FILE] [default: ~/.config/rcp/key, then /etc/rcp/key]
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,

    /// Use no key: anyone on the link can read and send [env: RCP_OPEN=1]
    #[arg(long, conflicts_with = "key")]
    pub open: bool,

    /// Table of names and MAC addresses [env: RCP_HOSTS] [default: /etc/ethers]
    #[arg(long, value_name = "FILE")]
    pub hosts: Option<PathBuf>,

    /// Name that this node answers to [env: RCP_NAME] [default: the host name]
    #[arg(long)]
    pub name: Option<String>,

    /// How long a silent peer is waited for [env: RCP_PEER_TIMEOUT] [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = Config::parse_peer_timeout)]
    pub peer_timeout: Option<Duration>,

    /// Log more; repeat for more still [env: RUST_LOG]
    #[arg(short, long, action = ArgAction::Count)]
    pub verbose: u8,
}

impl Settings {
    /// The library's settings for these flags.
    pub fn config(&self) -> Config {
        let mut config = Config::new();
        if let Some(interface) = &self.interface {
            config = config.interface(interface);
        }
        if let Some(link) = self.link {
            config = config.link(link);
        }
        if let Some(ether_type) = self.ether_type {
            config = config.ether_type(ether_type);
        }
        if let Some(key) = &self.key {
            config = config.key_file(key);
        }
        if self.open {
            config = config.open();
        }
        if let Some(hosts) = &self.hosts {
            config = config.hosts_file(hosts);
        }
        if let Some(name) = &self.name {
            config = config.name(name);
        }
        if let Some(timeout) = self.peer_timeout {
            config = config.peer_timeout(timeout);
        }
        config
    }

    /// The same flags again, for another process.
    pub fn to_args(&self) -> Vec<OsString> {
        // Joined by `=`, a value that starts with a dash stays a value.
        fn flag(name: &str, value: Option<impl AsRef<OsStr>>) -> Option<OsString> {
            value.map(|value| [name.as_ref(), value.as_ref()].join(OsStr::new("=")))
        }
        let flags = [
            flag("--interface", self.interface.as_ref()),
            flag("--link", self.link.map(|link| link.to_string())),
            flag("--ether-type", self.ether_type.map(|ether_type| format!("{ether_type:#06x}"))),
            flag("--key", self.key.as_ref()),
            self.open.then(|| "--open".into()),
            flag("--hosts", self.hosts.as_ref()),
            flag("--name", self.name.as_ref()),
            flag("--peer-timeout", self.peer_timeout.map(|time| format_duration(time).to_string())),
        ];
        flags.into_iter().flatten().chain((0..self.verbose).map(|_| "-v".into())).collect()
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Flags {
        #[command(flatten)]
        settings: Settings,
    }

    #[test]
    fn every_flag_is_passed_on() {
        let typed = "--interface=-eth --link=udp --ether-type=0x88b7 --key=k --hosts=h --name=n \
                     --peer-timeout=15ms -v -v";
        for typed in [typed, "--open", ""] {
            let typed: Vec<_> = typed.split_whitespace().collect();
            assert_eq!(Flags::try_parse_from(&typed).unwrap().settings.to_args(), typed);
        }
    }
}
