//! What the demo posture adds: a key with which the gateway approves, and a group that can use the
//! demo model.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use bulkhead_grants::secret::SealedSecret;
use bulkhead_grants::{
    Api, BaseUrl, Change, Deployment, ModelRule, Namespace, OperatorName, Proposal, Requester,
    Rule, SecretName, SigningKey, Tool, random,
};
use bulkhead_mesh::Service;
use bulkhead_mesh::layout::DEMO_MODEL_HOST;

use crate::site::{Owner, Site, directory, write};

const GROUP: &str = "dev-agent";

/// Returns the gateway's line for the approvers file.
pub fn prepare(
    site: &Site,
    deployment: &Deployment,
    operator: OperatorName,
    key: &SigningKey,
) -> Result<String> {
    let server: BaseUrl = format!("http://{DEMO_MODEL_HOST}").parse()?;
    let secret: SecretName = "demo-model".parse()?;
    let value = format!("sk-demo-{}", hex::encode(random::<16>()));
    write(&site.demo_model_key(), &value, 0o400, Owner::DEMO_MODEL)?;
    let sealed = SealedSecret::seal(
        &site.trust(),
        secret.clone(),
        vec![server.origin().clone()],
        &value.into(),
    )?;

    let model = |api| {
        Rule::Model(ModelRule {
            secret: Some(secret.clone()),
            ..ModelRule::new(api, server.clone())
        })
    };
    let rules = [
        model(Api::Anthropic),
        model(Api::OpenAi),
        Rule::EnabledTools(vec![Tool::Read, Tool::Write]),
    ];
    let mut proposal = Proposal::new(
        Requester::Operator(operator),
        GROUP.parse()?,
        rules.map(Into::into).into(),
    );
    proposal.reason = "The demo's starting grants.".to_owned();
    let change = Change::new(deployment.id.clone(), proposal)?;

    // The gateway takes these in when it starts, and the enforcers verify them like any others.
    directory(&seed(site), 0o755, site.owner)?;
    for (name, namespace, document) in [
        (
            "demo-model.secret",
            Namespace::Secret,
            &sealed.to_bytes()[..],
        ),
        ("dev-agent.change", Namespace::Change, change.bytes()),
    ] {
        let path = seed(site).join(name);
        write(
            &path.with_added_extension("sig"),
            key.sign(namespace, document)?,
            0o644,
            site.owner,
        )?;
        write(&path, document, 0o644, site.owner)?;
    }

    let gateway = SigningKey::generate();
    write(
        &site.layout.demo_signing_key(),
        gateway.to_openssh(),
        0o400,
        Owner::of(Service::Gateway),
    )?;
    Ok(format!(
        "demo-gateway namespaces=\"{}\" {}\n",
        Namespace::Change,
        gateway.public_key()
    ))
}

/// Removes what an earlier demo left in this folder.
pub fn clear_seed(site: &Site) -> Result<()> {
    if seed(site).exists() {
        fs::remove_dir_all(seed(site))?;
    }
    Ok(())
}

fn seed(site: &Site) -> PathBuf {
    site.trust().join("seed")
}
