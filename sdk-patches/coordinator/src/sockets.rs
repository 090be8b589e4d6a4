//! The addresses that the run has bound, and the connections to them that have not been accepted.

use crate::streams::{Cause, End, Framing};
use crate::{Asker, Bytes, Coordinator, Id, Outcome, Request, wait_until};
use alloc::vec::Vec;
use core::mem::take;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Name {
    /// The inode of a socket's file.
    Path(Id),
    /// With the socket's type, since each type has names of its own.
    Abstract(u32, Vec<u8>),
    /// Of TCP, on any loopback address.
    Port(u16),
}

#[derive(Serialize, Deserialize)]
struct Connection {
    member: Id,
    client: Id,
    server: Id,
    address: Bytes,
    /// What the host will say of its peer: a process's id, or a port. `None` until it is known.
    key: Option<u32>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Binding {
    sockets: Vec<Id>,
    unaccepted: Vec<Connection>,
    /// It stays the run's when its sockets are gone, or the host could kill a server and take its
    /// place.
    is_kept: bool,
}

impl Coordinator {
    fn pair(&mut self, [first, second]: [Id; 2], framing: Framing) {
        for (own, other) in [(first, second), (second, first)] {
            self.streams.open(own, End { incoming: Some(own), outgoing: Some(other) }, framing);
        }
    }

    fn refuse_if(&mut self, is_meant: impl Fn(&Name, bool, &Connection) -> bool) {
        let mut refused = Vec::new();
        for (name, Binding { sockets, unaccepted, .. }) in &mut self.bindings {
            refused.extend(unaccepted.extract_if(.., |it| is_meant(name, sockets.is_empty(), it)));
        }
        for Connection { server, .. } in refused {
            // Linux resets such a connection.
            self.streams.cut(server, Cause::Other);
            self.release(server);
        }
    }

    pub(crate) fn forget_connections_of(&mut self, member: Id) {
        self.refuse_if(|_, _, it| it.member == member && it.key.is_none());
    }

    /// If `id` is a bound socket or a client, this forgets it.
    pub(crate) fn close_socket(&mut self, id: Id) {
        let mut closed = None;
        for (name, binding) in &mut self.bindings {
            if binding.sockets.extract_if(.., |it| *it == id).count() != 0 {
                closed = Some(name.clone());
            }
        }
        // A TCP connection can fail unseen, and then an outsider may get its port.
        let outgoing =
            self.streams.ends.get(&id).and_then(|it| self.streams.queues.get(&it.outgoing?));
        let is_unused = outgoing.is_some_and(|it| it.length == 0);
        self.refuse_if(|name, is_unbound, it| {
            is_unbound && Some(name) == closed.as_ref()
                || it.client == id && is_unused && matches!(name, Name::Port(_))
        });
        let is_over = |it: &Binding| it.sockets.is_empty() && !it.is_kept;
        if let Some(name) = closed.filter(|name| self.bindings.get(name).is_some_and(is_over)) {
            self.bindings.remove(&name);
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Bind {
    pub socket: Id,
    pub name: Name,
    pub takes_datagrams: bool,
    pub is_kept: bool,
}

impl Request for Bind {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let binding = state.bindings.entry(self.name.clone()).or_default();
        binding.sockets.retain(|it| *it != self.socket);
        binding.sockets.push(self.socket);
        binding.is_kept |= self.is_kept;
        if self.takes_datagrams && !state.streams.ends.contains_key(&self.socket) {
            let end = End { incoming: Some(self.socket), outgoing: None };
            state.streams.open(self.socket, end, Framing::Datagrams);
        }
        Ok(())
    }
}

/// After a [`Bind`] that the shadow has refused.
#[derive(Serialize, Deserialize)]
pub struct Unbind(pub Id);

impl Request for Unbind {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        state.close_socket(self.0);
        Ok(())
    }
}

/// `socketpair`. The asker gets a reference to each end.
#[derive(Serialize, Deserialize)]
pub struct Pair {
    pub ends: [Id; 2],
    pub framing: Framing,
}

impl Request for Pair {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        state.pair(self.ends, self.framing);
        self.ends.iter().for_each(|end| state.hold(asker.member, *end));
        Ok(())
    }
}

/// Comes before the shadow is connected, and [`Connected`] comes after. The reply is false if the
/// name is not the run's.
#[derive(Serialize, Deserialize)]
pub struct Connect {
    pub client: Id,
    /// A new id.
    pub server: Id,
    pub name: Name,
    /// The client's, for the server.
    pub address: Bytes,
    pub framing: Framing,
}

impl Request for Connect {
    type Reply = bool;

