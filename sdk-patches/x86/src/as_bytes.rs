//! For `#[serde(with = "as_bytes")]`: a value that is nothing but its bytes.

use alloc::vec::Vec;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub fn serialize<S: Serializer>(
    value: &(impl IntoBytes + Immutable),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(value.as_bytes())
}

pub fn deserialize<'a, D: Deserializer<'a>, T: FromBytes>(deserializer: D) -> Result<T, D::Error> {
    T::read_from_bytes(&Vec::deserialize(deserializer)?).map_err(|_| Error::custom("a wrong size"))
}
