//! Whole frames, byte for byte, and a keyed peer that is written from the specification alone.

use aegis::aegis128x4::Aegis128X4;
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk};
use bytes::Buf;
use insta::assert_snapshot;
use rcp_core::group::Slow;
use rcp_core::query::{Origin, Question, Target, Topic};
use rcp_core::{Channel, Nanos, Port, SendMode};
use rcp_tests::sim::frames::{self, FIRST_CHUNK, FIRST_FRAME, HEADER_LEN, Header, flag, kind};
use rcp_tests::sim::{Cable, Network, Packet, addr_of, keyed, open};

/// A frame as header, body and checksum.
fn spelt_out(frame: &[u8]) -> String {
    let (body, checksum) = frame[HEADER_LEN..].split_at(frame.len() - HEADER_LEN - 4);
    [&frame[..HEADER_LEN], body, checksum].map(hex::encode).join(" ")
}

/// Hello, welcome, ping, acknowledgement, a bundle, its acknowledgement, close and refusal.
#[test]
fn an_open_session_has_these_frames() {
    let mut net = Network::new(1);
    let [a, b] = net.sockets(&open());
    net.capture();
    let (channel, mode) = (Channel::ordered(3), SendMode::AckNow);
    net[a].send(b.addr(), channel, &b"hello".into(), mode).unwrap();
    net[a].close();
    net.run_for(Nanos::from_millis(1));
    let frames = Vec::from_iter(net.capture().iter().map(|sent| spelt_out(&sent.bytes)));
    assert_snapshot!(frames.join("\n"));
}

/// The query, the open answer and the signed one.
#[test]
fn a_name_is_found_with_these_frames() {
    let question = Question { topic: Topic::node("Node1"), nonce: *b"12345678" };
    let mut frames = vec![question.query(Port(40_000), Target::Shared(Port(0)))];
    Network::new(1).add(Cable::default(), |site| {
        frames.extend([open(), keyed()].map(|settings| {
            let asker = Target::Owned(Port(40_000));
            let maker = (
                site.links[0].source_address(),
                Origin { id: *b"abcdefgh", interface: 1, multihomed: 1 },
            );
            question.answer(site.port, asker, maker, settings.key.as_ref())
        }));
        site.messages(&open())
    });
    assert_snapshot!(Vec::from_iter(frames.iter().map(|frame| spelt_out(frame))).join("\n"));
}

/// From the join message on, without pings and bare acknowledgements: join, start, a report,
/// last data, a poll of all, the acker's report, end and close.
#[test]
fn a_group_has_these_frames() {
    let mut net = Network::new(1);
    let sender = net.sender(Cable::default(), Slow::Wait, &open());
    net.member(Cable::default(), &open());
    net.capture();
    net.run_for(Nanos::from_millis(1));
    net[sender].send(Channel::DEFAULT, &b"tick".into(), SendMode::Now).unwrap();
    let mark = net[sender].start_flush();
    net.run_until(Nanos::from_millis(1), |net| net[sender].is_flushed(mark));
    net[sender].close();
    net.run_for(Nanos::from_micros(500));
    let mut frames = net.capture();
    frames.retain(|sent| match Header::of(&sent.bytes) {
        Header { kind: kind::SESSION, flags, .. } => {
            let ack_len = if flags & flag::HAS_ACK == 0 { 0 } else { 13 };
            !matches!(frames::body(&sent.bytes)[ack_len..], [] | [1])
        }
        header => header.kind == kind::GROUP,
    });
    assert_snapshot!(Vec::from_iter(frames.iter().map(|sent| spelt_out(&sent.bytes))).join("\n"));
}

/// The cipher for the first frame of a session's first path, which has this header.
fn first_frame_cipher(secret: &[u8; 32], header: &[u8]) -> Aegis128X4<16> {
    let (secret, mut key) = (Prk::new_less_safe(HKDF_SHA256, secret), [0; 32]);
    secret.expand(&[b"rcp frames"], HKDF_SHA256).unwrap().fill(&mut key).unwrap();
    let nonce = [&[0], &header[1..8], &u64::from(FIRST_FRAME).to_be_bytes()].concat();
    Aegis128X4::new(key.first_chunk().unwrap(), nonce.first_chunk().unwrap())
}

#[test]
fn a_second_implementation_of_the_keys_is_understood() {
    let (mut net, settings, caller, id) = (Network::new(1), keyed(), addr_of(9), 0x0102_0304);
    let [responder] = net.sockets(&settings);
    net.capture();
    let mut exchange = |frame: Vec<u8>| {
        net.inject(Packet { from: caller, to: responder.addr(), bytes: frame.into() });
        net.run_for(Nanos::from_micros(100));
        net.capture().remove(0).bytes
    };

    let builder = snow::Builder::new("Noise_NNpsk0_25519_AESGCM_SHA256".parse().unwrap());
    let builder = builder.psk(0, settings.key.as_ref().unwrap().expose()).unwrap();
    let prologue = b"RCP\x02\x01\x02\x03\x04\x1b\x58\x1b\x58";
    let mut noise = builder.prologue(prologue).unwrap().build_initiator().unwrap();
    let (hello, mut buffer) = (frames::hello(id, 1, caller, responder.addr()), [0; 512]);
    let len = noise.write_message(&hello, &mut buffer).unwrap();
    let header = Header { flags: flag::KEYED, ..Header::new(kind::HELLO, id) };
    let welcome = exchange(header.frame(&buffer[..len]));
    let len = noise.read_message(frames::body(&welcome), &mut buffer).unwrap();
    let (terms, addresses) = (&buffer[4..14], &buffer[22..len]);
    assert_eq!(hex::encode(terms), "0400000005dc08000032");
    assert_eq!(addresses, [&[1][..], &responder.addr().host.bytes, &[0; 2 + 15 * 19 + 1]].concat());
    let (sending, receiving) = noise.dangerously_get_raw_split();

    let mut body = frames::fragment(0, FIRST_CHUNK, 5, b"hello");
    let session = (&buffer[..]).get_u32();
    let header = Header { kind: kind::SESSION, session, number: FIRST_FRAME, ..header };
    let header = header.bytes(HEADER_LEN + body.len() + 16);
    let tag = first_frame_cipher(&sending, &header).encrypt_in_place(&mut body, &[]);
    let answer = exchange([header, body, tag.into()].concat());

    let (header, sealed) = answer.split_at(HEADER_LEN);
    let (body, tag) = sealed.split_last_chunk().unwrap();
    assert_eq!(Header::of(header).flags, flag::KEYED | flag::HAS_ACK);
    let ack = first_frame_cipher(&receiving, header).decrypt(body, tag, &[]).unwrap();
    assert_eq!(hex::encode(ack), "ffffff0000010002ffff800000");
    assert_eq!(net.receive(responder), Some(("hello".into(), caller)));
}
