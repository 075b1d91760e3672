//! Writes OCI image archives, with no container engine.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::architecture::Architecture;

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
            // For Bottlerocket, whose bootstrap containers take no arguments.
            command: vec!["guard"],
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
        let mut layout = Layout::create(to)?;
        let stored = layout.image(self, Architecture::NATIVE)?;
        let for_docker = json!([{"RepoTags": [name], "Config": file_of(&stored.config), "Layers": [file_of(&stored.layer)]}]);
        layout.file("manifest.json", &for_docker)?;
        layout.finish(name, stored.manifest)
    }
}

/// Writes them under one name, from which a node picks its own.
pub fn save_as_one(images: &[(Architecture, Image)], name: &str, to: &Path) -> Result<()> {
    let mut layout = Layout::create(to)?;
    let mut manifests = Vec::new();
    for (architecture, image) in images {
        let mut manifest = layout.image(image, *architecture)?.manifest;
        manifest["platform"] = json!({"os": "linux", "architecture": architecture.to_string()});
        manifests.push(manifest);
    }
    let index = json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": manifests});
    let index = layout.blob("index.v1+json", index.to_string().as_bytes())?;
    layout.finish(name, index)
}

/// An OCI layout that is being written to a tar archive.
struct Layout {
    archive: tar::Builder<fs::File>,
}

/// The descriptors of one image's blobs.
struct Stored {
    manifest: Value,
    config: Value,
    layer: Value,
}

impl Layout {
    fn create(path: &Path) -> Result<Self> {
        fs::create_dir_all(path.parent().context("the image needs a file name")?)?;
        Ok(Self {
            archive: tar::Builder::new(fs::File::create(path)?),
        })
    }

    /// Returns its descriptor.
    fn blob(&mut self, kind: &str, bytes: &[u8]) -> Result<Value> {
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(bytes)));
        let media_type = format!("application/vnd.oci.image.{kind}");
        let descriptor = json!({"mediaType": media_type, "digest": digest, "size": bytes.len()});
        append(&mut self.archive, file_of(&descriptor), bytes, 0o644)?;
        Ok(descriptor)
    }

    fn image(&mut self, image: &Image, architecture: Architecture) -> Result<Stored> {
        let layer = self.blob("layer.v1.tar", &image.layer()?)?;
        let config = json!({
            "os": "linux",
            "architecture": architecture.to_string(),
            "config": {"Entrypoint": image.entrypoint, "Cmd": image.command, "Env": ["PATH=/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let config = self.blob("config.v1+json", config.to_string().as_bytes())?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config,
            "layers": [layer],
        });
        let manifest = self.blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        Ok(Stored {
            manifest,
            config,
            layer,
        })
    }

    fn file(&mut self, name: &str, content: &Value) -> Result<()> {
        append(
            &mut self.archive,
            name,
            content.to_string().as_bytes(),
            0o644,
        )
    }

    /// Gives `top`, a manifest or an index, its `name`.
    fn finish(mut self, name: &str, mut top: Value) -> Result<()> {
        top["annotations"] =
            json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
        self.file(
            "index.json",
            &json!({"schemaVersion": 2, "manifests": [top]}),
        )?;
        self.file("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;
        Ok(self.archive.finish()?)
    }
}

fn file_of(descriptor: &Value) -> String {
    let digest = descriptor["digest"].as_str().unwrap_or_default();
    format!("blobs/{}", digest.replace(':', "/"))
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
