//! When the certificates that the services really hold expire.

use std::fs;
use std::io::Read;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use bulkhead_mesh::Service;
use jiff::{SignedDuration, Timestamp};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, RootCertStore};
use zeroize::Zeroizing;

use super::finding::Finding;
use super::services::Containers;
use crate::home::Home;

const RENEW_WITHIN: SignedDuration = SignedDuration::from_hours(30 * 24);
const MAX_PEM_BYTES: u64 = 64 << 10;
const MESH_FIX: &str = "run `bulkhead up`, which issues new ones";

struct Certificate {
    name: String,
    /// `None` if it cannot be read.
    expiry: Option<Timestamp>,
    fix: String,
}

/// Judges the one that expires first.
pub(super) fn check(home: &Home, containers: Option<&Containers>) -> Finding {
    let Some(init) = containers.and_then(|all| all.id("init")) else {
        return Finding::skipped("it needs the deployment's containers");
    };
    let mut all = match mesh(init) {
        Ok(all) => all,
        Err(error) => return Finding::failed(format!("cannot read them: {error}"), MESH_FIX),
    };
    let api = home.config_dir(Service::Gateway).join("tls.crt");
    all.extend(api.exists().then(|| Certificate {
        name: "the API's certificate".into(),
        expiry: fs::read(&api).ok().and_then(|pem| expiry(&pem)),
        fix: format!(
            "replace {}, then run `bulkhead down` and `up`",
            api.display()
        ),
    }));

    let Some(Certificate { name, expiry, fix }) = all.into_iter().min_by_key(|it| it.expiry) else {
        return Finding::failed("the services have none", MESH_FIX);
    };
    let Some(expiry) = expiry else {
        return Finding::failed(format!("{name} cannot be read"), fix);
    };
    let day = expiry.strftime("%F");
    match expiry.duration_since(Timestamp::now()) {
        left if left.is_negative() => Finding::failed(format!("{name} expired on {day}"), fix),
        left if left < RENEW_WITHIN => Finding::warning(format!("{name} expires on {day}"), fix),
        _ => Finding::ok(format!("all are valid until {day}")),
    }
}

/// The init job's container mounts every identity, and can be read even if no service runs.
fn mesh(init: &str) -> Result<Vec<Certificate>> {
    let source = format!("{init}:/bulkhead/identity");
    let copied = Command::new("docker").args(["cp", &source, "-"]).output()?;
    let archive = Zeroizing::new(copied.stdout);
    let mut all = Vec::new();
    for entry in tar::Archive::new(&archive[..]).entries()? {
        let entry = entry?;
        let path = entry.path()?.into_owned();
        if path.ends_with("mesh.pem") {
            let holder = path
                .iter()
                .nth_back(1)
                .context("an identity has a folder")?;
            let mut pem = Zeroizing::new(Vec::new());
            entry.take(MAX_PEM_BYTES).read_to_end(&mut pem)?;
            all.push(Certificate {
                name: format!("the {}'s certificate", holder.display()),
                expiry: expiry(&pem),
                fix: MESH_FIX.into(),
            });
        }
    }
    Ok(all)
}

/// Of the first certificate in a file. rustls tells it only as a reason to refuse one, so it is
/// asked about the end of time.
fn expiry(pem: &[u8]) -> Option<Timestamp> {
    let der = CertificateDer::from_pem_slice(pem).ok()?;
    let (certificate, roots) = (
        ParsedCertificate::try_from(&der).ok()?,
        RootCertStore::empty(),
    );
    let never = UnixTime::since_unix_epoch(Duration::from_secs(u64::MAX));
    match verify_server_cert_signed_by_trust_anchor(&certificate, &roots, &[], never, &[]) {
        Err(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext {
            not_after,
            ..
        })) => {
            let seconds = not_after.as_secs().try_into().ok()?;
            Some(Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX))
        }
        _ => None,
    }
}
