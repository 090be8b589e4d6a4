//! The calls for extended attributes, in all of their spellings.

use alloc::vec;
use linux_raw_sys::general::*;
use ratel_coordinator::files::Location;
use ratel_coordinator::files::names::{Xattr, XattrAction};
use ratel_platform::SysResult;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_vfs::{Request, path_calls::read_extensible};
use ratel_volume::LARGEST_XATTR;

pub fn serve(request: &Request, at: Location) -> SysResult {
    let (cx, number, [_, b, c, d, e, f]) =
        (request.cx(), request.call.number as u32, request.call.args);
    let [name, buffer, size, flags] = match number {
        __NR_listxattrat => [0, d, e, 0],
        __NR_removexattrat => [d, 0, 0, 0],
        __NR_getxattrat | __NR_setxattrat => {
            let [buffer, rest] = read_extensible(&cx.memory, e, f)?;
            [d, buffer, rest & u64::from(u32::MAX), rest >> 32]
        }
        _ if request.op == FileOp::ListAttributes => [0, b, c, 0],
        _ => [b, c, d, e],
    };
    let name = || match cx.memory.read_c_string(name, XATTR_NAME_MAX as usize) {
        Ok(name) if !name.is_empty() => Ok(name.into()),
        Ok(_) | Err(Errno::ENAMETOOLONG) => Err(Errno::ERANGE),
        Err(errno) => Err(errno),
    };
    let action = match (request.op, number) {
        (FileOp::ListAttributes, _) => XattrAction::List,
        (FileOp::GetAttribute, _) => XattrAction::Get(name()?),
        (_, __NR_removexattr | __NR_lremovexattr | __NR_fremovexattr | __NR_removexattrat) => {
            XattrAction::Set(name()?, None, 0)
        }
        _ if flags as u32 & !(XATTR_CREATE | XATTR_REPLACE) != 0 => {
            return Err(Errno::EINVAL.into());
        }
        _ => {
            let name = name()?;
            let mut value = if size <= LARGEST_XATTR as u64 {
                vec![0; size as usize]
            } else {
                Err(Errno::E2BIG)?
            };
            cx.memory.read(buffer, &mut value)?;
            XattrAction::Set(name, Some(value.into()), flags as u32)
        }
    };
    let bytes = cx.link().ask(Xattr { at, actor: cx.actor(), action })?;
    match size {
        _ if bytes.is_empty() => {}
        0 => {}
        size if size < bytes.len() as u64 => return Err(Errno::ERANGE.into()),
        _ => cx.memory.write(buffer, &bytes)?,
    }
    Ok(bytes.len() as u64)
}
