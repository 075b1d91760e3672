//! Where `cargo xtask` has put what the harness needs, and how long this run may be.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::process::sh;

/// A binary or image that was built beside the harness.
pub fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap_or_default().with_file_name(name)
}

/// A file of one of the real parts that `cargo xtask` installs for a long scenario.
pub fn part(path: &str) -> PathBuf {
    built("parts").join(path)
}

/// Inside the seal only, the `program` on `PATH` is from now on that of a `part`.
pub fn use_part(part: &str, program: &str) -> Result<()> {
    let ours = self::part(part).join("bin").join(program);
    sh(&format!(
        r#"mount --bind '{}' "$(command -v {program})""#,
        ours.display()
    ))
    .map(drop)
}

/// A file of the repository.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(&env::var_os("INTERCEPTOR_CHECKOUT").unwrap_or_default()).join(path)
}

/// Whether `--full` was given.
pub fn full() -> bool {
    env::args()
        .take_while(|word| word != "--")
        .any(|word| word == "--full")
}

/// The size of a run: `quick`, or `long` with `--full`.
pub fn size(quick: usize, long: usize) -> usize {
    if full() { long } else { quick }
}

/// An empty folder for a job's logs, which is given back to the user who ran sudo.
pub struct Logs {
    pub folder: PathBuf,
    _in_use: File,
}

impl Logs {
    /// It replaces the last run's, unless that run is still going on.
    pub fn new(job: &str) -> Result<Self> {
        let all = built("logs");
        fs::create_dir_all(&all)?;
        let in_use = File::create(all.join(format!(".{job}.lock")))?;
        let folder = match in_use.try_lock() {
            Ok(()) => all.join(job),
            Err(_) => all.join(format!("{job}-{}", std::process::id())),
        };
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder)?;
        Ok(Self {
            folder,
            _in_use: in_use,
        })
    }
}

impl Drop for Logs {
    fn drop(&mut self) {
        if let Ok(user) = env::var("SUDO_UID") {
            let _ = Command::new("chown")
                .args(["-hR", &user])
                .arg(built("logs"))
                .output();
        }
    }
}
