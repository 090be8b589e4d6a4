//! The life of the coordinator's enclave, which only serves requests.

use super::{IS_SERVICE, RunKey, SharedStorage, keys_of, spill::SpillFile};
use crate::{Host, Loader};
use alloc::{boxed::Box, sync::Arc, vec, vec::Vec};
use ratel_abi::ocall::{Exit, ReplyHeader, ServeRequests, area};
use ratel_coordinator::{Coordinator, wire};
use zerocopy::IntoBytes;

/// `from` has what [`super::Link::hand_over`] has saved. It ends with the run's last member.
pub fn serve(mut from: Loader) -> ! {
    let (host, (run_key, first, ticket)) = (from.host, from.get::<(RunKey, _, _)>());
    let mut state: Coordinator = from.get();
    Arc::new(from.get::<SpillFile>()).attach(&mut state, true);
    from.each(Loader::shared)
        .pop()
        .into_iter()
        .for_each(|it| state.attach_storage(Box::new(SharedStorage(it))));
    drop(from);
    let mut server = wire::Server::new(state, |id| keys_of(host, &run_key, id), first, ticket);
    let mut replies = Vec::new();
    while !server.state.is_deserted() {
        let length = exchange(host, replies, true);
        let (member, mut record) = (host.area().value(area::SERVICE), vec![0; length - 8]);
        host.area().get(area::SERVICE + 8, &mut record);
        let served = server.receive(member, Some(record).filter(|it| !it.is_empty()));
        replies = served.unwrap_or_else(|_| host.lied("a request is altered or out of place"));
    }
    server.state.close_volumes();
    // The next run need not wait for this process to be gone.
    drop(server);
    exchange(host, replies, false);
    host.hardware.refuse_entries();
    host.call_last(Exit::default())
}

fn exchange(host: &Host, replies: Vec<wire::Outgoing>, receives: bool) -> usize {
    let call = |length, receives| {
        let outcome = host.call(ServeRequests { length, receives });
        outcome.unwrap_or_else(|errno| {
            host.end_run(format_args!("the coordinator has failed: {errno}"))
        })
    };
    let mut length = 0;
    for (asker, record) in replies {
        if length + size_of::<ReplyHeader>() + record.len() > area::SERVICE_SIZE as usize {
            call(core::mem::take(&mut length), false);
        }
        let (thread, is_service) = (asker.thread & !IS_SERVICE, asker.thread / IS_SERVICE);
        let header =
            ReplyHeader { member: asker.member, length: record.len() as u32, thread, is_service };
        for bytes in [header.as_bytes(), &record] {
            host.area().put(area::SERVICE + length as u64, bytes);
            length += bytes.len();
        }
    }
    call(length, receives) as usize
}
