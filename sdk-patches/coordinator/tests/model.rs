//! The protocol between members and their coordinator, under seeded schedules. The host delays
//! records, kills members, reports living ones dead, and drops, repeats or swaps records.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratel_coordinator::inodes::{Attributes, Create};
use ratel_coordinator::leases::{Acquire, Map, Return};
use ratel_coordinator::members::{Admit, Inherit, Leave, Notice, Notices, Reap, Reaping};
use ratel_coordinator::streams::{Commit, Offer, OpenPipe, Pipe, Take, Taken};
use ratel_coordinator::wire::{self, Keys, Server};
use ratel_coordinator::{Coordinator, Id, Limits, PAGE, Request, Spill, decode_reply, objects};
use ratel_syscalls::Errno;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

const FIRST: Id = 1;
const CHILDREN: [Id; 3] = [2, 3, 4];
const INODE: Id = 50;
const PAGES: u64 = 3;
const PROGRAM: u16 = 0;
const SERVICE: u16 = 1;

type Version = [u64; 2];

#[derive(Default)]
struct Slots(Mutex<BTreeMap<u32, (Version, Vec<u8>)>>);

impl Spill for Slots {
    fn write(&self, slot: u32, version: [u64; 2], bytes: &[u8]) {
        self.0.lock().unwrap().insert(slot, (version, bytes.into()));
    }

    fn read(&self, slot: u32, version: [u64; 2], into: &mut [u8]) {
        let slots = self.0.lock().unwrap();
        assert_eq!(slots[&slot].0, version);
        into.copy_from_slice(&slots[&slot].1);
    }
}

fn keys(member: Id) -> Keys {
    Keys { both: Some([[member as u8; 16], [!member as u8; 16]].into()) }
}

#[derive(Default)]
struct Member {
    ticket: u64,
    /// By thread: the ticket of the request that waits, and the records that are on their way.
    waiting: [Option<u64>; 2],
    replies: [VecDeque<Vec<u8>>; 2],
    /// Each page's counter, and whether it can be written.
    held: BTreeMap<u64, (u8, bool)>,
    wants_to_write: bool,
    grants: u64,
    notices: VecDeque<Notice>,
    is_gone: bool,
    /// The coordinator has been told that it is dead.
    is_given_up: bool,
}

struct Run {
    server: Server<fn(Id) -> Keys>,
    members: BTreeMap<Id, Member>,
    /// With no record, a hang-up.
    requests: VecDeque<(Id, Option<Vec<u8>>)>,
    /// What a member of the run has last written to each page.
    counters: [u8; PAGES as usize],
    has_lost_a_writer: bool,
}

impl Run {
    fn new() -> Self {
        let mut state = Coordinator::new(FIRST, FIRST as i32);
        state.configure(Limits { bytes_inside: PAGE, pages: 99 }, Box::new(Slots::default()));
        let members =
            [FIRST].into_iter().chain(CHILDREN).map(|id| (id, Member::default())).collect();
        let server = Server::new(state, keys as _, FIRST, 0);
        Self {
            server,
            members,
            requests: VecDeque::new(),
            counters: [0; _],
            has_lost_a_writer: false,
        }
    }

    fn member(&mut self, id: Id) -> &mut Member {
        self.members.get_mut(&id).unwrap()
    }

    fn send(&mut self, id: Id, thread: Option<u16>, request: impl Request) {
        let member = self.member(id);
        let (ticket, text) = (
            member.ticket,
            wire::request_text(thread.unwrap_or(0), thread.is_some(), &request.into()),
        );
        member.ticket += 1;
        thread.inspect(|thread| member.waiting[*thread as usize] = Some(ticket));
        self.requests.extend(keys(id).request(ticket).seal(&text).map(|record| (id, Some(record))));
    }

    /// False if the coordinator has found the record forged.
    fn deliver(&mut self) -> bool {
        let Some((id, record)) = self.requests.pop_front() else { return true };
        self.member(id).is_given_up |= record.is_none();
        let Ok(replies) = self.server.receive(id, record) else { return false };
        for (asker, record) in replies {
            self.member(asker.member).replies[asker.thread as usize].push_back(record);
        }
        true
    }

    fn reply<R: Request>(&mut self, id: Id, thread: u16) -> Option<Result<R::Reply, Errno>> {
        let (member, thread) = (self.member(id), thread as usize);
        let record = member.replies[thread].pop_front()?;
        let text = keys(id)
            .reply(member.waiting[thread].take().unwrap())
            .open(record)
            .ok()
            .unwrap()
            .unwrap();
        Some(decode_reply::<R>(&text))
    }

    fn ask<R: Request>(&mut self, id: Id, request: R) -> R::Reply {
        self.send(id, Some(PROGRAM), request);
        while !self.requests.is_empty() {
            assert!(self.deliver());
        }
        self.reply::<R>(id, PROGRAM).unwrap().unwrap()
    }

