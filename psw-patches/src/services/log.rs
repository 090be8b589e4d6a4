//! The enclave's messages for the user, and its last one.

use super::profile::symbols;
use super::{Context, abort};
use ratel_abi::ocall::{Abort, Log, LogPlace};
use std::io;

pub fn abort(cx: &mut Context, Abort { status, length, ends_run }: Abort) -> io::Result<()> {
    let text = text(cx, length)?;
    if ends_run {
        abort::end_run(cx.host, &text)
    } else {
        abort::end_process(cx.host, status, &text)
    }
}

pub fn log(cx: &mut Context, Log { length }: Log) -> io::Result<()> {
    cx.host.hidden.say(&text(cx, length)?);
    Ok(())
}

pub fn log_place(cx: &mut Context, request: LogPlace) -> io::Result<()> {
    let (host, LogPlace { text_length, path_length, offset }) = (cx.host, request);
    let both = cx.buffer.read_service(text_length.saturating_add(path_length))?;
    let (text, path) = both.split_at(text_length);
    let place = symbols::describe(host.hidden, &host.image_settings.base_directory, path, offset);
    host.hidden.say(&(String::from_utf8_lossy(text).into_owned() + &place));
    Ok(())
}

fn text(cx: &mut Context, length: usize) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&cx.buffer.read_service(length)?).into_owned())
}
