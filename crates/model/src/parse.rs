//! Parses values from the text that [`crate::text`] and the databases write.
//!
//! Nothing is rounded: each function gives `None` unless the text is exactly a value of the type.

use std::str::FromStr;

use chrono::NaiveDate;

use crate::types::{NANOS_PER_SECOND, SECONDS_PER_DAY};

/// The most digits that a 128-bit decimal holds.
const MAX_PRECISION: u8 = 38;
/// The digits after the point of a time in nanoseconds.
const NANO_DIGITS: u8 = 9;
const MAX_OFFSET_HOURS: u32 = 14;

/// Parses `t`, `true` or `1`, and `f`, `false` or `0`, in any letter case.
pub(crate) fn boolean(text: &str) -> Option<bool> {
    let is_any_of = |words: [&str; 3]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_any_of(["t", "true", "1"]) {
        Some(true)
    } else if is_any_of(["f", "false", "0"]) {
        Some(false)
    } else {
        None
    }
}

/// Parses a whole number. It may be written as a decimal, such as `7.00`, or as a boolean.
pub(crate) fn integer<T: TryFrom<i128> + FromStr>(text: &str) -> Option<T> {
    if let Ok(value) = text.parse() {
        return Some(value);
    }
    let value = match decimal(text, MAX_PRECISION, 0) {
        Some(value) => value,
        None => i128::from(boolean(text)?),
    };
    value.try_into().ok()
}

/// Parses a 32-bit float. It refuses a number that is too large, which Rust would make infinite.
pub(crate) fn float32(text: &str) -> Option<f32> {
    let value: f32 = text.parse().ok()?;
    let overflowed = value.is_infinite() && text.contains(|c: char| c.is_ascii_digit());
    if overflowed { None } else { Some(value) }
}

/// Parses a decimal, with or without an exponent. Returns its value times ten to the `scale`.
pub(crate) fn decimal(text: &str, precision: u8, scale: u8) -> Option<i128> {
    let (is_negative, unsigned) = match text.strip_prefix('-') {
        Some(rest) => (true, rest),
        None => (false, text),
    };
    let (mantissa, exponent) = match unsigned.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i16>().ok()?),
        None => (unsigned, 0),
    };
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let fraction = fraction.trim_end_matches('0');
    let without_point = append_digits(append_digits(0, whole)?, fraction)?;
    let shift = i64::from(scale) + i64::from(exponent) - fraction.len() as i64;
    let magnitude = times_power_of_ten(without_point, shift)?;
    if magnitude >= 10_i128.checked_pow(precision.into())? {
        return None;
    }
    Some(if is_negative { -magnitude } else { magnitude })
}

/// The number that `value` becomes with these decimal digits written after it.
#[inline]
fn append_digits(mut value: i128, digits: &str) -> Option<i128> {
    for digit in digits.bytes() {
        if !digit.is_ascii_digit() {
            return None;
        }
        value = value.checked_mul(10)?.checked_add(i128::from(digit - b'0'))?;
    }
    Some(value)
}

/// Multiplies by ten to the `exponent`. `None` if that overflows or leaves a fraction.
#[inline]
fn times_power_of_ten(value: i128, exponent: i64) -> Option<i128> {
    let power = 10_i128.checked_pow(u32::try_from(exponent.unsigned_abs()).ok()?)?;
    if exponent >= 0 {
        value.checked_mul(power)
    } else if value % power == 0 {
        Some(value / power)
    } else {
        None
    }
}

/// Parses a field of a date or time, which has at most nine digits. No digits are zero.
fn field(digits: &[u8]) -> Option<u32> {
    let mut value = 0;
    for digit in digits {
        if !digit.is_ascii_digit() {
            return None;
        }
        value = value * 10 + u32::from(digit - b'0');
    }
    Some(value)
}

/// Parses a date into days since 1970. A time of day may follow, if it is midnight.
pub(crate) fn date(text: &str) -> Option<i32> {
    let parsed = DateTime::parse(text, 0)?;
    if parsed.nanos == 0 { Some(parsed.days) } else { None }
}

/// A date of the years 1 to 9999, perhaps with a time of day and an offset from UTC.
pub(crate) struct DateTime {
    /// Since 1970.
    days: i32,
    /// Since midnight.
    nanos: i64,
    /// Zero if the text has no offset.
    pub(crate) offset_minutes: i16,
}

