//! The values that the program writes for its next report or quote.
//!
//! A process that has written one goes on using its own, so two workers never get each other's. Any
//! other uses the last that the run has written, as `cat` does after a shell's redirection.

use super::node::Node;
use alloc::{vec, vec::Vec};
use ratel_coordinator::objects::{Get, Put, RUN};
use ratel_platform::{HostFd, Loader, Mutex, Saver};
use ratel_vfs::Caller;
use ratel_volume::FileIo;

#[derive(Default)]
pub struct Inputs {
    own: Mutex<[Option<Vec<u8>>; 2]>,
    /// A plain run keeps no secret and may have no coordinator, so from its first `fork` on the host
    /// keeps them. Each is a length of two bytes, and then the value.
    on_host: Mutex<Option<HostFd>>,
}

const ROOM_ON_HOST: usize = 1024;

fn index(node: Node) -> usize {
    usize::from(node == Node::Target)
}

fn put_on_host(cx: &Caller, file: &HostFd, node: Node, value: &[u8]) {
    let record = [&(value.len() as u16).to_ne_bytes(), value].concat();
    // Other processes then go without it.
    let _ = cx.host.io_batch(
        file.number(),
        &mut [FileIo::Write((index(node) * ROOM_ON_HOST) as u64, &record)],
    );
}

impl Inputs {
    pub fn get(&self, cx: &Caller, node: Node) -> Vec<u8> {
        let own = self.own.lock(cx.host)[index(node)].clone();
        own.unwrap_or_else(|| match &*self.on_host.lock(cx.host) {
            None => cx.link().get(Get { slot: (RUN, index(node) as u8), locks: false }).into_vec(),
            Some(file) => {
                let mut record = vec![0; ROOM_ON_HOST];
                let read = FileIo::Read((index(node) * ROOM_ON_HOST) as u64, &mut record);
                let _ = cx.host.io_batch(file.number(), &mut [read]);
                record[2..][..node.size().min(u16::from_ne_bytes([record[0], record[1]]).into())]
                    .into()
            }
        })
    }

    /// A truncation is not the process's own value, since a shell makes it for its child.
    pub fn set(&self, cx: &Caller, node: Node, value: Vec<u8>, is_own: bool) {
        self.own.lock(cx.host)[index(node)] = is_own.then(|| value.clone());
        match &*self.on_host.lock(cx.host) {
            None => cx.link().tell(Put { slot: (RUN, index(node) as u8), value: value.into() }),
            Some(file) => put_on_host(cx, file, node, &value),
        }
    }

    pub fn prepare_fork(&self, cx: &Caller) {
        if cx.run().is_coordinated() || self.on_host.lock(cx.host).is_some() {
            return;
        }
        let values = [Node::UserData, Node::Target].map(|node| (node, self.get(cx, node)));
        if let Ok(file) = HostFd::in_memory(cx.host) {
            let written = values.iter().filter(|(_, value)| !value.is_empty());
            written.for_each(|(node, value)| put_on_host(cx, &file, *node, value));
            self.on_host.lock(cx.host).get_or_insert(file);
        }
    }

    pub fn save(&self, to: &mut Saver) {
        to.each(&*self.on_host.lock(to.host), Saver::put);
    }

    pub fn load(&self, from: &mut Loader) {
        *self.on_host.lock(from.host) = from.each(Loader::get).pop();
    }
}
