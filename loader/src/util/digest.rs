//! SHA-256 digests, as container images write them.

use sha2::{Digest as _, Sha256};
use std::fmt;
use std::io::{self, ErrorKind::InvalidData, Read, Write};
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub fn check(&self, found: &Self) -> io::Result<()> {
        if self == found {
            Ok(())
        } else {
            Err(io::Error::new(
                InvalidData,
                format!("what should have the digest {self} has {found}"),
            ))
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl FromStr for Digest {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let digits = text.split_once(':').filter(|it| it.0.eq_ignore_ascii_case("sha256"));
        let bytes = digits.and_then(|it| hex::FromHex::from_hex(it.1).ok());
        bytes.map(Self).ok_or_else(|| {
            io::Error::new(
                InvalidData,
                format!("{text:?} is not \"sha256:\" and 64 hexadecimal digits"),
            )
        })
    }
}

/// Hashes what is read or written through it.
pub struct Hashing<T>(pub T, Sha256);

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self(inner, Sha256::new())
    }

    pub fn digest(&self) -> Digest {
        Digest(self.1.clone().finalize().into())
    }
}

impl<T: Read> Read for Hashing<T> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|count| self.1.update(&into[..*count]))
    }
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|count| self.1.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
