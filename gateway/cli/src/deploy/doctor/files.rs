//! The checks of the deployment's files on the host.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_grants::{Posture, Trust};
use bulkhead_mesh::Service;

use super::finding::Finding;
use crate::deploy::sandbox_engine::shared_dir;
use crate::home::Home;
use crate::identity::{KEY_FILE, TOKEN_FILE};

/// Paths whose mode is wrong, what is wrong with it, and the `chmod` that mends it.
type Fault = (Vec<PathBuf>, &'static str, &'static str);

pub(super) fn approvers(home: &Home) -> Finding {
    let file = home.trust_dir().join(Trust::APPROVERS_FILE);
    let trust = match Trust::load(&home.trust_dir()) {
        Ok(trust) => trust,
        Err(why) => return Finding::failed(why, format!("mend {}", file.display())),
    };
    let (names, quorum) = (trust.approvers.names(), trust.deployment.quorum.get());
    if names.len() < quorum {
        return Finding::failed(
            format!("{} may sign, and a change needs {quorum}", names.len()),
            "add one with `bulkhead operator add NAME`",
        );
    }
    let names: Vec<_> = names.iter().map(|name| name.as_str()).collect();
    let mut who = format!("any {quorum} of {}", names.join(", "));
    if trust.deployment.posture == Posture::Demo {
        who += "; in the demo, the gateway signs for any operator's token";
    }
    Finding::ok(who)
}

pub(super) fn permissions(home: &Home, project: &str) -> Finding {
    let mut private = tree(&home.operators_dir());
    private.retain(|path| path.ends_with(KEY_FILE) || path.ends_with(TOKEN_FILE));
    private.extend([home.root().to_owned(), home.operators_dir()]);
    let configs = [Service::Gateway, Service::EgressProxy].map(|it| home.config_dir(it));
    let mounted = configs.into_iter().chain([home.trust_dir()]);
    let mounted: Vec<_> = mounted.flat_map(|dir| tree(&dir)).collect();

    let faults: [Fault; 3] = [
        (
            with_mode(&private, |it| it.mode() & 0o077 != 0),
            "is open to other users",
            "go=",
        ),
        (
            with_mode(&mounted, |it| it.mode() & 0o022 != 0),
            "can be changed by other users",
            "go-w",
        ),
        (
            with_mode(&mounted, is_closed_to_services),
            "cannot be read by the services",
            "a+rX",
        ),
    ];
    if let Some((paths, what, change)) = faults.iter().find(|(paths, ..)| !paths.is_empty()) {
        let all: Vec<_> = paths.iter().map(|path| quoted(path)).collect();
        let fix = format!("run `chmod {change} {}`", all.join(" "));
        return Finding::failed(format!("{} {what}", paths[0].display()), fix);
    }
    shared(&shared_dir(project)).unwrap_or_else(|| {
        Finding::ok("only you can read the keys, or change whom the services trust")
    })
}

/// What is wrong with the directory that a separate engine mounts from, if there is one.
fn shared(dir: &Path) -> Option<Finding> {
    if fs::metadata(dir).ok()?.mode() & 0o007 != 0 {
        let what = format!("other users can reach the sockets in {}", dir.display());
        return Some(Finding::failed(what, "run `bulkhead up`"));
    }
    let is_loose = |path: &&Path| {
        fs::metadata(path).is_ok_and(|found| found.uid() != 0 || found.mode() & 0o022 != 0)
    };
    let loose = dir.ancestors().find(is_loose)?;
    Some(Finding::failed(
        format!("not only root can change {}", loose.display()),
        format!(
            "as root, run `chown root {0} && chmod go-w {0}`",
            quoted(loose)
        ),
    ))
}

/// They run under uids of their own, to which a file such as `tls.key` may have been given.
fn is_closed_to_services(file: &Metadata) -> bool {
    let is_service = |id| Service::ALL.iter().any(|service| service.uid() == id);
    file.mode() & 0o004 == 0 && !is_service(file.uid()) && !is_service(file.gid())
}

fn with_mode(paths: &[PathBuf], is_wrong: impl Fn(&Metadata) -> bool) -> Vec<PathBuf> {
    let wrong = |path: &&PathBuf| fs::metadata(path).is_ok_and(|found| is_wrong(&found));
    paths.iter().filter(wrong).cloned().collect()
}

/// A directory and all that is under it. No link is entered.
fn tree(dir: &Path) -> Vec<PathBuf> {
    let mut paths = vec![dir.to_owned()];
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => paths.extend(tree(&entry.path())),
            _ => paths.push(entry.path()),
        }
    }
    paths
}

/// As a shell takes it.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    if (text.chars()).all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        return text.into_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
