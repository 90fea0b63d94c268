//! `bulkhead change submit`

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bulkhead_client::Checked;
use bulkhead_grants::{Change, Grant, GroupName, Kind, Proposal, Requester};
use bulkhead_policy::Policy;
use bulkhead_policy::units::parse_duration;
use bulkhead_proto::gateway::v1 as pb;
use clap::ArgGroup;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use serde_json::json;

use crate::client::Client;
use crate::commands::{App, required};
use crate::deploy::SandboxEngine;
use crate::home::Home;
use crate::lookup::Prefix;
use crate::review::Review;
use crate::{output, terminal};

const DOCKER_TIMEOUT: Duration = Duration::from_secs(10);

/// Propose grants. Nothing is allowed until the change is approved
#[derive(clap::Args)]
#[command(group = ArgGroup::new("source").required(true), after_help = "\
Examples:
  bulkhead change submit --file policy.toml
  bulkhead change submit --kind persona --group dev-agent --value 'You fix failing tests.'
  bulkhead change submit --kind egress --group dev-agent --value example.com --expires 2h
  bulkhead change submit --kind limits --group dev-agent --value 'memory=\"4GiB\"'
  bulkhead change submit --preset pypi --group dev-agent

A file states all that its group should have, so the change also removes what the file leaves out.
--kind and --preset only add.")]
pub struct Submit {
    /// A policy file, or - for stdin
    #[arg(long, short, value_name = "POLICY", group = "source")]
    #[arg(conflicts_with_all = ["group", "value", "session", "expires", "uses"])]
    file: Option<PathBuf>,
    /// What to grant: a top-level key of a policy file
    #[arg(long, group = "source", requires = "group", ignore_case = true, value_parser = kinds())]
    kind: Option<Kind>,
    /// A built-in set of grants
    #[arg(long, value_name = "NAME", group = "source", requires = "group")]
    #[arg(conflicts_with = "value", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(Policy::PRESETS))]
    preset: Option<String>,
    /// The group that gets it. A new name creates the group
    #[arg(long, short)]
    group: Option<GroupName>,
    /// The value for --kind: text, a host, or a table's keys as in TOML
    #[arg(long, allow_hyphen_values = true)]
    value: Option<String>,
    /// Why, for whoever approves it
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Grant it to this session alone
    #[arg(long, value_name = "ID")]
    session: Option<Prefix>,
    /// End the grants this long from now, such as 2h
    #[arg(long, visible_alias = "for", value_name = "DURATION", value_parser = parse_duration)]
    expires: Option<Duration>,
    /// Make each grant good for this many requests
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    uses: Option<u64>,
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    let words = Kind::ALL.iter().map(|kind| kind.as_str());
    PossibleValuesParser::new(words).try_map(|word| word.parse::<Kind>())
}

impl Submit {
    pub async fn run(self, app: &App, client: &Client) -> Result<()> {
        let policy = self.policy().await?;
        for note in policy.notes() {
            output::note(format!("note: {note}"));
        }
        let image_id = match policy.image_name() {
            Some(name) => Some(pin_image(client, &app.home, name).await?),
            None => None,
        };
        let (group, me) = (policy.group(), client.identity().name().clone());
        let in_force = client.in_force(group).await?;
        let plan = policy.plan(Requester::Operator(me), image_id.as_deref(), &in_force)?;
        let Some(proposal) = plan else {
            let sentence = format!("There is nothing to change: {group} already has all of this.");
            return app.report(sentence, json!({ "id": null, "group": group }));
        };

        let proposal = self.restrict(client, proposal).await?;
        let change = Change::new(app.trust()?.deployment.id, proposal)?;
        let review = Review::against(&in_force, hold(client, &change).await?);
        if app.json {
            return output::json(&review.json());
        }
        review.text().print()?;
        let id = review.change.id();
        output::note(format!("To approve it: bulkhead change approve {id}"));
        Ok(())
    }

