//! One process of a run, with all of its layers.

use super::exitless::Helpers;
use crate::os::error::{Error, SPACE, failed};
use crate::os::{area::Area, relay};
use crate::sandbox::{Checks, Sandbox, jail, policy};
use crate::services::{Host, Lineage};
use ratel_abi::messages::{FirstProcess, Start};

pub struct Process {
    pub sandbox: Sandbox,
    pub helpers: Helpers,
}

impl Process {
    /// Gives this process an enclave, and the calling thread the first area. `first` is `None` in
    /// a child.
    pub fn begin(
        lineage: &'static Lineage,
        checks: &'static Checks,
        most_helpers: usize,
        first: Option<FirstProcess>,
    ) -> Result<(&'static Self, Area), Error> {
        let start = Start { pid: std::process::id() as i32, first };
        let born = lineage.recording.now();
        let (runner, broker, area) = if lineage.is_jailed {
            let (broker, area) = jail::begin(lineage, &start)?;
            (None, Some(broker), area)
        } else {
            let runner = lineage.build_enclave(start.first.is_none())?;
            let mut area = Area::new()
                .and_then(|area| area.open_to(runner.enclave.thread_key()))
                .map_err(failed("reserve a parameter buffer", SPACE))?;
            area.leave_start_message(&start);
            (Some(runner), None, area)
        };
        relay::attach(&area);
        if let Some(first) = &start.first {
            relay::catch_fatal_signals(&lineage.platform, first.ignored_signals)
                .map_err(failed("install signal handlers", "see `ratel info`"))?;
        }
        if let Some(broker) = &broker {
            broker.watch_jail(lineage.hidden).map_err(failed("watch the jail", jail::HELP))?;
        }
        let host = Host::new(lineage, runner, born);
        let sandbox = Sandbox { host, checks, broker, denials: Default::default() };
        policy::ocalls::note_start(&sandbox);
        Ok((Box::leak(Box::new(Self { sandbox, helpers: Helpers::new(most_helpers) })), area))
    }

    pub fn host(&self) -> &'static Host {
        self.sandbox.host
    }
}
