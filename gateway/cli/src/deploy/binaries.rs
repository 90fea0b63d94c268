//! The services' static binaries: beside this program, or inside it after `cargo install`.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use tempfile::TempDir;

const NAMES: &str = include_str!("../../../../compose/binaries.txt");
/// Empty, unless `build.rs` has built the services.
static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/services.tar.gz"));

/// A folder that holds the services and `bulkhead`.
pub enum Binaries {
    Beside(PathBuf),
    /// Removed on drop, so an installation never has more than its one file.
    Unpacked(TempDir),
}

impl Binaries {
    pub fn find() -> Result<Self> {
        let program = std::env::current_exe()?.canonicalize()?;
        if !EMBEDDED.is_empty() {
            return Self::unpack(EMBEDDED, &program)
                .context("cannot unpack the services; set TMPDIR to a folder with free space");
        }
        let dir = program.with_file_name("");
        for name in Self::names() {
            ensure!(
                dir.join(name).exists(),
                "{name} is not in {}; leave `bulkhead` in the folder that it came in, and put a \
                 link to it on your PATH",
                dir.display()
            );
        }
        Ok(Self::Beside(dir))
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        NAMES.lines()
    }

    pub fn dir(&self) -> &Path {
        match self {
            Self::Beside(dir) => dir,
            Self::Unpacked(dir) => dir.path(),
        }
    }

    fn unpack(archive: &[u8], program: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("bulkhead-services-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        tar::Archive::new(GzDecoder::new(archive)).unpack(&dir)?;
        symlink(program, dir.path().join("bulkhead"))?;
        Ok(Self::Unpacked(dir))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn embedded_services_are_unpacked_in_private_and_leave_nothing() {
        let packed = Command::new("tar").args(["-cz", "Cargo.toml"]).output();
        let archive = packed.unwrap().stdout;
        let binaries = Binaries::unpack(&archive, Path::new("/installed")).unwrap();
        let dir = binaries.dir().to_owned();

        assert_eq!(fs::metadata(&dir).unwrap().mode() & 0o777, 0o700);
        let unpacked = fs::read(dir.join("Cargo.toml")).unwrap();
        assert_eq!(unpacked, fs::read("Cargo.toml").unwrap());
        let command = fs::read_link(dir.join("bulkhead")).unwrap();
        assert_eq!(command, Path::new("/installed"));
        drop(binaries);
        assert!(!dir.exists());
    }
}
