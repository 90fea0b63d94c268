//! `bulkhead preset`

mod recipe;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bulkhead_grants::{Change, GroupName, Proposal, Requester, Rule, SecretName};
use bulkhead_policy::Policy;
use bulkhead_proto::gateway::v1 as pb;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;
use toml::{Table, Value};

use self::recipe::{Build, RECIPES, Recipe};
use super::App;
use super::change::{approve, submit};
use crate::client::Client;
use crate::review::Review;
use crate::signals::interruptible;
use crate::{output, terminal};

/// Set up a group for Claude Code, Codex or Python
#[derive(clap::Subcommand)]
pub enum Command {
    /// List the presets
    #[command(after_help = "Example:\n  bulkhead preset list")]
    List,
    Use(Box<Use>),
}

/// Build a preset's image if it is missing, show its grants, and ask to approve them
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead preset use claude
  bulkhead preset use python --group data --base-image my-toolchain:latest
  bulkhead preset use codex --base-url http://127.0.0.1:11434/v1 --no-secret --model 'qwen*'

It sets the group's image, workspace and limits, and removes no other grant. With no terminal and
no --yes, it leaves the change pending.")]
pub struct Use {
    /// Which preset
    #[arg(value_name = "NAME", ignore_case = true, value_parser = recipes())]
    recipe: &'static Recipe,
    /// The group that gets it [default: the preset's name]
    #[arg(long, short)]
    group: Option<GroupName>,
    /// Sign with this SSH key, or with this public key's private half in ssh-agent
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Approve without asking
    #[arg(long, short)]
    yes: bool,
    #[command(flatten, next_help_heading = "Image")]
    build: Build,
    #[command(flatten, next_help_heading = "Model")]
    model: Model,
}

/// What differs from the preset's `[[model]]`.
#[derive(clap::Args)]
struct Model {
    /// Use this compatible server
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// A private address or range that the server's name may have
    #[arg(long = "address", value_name = "ADDRESS", requires = "base_url")]
    addresses: Vec<String>,
    /// Allow these models instead; * matches anything
    #[arg(long = "model", value_name = "PATTERN")]
    models: Vec<String>,
    /// The secret that holds the key [default: anthropic or openai]
    #[arg(long, value_name = "NAME")]
    secret: Option<SecretName>,
    /// The server needs no key
    #[arg(long, conflicts_with = "secret", requires = "base_url")]
    no_secret: bool,
}

fn recipes() -> impl TypedValueParser<Value = &'static Recipe> {
    PossibleValuesParser::new(RECIPES.iter().map(|recipe| recipe.name)).try_map(|name| {
        let mut recipes = RECIPES.iter();
        let found = recipes.find(|recipe| recipe.name.eq_ignore_ascii_case(&name));
        found.ok_or("there is no such preset")
    })
}

impl Command {
    pub async fn run(self, app: &App) -> Result<()> {
        match self {
            Self::Use(command) => command.run(app).await,
            Self::List if app.json => {
                let row = |it: &Recipe| json!({ "id": it.name, "name": it.name, "summary": it.summary() });
                output::json(&RECIPES.iter().map(row).collect())
            }
            Self::List => {
                let row = |it: &Recipe| [it.name, it.summary()].map(str::to_owned);
                output::table(["NAME", "WHAT IT IS"], RECIPES.iter().map(row), "")
            }
        }
    }
}

impl Use {
    /// Whatever can fail quickly comes before the build.
    async fn run(self, app: &App) -> Result<()> {
        let policy = self.policy()?;
        app.connect().await?;
        let image_id = self.recipe.ensure_image(&self.build, &app.home)?;
        interruptible(self.propose(app, &policy, &image_id)).await
    }

    fn policy(&self) -> Result<Policy> {
        let mut file: Table = self.recipe.policy.parse()?;
        file["image"] = self.recipe.tag(&self.build).into();
        if let Some(group) = &self.group {
            file["group"] = group.as_str().into();
        }
        self.model.amend(&mut file)?;
        Ok(Policy::parse(file.to_string().as_bytes())?.only_adding())
    }

    async fn propose(&self, app: &App, policy: &Policy, image_id: &str) -> Result<()> {
        let client = app.connect_to_review().await?;
        let (group, program) = (policy.group(), self.recipe.program);
        let next = format!("Run it with: bulkhead run --group {group} -C . -- {program}");
        let me = Requester::Operator(client.identity().name().clone());
        let in_force = client.in_force(group).await?;
        let Some(mut proposal) = policy.plan(me, Some(image_id), &in_force)? else {
            let sentence = format!("{group} already has all of this. {next}");
            return app.report(sentence, json!({ "id": null, "group": group }));
        };
        proposal.reason = format!("The {} preset.", self.recipe.name);

        let change = Change::new(app.trust()?.deployment.id, proposal)?;
        let review = Review::against(&in_force, submit::hold(&client, &change).await?);
        let (id, prompts) = (review.change.id(), !self.yes && terminal::can_prompt());
        if prompts || !app.json {
            review.text().note();
        }
        warn_of_unusable_secret(&client, change.proposal()).await?;
        if prompts {
            let agreed = terminal::confirm("Approve this change?").await?;
            ensure!(
                agreed,
                "nothing was signed, and change {id} is still pending"
            );
        } else if !self.yes {
            let sentence = format!("To approve it: bulkhead change approve {id}");
            return app.report(sentence, review.json());
        }

        let review = approve::sign(app, &client, review, false, self.key.as_deref()).await?;
        app.report(approve::outcome(&review), review.json())?;
        if !app.json && review.progress.state == pb::ChangeState::Approved {
            output::note(next);
        }
        Ok(())
    }
}

impl Model {
    fn amend(&self, file: &mut Table) -> Result<()> {
        let list = |items: &[String]| (!items.is_empty()).then(|| Value::from(items.to_vec()));
        let keys = [
            ("base_url", self.base_url.clone().map(Value::from)),
            ("addresses", list(&self.addresses)),
            ("models", list(&self.models)),
            ("secret", self.secret.as_ref().map(|it| it.as_str().into())),
        ];
        for (key, value) in keys {
            let Some(value) = value else { continue };
            let model = file.get_mut("model").and_then(|all| all[0].as_table_mut());
            let model = model.context("this preset has no model; leave out the model's flags")?;
            model.insert(key.to_owned(), value);
            if self.no_secret {
                model.remove("secret");
            }
        }
        Ok(())
    }
}

/// Said now, since an agent would show it as a failure of its provider.
async fn warn_of_unusable_secret(client: &Client, proposal: &Proposal) -> Result<()> {
    for grant in &proposal.grants {
        let Rule::Model(rule) = &grant.rule else {
            continue;
        };
        let Some(name) = &rule.secret else { continue };
        let origin = rule.base_url.origin().to_string();
        let request = pb::ListSecretsRequest {};
        let stored = client.secrets().list_secrets(request).await?.into_inner();
        let fits = |it: &pb::Secret| it.name == name.as_str() && it.origins.contains(&origin);
        if !stored.secrets.iter().any(fits) {
            output::warning(format!(
                "there is no key for {origin} yet; run `bulkhead secret set {name} --host {origin}`"
            ));
        }
    }
    Ok(())
}
