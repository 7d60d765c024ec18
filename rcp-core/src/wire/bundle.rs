//! Bundles: short messages back to back, each behind a length of one or two bytes.

use std::ops::Range;

use crate::Message;

const LONG_PREFIX: u8 = 0x80;

/// The bytes that a message of `len` takes in a bundle.
#[inline]
pub(crate) fn bundled_len(len: usize) -> usize {
    len + if len < LONG_PREFIX.into() { 1 } else { 2 }
}

/// Fills `target`, which has the message's bundled length.
#[inline(always)]
pub(crate) fn write(message: &Message<'_>, target: &mut [u8]) {
    let len = message.len();
    let (prefix, payload) = target.split_at_mut(target.len() - len);
    match prefix {
        [short] => *short = len as u8,
        long => long.copy_from_slice(&[LONG_PREFIX | (len >> 8) as u8, len as u8]),
    }
    message.copy_to(payload);
}

/// Where the payload of the message that starts at `at` lies, if a whole one starts there.
#[inline(always)]
pub(crate) fn payload_at(bundle: &[u8], at: usize) -> Option<Range<usize>> {
    let first = *bundle.get(at)?;
    let (start, len) = match first.checked_sub(LONG_PREFIX) {
        None => (at + 1, first.into()),
        Some(high) => (at + 2, usize::from(u16::from_be_bytes([high, *bundle.get(at + 1)?]))),
    };
    (start + len <= bundle.len()).then_some(start..start + len)
}

/// Whether the bundle ends where a message does.
#[inline]
pub(crate) fn is_valid(bundle: &[u8]) -> bool {
    let mut at = 0;
    while let Some(payload) = payload_at(bundle, at) {
        at = payload.end;
    }
    at == bundle.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_take_one_byte_below_128_and_two_from_there() {
        for (len, prefix) in
            [(0, &[0][..]), (127, &[127]), (128, &[0x80, 128]), (0x1234, &[0x92, 0x34])]
        {
            let mut bundle = vec![0; bundled_len(len)];
            write(&Message::Slice(&vec![9; len]), &mut bundle);
            assert_eq!(&bundle[..prefix.len()], prefix);
            assert_eq!(payload_at(&bundle, 0), Some(prefix.len()..bundle.len()));
        }
    }

    #[test]
    fn a_cut_bundle_is_not_valid() {
        assert!(is_valid(b"\x01a\0\x02bc"));
        assert!(!is_valid(b"\x01a\x02b"));
        assert!(!is_valid(b"\x80"));
    }
}