    fn serve(&mut self, state: &mut Coordinator, Asker { member, .. }: Asker) -> Outcome<bool> {
        let Self { client, server, .. } = *self;
        let Some(binding) = state.bindings.get_mut(&self.name) else { return Ok(false) };
        if state.streams.ends.contains_key(&client) {
            return Err(Errno::EISCONN.into());
        }
        let address = take(&mut self.address);
        binding.unaccepted.push(Connection { member, client, server, address, key: None });
        state.pair([client, server], self.framing);
        state.refer(server);
        Ok(true)
    }
}

/// With no key, the socket is not connected, or is so no longer.
#[derive(Serialize, Deserialize)]
pub struct Connected {
    pub client: Id,
    pub key: Option<u32>,
}

impl Request for Connected {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let (client, key, mut own) = (self.client, self.key, None);
        for (name, binding) in &mut state.bindings {
            if let Some(it) = binding.unaccepted.iter_mut().find(|it| it.client == client) {
                (it.key, own) = (key, Some(name.clone()));
            }
        }
        // Whoever had that port before has failed.
        state.refuse_if(|name, _, it| match name {
            _ if it.client == client => key.is_none(),
            Name::Port(_) => Some(name) == own.as_ref() && key.is_some() && it.key == key,
            _ => false,
        });
        if key.is_none() {
            state.close_end(client);
        }
        Ok(())
    }
}

/// The shadow has accepted a connection. If that is one of the run's, this gives its end, to which
/// the asker gets a reference, and its client's address.
#[derive(Serialize, Deserialize)]
pub struct Accept {
    pub name: Name,
    pub key: u32,
}

impl Request for Accept {
    type Reply = Option<(Id, Bytes)>;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Self::Reply> {
        let unaccepted = &mut state.bindings.get_mut(&self.name).expect("it is bound").unaccepted;
        let Some(at) = unaccepted.iter().position(|it| it.key == Some(self.key)) else {
            return wait_until(unaccepted.iter().all(|it| it.key.is_some())).map(|()| None);
        };
        let Connection { server, address, .. } = unaccepted.remove(at);
        state.hold(asker.member, server);
        state.release(server);
        Ok(Some((server, address)))
    }
}

/// Gives the socket that takes the datagrams for a name, or `None` if the name is not the run's.
#[derive(Serialize, Deserialize)]
pub struct Route(pub Name);

impl Request for Route {
    type Reply = Option<Id>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Option<Id>> {
        let Some(binding) = state.bindings.get(&self.0) else { return Ok(None) };
        Ok(Some(*binding.sockets.first().ok_or(Errno::ECONNREFUSED)?))
    }
}

/// Gives whether a loopback port of UDP's was the run's, and may change that. It stays the run's when
/// its socket is gone, as a port of TCP's does.
#[derive(Serialize, Deserialize)]
pub struct OwnUdpPort {
    pub port: u16,
    pub from_now_on: Option<bool>,
}

impl Request for OwnUdpPort {
    type Reply = bool;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<bool> {
        Ok(match self.from_now_on {
            None => state.udp_ports.contains(&self.port),
            Some(true) => !state.udp_ports.insert(self.port),
            Some(false) => state.udp_ports.remove(&self.port),
        })
    }
}
