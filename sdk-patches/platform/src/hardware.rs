//! What takes `unsafe` code or an SGX instruction.

use crate::{HostAddress, HostThread};
use ratel_abi::ocall::REPORT_SIZE;

pub trait Hardware: Sync {
    /// `None` during the first entry, before there is a thread.
    fn thread(&self) -> Option<&'static HostThread>;

    /// Leaves for the host to serve the request in the thread's area, and returns when it has.
    fn exit_for_ocall(&self);
    /// The same, but the thread is over.
    fn exit_for_good(&self) -> !;
    /// From now on every entry is refused.
    fn refuse_entries(&self);
    /// Stops the enclave from where it can make no OCALL.
    fn stop(&self) -> !;

    // A fault in these stops the enclave: the host has taken away memory that it gave.
    fn load_word(&self, address: HostAddress) -> u64;
    fn store_words(&self, address: HostAddress, words: &[u64]);
    fn copy_from_host(&self, address: HostAddress, into: &mut [u8]);
    fn copy_to_host(&self, address: HostAddress, bytes: &[u8]);
    /// Keeps later loads from running ahead of a check on the host's data.
    fn speculation_barrier(&self);

    /// RDRAND, which the host cannot influence.
    fn random(&self) -> u64;
    /// RDTSCP: the counter and TSC_AUX. On SGX1 it is an illegal instruction.
    fn timestamp(&self) -> (u64, u32);
    /// EREPORT, for a TARGETINFO. Short operands end in zeros.
    fn report(&self, target: &[u8], data: &[u8]) -> [u8; REPORT_SIZE];
    /// EGETKEY, for a KEYREQUEST.
    fn key(&self, request: &[u8]) -> Option<[u8; 16]>;
    /// How many pages EACCEPT has added so far.
    fn pages_accepted(&self) -> u64;
}
