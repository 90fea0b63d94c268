//! The one-shot job that prepares a deployment before its services start.
//!
//! It is the only process that sees every service's files, so it has no network, no Docker socket,
//! and is gone before any service runs. The mesh CA's key goes with it.

mod archive;
mod as_isolator;
mod dashboard;
mod demo;
mod engine;
mod first_run;
mod site;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use bulkhead_grants::{Deployment, Posture};
use bulkhead_mesh::pki::Authority;
use bulkhead_mesh::{Layout, Service};

use crate::site::{Owner, Site, write};

fn main() -> ExitCode {
    let site = || Site::open(Layout::from_env());
    let run = || match std::env::args().nth(1).as_deref() {
        None => prepare(&site()?),
        Some("backup") => archive::write(&site()?, std::io::stdout().lock()),
        Some("restore") => archive::restore(&site()?, std::io::stdin().lock()),
        Some("remove-shared") => engine::remove_shared(),
        Some("as-isolator") => as_isolator::exec(std::env::args().skip(2)),
        Some(_) => bail!("no such command; run this job from the compose file"),
    };
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn prepare(site: &Site) -> Result<()> {
    let posture: Posture = setting("BULKHEAD_POSTURE")?.parse()?;
    let deployment = match site.existing_deployment()? {
        Some(deployment) => deployment,
        None => first_run::create(site, posture, setting("BULKHEAD_OPERATOR")?.parse()?)?,
    };
    if deployment.posture != posture {
        bail!(
            "this deployment's posture is {}, for good; for a {posture} one, set BULKHEAD_HOME to \
             another folder, or erase this one with `bulkhead down --purge`",
            deployment.posture
        );
    }
    if deployment.version < Deployment::VERSION {
        // Before any service migrates, so that no older build meets what it cannot read.
        site.claim(&Deployment {
            version: Deployment::VERSION,
            ..deployment.clone()
        })?;
    }
    site.set_owners(posture)?;
    engine::prepare(site)?;

    let authority = Authority::generate()?;
    for service in Service::MEMBERS {
        let identity = authority.issue(service.name())?;
        write(
            &site.layout.identity_file(service),
            identity,
            0o400,
            Owner::of(service),
        )?;
    }

    let address = address(site)?;
    write(
        &site.home.join("address"),
        format!("{address}\n"),
        0o644,
        site.owner,
    )?;
    println!(
        "{posture} deployment {} is prepared; its API is at {address}",
        deployment.id
    );
    let link = dashboard::prepare(site, setting("BULKHEAD_DASHBOARD_PORT")?.parse()?)?;
    println!("the dashboard is at {link}");
    Ok(())
}

/// Where the CLI on this host finds the gateway.
fn address(site: &Site) -> Result<String> {
    let has_tls = site.config(Service::Gateway).join("tls.crt").exists();
    let listen = setting("BULKHEAD_LISTEN")?;
    let host = if listen == "0.0.0.0" {
        "127.0.0.1"
    } else {
        &listen
    };
    Ok(format!(
        "{}://{host}:{}",
        if has_tls { "https" } else { "http" },
        setting("BULKHEAD_PORT")?
    ))
}

fn setting(name: &str) -> Result<String> {
    std::env::var(name)
        .with_context(|| format!("{name} is not set; run this job from the compose file"))
}
