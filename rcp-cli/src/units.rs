//! Sizes, rates and times as people type and read them.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;

/// Bounded so that adding a time to the clock cannot overflow.
const LONGEST_TIME: Duration = Duration::from_secs(366 * 24 * 3600);

/// Reads a number of bytes: `64`, `4k`, `1MiB`, `1.5GB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>() {
        // The parser saturates.
        Ok(ByteSize(u64::MAX)) => Err("the size is too large".into()),
        Ok(ByteSize(bytes)) => Ok(bytes),
        Err(_) => Err("write a size like 64, 4KiB or 1.5GB".into()),
    }
}

/// Reads a rate, as bits a second: `5gbit`, `300mbit`, `100MB/s`.
pub fn parse_rate(text: &str) -> Result<u64, String> {
    let amount = text.strip_suffix("/s").unwrap_or(text);
    let bits = match amount.to_ascii_lowercase().strip_suffix("bit") {
        Some(bits) => parse_size(bits).ok(),
        None if amount.ends_with('B') => parse_size(amount).ok().and_then(|n| n.checked_mul(8)),
        None if amount.ends_with('b') => parse_size(amount).ok(),
        None => None,
    };
    bits.filter(|&bits| bits > 0)
        .ok_or_else(|| "write a rate above zero with its unit, like 5gbit or 100MB/s".into())
}

/// Reads a time: `2s`, `500ms`, `1m30s`, `0`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(time) if time <= LONGEST_TIME => Ok(time),
        Ok(_) => Err("the longest time is a year".into()),
        Err(_) => Err("write a time with its unit, like 2s, 500ms or 100us".into()),
    }
}

/// Reads a time as [`parse_time`] does, and refuses zero.
pub fn parse_positive_time(text: &str) -> Result<Duration, String> {
    Some(parse_time(text)?).filter(|time| !time.is_zero()).ok_or("it must be above zero".into())
}

/// Shows a number of bytes in binary units.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ByteSize(self.0).display().iec().to_string().replace(".0 ", " "))
    }
}

/// Shows bits a second in decimal units.
#[derive(Clone, Copy, Debug)]
pub struct Rate(pub f64);

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            bits if bits >= 1e9 => format!("{:.2} Gb/s", bits / 1e9),
            bits if bits >= 1e6 => format!("{:.1} Mb/s", bits / 1e6),
            bits => format!("{:.1} kb/s", bits / 1e3),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        for (text, bytes) in [("0", 0), ("64", 64), ("4k", 4000), ("1.5MiB", 3 << 19)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "big", "1 mile", "99999999999EiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rates_tell_bits_from_bytes() {
        for text in ["800mbit", "0.8Gbit/s", "800Mb/s", "100MB/s"] {
            assert_eq!(parse_rate(text), Ok(800_000_000), "{text}");
        }
        for text in ["100", "100M", "0mbit", "fast", "bit"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_need_a_unit_and_are_bounded() {
        assert_eq!(parse_time("1.5s"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_time("0"), Ok(Duration::ZERO));
        assert!(parse_positive_time("0s").is_err());
        assert!(parse_time("2").is_err());
        assert!(parse_time("500years").is_err());
    }

    #[test]
    fn figures_are_shown_with_their_unit() {
        assert_eq!(
            [64, 1 << 20, 3 << 19].map(|n| Size(n).to_string()),
            ["64 B", "1 MiB", "1.5 MiB"]
        );
        assert_eq!([4.2e9, 3e8].map(|n| Rate(n).to_string()), ["4.20 Gb/s", "300.0 Mb/s"]);
    }
}
