//! `ratel syscalls`: the system call table, in three forms.

use ratel_syscalls::rows;
use serde_json::{Value, json};

const STATUSES: [(&str, &str); 3] = [
    (
        "forwarded",
        "The arguments are copied out, the host makes the call, and the results are copied in and checked.",
    ),
    ("emulated", "The trusted runtime answers, asking the host only for what it must."),
    (
        "refused",
        "The call fails with an errno. If the program then fails, Ratel names the call on stderr.",
    ),
];

pub fn table() -> String {
    let lines = rows().iter().map(|row| {
        format!("{:>3}  {:<24} {:<10} {}", row.number, row.name, row.status(), row.note)
            .trim_end()
            .to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

pub fn json() -> String {
    let rows = rows().iter().map(|row| {
        json!({ "number": row.number, "name": row.name, "status": row.status(), "note": row.note })
    });
    format!("{:#}", rows.collect::<Value>())
}

/// `docs/reference/syscalls.md`.
pub fn page() -> String {
    let summary = STATUSES.map(|(status, meaning)| {
        let count = rows().iter().filter(|row| row.status() == status).count();
        format!("| {status} | {count} | {meaning} |\n")
    });
    let lines = rows().iter().map(|row| {
        let note = row.note.replace('|', "\\|").replace('*', "\\*").replace('<', "\\<");
        format!("| {} | `{}` | {} | {note} |\n", row.number, row.name, row.status())
    });
    format!(
        "# System calls\n\n\
         `scripts/ratel syscalls --markdown > docs/reference/syscalls.md` makes this page from \
         the table in `syscall-stubs/`.\n\n\
         | Status | Calls | Meaning |\n|---|--:|---|\n{}\n\
         | Number | Name | Status | Note |\n|--:|---|---|---|\n{}",
        summary.concat(),
        lines.collect::<String>(),
    )
}
