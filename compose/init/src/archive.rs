//! A deployment's state as one tar stream, taken and put back while its services are stopped.
//!
//! The first entry is `home/trust/deployment.toml`. Only regular files are stored, and the CLI
//! encrypts the whole.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use bulkhead_grants::operators::Operators;
use bulkhead_grants::{Deployment, Trust};
use bulkhead_mesh::Service;
use jiff::Timestamp;

use crate::site::{self, Owner, Site, directory};

/// Inside each part, where a restore gathers files until it has them all.
const STAGING: &str = ".restore";

/// A directory that is saved, and its name in the archive.
struct Part {
    name: PathBuf,
    dir: PathBuf,
    owner: Owner,
}

fn parts(site: &Site) -> Vec<Part> {
    let part = |name: &str, dir, owner| Part {
        name: name.into(),
        dir,
        owner,
    };
    let mut parts = vec![
        part("home/trust", site.trust(), site.owner),
        part("home/operators", site.operators(), site.owner),
        part(
            "home/config/gateway",
            site.config(Service::Gateway),
            site.owner,
        ),
        part(
            "home/config/egress-proxy",
            site.config(Service::EgressProxy),
            site.owner,
        ),
        part("master", site.layout.master(), Owner::of(Service::Keyvault)),
        part(
            "identity/gateway",
            site.layout.identity(Service::Gateway),
            Owner::of(Service::Gateway),
        ),
    ];
    parts.extend(Service::ALL.map(|service| {
        part(
            &format!("state/{service}"),
            site.layout.state(service),
            Owner::of(service),
        )
    }));
    let demo_model = site.demo_model_key().with_file_name("");
    parts.extend(
        demo_model
            .exists()
            .then(|| part("identity/demo-model", demo_model, Owner::DEMO_MODEL)),
    );
    parts
}

pub fn write(site: &Site, output: impl Write) -> Result<()> {
    site.existing_deployment()?
        .context("there is no deployment to back up; run `bulkhead up`")?;
    pack(&parts(site), output)
}

fn pack(parts: &[Part], output: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(io::BufWriter::new(output));
    // A file with holes would get an entry of its own type, and a restore takes only plain ones.
    archive.sparse(false);
    for part in parts {
        let mut files = files_in(&part.dir, Path::new(""))?;
        files.sort_by_key(|file| file != Path::new(Trust::DEPLOYMENT_FILE));
        for file in files {
            archive.append_file(
                part.name.join(&file),
                &mut File::open(part.dir.join(&file))?,
            )?;
        }
    }
    Ok(archive.into_inner()?.flush()?)
}

/// The regular files below `root`. A link, which a service may have planted, is never followed.
fn files_in(root: &Path, below: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(root.join(below))? {
        let entry = entry?;
        let (kind, path) = (entry.file_type()?, below.join(entry.file_name()));
        if entry.file_name() == STAGING {
            continue;
        }
        if kind.is_file() {
            files.push(path);
        } else if kind.is_dir() {
            files.extend(files_in(root, &path)?);
        }
    }
    Ok(files)
}

pub fn restore(site: &Site, input: impl Read) -> Result<()> {
    let mut parts = parts(site);
    for part in &parts {
        fs::create_dir_all(&part.dir)?;
        remove(&part.dir.join(STAGING))?;
        directory(&part.dir.join(STAGING), 0o700, part.owner)?;
    }
    for entry in tar::Archive::new(input).entries()? {
        stage(&parts, entry?)?;
    }

    let staged_trust = site.trust().join(STAGING);
    let mut deployment = Deployment::load(&staged_trust)?;
    if let Some(current) = Deployment::load(&site.trust())
        .ok()
        .filter(|current| current.id == deployment.id)
    {
        // Whoever has been removed since the backup stays removed, and today's settings stay.
        deployment.quorum = current.quorum;
        for file in [Trust::APPROVERS_FILE, Operators::FILE] {
            site::write(
                &staged_trust.join(file),
                fs::read(site.trust().join(file))?,
                0o644,
                site.owner,
            )?;
        }
        let is_kept = |part: &mut Part| part.name.starts_with("home") && part.dir != site.trust();
        for part in parts.extract_if(.., is_kept) {
            remove(&part.dir.join(STAGING))?;
        }
    }
    // The archive cannot know what has been revoked since, so none of its grants count.
    deployment.restored_at = Some(Timestamp::now());
    site::write(
        &staged_trust.join(Trust::DEPLOYMENT_FILE),
        deployment.to_toml(),
        0o644,
        site.owner,
    )?;

    // The trust directory is first, so a restore that is cut short revives nothing either.
    parts.iter().try_for_each(replace_with_staged)?;
    site.claim(&deployment)
}

