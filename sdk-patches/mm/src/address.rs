//! Addresses that the runtime keeps beyond one call. The type says whose memory one may name, so a
//! pointer of the program's is never followed with the translator's rights.

use crate::Owner;
use serde::{Deserialize, Serialize};

pub trait UserAddress: Copy {
    const OWNER: Owner;

    fn get(self) -> u64;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProgramAddress(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TranslatorAddress(pub u64);

impl UserAddress for ProgramAddress {
    const OWNER: Owner = Owner::Program;

    fn get(self) -> u64 {
        self.0
    }
}

impl UserAddress for TranslatorAddress {
    const OWNER: Owner = Owner::Translator;

    fn get(self) -> u64 {
        self.0
    }
}
