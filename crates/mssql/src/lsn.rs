//! Positions in SQL Server's transaction log.

use std::fmt;

use piste_model::{Error, Position, Result};

/// A log sequence number. It is big-endian, so its bytes compare as the server's values do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lsn([u8; 10]);

impl Lsn {
    /// Before every commit. The server also gives it for a position that it does not know.
    pub(crate) const ZERO: Self = Self([0; 10]);
    pub(crate) const MAX: Self = Self([u8::MAX; 10]);

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.try_into() {
            Ok(bytes) => Ok(Self(bytes)),
            Err(_) => Err(Error::data("the position is no SQL Server log sequence number")),
        }
    }

    /// Parses the form of the recovery views: the three parts as 10, 10 and 5 decimal digits.
    pub(crate) fn from_decimal(digits: &str) -> Option<Self> {
        let number: u128 = digits.parse().ok()?;
        let file = u32::try_from(number / 10_u128.pow(15)).ok()?;
        let block = u32::try_from(number / 10_u128.pow(5) % 10_u128.pow(10)).ok()?;
        let slot = u16::try_from(number % 10_u128.pow(5)).ok()?;
        let parts = [&file.to_be_bytes()[..], &block.to_be_bytes(), &slot.to_be_bytes()];
        Self::from_bytes(&parts.concat()).ok()
    }

    pub(crate) fn from_position(position: &Position) -> Result<Self> {
        Self::from_bytes(&position.0)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn position(self) -> Position {
        Position(self.0.to_vec())
    }

    /// The next higher number, whether or not the log has a record there.
    pub(crate) fn successor(mut self) -> Self {
        for byte in self.0.iter_mut().rev() {
            *byte = byte.wrapping_add(1);
            if *byte != 0 {
                break;
            }
        }
        self
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.position().fmt(f)
    }
}

#[cfg(test)]
#[test]
fn the_successor_carries_into_higher_bytes() {
    let lsn = Lsn([0, 0, 0, 1, 0, 0, 0, 7, 255, 255]);
    assert_eq!(lsn.successor().to_string(), "0x00000001000000080000");
}

#[cfg(test)]
#[test]
fn the_decimal_form_has_three_parts() {
    let lsn = Lsn::from_decimal("43000000152800027").unwrap();
    assert_eq!(lsn.to_string(), "0x0000002B000005F8001B");
}
