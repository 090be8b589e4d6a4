//! What SGX hardware spends its time on, and the price of each. `docs/reference/hardware.md` gives
//! the sources of the prices.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// By EADD, before the start.
    PagesAdded,
    /// Those of them that EEXTEND goes over.
    PagesMeasured,
    PagesAccepted,
    PagesNarrowed,
    PagesRemoved,
    /// Those of a reused enclave that its next process finds there.
    PagesKept,
    /// An EEXIT or an AEX, and the entry after it.
    Exits,
}

/// The prices are in nanoseconds.
const EXIT: u64 = 4890;
const ADD: u64 = 7100;

impl Cost {
    pub const ALL: [Self; 7] = [
        Self::PagesAdded,
        Self::PagesMeasured,
        Self::PagesAccepted,
        Self::PagesNarrowed,
        Self::PagesRemoved,
        Self::PagesKept,
        Self::Exits,
    ];

    pub fn name_and_price(self) -> (&'static str, u64) {
        match self {
            Self::PagesAdded => ("pages_added", ADD),
            Self::PagesMeasured => ("pages_measured", 34_000),
            // The driver adds one page for each fault.
            Self::PagesAccepted => ("pages_accepted", EXIT + ADD),
            // For each page, it interrupts the threads that are inside. A removal does that twice.
            Self::PagesNarrowed => ("pages_narrowed", EXIT),
            Self::PagesRemoved => ("pages_removed", 2 * EXIT),
            // The new process faults once on each that it touches.
            Self::PagesKept => ("pages_kept", EXIT),
            Self::Exits => ("exits", EXIT),
        }
    }
}

/// In the order of [`Cost::ALL`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts(pub [u64; Cost::ALL.len()]);

impl Counts {
    pub fn named(self) -> impl Iterator<Item = (&'static str, u64)> {
        Cost::ALL.map(|cost| cost.name_and_price().0).into_iter().zip(self.0)
    }

    pub fn nanoseconds_on_hardware(self) -> f64 {
        let prices = Cost::ALL.map(|cost| cost.name_and_price().1 as f64);
        prices.into_iter().zip(self.0).map(|(price, count)| price * count as f64).sum()
    }
}
