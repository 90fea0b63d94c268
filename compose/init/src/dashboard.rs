//! What the read-only dashboard needs: a viewer's token, and the key that its login link carries.

use std::fs;

use anyhow::Result;
use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::random;
use bulkhead_mesh::Service;
use bulkhead_mesh::layout::remove_if_present;
use secrecy::ExposeSecret;

use crate::site::{Owner, Site, directory, read_line, write};

const VIEWER: &str = "dashboard";

/// Returns the login link.
pub fn prepare(site: &Site, port: u16) -> Result<String> {
    let identity = site
        .layout
        .identity(Service::Gateway)
        .with_file_name(VIEWER);
    directory(&identity, 0o500, Owner::DASHBOARD)?;

    let mut operators = Operators::load(&site.trust())?;
    let token = read_line(&identity.join("token")).unwrap_or_default();
    if operators.authenticate(&token).is_none() {
        let token = operators.issue(VIEWER.parse()?, Role::Viewer);
        write(
            &site.trust().join(Operators::FILE),
            operators.to_toml(),
            0o644,
            site.owner,
        )?;
        write(
            &identity.join("token"),
            token.expose_secret(),
            0o400,
            Owner::DASHBOARD,
        )?;
    }

    // The dashboard reaches the gateway by a name that its certificate lacks, so it pins it.
    let pinned = site.trust().join("gateway.crt");
    match fs::read(site.config(Service::Gateway).join("tls.crt")) {
        Ok(certificate) => write(&pinned, certificate, 0o644, site.owner)?,
        Err(_) => remove_if_present(&pinned)?,
    }

    let login = read_line(&identity.join("login")).unwrap_or_else(|| hex::encode(random::<32>()));
    write(&identity.join("login"), &login, 0o400, Owner::DASHBOARD)?;
    let link = format!("http://127.0.0.1:{port}/#key={login}");
    write(
        &site.home.join("dashboard"),
        format!("{link}\n"),
        0o600,
        site.owner,
    )?;
    Ok(link)
}
