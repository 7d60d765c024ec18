//! Arithmetic in GF(256), modulo x^8 + x^4 + x^3 + x^2 + 1. Addition is exclusive or.

pub(super) const fn multiply(mut a: u8, mut b: u8) -> u8 {
    let mut product = 0;
    while b != 0 {
        product ^= a * (b & 1);
        a = (a << 1) ^ (0x1D * (a >> 7));
        b >>= 1;
    }
    product
}

/// For each factor, its products with every low nibble and with every high one.
static NIBBLE_PRODUCTS: [[[u8; 16]; 2]; 256] = {
    let (mut table, mut entry) = ([[[0; 16]; 2]; 256], 0);
    while entry < 256 * 16 {
        let (factor, nibble) = (entry / 16, entry % 16);
        table[factor][0][nibble] = multiply(factor as u8, nibble as u8);
        table[factor][1][nibble] = multiply(factor as u8, (nibble as u8) << 4);
        entry += 1;
    }
    table
};

/// Two generates the field, and the inverse of its `n`th power is its `255 - n`th.
static INVERSES: [u8; 256] = {
    const HALF: u8 = 0x8E;
    let (mut table, mut power, mut inverse) = ([0; 256], 1, 1);
    while table[power as usize] == 0 {
        table[power as usize] = inverse;
        (power, inverse) = (multiply(power, 2), multiply(inverse, HALF));
    }
    table
};

pub(super) fn inverse(value: u8) -> u8 {
    INVERSES[usize::from(value)]
}

/// Adds `factor` times `source` to the start of `target`, which must be at least as long.
pub(super) fn add_scaled(target: &mut [u8], source: &[u8], factor: u8) {
    let products @ [low, high] = &NIBBLE_PRODUCTS[usize::from(factor)];
    let done = vector::add_scaled(target, source, products);
    for (target, byte) in target[done..].iter_mut().zip(&source[done..]) {
        *target ^= low[usize::from(byte & 15)] ^ high[usize::from(byte >> 4)];
    }
}

#[cfg(target_arch = "x86_64")]
mod vector {
    use std::arch::x86_64::{__m256i, _mm256_and_si256, _mm256_set1_epi8};
    use std::arch::x86_64::{_mm256_shuffle_epi8, _mm256_srli_epi64, _mm256_xor_si256};

    use zerocopy::transmute;

    /// Does as many whole vectors as it can, and returns how many bytes that is.
    #[allow(unsafe_code)]
    pub fn add_scaled(target: &mut [u8], source: &[u8], products: &[[u8; 16]; 2]) -> usize {
        if !is_x86_feature_detected!("avx2") {
            return 0;
        }
        // SAFETY: the function is safe code, and the processor has the feature that it needs.
        unsafe { with_avx2(target, source, products) }
    }

    #[target_feature(enable = "avx2")]
    fn with_avx2(target: &mut [u8], source: &[u8], &[low, high]: &[[u8; 16]; 2]) -> usize {
        let (low, high): (__m256i, __m256i) = (transmute!([low, low]), transmute!([high, high]));
        let (nibble, sources) = (_mm256_set1_epi8(15), source.as_chunks::<32>().0);
        for (target, source) in target.as_chunks_mut::<32>().0.iter_mut().zip(sources) {
            let source: __m256i = transmute!(*source);
            let of_low = _mm256_shuffle_epi8(low, _mm256_and_si256(source, nibble));
            let of_high =
                _mm256_shuffle_epi8(high, _mm256_and_si256(_mm256_srli_epi64(source, 4), nibble));
            *target = transmute!(_mm256_xor_si256(
                transmute!(*target),
                _mm256_xor_si256(of_low, of_high)
            ));
        }
        size_of_val(sources)
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod vector {
    pub fn add_scaled(_: &mut [u8], _: &[u8], _: &[[u8; 16]; 2]) -> usize {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_but_zero_has_its_inverse() {
        assert_eq!(multiply(0x80, 2), 0x1D);
        (1..=255).for_each(|value| assert_eq!(multiply(value, inverse(value)), 1, "{value}"));
    }

    #[test]
    fn slices_agree_with_single_products() {
        let source: Vec<u8> = (0..=255).chain(0..13).collect();
        for factor in 0..=255 {
            let mut target = vec![0x55; 300];
            add_scaled(&mut target, &source, factor);
            let expected =
                source.iter().map(|byte| 0x55 ^ multiply(*byte, factor)).chain([0x55; 31]);
            assert!(target.into_iter().eq(expected), "{factor}");
        }
    }
}
