//! The binary form of `numeric`: a header of four 16-bit numbers, and then digits in base 10,000.
//! The header has their count, the power of 10,000 of the first, the sign and the scale.

const BASE: u16 = 10_000;
const DECIMALS_PER_DIGIT: usize = 4;
const POSITIVE: u16 = 0;
const NEGATIVE: u16 = 0x4000;
pub(super) const NAN: [u8; 2] = 0xC000_u16.to_be_bytes();
/// Longer texts go as text, which keeps the header's numbers in range.
const MAX_TEXT_BYTES: usize = 1000;

/// Whether the text is digits, perhaps with a sign and a point.
pub(super) fn is_plain(text: &str) -> bool {
    let (whole, fraction) = split(text.strip_prefix('-').unwrap_or(text));
    let are_digits = |part: &[u8]| part.iter().all(u8::is_ascii_digit);
    text.len() <= MAX_TEXT_BYTES && !whole.is_empty() && are_digits(whole) && are_digits(fraction)
}

fn split(unsigned: &str) -> (&[u8], &[u8]) {
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    (whole.as_bytes(), fraction.as_bytes())
}

/// Appends the number that has this text, which [`is_plain`]. The server drops needless zeros.
pub(super) fn encode(text: &str, out: &mut Vec<u8>) {
    let unsigned = text.strip_prefix('-');
    let sign = if unsigned.is_some() { NEGATIVE } else { POSITIVE };
    let (whole, fraction) = split(unsigned.unwrap_or(text));
    let whole_digits = whole.len().div_ceil(DECIMALS_PER_DIGIT);
    let digits = whole_digits + fraction.len().div_ceil(DECIMALS_PER_DIGIT);
    for number in [digits as u16, whole_digits as u16 - 1, sign, fraction.len() as u16] {
        out.extend(number.to_be_bytes());
    }
    let value = |decimals: &[u8]| {
        decimals.iter().fold(0, |sum, &decimal| sum * 10 + u16::from(decimal - b'0'))
    };
    for decimals in whole.rchunks(DECIMALS_PER_DIGIT).rev() {
        out.extend(value(decimals).to_be_bytes());
    }
    for decimals in fraction.chunks(DECIMALS_PER_DIGIT) {
        let missing = (DECIMALS_PER_DIGIT - decimals.len()) as u32;
        out.extend((value(decimals) * 10_u16.pow(missing)).to_be_bytes());
    }
}

/// The number times ten to the `scale`. `None` unless that is a whole number of 128 bits.
pub(super) fn decode(cell: &[u8], scale: u8) -> Option<i128> {
    let (words, _) = cell.as_chunks::<2>();
    let [_count, weight, sign, _scale, digits @ ..] = words else { return None };
    let mut magnitude: i128 = 0;
    for (place, digit) in (0..).zip(digits) {
        let power = i32::from(i16::from_be_bytes(*weight)) - place;
        let exponent = power * DECIMALS_PER_DIGIT as i32 + i32::from(scale);
        magnitude =
            magnitude.checked_add(times_power_of_ten(u16::from_be_bytes(*digit), exponent)?)?;
    }
    match u16::from_be_bytes(*sign) {
        POSITIVE => Some(magnitude),
        NEGATIVE => Some(-magnitude),
        _ => None,
    }
}

/// `None` if that overflows or leaves a fraction.
fn times_power_of_ten(digit: u16, exponent: i32) -> Option<i128> {
    if digit == 0 || digit >= BASE {
        return (digit == 0).then_some(0);
    }
    if exponent >= 0 {
        return i128::from(digit).checked_mul(10_i128.checked_pow(exponent.unsigned_abs())?);
    }
    let divisor = 10_u16.checked_pow(exponent.unsigned_abs())?;
    digit.is_multiple_of(divisor).then(|| i128::from(digit / divisor))
}

#[cfg(test)]
#[test]
fn a_number_survives_encoding_and_decoding() {
    let through = |text: &str, scale| {
        let mut cell = Vec::new();
        assert!(is_plain(text));
        encode(text, &mut cell);
        decode(&cell, scale)
    };
    assert_eq!(through("-12345.678", 3), Some(-12_345_678));
    assert_eq!(through("0.00", 2), Some(0));
    assert_eq!(through("10000", 5), Some(1_000_000_000));
    assert_eq!(through(&format!("{0}.{0}", "9".repeat(19)), 19), Some(10_i128.pow(38) - 1));
    assert_eq!(through("1.235", 2), None);
    assert!(!["NaN", "1e5", "", "-", ".5"].into_iter().any(is_plain));
}
