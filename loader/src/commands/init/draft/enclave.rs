//! What the host may say, and the choices about the enclave.

use super::{Editor, Findings};
use crate::commands::init::document::Line;
use crate::config::enclave_options::SharedMemory;
use crate::config::manifest::schema::Signal;
use crate::config::monitors;
use crate::config::size::{Size, TIB};
use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use ratel_driver::SgxVersion;
use std::collections::BTreeSet;

const FROM_A_TERMINAL: [i32; 7] = [SIGCONT, SIGHUP, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH];

impl Editor<'_> {
    pub(super) fn add_host(&mut self) {
        let Self { plan, findings: Findings { history, signals, .. }, .. } = *self;
        let usual = [SIGINT, SIGTERM].into_iter().filter(|_| plan.earlier.is_none());
        let terminal = FROM_A_TERMINAL.into_iter().filter(|_| history.controls_jobs);
        // Those two only end the watched run, and the user may have taken them out.
        let sent = signals.iter().copied().filter(|it| ![SIGINT, SIGTERM].contains(&it.0.into()));
        let known = Vec::from_iter(
            plan.earlier.iter().flat_map(|(source, _)| &source.schema.signals).map(|it| it.0),
        );
        let all = usual
            .chain(terminal)
            .map(|it| Signal(it as u8))
            .chain(sent)
            .filter(|it| !known.contains(it));
        self.add("signals", all.map(|it| Line::Text(it.name())), "");
        self.add("host_environment", plan.options.pass_env.iter().cloned().map(Line::Text), "");
        for key in &history.from_host {
            if !self.document.has(key) {
                self.document.set(key, true, "");
                self.remarks.push(format!("added: {key} = true"));
            }
        }
        let mut ports = BTreeSet::from_iter(
            plan.earlier
                .iter()
                .flat_map(|(source, _)| &source.schema.private_ports)
                .map(|it| it.get()),
        );
        if !history.own_ports.is_subset(&ports) {
            ports.extend(&history.own_ports);
            let list = toml_edit::Array::from_iter(ports.into_iter().map(i64::from));
            self.remarks.push(format!("set: private_ports = {list}"));
            self.document.set(
                "private_ports",
                list,
                "Its connections to these loopback ports never leave the run.",
            );
        }
    }

    /// One that fits the watched run, and otherwise suits as many CPUs as it can.
    fn size(&self) -> Option<Size> {
        let (choices, used) = (&self.plan.choices, self.findings.history.address_space);
        // Under `--isolate` the program has half. Ratel's areas and alignment need some room too.
        let needed = (used + used / 4) << u32::from(choices.isolate);
        let fitting = |Size(largest)| Size(needed.next_power_of_two().max(TIB).min(largest));
        if self.plan.chooses_size { choices.size.map(fitting) } else { choices.size }
    }

    pub(super) fn set_enclave(&mut self) {
        let size = self.size();
        let Self { plan, document, .. } = self;
        let (given, is_new) = (&plan.options.choices, plan.earlier.is_none());

        if let Some(mode) = given.shared_memory {
            document.set(
                "shared_memory",
                if mode == SharedMemory::Public { "public" } else { "private" },
                "",
            );
        }
        if is_new || !given.monitor.is_empty() {
            monitors::modes(&plan.choices.monitor)
                .iter()
                .for_each(|(name, mode)| document.set_in("monitors", name, mode));
        }
        if given.isolate {
            document.set("isolate", true, "");
        }
        if given.aex_notify {
            document.set("aex_notify", true, "");
        }
        if let Some(version) = given.sgx.filter(|it| *it == SgxVersion::One || !is_new) {
            document.set("sgx", if version == SgxVersion::One { 1 } else { 2 }, "");
        }
        match size {
            Some(size) if is_new || given.size.is_some() || !document.has("size") => {
                document.set("size", size.to_string(), "")
            }
            None if is_new => document.remove("size"),
            _ => {}
        }
        if let Some(count) = given.tcs {
            document.set("tcs", i64::from(count), "");
        }
    }
}
