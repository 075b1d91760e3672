//! The server's answers to probes, scrapes and `interceptor flush`.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use anyhow::Result;
use hyper::StatusCode;

use super::listing::Listing;
use crate::{
    broker::{Roster, RuleKeeper},
    cluster::Watch,
    formats::{
        admin::Command,
        readiness::{self, Outstanding},
        report::{Status, WatchHealth},
    },
    support::{
        admin::{self, Answers, RunDir, answer, answer_later, refuse},
        background,
        http::{self, Reply},
        metrics,
        metrics::Gauges,
        warning::Warning,
    },
};

/// The admin socket, which answers probes from the server's first moment.
pub struct AdminSocket {
    /// Why the server has not started yet.
    pub obstacle: Warning,
    inspector: OnceLock<Arc<Inspector>>,
}

impl AdminSocket {
    pub fn open(run_dir: &RunDir, instance: &str) -> Result<Arc<Self>> {
        let socket = Arc::new(Self {
            obstacle: Warning::about("the server cannot start yet"),
            inspector: OnceLock::new(),
        });
        std::fs::create_dir_all(run_dir.instances_folder())?;
        let listener = socket.clone();
        admin::listen(&run_dir.socket_of(instance), move |command| {
            listener.obey(command)
        })?;
        run_dir.point_socket_at(instance)?;
        Ok(socket)
    }

    fn obey(&self, command: Command) -> Answers {
        if let Some(inspector) = self.inspector.get() {
            return inspector.obey(command);
        }
        let why = self
            .obstacle
            .get()
            .unwrap_or("it has only just begun".into());
        match command {
            Command::Alive => answer(Ok(())),
            Command::Ready => answer(Ok(Outstanding::from([(readiness::START.into(), why)]))),
            _ => refuse(why),
        }
    }
}

/// Reads the server's parts, and changes nothing but by a flush.
pub struct Inspector {
    pub roster: Arc<Roster>,
    pub watches: Vec<Arc<Watch>>,
    pub listing: Arc<Listing>,
    pub rules: Arc<RuleKeeper>,
}

impl Inspector {
    /// Answers at the admin `socket`, and at the metrics port if there is an `address`.
    pub fn serve(self: Arc<Self>, socket: &AdminSocket, address: Option<SocketAddr>) -> Result<()> {
        socket.inspector.get_or_init(|| self.clone());
        if let Some(address) = address {
            background::thread("reports")?
                .spawn(http::listen(address, move |path| self.page(path)));
        }
        Ok(())
    }

    fn health(&self) -> Vec<WatchHealth> {
        self.watches.iter().map(|watch| watch.health()).collect()
    }

    fn outstanding(&self) -> Outstanding {
        let mut outstanding = readiness::unlisted(&self.health());
        outstanding.extend(self.rules.outstanding());
        outstanding.extend(
            self.listing
                .obstacle
                .lock()
                .clone()
                .map(|why| ("directory".into(), why)),
        );
        outstanding
    }

    fn obey(&self, command: Command) -> Answers {
        match command {
            Command::Alive => answer(Ok(())),
            Command::Ready => answer(Ok(self.outstanding())),
            Command::Rules => answer(Ok(self.rules.health())),
            Command::Status => answer(Ok(Status {
                warnings: Vec::from_iter(self.roster.cache.source().warning()),
                ..Status::default()
            })),
            Command::Flush { role } => {
                answer_later(self.roster.cache.flush(&role, "server".into()))
            }
            _ => refuse("only an agent can answer that"),
        }
    }

    fn page(&self, path: &str) -> Reply {
        let outstanding = self.outstanding();
        match path {
            "/metrics" => {
                let mut gauges =
                    Gauges::new(outstanding.is_empty(), self.roster.cache.leases().len());
                gauges.watches(&self.health());
                self.rules.measure(&mut gauges);
                metrics().page(gauges)
            }
            "/readyz" if outstanding.is_empty() => http::text(StatusCode::OK, "ready"),
            "/readyz" => http::text(
                StatusCode::INTERNAL_SERVER_ERROR,
                readiness::describe(&outstanding),
            ),
            _ => http::text(StatusCode::NOT_FOUND, "try /metrics or /readyz"),
        }
    }
}
