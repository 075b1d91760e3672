//! Opens sockets inside pods' network namespaces.
//!
//! A thread that calls `setns` does nothing else, so no other work can find itself inside a pod.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    sync::{Arc, mpsc},
    thread,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::sync::oneshot;

type Errand = Box<dyn FnOnce(&File) + Send>;

/// A handle on such a thread.
pub struct NetnsThread(mpsc::Sender<Errand>);

impl NetnsThread {
    /// The calling thread must be on the host's network.
    pub fn start() -> io::Result<Self> {
        let home = File::open("/proc/self/ns/net")?;
        let (errands, queue) = mpsc::channel::<Errand>();
        thread::Builder::new()
            .name("setns".into())
            .spawn(move || queue.iter().for_each(|errand| errand(&home)))?;
        Ok(Self(errands))
    }

    /// Calls `open` inside each distinct network namespace of `threads`, until it returns something.
    pub async fn find<T: Send + 'static>(
        &self,
        threads: Vec<u32>,
        open: impl Fn() -> io::Result<Option<T>> + Send + 'static,
    ) -> io::Result<Option<T>> {
        self.run(move || {
            distinct(threads)
                .find_map(|namespace| enter(&namespace).and_then(|()| open()).transpose())
                .transpose()
        })
        .await
    }

    /// Calls `visit` inside each distinct network namespace of `threads`.
    pub async fn each<T: Send + 'static>(
        &self,
        threads: Vec<u32>,
        visit: impl Fn() -> io::Result<T> + Send + 'static,
    ) -> io::Result<Vec<T>> {
        self.run(move || {
            distinct(threads)
                .map(|namespace| enter(&namespace).and_then(|()| visit()))
                .collect()
        })
        .await
    }

    /// Calls `work` inside `namespace`.
    pub async fn inside<T: Send + 'static>(
        &self,
        namespace: Arc<File>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        self.run(move || enter(&namespace).map(|()| work())).await
    }

    /// Calls `errand` on the host's network, after those that were given before it.
    pub async fn run<T: Send + 'static>(
        &self,
        errand: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (done, outcome) = oneshot::channel();
        let errand = move |home: &File| {
            let outcome = errand();
            // Staying would keep a dead pod's namespace alive.
            let _ = done.send(enter(home).and(outcome));
        };
        self.0
            .send(Box::new(errand))
            .map_err(|_| io::Error::other("the setns thread has ended"))?;
        outcome.await.map_err(io::Error::other)?
    }
}

/// A thread that has exited since it was listed is no error.
fn distinct(threads: Vec<u32>) -> impl Iterator<Item = File> {
    let mut seen = HashSet::new();
    let namespaces = threads
        .into_iter()
        .filter_map(|thread| File::open(format!("/proc/{thread}/ns/net")).ok());
    namespaces.filter(move |namespace| {
        namespace
            .metadata()
            .is_ok_and(|metadata| seen.insert(metadata.ino()))
    })
}

/// Only for an errand of a [`NetnsThread`].
pub(super) fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(
        namespace.as_fd(),
        Some(LinkNameSpaceType::Network),
    )?)
}

/// Whether it is the agent's own network namespace, which is the host's.
pub fn is_hosts(namespace: &File) -> io::Result<bool> {
    Ok(namespace.metadata()?.ino() == fs::metadata("/proc/self/ns/net")?.ino())
}

/// Whether a thread is in the agent's own network namespace, which is the host's.
pub fn on_host_network(thread: u32) -> bool {
    let inode = |process: &str| {
        fs::metadata(format!("/proc/{process}/ns/net"))
            .ok()
            .map(|metadata| metadata.ino())
    };
    inode(&thread.to_string()).is_some_and(|theirs| Some(theirs) == inode("self"))
}
