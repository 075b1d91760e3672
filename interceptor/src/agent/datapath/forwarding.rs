//! Stops every packet that the node would forward to a metadata address, by whatever interface.

use anyhow::{Result, ensure};
use tracing::info;

use crate::kernel::{
    Pins, boot_block,
    forward_hook::{self, ForwardHook},
    rules,
};

/// The guard on forwarded packets. A node's first routing rule slows all of its pods' traffic, so a
/// node that has none gets the forward hook, if its kernel has that.
pub struct ForwardGuard {
    pins: Pins,
    means: Means,
}

enum Means {
    Undecided,
    Hook(ForwardHook),
    /// The node has paid for them until it reboots, so they stay.
    Rules,
}

/// How many things a check found missing.
#[derive(Default)]
pub struct Missing {
    pub hooks: usize,
    pub rules: usize,
}

impl ForwardGuard {
    /// It has changed nothing.
    pub fn new(pins: Pins) -> Self {
        Self {
            pins,
            means: Means::Undecided,
        }
    }

    /// Puts it up, or back.
    pub fn close(&mut self) -> Result<Missing> {
        let mut missing = Missing::default();
        if let Means::Rules = self.means {
            missing.rules = rules::install()?;
            return Ok(missing);
        }
        match self.attach_hook() {
            Ok(hooks) => missing.hooks = hooks,
            Err(why) => {
                rules::install()?;
                self.means = Means::Rules;
                info!(
                    why = format!("{why:#}"),
                    "routing rules guard what is forwarded"
                );
                forward_hook::remove(&self.pins)?;
            }
        }
        Ok(missing)
    }

    /// Takes it down, and a boot guard's block too.
    pub fn open(&mut self) -> Result<()> {
        self.means = Means::Undecided;
        forward_hook::remove(&self.pins)?;
        rules::remove()?;
        boot_block::remove().map(drop)
    }

    fn attach_hook(&mut self) -> Result<usize> {
        ensure!(!rules::node_has_any()?, "the node has rules already");
        if let Means::Hook(hook) = &mut self.means {
            return hook.attach();
        }
        let mut hook = ForwardHook::load(self.pins.clone())?;
        let attached = hook.attach()?;
        self.means = Means::Hook(hook);
        Ok(attached)
    }
}
