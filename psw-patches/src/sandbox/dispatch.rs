//! Applies the sandbox to one OCALL, and passes it on to the services.

use super::Sandbox;
use super::jail;
use super::policy::{self, Request};
use crate::os::{call::Outcome, errno};
use crate::services::{self, Ocall, exec, files, public_memory, syscalls};
use ratel_abi::ocall::Op;
use ratel_syscalls::host::Resolved;
use std::io;
use std::os::fd::RawFd;

impl Sandbox {
    pub fn serve(&self, ocall: &mut Ocall) -> io::Result<Outcome> {
        let guard = self.checks.guard.as_ref();
        let _held =
            guard.zip(descriptor_in(ocall)).map(|(guard, fd)| guard.hold(fd)).transpose()?;
        let value = match (ocall.op, guard, &self.broker) {
            (Op::Syscall | Op::WholeSyscall, ..) => return self.forward(ocall),
            (Op::RealPath | Op::Incident | Op::Evidence | Op::Times | Op::Memory, ..) => {
                policy::ocalls::serve(self, ocall)
            }
            (Op::OpenHidden, ..) => self.open_hidden(ocall),
            (Op::CloseOnExec, Some(guard), _) => {
                exec::close_on_exec(ocall, |fd| guard.close(fd)).map(|()| 0)
            }
            (Op::MapPublic, _, Some(_)) => {
                let hidden = self.host.hidden;
                public_memory::map(ocall, |fd, size, map| jail::map_for_both(hidden, fd, size, map))
                    .map(|()| 0)
            }
            (Op::AttachPublic, _, Some(broker)) if broker.has_other_segments() => {
                errno(libc::EINVAL)
            }
            _ => return services::serve(ocall),
        };
        Ok(Outcome::of(value))
    }

    fn forward(&self, ocall: &mut Ocall) -> io::Result<Outcome> {
        let (op, mut call) = (ocall.op, ocall.syscall());
        if let Some(broker) = &self.broker {
            broker.adjust(&mut call)?;
            ocall.args[1..].copy_from_slice(&call.args);
        }
        let outcome = syscalls::serve(ocall, |buffer, resolved, make| {
            let make = |resolved: &mut Resolved| match &self.checks.enforcer {
                Some(enforcer) => {
                    let request =
                        Request::new(self, buffer, call.number, syscalls::interruption(op, buffer));
                    enforcer.pass(&request, resolved, make)
                }
                None => make(resolved),
            };
            match &self.checks.guard {
                Some(guard) => guard.pass(resolved, make),
                None => Ok(make(resolved)),
            }
        })?;
        if let Some(broker) = self.broker.as_ref().filter(|_| outcome.has_succeeded()) {
            broker.note(&call);
        }
        Ok(outcome)
    }

    fn open_hidden(&self, ocall: &mut Ocall) -> io::Result<u64> {
        let mut open = files::Open::read(ocall)?;
        let _pin = policy::ocalls::pin_hidden(self, ocall.buffer, &mut open)?;
        let fd = open.make(self.host)?;
        self.checks.guard.as_ref().inspect(|guard| guard.allow(fd));
        Ok(fd as u64)
    }
}

/// The descriptor that an OCALL other than a system call is going to use.
fn descriptor_in(ocall: &Ocall) -> Option<RawFd> {
    let [first, second, _, fourth, ..] = ocall.args;
    match ocall.op {
        Op::MapPublic => Some(fourth as RawFd).filter(|fd| *fd >= 0),
        Op::OpenView | Op::CheckExecutable | Op::ShowProgram | Op::FileSteps => {
            Some(first as RawFd)
        }
        Op::RealPath => Some(second as RawFd).filter(|fd| *fd >= ocall.host.hidden.limit()),
        Op::Stream => RawFd::try_from(first).ok(),
        _ => None,
    }
}
