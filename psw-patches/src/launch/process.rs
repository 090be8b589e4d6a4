//! One process of a run, with all of its layers.

use super::{batches::Batches, exitless::Helpers};
use crate::enclave::Device;
use crate::os::error::{Error, SPACE, failed};
use crate::os::{ocall_buffer::OcallBuffer, relay};
use crate::sandbox::{Checks, Sandbox, jail, policy};
use crate::services::{Host, RunConfig};
use ratel_abi::messages::{FirstProcess, Start};

pub struct Process {
    pub sandbox: Sandbox,
    pub helpers: Helpers,
    pub batches: Batches,
}

impl Process {
    /// Gives this process an enclave, and the calling thread the first buffer. `first` is `None` in
    /// a child.
    pub fn begin(
        run_config: &'static RunConfig,
        checks: &'static Checks,
        most_helpers: usize,
        first: Option<FirstProcess>,
    ) -> Result<(&'static Self, OcallBuffer), Error> {
        let start = Start { pid: std::process::id() as i32, first };
        let start_time = run_config.recording.now();
        let (runner, broker, buffer) = if run_config.is_jailed {
            let (broker, buffer) = jail::begin(run_config, &start, run_config.open_device()?)?;
            (None, Some(broker), buffer)
        } else {
            let device = match run_config.idle_enclaves().and_then(|it| it.take(run_config.hidden))
            {
                Some(wiped) => Device::Wiped(wiped),
                None => Device::Unused(run_config.open_device()?),
            };
            let runner = run_config.build_enclave(device, start.first.is_none())?;
            let mut buffer = OcallBuffer::new()
                .and_then(|buffer| buffer.open_to(runner.enclave.thread_key()))
                .map_err(failed("reserve a parameter buffer", SPACE))?;
            buffer.leave_start_message(&start);
            (Some(runner), None, buffer)
        };
        relay::attach(&buffer);
        if let Some(first) = &start.first {
            relay::catch_fatal_signals(&run_config.platform, first.ignored_signals)
                .map_err(failed("install signal handlers", "see `ratel info`"))?;
        }
        if let Some(broker) = &broker {
            broker.watch_jail(run_config.hidden).map_err(failed("watch the jail", jail::HELP))?;
        }
        if !run_config.role.is_coordinator() {
            run_config.mailbox.join();
        }
        let host = Host::new(run_config, runner, start_time);
        let batches = Batches::new(broker.as_ref().map(|broker| broker.queue()));
        let sandbox = Sandbox { host, checks, broker, denials: Default::default() };
        policy::ocalls::note_start(&sandbox);
        let helpers = Helpers::new(most_helpers);
        Ok((Box::leak(Box::new(Self { sandbox, helpers, batches })), buffer))
    }

    pub fn host(&self) -> &'static Host {
        self.sandbox.host
    }
}
