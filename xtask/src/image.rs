//! Writes OCI image archives, with no container engine.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

/// Where distributions keep their CA bundle. The image keeps it at the first.
const CA_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
];

enum Entry {
    File { bytes: Vec<u8>, mode: u32 },
    Link(PathBuf),
}

/// A single-layer image. Equal contents give an equal digest.
#[derive(Default)]
pub struct Image {
    entries: BTreeMap<PathBuf, Entry>,
    entrypoint: Vec<&'static str>,
    command: Vec<&'static str>,
}

impl Image {
    /// The product: the binary, the libraries that it links, if any, and the CA bundle.
    pub fn interceptor(sh: &Shell, binary: &Path) -> Result<Self> {
        let mut image = Self {
            entrypoint: vec!["/bin/interceptor"],
            ..Self::default()
        };
        image.program(sh, binary, "/bin/interceptor")?;
        let bundle = CA_BUNDLES.iter().find_map(|path| fs::read(path).ok());
        image.file(
            CA_BUNDLES[0],
            bundle.context("no CA bundle found: install ca-certificates")?,
            0o644,
        );
        Ok(image)
    }

    /// An empty image with this default command.
    pub fn running(command: &[&'static str]) -> Self {
        Self {
            command: command.to_vec(),
            ..Self::default()
        }
    }

    /// Adds a file, or replaces one.
    pub fn file(&mut self, path: impl Into<PathBuf>, bytes: Vec<u8>, mode: u32) {
        self.entries
            .insert(path.into(), Entry::File { bytes, mode });
    }

    /// Adds a symbolic link.
    pub fn link(&mut self, path: impl Into<PathBuf>, target: impl Into<PathBuf>) {
        self.entries.insert(path.into(), Entry::Link(target.into()));
    }

    /// Adds a program of this machine, with its shared libraries.
    pub fn program(&mut self, sh: &Shell, from: &Path, to: &str) -> Result<()> {
        self.file(to, sh.read_binary_file(from)?, 0o755);
        // ldd fails on a static program, which needs nothing.
        let linked = cmd!(sh, "ldd {from}")
            .ignore_status()
            .ignore_stderr()
            .read()?;
        for library in linked
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
        {
            self.file(library, sh.read_binary_file(library)?, 0o755);
        }
        Ok(())
    }

    /// The files as a tar archive.
    pub fn layer(&self) -> Result<Vec<u8>> {
        let mut layer = tar::Builder::new(Vec::new());
        let folders: BTreeSet<_> = self
            .entries
            .keys()
            .flat_map(|path| path.ancestors().skip(1))
            .collect();
        for folder in folders
            .into_iter()
            .filter(|folder| folder.parent().is_some())
        {
            let mut header = header(tar::EntryType::Directory, 0o755, 0);
            layer.append_data(&mut header, folder.strip_prefix("/")?, &[][..])?;
        }
        for (path, entry) in &self.entries {
            let path = path.strip_prefix("/")?;
            match entry {
                Entry::File { bytes, mode } => append(&mut layer, path, bytes, *mode)?,
                Entry::Link(to) => {
                    layer.append_link(&mut header(tar::EntryType::Symlink, 0o777, 0), path, to)?
                }
            }
        }
        Ok(layer.into_inner()?)
    }

    /// Writes an OCI layout in a tar archive, which `ctr`, `skopeo`, `podman` and `docker` read.
    pub fn save(&self, name: &str, to: &Path) -> Result<()> {
        fs::create_dir_all(to.parent().context("the image needs a file name")?)?;
        let mut archive = tar::Builder::new(fs::File::create(to)?);
        let mut blob = |kind: &str, bytes: &[u8]| -> Result<Value> {
            let digest = hex::encode(Sha256::digest(bytes));
            append(&mut archive, format!("blobs/sha256/{digest}"), bytes, 0o644)?;
            let media_type = format!("application/vnd.oci.image.{kind}");
            Ok(
                json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": bytes.len()}),
            )
        };
        let layer = blob("layer.v1.tar", &self.layer()?)?;
        let config = json!({
            "os": "linux",
            "architecture": architecture(),
            "config": {"Entrypoint": self.entrypoint, "Cmd": self.command, "Env": ["PATH=/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": blob("config.v1+json", config.to_string().as_bytes())?,
            "layers": [layer],
        });
        let file = |blob: &Value| {
            format!(
                "blobs/{}",
                blob["digest"]
                    .as_str()
                    .unwrap_or_default()
                    .replace(':', "/")
            )
        };
        let for_docker = json!([{"RepoTags": [name], "Config": file(&manifest["config"]), "Layers": [file(&layer)]}]);
        let mut manifest = blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        manifest["annotations"] =
            json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
        let index = json!({"schemaVersion": 2, "manifests": [manifest]});
        append(
            &mut archive,
            "index.json",
            index.to_string().as_bytes(),
            0o644,
        )?;
        append(
            &mut archive,
            "manifest.json",
            for_docker.to_string().as_bytes(),
            0o644,
        )?;
        append(
            &mut archive,
            "oci-layout",
            br#"{"imageLayoutVersion":"1.0.0"}"#,
            0o644,
        )?;
        Ok(archive.finish()?)
    }
}

/// This machine's, as images name it.
pub fn architecture() -> &'static str {
    match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn append(
    archive: &mut tar::Builder<impl std::io::Write>,
    path: impl AsRef<Path>,
    bytes: &[u8],
    mode: u32,
) -> Result<()> {
    Ok(archive.append_data(
        &mut header(tar::EntryType::Regular, mode, bytes.len()),
        path,
        bytes,
    )?)
}

fn header(kind: tar::EntryType, mode: u32, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header
}
