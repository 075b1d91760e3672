//! Says how far a question to many daemons has come, once it has taken a while.

use std::{
    io::{IsTerminal, stderr},
    time::{Duration, Instant},
};

/// Between two reports: on a terminal each replaces the last, and in a log each is a line.
const ON_TERMINAL: Duration = Duration::from_millis(250);
const IN_LOG: Duration = Duration::from_secs(2);
/// Back to the line's start, and clear it.
const ERASE: &str = "\r\x1b[K";

/// Writes to standard error.
pub struct Progress {
    total: usize,
    done: usize,
    is_terminal: bool,
    last_report: Instant,
}

impl Progress {
    /// With none of `total` done.
    pub fn of(total: usize) -> Self {
        Self {
            total,
            done: 0,
            is_terminal: stderr().is_terminal(),
            last_report: Instant::now(),
        }
    }

    /// One more has answered, or has failed to.
    pub fn advance(&mut self) {
        self.done += 1;
        let gap = if self.is_terminal {
            ON_TERMINAL
        } else {
            IN_LOG
        };
        if self.done == self.total || self.last_report.elapsed() < gap {
            return;
        }
        self.last_report = Instant::now();
        let report = format!("asked {} of {}", self.done, self.total);
        if self.is_terminal {
            eprint!("{ERASE}{report}");
        } else {
            eprintln!("{report}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal {
            eprint!("{ERASE}");
        }
    }
}
