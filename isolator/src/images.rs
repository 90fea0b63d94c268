//! Images: the built-in empty one, and the vetting of everyone else's.
//!
//! A runtime follows an image's links when it mounts. An image with a link at a mount point could
//! stack the mounts so as to run its own PID 1 in place of the guest, so each image is looked at
//! once, in a container that never starts.

use std::collections::HashMap;
use std::io;
use std::path::{Component, Path};
use std::sync::Arc;

use bulkhead_grants::text::excerpt;
use bulkhead_grants::{Image, SessionId};
use bulkhead_proto::sandbox::{DATA_DIR, UID};
use tokio::sync::Mutex;

use crate::engine::{Checked, Engine, Entry, Role, Spec};
use crate::error::{Error, Result};
use crate::publish::ETC_FILES;

const MAX_VOLUMES: usize = 32;
/// Holds the guest's and the sockets' mount points.
const OWN_DIR: &str = "/.bulkhead";
/// Directories of an image that get a mount of ours.
const COVERED: [&str; 2] = [DATA_DIR, "/tmp"];

/// An image that a sandbox can safely be built from.
#[derive(Debug)]
pub(crate) struct Vetted {
    pub(crate) id: String,
    /// Its declared volumes, but for those that a mount of ours covers.
    pub(crate) volumes: Vec<String>,
    /// The [`ETC_FILES`] that can be mounted in it without following a link.
    pub(crate) etc_files: Vec<&'static str>,
}

#[derive(Default)]
pub(crate) struct Images {
    /// By id, which fixes an image's contents.
    vetted: Mutex<HashMap<String, Arc<Vetted>>>,
    importing: Mutex<()>,
}

impl Images {
    /// The built-in image, imported afresh if it has been pruned.
    pub(crate) async fn empty(&self, engine: &Engine) -> Result<Arc<Vetted>> {
        let _importing = self.importing.lock().await;
        let id = match engine.own_image().await? {
            Some(id) => id,
            None => engine.import_own_image(empty_root()?).await?,
        };
        Ok(Arc::new(Vetted {
            id,
            volumes: Vec::new(),
            etc_files: ETC_FILES.to_vec(),
        }))
    }

    pub(crate) async fn vet(
        &self,
        engine: &Engine,
        image: &Image,
        session: &SessionId,
    ) -> Result<Arc<Vetted>> {
        if let Some(vetted) = self.vetted.lock().await.get(&image.id) {
            return Ok(vetted.clone());
        }
        let found = engine.image(&image.id).await?;
        let declared = found.ok_or_else(|| gone(image))?.volumes;
        let volumes = volumes_to_mask(&declared)?;

        let spec = Spec::probe(engine, session, &image.id, &declared);
        let probe = engine.create(spec).await?;
        let etc_files = check_mount_points(engine, &probe).await;
        engine.destroy(session, Some(Role::Probe)).await?;

        let vetted = Arc::new(Vetted {
            id: image.id.clone(),
            volumes,
            etc_files: etc_files?,
        });
        let mut known = self.vetted.lock().await;
        known.insert(image.id.clone(), vetted.clone());
        Ok(vetted)
    }
}

pub(crate) fn gone(image: &Image) -> Error {
    let Image { name, id } = image.clone();
    Error::ImageGone { name, id }
}

/// Returns the [`ETC_FILES`] that are safe to cover. The image keeps its own where it has a link.
async fn check_mount_points(engine: &Engine, probe: &Checked) -> Result<Vec<&'static str>> {
    let entry = |path| engine.entry(probe, path);
    if entry(OWN_DIR.into()).await? != Entry::Missing {
        return Err(Error::UnsafeImage(format!("it contains {OWN_DIR}")));
    }
    for path in COVERED.into_iter().chain(["/etc"]) {
        if !matches!(entry(path.into()).await?, Entry::Missing | Entry::Directory) {
            return Err(Error::UnsafeImage(format!(
                "its {path} is a link or a file"
            )));
        }
    }
    let mut safe = Vec::new();
    for name in ETC_FILES {
        let found = entry(format!("/etc/{name}")).await?;
        if matches!(found, Entry::Missing | Entry::File) {
            safe.push(name);
        }
    }
    Ok(safe)
}

fn volumes_to_mask(declared: &[String]) -> Result<Vec<String>> {
    if declared.len() > MAX_VOLUMES {
        let why = format!("it declares more than {MAX_VOLUMES} volumes");
        return Err(Error::UnsafeImage(why));
    }
    let reserved = [OWN_DIR, DATA_DIR, "/tmp", "/dev", "/proc", "/sys"];
    let mut masks = Vec::new();
    for volume in declared.iter().filter(|v| !COVERED.contains(&v.as_str())) {
        let path = Path::new(volume);
        let is_plain = path.is_absolute() && !path.components().any(|c| c == Component::ParentDir);
        let hides_etc = |name| Path::new("/etc").join(name).starts_with(path);
        if !is_plain
            || reserved.iter().any(|dir| path.starts_with(dir))
            || ETC_FILES.into_iter().any(hides_etc)
        {
            let why = format!("it declares the volume \"{}\"", excerpt(volume, 80));
            return Err(Error::UnsafeImage(why));
        }
        masks.push(volume.clone());
    }
    Ok(masks)
}

/// A root with one empty directory. A new volume that is mounted there takes on its owner.
fn empty_root() -> io::Result<Vec<u8>> {
    let mut header = tar::Header::new_ustar();
    header.set_entry_type(tar::EntryType::Directory);
    header.set_mode(0o755);
    header.set_uid(UID.into());
    header.set_gid(UID.into());
    header.set_size(0);
    header.set_mtime(0);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, DATA_DIR.trim_start_matches('/'), io::empty())?;
    archive.into_inner()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_that_would_disturb_a_mount_is_refused() {
        let hostile = "/ data /etc /etc/passwd /.bulkhead/bin /sandbox/home /a/../dev /proc/sys";
        for volume in hostile.split(' ') {
            assert!(volumes_to_mask(&[volume.into()]).is_err(), "{volume}");
        }
        assert!(volumes_to_mask(&vec!["/data".into(); MAX_VOLUMES + 1]).is_err());
        let ordinary = ["/tmp", "/sandbox", "/etc/nginx", "/data"].map(String::from);
        assert_eq!(volumes_to_mask(&ordinary).unwrap(), ["/etc/nginx", "/data"]);
    }
}
