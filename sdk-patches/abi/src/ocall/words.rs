//! How a request becomes the words of a thread's area, and how one is declared.

use super::Op;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The words at [`super::area::ARGS`]. Those that a request does not use are 0.
pub type Words = [u64; 7];

/// A request to the host. The enclave encodes it and the host decodes it, with this one definition.
pub trait Ocall: Copy {
    const OP: Op;
    /// What the host leaves at the start of the service buffer, if that has a fixed size.
    type Output: FromBytes + IntoBytes + Immutable;

    fn to_words(self) -> Words;
    /// It accepts any words, so the host must still check what each field names.
    fn from_words(words: Words) -> Self;
    /// For a result that is no errno. The error says what an honest host could not have given.
    fn check(self, result: u64) -> Result<(), &'static str>;
}

pub(super) trait Word {
    fn encode(self) -> u64;
    fn decode(word: u64) -> Self;
}

macro_rules! integer_words {
    ($($type:ty)*) => {$(
        #[allow(clippy::cast_lossless, reason = "only some of the types convert without loss")]
        impl Word for $type {
            fn encode(self) -> u64 {
                self as u64
            }

            fn decode(word: u64) -> Self {
                word as Self
            }
        }
    )*};
}

integer_words!(u8 u32 u64 usize i32 i64);

impl Word for bool {
    fn encode(self) -> u64 {
        self.into()
    }

    fn decode(word: u64) -> Self {
        word != 0
    }
}

/// Each entry is `number Name { fields }`. It may go on with `-> Output`, and then with
/// `, where |request, result| condition => "the lie otherwise"`.
macro_rules! ocalls {
    ($(
        $(#[$doc:meta])*
        $number:literal $name:ident { $($field:ident: $type:ty),* $(,)? } $(-> $output:ty)?
        $(, where |$request:pat_param, $result:ident| $holds:expr => $lie:literal)?;
    )*) => {
        /// The number of a request.
        ///
        /// Numbers 10 to 29 must be served in the process that maps the enclave, and 50 and up on
        /// the caller's own host thread. A forwarded call's row says where it must run. The rest
        /// run anywhere.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
        #[repr(u64)]
        pub enum Op {
            $($name = $number,)*
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            #[allow(unused_mut, unused_parens, unused_variables, reason = "a request may be empty")]
            impl Ocall for $name {
                const OP: Op = Op::$name;
                type Output = ($($output)?);

                #[inline]
                fn to_words(self) -> Words {
                    let (mut words, used) = (Words::default(), [$(self.$field.encode()),*]);
                    words[..used.len()].copy_from_slice(&used);
                    words
                }

                #[inline]
                fn from_words(words: Words) -> Self {
                    let mut words = words.into_iter();
                    Self { $($field: Word::decode(words.next().expect("seven fields at most")),)* }
                }

                #[inline]
                fn check(self, result: u64) -> Result<(), &'static str> {
                    $(
                        let ($request, $result) = (self, result);
                        let holds: bool = $holds;
                        if !holds {
                            return Err($lie);
                        }
                    )?
                    Ok(())
                }
            }
        )*
    };
}
pub(super) use ocalls;

#[cfg(test)]
mod tests {
    use crate::ocall::*;

    #[test]
    fn fields_keep_the_places_and_signs_that_signed_images_use() {
        let request = MapPublic { start: 1, size: 2, prot: 3, fd: -1, offset: 5 };
        assert_eq!(request.to_words(), [1, 2, 3, u64::MAX, 5, 0, 0]);
        assert_eq!(MapPublic::from_words([1, 2, 3, u64::MAX, 5, 6, 7]), request);
    }

    #[test]
    fn a_result_is_checked_against_its_request() {
        let request = ReadView { view: 1, offset: 0, size: 8192 };
        let accepted = [0, 4096, 8192, 100, 12288].map(|result| request.check(result).is_ok());
        assert_eq!(accepted, [true, true, true, false, false]);
    }
}
