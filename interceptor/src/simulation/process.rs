//! A process is a runtime of its own, on paused time. Dropping it kills it.

use tokio::{
    runtime::{Builder, Runtime},
    task::LocalSet,
    time::{self, Instant},
};

pub struct Process {
    /// For the tasks that share the node with other processes.
    pub local: LocalSet,
    pub runtime: Runtime,
    pub is_frozen: bool,
}

impl Process {
    /// `now` must lie ahead of the real clock, at which a runtime's own begins.
    pub fn start(now: Instant) -> Self {
        let mut builder = Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let mut process = Self {
            local: LocalSet::new(),
            runtime,
            is_frozen: true,
        };
        process.thaw(now);
        process
    }

    /// It finds that time has passed.
    pub fn thaw(&mut self, now: Instant) {
        self.is_frozen = false;
        let catch_up = async { time::advance(now - Instant::now()).await };
        self.runtime.block_on(catch_up);
    }

    /// Does all that is due until `then`.
    pub fn run_until(&self, then: Instant) {
        if !self.is_frozen {
            let wait = async { time::sleep_until(then).await };
            self.local.block_on(&self.runtime, wait);
        }
    }
}
