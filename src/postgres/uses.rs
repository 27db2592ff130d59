//! What a statement does with a parameter.

use std::ops::BitOr;

/// A set of uses. It is empty for a parameter that is only compared, which cannot fail.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Uses(u8);

impl Uses {
    /// It is stored, returned, or handed to a subquery or a user's function, which may do anything with it.
    pub const PASSED: Self = Self(1);
    /// It goes into a built-in function, an operator or a cast.
    pub const COMPUTED: Self = Self(2);
    /// It goes where zero or less can fail: into a divisor, a logarithm, a root or a power.
    pub const DIVISOR: Self = Self(4);
    /// It goes into LIMIT or OFFSET.
    pub const COUNT: Self = Self(8);
    /// It goes into LIKE or a regular expression.
    pub const PATTERN: Self = Self(16);
    /// It is only a part of a divisor or the like, or of a text, so its own value does not show the fault.
    pub const PART: Self = Self(32);
    /// It is text that is read as a date.
    pub const DATE: Self = Self(64);

    /// Whether it has any of `others`.
    pub fn has(self, others: Self) -> bool {
        self.0 & others.0 != 0
    }

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }
}

impl BitOr for Uses {
    type Output = Self;

    fn bitor(self, others: Self) -> Self {
        Self(self.0 | others.0)
    }
}
