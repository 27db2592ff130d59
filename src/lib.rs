//! Larder.
#[doc(hidden)]
pub mod local;
