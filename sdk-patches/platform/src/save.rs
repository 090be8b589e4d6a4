//! The one way in which state goes from one of a run's enclaves to another.
//!
//! A child is the same measured code, and the bytes come over an attested channel, so a failure to
//! read them is a bug.

use crate::{Host, Mutex};
use alloc::collections::BTreeMap;
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::any::{Any, TypeId};
use serde::{Serialize, de::DeserializeOwned};
use zeroize::Zeroizing;

/// Plain data has this through `serde`. A structure that holds locks or descriptors gets it from
/// [`saved_fields!`](crate::saved_fields).
pub trait Save {
    fn save(&self, to: &mut Saver);
    fn load(from: &mut Loader) -> Self
    where
        Self: Sized;
}

/// Implements [`Save`] for a structure. Each field must be listed, or it does not compile: first
/// those that the child gets, then any `shared` ones, which are `Arc`s, and then any that it starts
/// `fresh`, with their values.
#[macro_export]
macro_rules! saved_fields {
    (
        $type:ident { $($field:ident),* }
        $(shared { $($shared:ident),* })?
        $(fresh |$from:pat_param| { $($fresh:ident: $value:expr),* })?
    ) => {
        impl $crate::Save for $type {
            fn save(&self, to: &mut $crate::Saver) {
                $(to.put(&self.$field);)*
                $($(to.shared(&self.$shared);)*)?
            }

            fn load(from: &mut $crate::Loader) -> Self {
                $(let $field = from.get();)*
                $($(let $shared = from.shared();)*)?
                $(let $from = &*from;)?
                Self { $($field,)* $($($shared,)*)? $($($fresh: $value,)*)? }
            }
        }
    };
}

impl<T: Serialize + DeserializeOwned> Save for T {
    fn save(&self, to: &mut Saver) {
        let bytes = core::mem::take(&mut *to.bytes);
        *to.bytes = postcard::to_extend(self, bytes).expect("each list has a known length");
    }

    fn load(from: &mut Loader) -> Self {
        let rest = &from.bytes[from.offset..];
        let (value, after) = postcard::take_from_bytes(rest).expect("the parent wrote it");
        from.offset += rest.len() - after.len();
        value
    }
}

impl<T: Save> Save for Mutex<T> {
    fn save(&self, to: &mut Saver) {
        self.lock(to.host).save(to);
    }

    fn load(from: &mut Loader) -> Self {
        Self::new(from.get())
    }
}

fn find<T: Any>(contexts: &[&'static dyn Any]) -> &'static T {
    contexts.iter().find_map(|it| it.downcast_ref()).expect("it is provided beforehand")
}

pub struct Saver {
    pub host: &'static Host,
    bytes: Zeroizing<Vec<u8>>,
    /// By address: each shared value's number, and the value, so that its address is not reused.
    shared: BTreeMap<usize, (usize, Box<dyn Any>)>,
    contexts: Vec<&'static dyn Any>,
    /// The id of each [`crate::Handle`] that has been saved. `None` for a child that has no
    /// coordinator, and so can be given none.
    pub handles: Option<Vec<u64>>,
}

impl Saver {
    pub fn new(host: &'static Host) -> Self {
        let (bytes, shared, contexts, handles) = Default::default();
        Self { host, bytes, shared, contexts, handles }
    }

    /// As [`Loader::provide`].
    pub fn provide(&mut self, context: &'static dyn Any) {
        self.contexts.push(context);
    }

    pub fn context<T: Any>(&self) -> &'static T {
        find(&self.contexts)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn put(&mut self, value: &impl Save) {
        value.save(self);
    }

    /// For an `Option` or a list. [`Loader::each`] reads it.
    pub fn each<T>(&mut self, all: impl IntoIterator<Item = T>, save: impl Fn(&mut Self, T)) {
        for item in all {
            self.put(&true);
            save(self, item);
        }
        self.put(&false);
    }

    /// Copies of one `Arc` are still one value in the child.
    pub fn shared<T: Save + 'static>(&mut self, value: &Arc<T>) {
        self.once(value, |to| value.save(to));
    }

    fn once<T: ?Sized + 'static>(&mut self, value: &Arc<T>, save: impl FnOnce(&mut Self)) {
        let (address, next) = (Arc::as_ptr(value).cast::<()>().addr(), self.shared.len());
        let new = || (next, Box::new(value.clone()) as _);
        let number = self.shared.entry(address).or_insert_with(new).0;
        self.put(&number);
        if number == next {
            save(self);
        }
    }
}

pub struct Loader {
    pub host: &'static Host,
    bytes: Zeroizing<Vec<u8>>,
    offset: usize,
    /// The `Arc` for each number.
    shared: BTreeMap<usize, Box<dyn Any>>,
    contexts: Vec<&'static dyn Any>,
}

impl Loader {
    pub fn new(host: &'static Host, bytes: Vec<u8>) -> Self {
        Self { host, bytes: bytes.into(), offset: 0, shared: BTreeMap::new(), contexts: Vec::new() }
    }

    /// Lets later values refer to a part of the child's runtime, such as their file system.
    pub fn provide(&mut self, context: &'static dyn Any) {
        self.contexts.push(context);
    }

    pub fn context<T: Any>(&self) -> &'static T {
        find(&self.contexts)
    }

    pub fn get<T: Save>(&mut self) -> T {
        T::load(self)
    }

    pub fn each<T>(&mut self, load: impl Fn(&mut Self) -> T) -> Vec<T> {
        core::iter::from_fn(|| self.get::<bool>().then(|| load(self))).collect()
    }

    pub fn shared<T: Save + 'static>(&mut self) -> Arc<T> {
        self.once(|from| Arc::new(from.get()))
    }

    fn once<T: ?Sized + 'static>(&mut self, load: impl FnOnce(&mut Self) -> Arc<T>) -> Arc<T> {
        let number = self.get();
        if let Some(known) = self.shared.get(&number) {
            return known.downcast_ref::<Arc<T>>().expect("it is saved as one type").clone();
        }
        let value = load(self);
        self.shared.insert(number, Box::new(value.clone()));
        value
    }
}

type Load<T> = fn(&mut Loader) -> Arc<T>;

/// The types that may stand behind a trait object `T`. Parent and child list them in one order.
pub struct Types<T: ?Sized>(Vec<(TypeId, Load<T>)>);

impl<T: ?Sized> Default for Types<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: ?Sized + Save + 'static> Types<T> {
    pub fn add<U: 'static>(&mut self, load: Load<T>) {
        self.0.push((TypeId::of::<U>(), load));
    }

    /// `concrete` is the value again, to tell its type.
    pub fn save(&self, to: &mut Saver, value: &Arc<T>, concrete: &dyn Any) {
        to.once(value, |to| {
            let number = self.0.iter().position(|(id, _)| *id == concrete.type_id());
            to.put(&number.expect("its file system lists this type"));
            value.save(to);
        });
    }

    pub fn load(&self, from: &mut Loader) -> Arc<T> {
        from.once(|from| self.0[from.get::<usize>()].1(from))
    }
}
