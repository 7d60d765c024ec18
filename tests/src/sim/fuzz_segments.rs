//! The body of the fuzz target for the messages in which streams share a session.

use std::io::IoSlice;

use bytes::Buf;
use rcp_core::{Machine, Nanos, Role, SendMode, Settings};

use super::frames::{self, FIRST_CHUNK};
use super::{Cable, Impostor, Network, addr_of, open};

/// Takes the bytes as a script for a listener's application, and for a peer that has a genuine
/// session and says whatever it likes in it. It must neither panic nor hang.
/// Returns how many bytes the application has read.
pub fn segments(mut script: &[u8]) -> usize {
    let (mut net, settings) = (Network::new(0), Settings { max_peers: 3, ..open() });
    let node = net.add(Cable::default(), |site| site.streams(Role::Listener, &settings));
    let (mut peer, mut streams, mut read) = (None, Vec::new(), 0);
    while let Ok([action, which, size, shift]) = script.try_get_u32().map(u32::to_be_bytes) {
        let amount = usize::from(size % 16) << (shift % 16);
        streams.extend(net[node].accept());
        let stream = streams.iter().nth_back(usize::from(which % 3)).copied();
        match (action % 32, stream) {
            (0..20, _) if net[node].is_closed() && net[node].flows().count() == 0 => {}
            (0..20, _) => {
                // A violation ends a session, and the rest of the script needs another.
                if net[node].flows().count() == 0 {
                    let addr = addr_of(100 + usize::from(which % 2));
                    peer = Impostor::call(&mut net, addr, node.addr(), frames::STREAMS)
                        .map(|impostor| (impostor, [FIRST_CHUNK; 2]));
                }
                let Some((impostor, chunks)) = &mut peer else { continue };
                let channel = usize::from(action % 32 >= 16);
                let message = segment(which, [size, shift], amount);
                let (number, len) = (chunks[channel], message.len() as u32);
                chunks[channel] = number.wrapping_add(1);
                impostor.send(&mut net, &frames::fragment(channel as u8, number, len, &message));
            }
            (20..23, Some(id)) => {
                _ = net[node].write(id, &[IoSlice::new(&vec![7; amount])], SendMode::Now);
            }
            (23..26, Some(id)) => read += net[node].read(id, &mut vec![0; amount][..]).0,
            (26, Some(id)) => net[node].finish(id),
            (27, Some(id)) if size < 128 => net[node].stop_reading(id),
            (27, Some(id)) => net[node].reset(id),
            (28..30, Some(id)) => net[node].release(id),
            (30, _) if amount == 1 => net[node].close(),
            _ => net.run_for(Nanos::from_micros(amount as u64)),
        }
    }
    net[node].close();
    streams.into_iter().for_each(|id| net[node].release(id));
    net[node].abandon();
    net.run_until(Nanos::from_secs(1), |net| net[node].is_finished());
    assert!(!net[node].has_streams(), "a stream is left over");
    read
}

/// A message for one of four streams. Most are well-formed, and have a value near to a true one.
fn segment(which: u8, [size, shift]: [u8; 2], amount: usize) -> Vec<u8> {
    let kind =
        [3, 3, 12, 12, 12, 13, 1, 2, 4, 6, 7, 8, 9, 10, 11, shift % 16][usize::from(which / 16)];
    let value = match kind {
        3 => u32::from(size) << (shift % 9),
        6 | 9 if size > 0 => 0,
        8 => (amount as u32).wrapping_sub(65_536),
        _ => amount as u32,
    };
    let has_data = matches!(kind, 1 | 2 | 12 | 13) || size == 255;
    let data = vec![size; if has_data { amount % 1400 } else { 0 }];
    let value = &value.to_be_bytes()[..if kind < 12 { 4 } else { 0 }];
    [&[kind, 0, 0, 0, which % 4], value, &data].concat()
}
