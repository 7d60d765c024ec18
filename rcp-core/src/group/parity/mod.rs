//! A systematic Reed-Solomon erasure code with a Cauchy matrix. Each row of the matrix gives one
//! parity symbol. Any `n` rows recover any `n` of a block's segments, so one frame can repair a
//! different loss at each member.

mod gf256;

use self::gf256::{add_scaled, inverse, multiply};
use super::block::BLOCK;

/// How many different rows a block has.
pub(super) const ROWS: u8 = (256 - BLOCK) as u8;

fn coefficient(row: u8, column: u8) -> u8 {
    inverse((BLOCK as u8 + row) ^ column)
}

/// Adds part of a symbol to part of a row. In GF(256), doing so again subtracts it.
pub(super) fn mix(parity: &mut [u8], row: u8, column: u8, symbol: &[u8]) {
    add_scaled(parity, symbol, coefficient(row, column));
}

/// Solves for the symbols of `columns`, given as many equally long rows, from which every
/// other symbol has been taken out.
pub(super) fn solve(rows: Vec<(u8, Vec<u8>)>, columns: &[u8]) -> Vec<Vec<u8>> {
    let coefficients =
        |row| columns.iter().map(|column| coefficient(row, *column)).collect::<Vec<_>>();
    let mut equations: Vec<_> =
        rows.into_iter().map(|(row, parity)| (coefficients(row), parity)).collect();
    // Every square part of a Cauchy matrix is invertible, so no pivot is ever zero.
    for column in 0..columns.len() {
        let (pivot_factors, pivot_parity) = std::mem::take(&mut equations[column]);
        let scale = inverse(pivot_factors[column]);
        for (factors, parity) in equations.iter_mut().filter(|(factors, _)| !factors.is_empty()) {
            let factor = multiply(factors[column], scale);
            add_scaled(factors, &pivot_factors, factor);
            add_scaled(parity, &pivot_parity, factor);
        }
        equations[column] = (pivot_factors, pivot_parity);
    }
    let symbol = |(column, (factors, parity)): (usize, (Vec<u8>, Vec<u8>))| {
        let mut symbol = vec![0; parity.len()];
        add_scaled(&mut symbol, &parity, inverse(factors[column]));
        symbol
    };
    equations.into_iter().enumerate().map(symbol).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_rows_repair_as_many_symbols() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let count = rng.usize(1..=64);
            let (columns, rows) =
                (rng.choose_multiple(0..64, count), rng.choose_multiple(0..ROWS, count));
            let symbols: Vec<Vec<u8>> =
                columns.iter().map(|_| (0..40).map(|_| rng.u8(..)).collect()).collect();
            let encode = |row| {
                let mut parity = vec![0; 40];
                columns
                    .iter()
                    .zip(&symbols)
                    .for_each(|(column, symbol)| mix(&mut parity, row, *column, symbol));
                (row, parity)
            };
            assert_eq!(
                solve(rows.into_iter().map(encode).collect(), &columns),
                symbols,
                "seed {seed}"
            );
        }
    }
}