    fn fork(&mut self, child: Id, handles: Vec<Id>) {
        self.ask(FIRST, Admit { child, pid: child as i32, changes: 0 });
        self.ask(FIRST, Inherit { child, pid: child as i32, handles });
    }

    fn with_shared_memory() -> Self {
        let mut run = Self::new();
        let attributes =
            Attributes { id: INODE, size: PAGES * PAGE as u64, ..Attributes::default() };
        run.ask(FIRST, Create { path: None, attributes });
        for id in CHILDREN {
            run.fork(id, vec![INODE]);
            run.ask(id, Map { id: INODE + id, inode: INODE, may_write: true, is_copy: true });
            run.send(id, Some(SERVICE), Notices);
        }
        run
    }

    fn give_back(&mut self, id: Id, page: u64, keeps_reading: bool) {
        let member = self.member(id);
        let Some(&(counter, writes)) = member.held.get(&page).filter(|it| it.1 || !keeps_reading)
        else {
            return;
        };
        _ = if keeps_reading {
            member.held.insert(page, (counter, false))
        } else {
            member.held.remove(&page)
        };
        let (contents, after) =
            (vec![counter; if writes { PAGE } else { 0 }].into(), member.grants);
        self.send(
            id,
            None,
            Return { mapping: INODE + id, pages: page..page + 1, contents, keeps_reading, after },
        );
    }

    /// The program's thread takes a step towards a load or an increment.
    fn touch(&mut self, id: Id, pages: std::ops::Range<u64>, writes: bool) {
        let (page, member) = (pages.start, self.members.get_mut(&id).unwrap());
        match member.held.get_mut(&page) {
            _ if member.waiting[PROGRAM as usize].is_some() => self.take_grant(id),
            Some((counter, may_write)) if *may_write || !writes => {
                // One that has been given up still runs, but nothing that it does may show.
                assert!(member.is_given_up || *counter == self.counters[page as usize]);
                *counter = counter.wrapping_add(writes.into());
                if !member.is_given_up {
                    self.counters[page as usize] = *counter;
                }
            }
            _ => {
                member.wants_to_write = writes;
                self.send(
                    id,
                    Some(PROGRAM),
                    Acquire { mapping: INODE + id, pages, writes, claim: Default::default() },
                );
            }
        }
    }

    fn take_grant(&mut self, id: Id) {
        match self.reply::<Acquire>(id, PROGRAM) {
            Some(Ok(Some(grant))) => {
                let member = self.member(id);
                member.grants = grant.number;
                for (index, page) in grant.pages.enumerate() {
                    let counter = grant.contents.get(index * PAGE).copied().unwrap_or(0);
                    member.held.insert(page, (counter, member.wants_to_write));
                }
            }
            Some(Err(errno)) => assert_eq!((errno, self.has_lost_a_writer), (Errno::EIO, true)),
            _ => {}
        }
    }

    fn serve(&mut self, id: Id) {
        if let Some(notices) = self.reply::<Notices>(id, SERVICE) {
            self.member(id).notices.extend(notices.unwrap());
        }
        let member = self.member(id);
        let is_due =
            |it: &mut Notice| matches!(it, Notice::Recall { after, .. } if *after <= member.grants);
        if let Some(Notice::Recall { pages, keeps_reading, .. }) =
            member.notices.pop_front_if(is_due)
        {
            pages.for_each(|page| self.give_back(id, page, keeps_reading));
        } else if member.notices.is_empty() && member.waiting[SERVICE as usize].is_none() {
            self.send(id, Some(SERVICE), Notices);
        }
    }

    fn take(&mut self, id: Id, step: Step) {
        match step {
            Step::Deliver => assert!(self.deliver()),
            _ if self.members[&id].is_gone => {}
            Step::Touch { page, more, writes } => {
                self.touch(id, page..PAGES.min(page + 1 + more), writes)
            }
            Step::Serve => self.serve(id),
            Step::Unmap(page) => self.give_back(id, page, false),
            Step::Exit => {
                (0..PAGES).for_each(|page| self.give_back(id, page, false));
                self.send(id, None, Leave { member: id, wait_status: 0, is_hosts_doing: false });
                self.member(id).is_gone = true;
            }
            Step::HangUp { is_true } => {
                // A host that lies need not wait for the member's records either.
                self.requests.insert(if is_true { self.requests.len() } else { 0 }, (id, None));
                self.member(id).is_gone = is_true;
                self.has_lost_a_writer = true;
            }
        }
    }

