//! `ratel profile` and `ratel report`: from a run's records to a database, and from that to advice.
#![forbid(unsafe_code)]

pub mod analysis;
pub mod collect;
pub mod database;
pub mod findings;
mod names;
pub mod output;
mod units;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is no profile")]
    NoProfile,
    #[error("it has a newer format")]
    Newer,
    #[error("one of its stacks has more than {} frames", database::MOST_FRAMES)]
    DeepStack,
    #[error(transparent)]
    Database(#[from] rusqlite::Error),
    #[error(transparent)]
    File(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
