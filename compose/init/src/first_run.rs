//! What a deployment is given once: its id, its master key and its first operator.

use anyhow::Result;
use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::{Deployment, OperatorName, Posture, SigningKey, Trust};
use bulkhead_mesh::Service;
use bulkhead_mesh::database::FIRST_RUN_MARKER;
use secrecy::ExposeSecret;

use crate::demo;
use crate::site::{Owner, Site, directory, write};

pub fn create(site: &Site, posture: Posture, operator: OperatorName) -> Result<Deployment> {
    // A new id even in an old folder, as empty volumes remember no revocation.
    let deployment = Deployment::generate(posture);
    site.set_owners(posture)?;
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
    if posture == Posture::Demo {
        approvers += &demo::prepare(site, &deployment, operator, &key)?;
    }
    trust_file(Trust::APPROVERS_FILE, approvers)?;

    for service in Service::ALL {
        write(
            &site.layout.state(service).join(FIRST_RUN_MARKER),
            "",
            0o600,
            Owner::of(service),
        )?;
    }
    site.claim(&deployment)?;
    Ok(deployment)
}
