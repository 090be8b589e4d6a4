//! Applies the sandbox to one OCALL, and passes it on to the services.

use super::Sandbox;
use super::jail;
use super::policy::{self, Request};
use crate::os::{call::Outcome, errno};
use crate::services::{self, Context, exec, files, public_memory, syscalls};
use ratel_abi::ocall::{CheckExecutable, FileSteps, MapPublic, Op, OpenHidden, OpenView};
use ratel_abi::ocall::{RealPath, ShowProgram, Stream};
use ratel_syscalls::host::Resolved;
use std::io;
use std::os::fd::RawFd;

impl Sandbox {
    pub fn serve(&self, cx: &mut Context) -> io::Result<Outcome> {
        let guard = self.checks.guard.as_ref();
        let _held = guard.zip(descriptor_in(cx)).map(|(guard, fd)| guard.hold(fd)).transpose()?;
        match (cx.op, guard, &self.broker) {
            (Op::Syscall | Op::WholeSyscall, ..) => self.forward(cx),
            (Op::RealPath | Op::Incident | Op::Evidence | Op::Times | Op::Memory, ..) => {
                policy::ocalls::serve(self, cx)
            }
            (Op::StatWithoutLinks, ..) if self.checks.enforcer.is_some() => errno(libc::EPERM),
            (Op::OpenHidden, ..) => cx.call(|cx, request| self.open_hidden(cx, request)),
            (Op::CloseOnExec, Some(guard), _) => {
                cx.call(|cx, request| exec::close_on_exec_with(cx, request, |fd| guard.close(fd)))
            }
            // A child's jail would get the broker's pages, which lack this one's writes.
            (Op::MapPublic, _, Some(_)) if cx.request::<MapPublic>().prot > MapPublic::PRIVATE => {
                errno(libc::ENOMEM)
            }
            (Op::MapPublic, _, Some(_)) => cx.call(|cx, request| {
                public_memory::map_with(cx, request, |map| {
                    jail::map_for_both(self.host.hidden, request.fd, request.size, map)
                })
            }),
            (Op::AttachPublic, _, Some(broker)) if broker.has_other_segments() => {
                errno(libc::EINVAL)
            }
            _ => services::serve(cx),
        }
    }

    fn forward(&self, cx: &mut Context) -> io::Result<Outcome> {
        let (op, mut call) = (cx.op, cx.syscall());
        if let Some(broker) = &self.broker {
            broker.adjust(&mut call)?;
        }
        let outcome = syscalls::serve(cx, call, |buffer, resolved, make| {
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

    fn open_hidden(&self, cx: &mut Context, request: OpenHidden) -> io::Result<u64> {
        let mut open = files::Open::read(cx, request)?;
        let _pin = policy::ocalls::pin_hidden(self, cx.buffer, &mut open)?;
        let fd = open.make(self.host)?;
        self.checks.guard.as_ref().inspect(|guard| guard.allow(fd));
        Ok(fd as u64)
    }
}

/// The descriptor that an OCALL other than a system call is going to use.
fn descriptor_in(cx: &Context) -> Option<RawFd> {
    match cx.op {
        Op::OpenView => Some(cx.request::<OpenView>().fd),
        Op::CheckExecutable => Some(cx.request::<CheckExecutable>().fd),
        Op::ShowProgram => Some(cx.request::<ShowProgram>().fd),
        Op::FileSteps => Some(cx.request::<FileSteps>().fd),
        Op::Stream => Some(cx.request::<Stream>().fd),
        Op::MapPublic => Some(cx.request::<MapPublic>().fd).filter(|fd| *fd >= 0),
        Op::RealPath => {
            Some(cx.request::<RealPath>().directory).filter(|fd| *fd >= cx.host.hidden.limit())
        }
        _ => None,
    }
}
