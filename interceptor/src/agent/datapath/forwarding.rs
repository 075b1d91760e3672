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
    pub fn install(&mut self) -> Result<Missing> {
        let mut missing = Missing::default();
        match &mut self.means {
            Means::Rules => missing.rules = rules::install()?,
            Means::Hook(hook) if !rules::node_has_any()? => missing.hooks = hook.attach()?,
            Means::Hook(_) | Means::Undecided => self.choose_means()?,
        }
        Ok(missing)
    }

    /// Takes it down, and a boot guard's block too.
    pub fn remove(&mut self) -> Result<()> {
        self.means = Means::Undecided;
        self.remove_hook()?;
        rules::remove()?;
        boot_block::remove().map(drop)
    }

    /// Unlike the rules and the block, the hook is never a boot guard's.
    pub fn remove_hook(&self) -> Result<()> {
        forward_hook::remove(&self.pins)
    }

    fn choose_means(&mut self) -> Result<()> {
        match self.attach_hook() {
            Ok(hook) => self.means = Means::Hook(hook),
            Err(why) => {
                rules::install()?;
                self.means = Means::Rules;
                info!(
                    why = format!("{why:#}"),
                    "routing rules guard what is forwarded"
                );
                self.remove_hook()?;
            }
        }
        Ok(())
    }

    fn attach_hook(&self) -> Result<ForwardHook> {
        ensure!(!rules::node_has_any()?, "the node has rules already");
        let mut hook = ForwardHook::load(self.pins.clone())?;
        hook.attach()?;
        Ok(hook)
    }
}