    /// With an honest host from now on, every request must get its reply.
    fn settle(&mut self) {
        for id in CHILDREN.into_iter().cycle().take(600) {
            assert!(self.deliver());
            if !self.members[&id].is_gone {
                self.take_grant(id);
                self.serve(id);
            }
        }
        let mut alive = self.members.values().filter(|it| !it.is_gone && !it.is_given_up);
        assert!(alive.all(|it| it.waiting[PROGRAM as usize].is_none()));
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Deliver,
    Touch { page: u64, more: u64, writes: bool },
    Serve,
    Unmap(u64),
    Exit,
    HangUp { is_true: bool },
}

fn schedule() -> impl Strategy<Value = Vec<(Id, Step)>> {
    let step = prop_oneof![
        200 => Just(Step::Deliver),
        200 => (0..PAGES, 0..2u64, any::<bool>()).prop_map(|(page, more, writes)| Step::Touch { page, more, writes }),
        150 => Just(Step::Serve),
        10 => (0..PAGES).prop_map(Step::Unmap),
        1 => Just(Step::Exit),
        1 => any::<bool>().prop_map(|is_true| Step::HangUp { is_true }),
    ];
    prop::collection::vec((prop::sample::select(&CHILDREN[..]), step), 0..600)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_load_sees_the_last_store_or_fails_and_never_waits_for_ever(steps in schedule()) {
        let mut run = Run::with_shared_memory();
        steps.into_iter().for_each(|(id, step)| run.take(id, step));
        run.settle();
        for id in CHILDREN {
            let has_left = run.members[&id].is_gone && !run.members[&id].is_given_up;
            let status = run.ask(FIRST, Reap { pid: id as i32, how: Reaping::Reaps });
            prop_assert!(status == has_left.then_some(0) || run.members[&id].is_gone && run.members[&id].is_given_up);
        }
    }

    #[test]
    fn a_request_that_is_dropped_repeated_swapped_altered_or_anothers_is_noticed(at in 0..5usize, how in 0..5, byte: u8) {
        let mut run = Run::with_shared_memory();
        run.settle();
        (0..6).for_each(|_| run.send(CHILDREN[0], None, objects::Open(99)));
        match how {
            0 => drop(run.requests.remove(at)),
            1 => run.requests.insert(at, run.requests[at].clone()),
            2 => run.requests.swap(at, at + 1),
            3 => run.requests[at].0 = CHILDREN[1],
            _ => run.requests[at].1.iter_mut().for_each(|it| it[usize::from(byte) % 16] ^= byte | 1),
        }
        prop_assert!(!(0..7).all(|_| run.deliver()));
    }

    #[test]
    fn a_message_of_any_length_arrives_whole_and_only_under_its_number(length in 1..200_000usize, ticket: u32) {
        let (text, ticket) = (Vec::from_iter((0..length).map(|at| (at % 251) as u8)), u64::from(ticket));
        let (records, mut parts) = (Vec::from_iter(keys(1).reply(ticket).seal(&text)), keys(1).reply(ticket));
        for mut wrong in [keys(1).reply(ticket + 1), keys(1).request(ticket), keys(2).reply(ticket)] {
            prop_assert!(wrong.open(records[0].clone()).is_err());
        }
        prop_assert_eq!(Vec::from_iter(records.into_iter().filter_map(|it| parts.open(it).ok().unwrap())), [text]);
    }

    /// The host says how many zeros each read has found.
    #[test]
    fn a_stream_gives_its_bytes_in_order_and_ends_cleanly_only_after_all_of_them(
        steps in prop::collection::vec((any::<bool>(), 0..6000usize, 0..3000usize), 0..30),
        writer_leaves: bool,
    ) {
        let (mut run, [reading, writing], writer) = (Run::new(), [60, 61], CHILDREN[0]);
        for id in [reading, writing] {
            run.ask(FIRST, OpenPipe { id, pipe: Pipe::Named(62), reads: id == reading, writes: id == writing });
        }
        run.fork(writer, vec![writing]);
        run.ask(FIRST, objects::Release(writing));
        let (mut written, mut read) = (Vec::new(), Vec::new());
        let take = |zeros| Take { end: reading, zeros, room: 5000, peeks: false, has_rights: false };
        for (writes, count, unsent) in steps {
            if writes && count > 0 {
                let (bytes, unsent) = (Vec::from_iter((written.len()..).take(count).map(|at| (at % 251) as u8)), unsent.min(count));
                written.extend(&bytes[..count - unsent]);
                run.ask(writer, Offer { end: writing, to: None, bytes: bytes.into(), sender: Default::default(), rights: None });
                run.ask(writer, Commit { end: writing, to: None, unsent });
            } else {
                match run.ask(FIRST, take(count.min(5000))) {
                    Taken::Data(data) => read.extend(data.bytes),
                    other => prop_assert!(matches!(other, Taken::Nothing)),
                }
            }
        }
        match writer_leaves {
            true => drop(run.ask(writer, Leave { member: writer, wait_status: 0, is_hosts_doing: false })),
            false => run.requests.push_back((writer, None)),
        }
        let ending = loop {
            match run.ask(FIRST, take(0)) {
                Taken::Data(data) => read.extend(data.bytes),
                ending => break ending,
            }
        };
        prop_assert_eq!(read, written);
        prop_assert_eq!([matches!(ending, Taken::End), matches!(ending, Taken::Cut(_))], [writer_leaves, !writer_leaves]);
    }
}