impl DateTime {
    /// Parses `YYYY-MM-DD[Thh:mm:ss[.fff][offset]]`, where a space may stand for the `T`.
    pub(crate) fn parse(text: &str, fraction_digits: u8) -> Option<Self> {
        let (date, rest) = text.split_at_checked("YYYY-MM-DD".len())?;
        let days = days_since_1970(date)?;
        if rest.is_empty() {
            return Some(Self { days, nanos: 0, offset_minutes: 0 });
        }
        let rest = rest.strip_prefix(['T', ' '])?;
        let zone_start = rest.bytes().position(|byte| matches!(byte, b'+' | b'-' | b'Z' | b' '));
        let (clock, zone) = rest.split_at(zone_start.unwrap_or(rest.len()));
        let offset_minutes = if zone.is_empty() { 0 } else { offset(zone.trim_start())? };
        Some(Self { days, nanos: time(clock, fraction_digits)?, offset_minutes })
    }

    /// The time since 1970 in UTC, in units of which a second has `units_per_second`.
    pub(crate) fn since_1970(&self, units_per_second: i64) -> i64 {
        let offset_seconds = i64::from(self.offset_minutes) * 60;
        let midnight_seconds = i64::from(self.days) * SECONDS_PER_DAY - offset_seconds;
        let nanos_per_unit = NANOS_PER_SECOND / units_per_second;
        midnight_seconds * units_per_second + self.nanos / nanos_per_unit
    }
}

/// Parses `YYYY-MM-DD`.
#[inline]
fn days_since_1970(date: &str) -> Option<i32> {
    let &[y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2] = date.as_bytes() else { return None };
    let year = field(&[y1, y2, y3, y4])?;
    if year == 0 {
        return None;
    }
    let month = field(&[m1, m2])?;
    let day = field(&[d1, d2])?;
    Some(NaiveDate::from_ymd_opt(year as i32, month, day)?.to_epoch_days())
}

/// Parses an offset from UTC into minutes: `Z`, `+hh`, `+hhmm` or `+hh:mm`.
fn offset(zone: &str) -> Option<i16> {
    let (sign, hours, minutes) = match *zone.as_bytes() {
        [b'Z'] => return Some(0),
        [sign, h1, h2] => (sign, field(&[h1, h2])?, 0),
        [sign, h1, h2, b':', m1, m2] | [sign, h1, h2, m1, m2] => {
            (sign, field(&[h1, h2])?, field(&[m1, m2])?)
        }
        _ => return None,
    };
    if hours > MAX_OFFSET_HOURS || minutes > 59 {
        return None;
    }
    let total_minutes = (hours * 60 + minutes) as i16;
    match sign {
        b'+' => Some(total_minutes),
        b'-' => Some(-total_minutes),
        _ => None,
    }
}

/// Parses `hh:mm:ss[.fff]` into nanoseconds since midnight, if it needs no more than
/// `fraction_digits` after the point.
pub(crate) fn time(text: &str, fraction_digits: u8) -> Option<i64> {
    let (clock, rest) = text.split_at_checked("hh:mm:ss".len())?;
    let &[h1, h2, b':', m1, m2, b':', s1, s2] = clock.as_bytes() else { return None };
    let hours = field(&[h1, h2])?;
    let minutes = field(&[m1, m2])?;
    let seconds = field(&[s1, s2])?;
    if hours > 23 || minutes > 59 || seconds > 59 {
        return None;
    }
    let fraction = if rest.is_empty() { "" } else { rest.strip_prefix('.')? };
    let fraction = fraction.trim_end_matches('0');
    if fraction.len() > usize::from(fraction_digits.min(NANO_DIGITS)) {
        return None;
    }
    let missing_digits = u32::from(NANO_DIGITS) - fraction.len() as u32;
    let nanos = field(fraction.as_bytes())? * 10_u32.pow(missing_digits);
    let whole_seconds = (hours * 60 + minutes) * 60 + seconds;
    Some(i64::from(whole_seconds) * NANOS_PER_SECOND + i64::from(nanos))
}

/// Parses hexadecimal digits, which may follow PostgreSQL's `\x` or SQL Server's `0x`.
pub(crate) fn binary(text: &str) -> Option<Vec<u8>> {
    let digits = text.strip_prefix(r"\x").or(text.strip_prefix("0x")).unwrap_or(text);
    hex::decode(digits).ok()
}
