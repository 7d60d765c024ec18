//! Data that shrinks is compressed when the network is the limit.

use std::fmt::Write;

use rcp_sys::lab::{Direction, Rate};

use crate::rack::{self, MIB};

#[test]
fn text_is_compressed_behind_a_slow_link_and_noise_is_not() {
    rack::test(2, |rack| {
        rack.host(0)
            .limit(
                Direction::FromHost,
                Rate { bits_per_second: 50_000_000, queue_bytes: 256 << 10 },
            )
            .unwrap();
        let mut text = String::new();
        (0..2_000_000).for_each(|number| writeln!(text, "this is line {number}").unwrap());
        rack.write("text", &text);
        let sent = rack.cast("text", "");
        assert_eq!(
            (sent.number("bytes"), &sent.json()["travel"]),
            (text.len(), &"multicast".into())
        );
        assert!(
            sent.number("sent_bytes").max(rack.bytes_on_the_wire()) < text.len() / 2,
            "{sent:?}"
        );

        rack.write_noise("noise", 8 * MIB);
        assert!((8 * MIB..8 * MIB + 10_000).contains(&rack.cast("noise", "").number("sent_bytes")));
    });
}

#[test]
fn a_latecomer_fetches_the_compressed_batches_whose_beginning_it_has_missed() {
    rack::test(2, |rack| {
        let mut text = String::new();
        (0..2_000_000_u64).for_each(|it| writeln!(text, "line {}", it * it % 1_000_003).unwrap());
        rack.write("text", &text);
        let first = rack.recv(1, "");
        let sender = rack.send("--to h1,h2 --max-wait 3s --max-rate 10mbit text");
        rack.await_staged(1, MIB);
        let sent = rack::all_end_with([rack.recv(2, ""), first, sender], 0).remove(2);
        (1..=2).for_each(|host| rack.assert_has(host, "text"));
        assert!(
            sent.number("catch_up_bytes") >= MIB && sent.number("sent_bytes") < text.len(),
            "{sent:?}"
        );
    });
}
