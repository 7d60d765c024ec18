//! `wireshark/rcp.lua`, run by tshark on what real sockets have put on a cable.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::process::Command;
use std::time::Duration;

use rcp_sys::diagnosis::Prober;
use rcp_sys::lab::{self, Direction, Faults, Ip, Lab};
use rcp_sys::{
    Config, GroupReceiver, GroupSender, Key, LinkKind, RcpListener, RcpSocket, RcpStream, Slow,
};

const DISSECTOR: &str = include_str!("../../../wireshark/rcp.lua");
const ETHERNET_HEADER: usize = 14;
const UDP_HEADERS: usize = ETHERNET_HEADER + 20 + 8;

/// The RCP frames, whole, of some messages, a stream, a refusal, a group with losses and an echo.
fn capture(config: &Config, link: LinkKind) -> Vec<Vec<u8>> {
    let lab = Lab::switch(3).ip(Ip::V4).wire().relays([0, 1]).build().unwrap();
    let config = config.clone().link(link);
    let bind = |host: usize, address, config: &Config| {
        lab[host].run(|| RcpSocket::bind_with(address, config)).unwrap()
    };
    lab[0].relay().start_capture();
    let (near, far) =
        (bind(0, ":7200", &config), [":7000", ":7201"].map(|at| bind(1, at, &config)));
    lab[0].run(|| {
        near.send_to_sync(b"a short message", "h1:7000").unwrap();
        near.send_to_sync(&vec![7; 300_000], "h1:7201").unwrap();
        near.close().unwrap();
    });

    let listener = lab[1].run(|| RcpListener::bind_with(":7300", &config)).unwrap();
    let mut stream = lab[0].run(|| RcpStream::connect_with("h1:7300", &config)).unwrap();
    let (mut accepted, _) = listener.accept().unwrap();
    for written in [&b"a short write"[..], &[8; 20_000]] {
        stream.write_all(written).unwrap();
        stream.flush().unwrap();
        accepted.read_exact(&mut vec![0; written.len()]).unwrap();
    }
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(accepted.read(&mut [0]).unwrap(), 0);

    let stranger = config.clone().key(Key::generate()).peer_timeout(Duration::from_millis(500));
    let refused = bind(0, ":7202", &stranger).send_to_sync(b"x", far[0].local_addr().unwrap());
    assert!(refused.is_err());

    let sender = lab[0].run(|| GroupSender::bind_with("feed", Slow::Wait, &config)).unwrap();
    let _members =
        [1, 2].map(|host| lab[host].run(|| GroupReceiver::join_with("feed", &config)).unwrap());
    sender.wait_for_count(2, Duration::from_secs(60)).unwrap();
    lab[1]
        .relay()
        .set_faults(Direction::ToHost, Faults { seed: 1, loss: 0.1, ..Faults::default() });
    sender.send(&vec![9; 500_000][..]).unwrap();
    sender.flush().unwrap();
    lab[0].run(|| {
        let mut prober = Prober::open(&config, Duration::from_secs(10)).unwrap();
        let host = prober.locate("h2").unwrap();
        assert!(!prober.find(&[&host]).unwrap().concat().is_empty());
    });

    let mut frames = Direction::BOTH.map(|way| lab[0].relay().take_capture(way)).concat();
    frames.retain(|frame| match link {
        LinkKind::Udp => frame[12..14] == [0x08, 0] && frame[23] == 17,
        _ => frame[12..14] == [0x88, 0xB5],
    });
    // The two directions were captured apart. Hellos come first, and then welcomes.
    let start = if link == LinkKind::Udp { UDP_HEADERS } else { ETHERNET_HEADER };
    frames.sort_by_key(|frame| frame[start + 2].min(4));
    frames
}

