//! Memory from the thread's heap in DynamoRIO.

use super::{Thread, sys};
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

pub struct Array<T>(NonNull<[T]>);

impl<T: Copy + Default> Array<T> {
    pub fn new(length: usize) -> Self {
        const { assert!(align_of::<T>() <= 8 && size_of::<T>() > 0) };
        assert!(length > 0);
        let start = sys::dr_thread_alloc(Thread::current(), length * size_of::<T>()).cast();
        // SAFETY: the memory is aligned to 8 bytes, and has room for `length` values.
        (0..length).for_each(|index| unsafe { start.add(index).write(T::default()) });
        Self(NonNull::slice_from_raw_parts(start, length))
    }
}

impl<T> Deref for Array<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `new` filled the memory, and only this value points to it.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Array<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        // SAFETY: this thread allocated it with this size, and nothing borrows it now.
        unsafe { sys::dr_thread_free(Thread::current(), self.0.cast(), size_of_val(&**self)) };
    }
}
