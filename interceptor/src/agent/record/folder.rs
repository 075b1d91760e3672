//! The root-only folder on the node's disk. Every call here blocks.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, BufWriter, Write},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use crate::formats::record::{INVENTORY_FILE, KEYS_FILE};

/// It is made when it is first needed.
#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// Hold it while writing, since in an upgrade two agents do.
    pub fn lock(&self) -> io::Result<File> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)?;
        let folder = File::open(&self.0)?;
        folder.lock()?;
        Ok(folder)
    }

    /// After a loss of power, the file is the old one or the new one.
    pub fn replace(
        &self,
        name: &str,
        write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> io::Result<()> {
        let unfinished = self.unfinished();
        let mut writer = BufWriter::new(File::create(&unfinished)?);
        write(&mut writer)
            .and_then(|()| writer.flush())
            .and_then(|()| writer.get_ref().sync_data())
            .and_then(|()| fs::rename(&unfinished, self.0.join(name)))
            .inspect_err(|_| drop(fs::remove_file(&unfinished)))?;
        File::open(&self.0)?.sync_all()
    }

    /// Only our own files, since an administrator chooses the folder.
    pub fn remove(&self) {
        for file in [
            self.0.join(KEYS_FILE),
            self.0.join(INVENTORY_FILE),
            self.unfinished(),
        ] {
            let _ = fs::remove_file(file);
        }
        let _ = fs::remove_dir(&self.0);
    }

    fn unfinished(&self) -> PathBuf {
        self.0.join("unfinished")
    }
}
