//! Threads for work whose size a tenant chooses, so that it never delays the thread that answers calls.

use std::{future::pending, io, thread};

use tokio::runtime::{Builder, Handle};

/// Starts a thread that runs whatever is spawned on the handle, for the life of the process.
pub fn thread(name: &str) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name(name.into())
        .spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(handle)
}

/// Where a daemon reads the cluster's objects.
#[derive(Clone)]
pub struct Threads {
    pub pods: Handle,
    pub namespaces: Handle,
    /// For the roster's writer.
    pub roster: Handle,
    pub rules: Handle,
}

impl Threads {
    /// One for each kind, so that a large object of one delays none of another.
    pub fn for_agent() -> io::Result<Self> {
        Ok(Self {
            pods: thread("pods")?,
            namespaces: thread("namespaces")?,
            roster: thread("roster")?,
            rules: thread("rules")?,
        })
    }

    /// A server has every pod of the cluster, and each thread that handles them keeps spare memory of its own.
    pub fn for_server() -> io::Result<Self> {
        let objects = thread("objects")?;
        Ok(Self {
            pods: objects.clone(),
            namespaces: objects.clone(),
            roster: objects,
            rules: thread("rules")?,
        })
    }

    /// All on the runtime that calls this.
    #[cfg(test)]
    pub fn here() -> Self {
        Self {
            pods: Handle::current(),
            namespaces: Handle::current(),
            roster: Handle::current(),
            rules: Handle::current(),
        }
    }
}
