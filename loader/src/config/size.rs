//! Enclave sizes as users write them.

use std::fmt;
use std::str::FromStr;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

const UNITS: [(char, u64); 4] = [('T', TIB), ('G', GIB), ('M', MIB), ('K', KIB)];

/// A number of bytes. A parsed one is a power of two, as ECREATE demands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_uppercase();
        let (digits, unit) = UNITS
            .iter()
            .find_map(|&(letter, unit)| Some((text.strip_suffix(letter)?, unit)))
            .unwrap_or((&text, 1));
        let count: u64 =
            digits.parse().map_err(|_| "expected a number with K, M, G or T, such as 512M")?;
        let (bytes, next) = count
            .checked_mul(unit)
            .and_then(|bytes| Some((bytes, bytes.checked_next_power_of_two()?)))
            .ok_or("no CPU allows an enclave this large")?;
        if bytes != next {
            return Err(format!("an enclave's size is a power of two; the next is {}", Size(next)));
        }
        Ok(Size(bytes))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match UNITS.iter().find(|(_, unit)| self.0 >= *unit && self.0.is_multiple_of(*unit)) {
            Some((letter, unit)) => write!(f, "{}{letter}", self.0 / unit),
            None => write!(f, "{}", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_power_of_two_reads_back_in_either_case() {
        for size in (0..64).map(|shift| Size(1 << shift)) {
            assert_eq!(size.to_string().parse(), Ok(size));
            assert_eq!(size.to_string().to_lowercase().parse(), Ok(size));
        }
        assert_eq!("2048m".parse(), Ok(Size(2 * GIB)));
    }

    #[test]
    fn bad_sizes_are_explained() {
        for (text, explanation) in [
            ("3G", "the next is 4G"),
            ("0", "power of two"),
            ("", "such as 512M"),
            ("G", "such as 512M"),
            ("1GB", "such as 512M"),
            ("-1G", "such as 512M"),
            ("16777216T", "this large"),
            ("18446744073709551615", "this large"),
        ] {
            assert!(text.parse::<Size>().unwrap_err().contains(explanation), "{text}");
        }
    }
}