fn stage(parts: &[Part], mut entry: tar::Entry<'_, impl Read>) -> Result<()> {
    let name = entry.path()?.into_owned();
    let plain = entry.header().entry_type().is_file()
        && name
            .components()
            .all(|component| matches!(component, Component::Normal(_)));
    let place = parts
        .iter()
        .find_map(|part| Some((part, name.strip_prefix(&part.name).ok()?)));
    let Some((part, file)) = place.filter(|_| plain) else {
        bail!("the backup holds {name:?}, which this build does not know; upgrade Bulkhead");
    };

    let mut path = part.dir.join(STAGING);
    for folder in file.parent().into_iter().flatten() {
        path.push(folder);
        directory(&path, 0o755, part.owner)?;
    }
    let mut staged = File::create_new(part.dir.join(STAGING).join(file))?;
    staged.set_permissions(fs::Permissions::from_mode(entry.header().mode()? & 0o666))?;
    fchown(&staged, Some(part.owner.uid), Some(part.owner.gid))?;
    if io::copy(&mut entry, &mut staged)? != entry.size() {
        bail!("the backup ends in the middle of {name:?}");
    }
    Ok(staged.sync_all()?)
}

fn replace_with_staged(part: &Part) -> Result<()> {
    let staging = part.dir.join(STAGING);
    for entry in fs::read_dir(&part.dir)? {
        let path = entry?.path();
        if path != staging {
            remove(&path)?;
        }
    }
    for entry in fs::read_dir(&staging)? {
        let entry = entry?;
        fs::rename(entry.path(), part.dir.join(entry.file_name()))?;
    }
    fs::remove_dir(staging)?;
    Ok(File::open(&part.dir)?.sync_all()?)
}

/// Removes whatever is there, without following links.
fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    /// Saves a directory that `fill` has written to, and restores it into another.
    fn round_trip(fill: impl FnOnce(&Path)) -> tempfile::TempDir {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let own = fs::metadata(&from).unwrap();
        let part = |dir: &Path| Part {
            name: "state/gateway".into(),
            dir: dir.to_owned(),
            owner: Owner {
                uid: own.uid(),
                gid: own.gid(),
            },
        };
        fill(from.path());
        let mut saved = Vec::new();
        pack(&[part(from.path())], &mut saved).unwrap();

        let parts = [part(to.path())];
        fs::create_dir(to.path().join(STAGING)).unwrap();
        for entry in tar::Archive::new(&saved[..]).entries().unwrap() {
            stage(&parts, entry.unwrap()).unwrap();
        }
        replace_with_staged(&parts[0]).unwrap();
        to
    }

    #[test]
    fn a_file_with_holes_is_restored() {
        let restored = round_trip(|dir| {
            let mut file = File::create(dir.join("state.db")).unwrap();
            file.write_all(b"start").unwrap();
            file.set_len(1 << 20).unwrap();
        });
        let bytes = fs::read(restored.path().join("state.db")).unwrap();
        assert_eq!((&bytes[..5], bytes.len()), (&b"start"[..], 1 << 20));
    }

    #[test]
    fn a_link_and_a_file_with_the_staging_name_are_left_out() {
        let restored = round_trip(|dir| {
            fs::write(dir.join("state.db"), "kept").unwrap();
            fs::write(dir.join(STAGING), "planted").unwrap();
            symlink("state.db", dir.join("link")).unwrap();
        });
        let entries = fs::read_dir(&restored).unwrap();
        let names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["state.db"]);
    }
}