    async fn policy(&self) -> Result<Policy> {
        match (&self.file, self.group.clone(), self.kind, &self.preset) {
            (Some(file), ..) => {
                let policy = Policy::parse(&read_policy(file).await?);
                policy.with_context(|| file.display().to_string())
            }
            (_, Some(group), Some(kind), _) => {
                Ok(Policy::from_flags(group, kind, self.value.as_deref())?)
            }
            (_, Some(group), _, Some(preset)) => Ok(Policy::preset(preset, group)?),
            _ => bail!("give --file, or --group with --kind or --preset"),
        }
    }

    async fn restrict(self, client: &Client, mut proposal: Proposal) -> Result<Proposal> {
        proposal.reason = self.reason.unwrap_or_default();
        if let Some(prefix) = self.session {
            proposal.session = Some(prefix.session(client).await?);
        }
        let deadline = self.expires.map(|span| Timestamp::now().checked_add(span));
        let deadline = deadline.transpose().context("--expires is too far off")?;
        for grant in &mut proposal.grants {
            grant.uses = grant.uses.into_iter().chain(self.uses).min();
            grant.expires_at = grant.expires_at.into_iter().chain(deadline).min();
        }
        Ok(proposal)
    }
}

/// Hands the gateway a change. It may answer with a twin that is already pending, and the user
/// will go on to approve that id, so the twin must allow no more than what they asked for.
pub async fn hold(client: &Client, change: &Change) -> Result<Checked> {
    let document = pb::submit_change_request::Source::Document(change.bytes().to_vec());
    let request = pb::SubmitChangeRequest {
        source: Some(document),
        ..Default::default()
    };
    let reply = client.changes().submit_change(request).await?;
    let record = required(reply.into_inner().change)?;
    let held = client.check(&record.id.parse()?, record)?;
    ensure!(
        is_twin(held.change.proposal(), change.proposal()),
        "the gateway answered with a different change, {}; do not approve it",
        held.change.id()
    );
    Ok(held)
}

fn is_twin(held: &Proposal, asked: &Proposal) -> bool {
    let fits = |(held, asked): (&Grant, &Grant)| {
        let end = |grant: &Grant| grant.expires_at.unwrap_or(Timestamp::MAX);
        held.rule == asked.rule && held.uses == asked.uses && end(held) <= end(asked)
    };
    (&held.group, &held.session, &held.removes) == (&asked.group, &asked.session, &asked.removes)
        && held.grants.len() == asked.grants.len()
        && held.grants.iter().zip(&asked.grants).all(fits)
}

/// Reads one byte past the limit, which the parser then refuses.
async fn read_policy(file: &Path) -> Result<Vec<u8>> {
    if file == Path::new("-") {
        return Ok(terminal::read_stdin_up_to(Policy::MAX_BYTES)
            .await?
            .to_vec());
    }
    let (mut bytes, limit) = (Vec::new(), Policy::MAX_BYTES as u64 + 1);
    let read = File::open(file).and_then(|file| file.take(limit).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", file.display()))?;
    Ok(bytes)
}

/// The local engine is asked first, so that the gateway does not choose what a name means.
async fn pin_image(client: &Client, home: &Home, name: &str) -> Result<String> {
    let engine = SandboxEngine::of(home)?;
    let inspect = tokio::process::Command::from(engine.docker())
        .args(["image", "inspect", "--format", "{{.Id}}", "--", name])
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    if let Ok(Ok(found)) = tokio::time::timeout(DOCKER_TIMEOUT, inspect).await
        && found.status.success()
    {
        return Ok(String::from_utf8_lossy(&found.stdout).trim().to_owned());
    }
    if let Some(lacking) = engine.lacks_image(name) {
        return Err(lacking);
    }
    let request = pb::ResolveImageRequest {
        name: name.to_owned(),
    };
    let id = client
        .status()
        .resolve_image(request)
        .await?
        .into_inner()
        .id;
    output::note(format!(
        "note: the local docker does not know {name}, so its id is the gateway's word"
    ));
    Ok(id)
}
