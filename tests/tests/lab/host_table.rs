//! The host table: the system's, which other programs share, and one that is named.

use std::fs;

use nix::mount::{MsFlags, mount};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use rcp_sys::{HostTableError, LinkKind};

use crate::bed::{Bed, PORT, Setup};
use crate::support::*;

const SYSTEM_TABLE: &str = "/etc/ethers";
const ODD_TABLE: &str = "\
    02:00:00:00:00:02 twice\n\
    02:00:00:00:00:03 twice\n\
    02:00:00:00:00:03 listed eth0 in rack 4\n\
    02:00:00:00:00:09 198.18.0.9\n\
    ff:ff:ff:ff:ff:ff broadcast\n\
    80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:0b:0c h1\n\
    02:00:00:00:00:07\n\
    +\n";

/// Hides the machine's `/etc` from this thread, whose mounts are its own.
fn empty_etc() {
    mount(Some("etc"), "/etc", Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
}

fn assert_binds_on_every_link(bed: &Bed) {
    for link in [LinkKind::Packet, LinkKind::Udp] {
        bed.near.socket_with(PORT, |config| config.link(link));
    }
}

#[test]
fn the_table_comes_before_the_link() {
    Setup::PACKET.test(|bed| {
        let table = tempfile::NamedTempFile::new().unwrap();
        fs::write(&table, "\u{feff}# rack 1\r\n\r\nH1\t2-0-0-0-0-3 # moved\r\n").unwrap();
        let near = bed.near.socket_with(0, |config| config.hosts_file(table.path()));
        let (_named_h1, listed) = (bed.far.socket(PORT), bed.third.socket(PORT));
        near.send_to_sync(b"by table", "h1:7000").unwrap();
        assert_receives(&listed, b"by table");
    });
}

#[test]
fn an_odd_system_table_matters_only_to_a_name_with_two_addresses() {
    Setup::PACKET.test(|bed| {
        empty_etc();
        fs::write(SYSTEM_TABLE, ODD_TABLE).unwrap();
        assert_binds_on_every_link(bed);
        let (near, _far, to) = bed.sockets();
        assert_eq!(near.resolve("listed:7000").unwrap(), bed.third.addr(PORT));
        assert_eq!(near.resolve("h1:7000").unwrap(), to);
        let error: HostTableError = failure(near.resolve("twice:7000"));
        assert_mentions(&error, &["/etc/ethers:2", "line 1", "\"twice\""]);
    });
}

#[test]
fn a_system_table_that_cannot_be_read_stops_nothing() {
    Setup::PACKET.test(|bed| {
        empty_etc();
        fs::create_dir(SYSTEM_TABLE).unwrap();
        let (near, far, to) = bed.sockets();
        assert_eq!(near.resolve("h1:7000").unwrap(), to);
        drop(far);

        // To open this would take for ever.
        fs::remove_dir(SYSTEM_TABLE).unwrap();
        mkfifo(SYSTEM_TABLE, Mode::S_IRWXU).unwrap();
        assert_binds_on_every_link(bed);
    });
}

#[test]
fn a_named_table_stops_a_bind_only_for_a_bad_line_and_where_it_is_used() {
    Setup::PACKET.test(|bed| {
        let table = tempfile::NamedTempFile::new().unwrap();
        let config = bed.near.settings.config().hosts_file(table.path());
        let path = table.path().to_str().unwrap();

        fs::write(&table, "02:00:00:00:00:02 h1\n+\n02:00:00:00:00:03 h1\n").unwrap();
        let near = bed.near.try_socket(0, &config).unwrap();
        let error: HostTableError = failure(near.resolve("h1:7000"));
        assert_mentions(&error, &[&format!("{path}:3"), "line 1", "\"h1\""]);

        fs::write(&table, "\n02:00:00:00:02 h1\n").unwrap();
        let error: HostTableError = failure(bed.near.try_socket(0, &config));
        assert_mentions(&error, &[&format!("{path}:2")]);
        bed.near.try_socket(0, &config.link(LinkKind::Udp)).unwrap();
    });
}