/// For each frame, the values that tshark shows for these fields.
fn tshark<const N: usize>(frames: &[Vec<u8>], fields: [&str; N]) -> Vec<[String; N]> {
    const PCAP_OF_ETHERNET: [u32; 6] = [0xA1B2_C3D4, 0x0004_0002, 0, 0, 0x4_0000, 1];
    let mut pcap = PCAP_OF_ETHERNET.map(u32::to_le_bytes).concat();
    for frame in frames {
        pcap.extend([0, 0, frame.len() as u32, frame.len() as u32].map(u32::to_le_bytes).concat());
        pcap.extend(frame);
    }
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("rcp.pcap"), pcap).unwrap();
    fs::write(home.path().join("rcp.lua"), DISSECTOR).unwrap();
    let output = Command::new("tshark")
        .current_dir(&home)
        .env("HOME", home.path())
        .args(["-n", "-r", "rcp.pcap", "-X", "lua_script:rcp.lua"])
        // Wireshark gives a few of the ports that `:0` draws to other protocols.
        .args(["-d", "udp.port==32768-60999,rcp", "-o", "rcp.verify:TRUE", "-T", "fields"])
        .args(fields.iter().flat_map(|field| ["-e", field]))
        .output()
        .expect("tshark is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let row = |line: &str| line.split('\t').map(Into::into).collect::<Vec<_>>().try_into().unwrap();
    let rows: Vec<_> = String::from_utf8(output.stdout).unwrap().lines().map(row).collect();
    assert_eq!(rows.len(), frames.len());
    rows
}

#[test]
#[ignore = "needs tshark"]
fn every_kind_of_frame_is_dissected_on_both_links_open_and_keyed() {
    lab::test(|| {
        let (open, keyed) = (Config::new().open(), Config::new().key(Key::generate()));
        for (link, start) in [(LinkKind::Packet, ETHERNET_HEADER), (LinkKind::Udp, UDP_HEADERS)] {
            for (config, is_open) in [(&open, true), (&keyed, false)] {
                let frames = capture(config, link);
                let fields =
                    ["rcp.kind", "rcp.len", "_ws.expert.message", "rcp.message", "_ws.col.Info"];
                let rows = tshark(&frames, fields);
                for (frame, [kind, len, complaint, _, info]) in frames.iter().zip(&rows) {
                    let expected = [frame[start + 2].into(), frame.len() - start];
                    assert_eq!(
                        [kind.clone(), len.clone()],
                        expected.map(|it| it.to_string()),
                        "{info}"
                    );
                    assert_eq!(complaint, "", "{info}");
                }
                let kinds: BTreeSet<_> = rows.iter().map(|row| &row[0]).collect();
                assert_eq!(kinds.len(), 9, "{kinds:?}");

                let message = hex::encode("a short message");
                assert_eq!(rows.iter().any(|row| row[3] == message), is_open);
                let says = |word: &str| rows.iter().any(|row| row[4].contains(word));
                for word in [
                    "Ping",
                    "Request to send",
                    "Clear to send",
                    "/300000",
                    "Close",
                    "Report",
                    "Parity",
                    ":Open",
                    ":Accept",
                    ":Finish",
                ] {
                    assert_eq!(says(word), is_open, "{word} on {link}");
                }
                assert_eq!(says("Encrypted="), !is_open);
                let writes = tshark(&frames, ["rcp.stream.data"]);
                for start in [&b"a short write"[..], &[8; 100]].map(hex::encode) {
                    assert_eq!(writes.iter().any(|[data]| data.starts_with(&start)), is_open);
                }
            }
        }
    });
}

#[test]
#[ignore = "needs tshark"]
fn damaged_frames_are_flagged_and_never_break_the_dissector() {
    lab::test(|| {
        let mut frames = capture(&Config::new().open(), LinkKind::Packet);
        let mut random = fastrand::Rng::with_seed(1);
        // The magic, the kind, the flags and the length say what is a frame at all.
        let (framing, harmless) = frames.split_at_mut(100);
        for frame in framing.iter_mut() {
            frame[ETHERNET_HEADER + random.choice([2, 3, 8, 9]).unwrap()] ^= 1 << random.u8(..8);
        }
        for frame in harmless.iter_mut() {
            let at = random.usize(ETHERNET_HEADER + 10..frame.len().min(70));
            frame[at] ^= 1 << random.u8(..8);
        }
        for (index, [complaint]) in tshark(&frames, ["_ws.expert.message"]).iter().enumerate() {
            assert!(!complaint.contains("Lua"), "{complaint}");
            assert!(index < 100 || complaint.contains("Wrong checksum"), "{index}: {complaint}");
        }
    });
}
