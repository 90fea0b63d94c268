//! What a deployment is given once: its id, its master key and its first operator.

use anyhow::Result;
use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::{Deployment, OperatorName, Posture, SigningKey, Trust};
use bulkhead_mesh::Service;
use bulkhead_mesh::database::FIRST_RUN_MARKER;
use bulkhead_mesh::layout::remove_if_present;
use secrecy::ExposeSecret;

use crate::demo;
use crate::site::{Owner, Site, directory, write};

pub fn create(site: &Site, posture: Posture, operator: OperatorName) -> Result<Deployment> {
    let has = |file| site.trust().join(file).exists();
    // The approvers are written last, so a first run that was cut short leaves none.
    let earlier = (has(Trust::DEPLOYMENT_FILE) && has(Trust::APPROVERS_FILE))
        .then(|| Deployment::load(&site.trust()))
        .transpose()?;
    // A demo's gateway could approve, so nothing carries over to or from one.
    let kept = (earlier.as_ref())
        .filter(|earlier| (earlier.posture, posture) == (Posture::Hardened, Posture::Hardened));

    // A new id even in an old folder, as empty volumes remember no revocation.
    let mut deployment = Deployment::generate(posture);
    site.set_owners(posture)?;
    match kept {
        Some(kept) => deployment.quorum = kept.quorum,
        None => remove_if_present(&site.trust().join(Trust::APPROVERS_FILE))?,
    }
    let trust_file =
        |name, contents: String| write(&site.trust().join(name), contents, 0o644, site.owner);
    trust_file(Trust::DEPLOYMENT_FILE, deployment.to_toml())?;

    let master_key = age::pq::Identity::generate();
    let line = [master_key.to_string().expose_secret(), "\n"].concat();
    write(
        &site.layout.master_key_file(),
        line,
        0o600,
        Owner::of(Service::Keyvault),
    )?;
    trust_file(
        Trust::RECIPIENT_FILE,
        format!("{}\n", master_key.to_public()),
    )?;

    if kept.is_none() {
        first_operator(site, &deployment, operator)?;
    }

    for service in Service::ALL {
        write(
            &site.layout.state(service).join(FIRST_RUN_MARKER),
            "",
            0o600,
            Owner::of(service),
        )?;
    }
    site.claim(&deployment)?;
    if earlier.is_some() {
        let fate = if kept.is_some() { "kept" } else { "replaced" };
        println!(
            "the volumes were empty, so this deployment started afresh, with a new id and master \
             key; its operators, approvers and quorum were {fate}"
        );
    }
    Ok(deployment)
}

fn first_operator(site: &Site, deployment: &Deployment, operator: OperatorName) -> Result<()> {
    let trust_file =
        |name, contents: String| write(&site.trust().join(name), contents, 0o644, site.owner);
    let (key, mut operators) = (SigningKey::generate(), Operators::default());
    let token = operators.issue(operator.clone(), Role::Operator);
    let own = site.operators().join(operator.as_str());
    directory(&own, 0o700, site.owner)?;
    write(&own.join("key"), key.to_openssh(), 0o600, site.owner)?;
    write(
        &own.join("key.pub"),
        format!("{}\n", key.public_key()),
        0o644,
        site.owner,
    )?;
    write(
        &own.join("token"),
        format!("{}\n", token.expose_secret()),
        0o600,
        site.owner,
    )?;
    write(
        &site.operators().join("default"),
        format!("{operator}\n"),
        0o644,
        site.owner,
    )?;
    trust_file(Operators::FILE, operators.to_toml())?;

    let mut approvers = format!("{operator} {}\n", key.public_key());
    demo::clear_seed(site)?;
    if deployment.posture == Posture::Demo {
        approvers += &demo::prepare(site, deployment, operator, &key)?;
    }
    trust_file(Trust::APPROVERS_FILE, approvers)
}
