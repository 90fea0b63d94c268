//! Chooses a granted model, and calls its API through the proxy.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bulkhead_proto::guest::v1::ModelAccess;
use bulkhead_proto::guest::v1::inbound::Chat;
use bulkhead_proto::sandbox::{ANTHROPIC_PREFIX, DUMMY_KEY, EGRESS_PORT, OPENAI_PREFIX};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{Method, Request};
use serde_json::Value;

use super::http::{error_message, send};

const MAX_RESPONSE_BYTES: usize = 4 << 20;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);

const NO_MODEL: &str = "this group has no model. Grant one with `bulkhead change submit --kind model \
    --group GROUP --value 'api=\"anthropic\", base_url=\"https://api.anthropic.com\", \
    secret=\"anthropic\", models=[\"claude-*\"]'`, and approve it";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Anthropic,
    OpenAi,
}

#[derive(Clone)]
pub struct Model {
    pub api: Api,
    pub name: String,
}

/// Remembers a model that had to be looked up, for as long as the grants stay the same.
#[derive(Default)]
pub struct Chooser(Option<(Vec<ModelAccess>, Model)>);

impl Chooser {
    /// The operator's choice, else the first name granted in full, else the first match that a
    /// provider lists.
    pub async fn choose(&mut self, chat: &Chat) -> Result<Model> {
        let grants: Vec<(Api, &[String])> = chat
            .model_access
            .iter()
            .filter_map(|access| Some((Api::named(&access.api)?, &access.models[..])))
            .collect();
        let first = grants.first().context(NO_MODEL)?;

        if !chat.model.is_empty() {
            // If no grant covers it, the proxy's refusal says how to get one.
            let covering = grants
                .iter()
                .find(|(_, patterns)| covers(patterns, &chat.model));
            return Ok(covering.unwrap_or(first).0.model(&chat.model));
        }
        for (api, patterns) in &grants {
            if let Some(name) = patterns.iter().find(|pattern| !pattern.contains('*')) {
                return Ok(api.model(name));
            }
        }
        if let Some((access, model)) = &self.0
            && *access == chat.model_access
        {
            return Ok(model.clone());
        }
        let model = first_listed(&grants).await?;
        self.0 = Some((chat.model_access.clone(), model.clone()));
        Ok(model)
    }
}

async fn first_listed(grants: &[(Api, &[String])]) -> Result<Model> {
    let mut problem = "the provider lists no model that is granted".to_owned();
    for (api, patterns) in grants {
        match api.call(Method::GET, "/v1/models", Vec::new()).await {
            Ok(list) => {
                let listed = list["data"].as_array().into_iter().flatten();
                let mut names = listed.filter_map(|model| model["id"].as_str());
                if let Some(name) = names.find(|name| covers(patterns, name)) {
                    return Ok(api.model(name));
                }
            }
            Err(error) => problem = format!("cannot list the models: {error:#}"),
        }
    }
    bail!("{problem}; name a model in full in the group's model grant")
}

impl Api {
    pub async fn call(self, method: Method, path: &str, body: Vec<u8>) -> Result<Value> {
        let request = match self {
            Self::Anthropic => Request::builder()
                .uri(format!("{ANTHROPIC_PREFIX}{path}"))
                .header("x-api-key", DUMMY_KEY)
                .header("anthropic-version", "2023-06-01"),
            Self::OpenAi => Request::builder()
                .uri(format!("{OPENAI_PREFIX}{path}"))
                .header(AUTHORIZATION, format!("Bearer {DUMMY_KEY}")),
        };
        let request = request
            .method(method)
            .header(HOST, format!("127.0.0.1:{EGRESS_PORT}"))
            .header(CONTENT_TYPE, "application/json")
            .body(body.into())?;
        let response = send(request, MAX_RESPONSE_BYTES, RESPONSE_TIMEOUT).await?;
        let (status, body) = (response.status(), response.body());
        ensure!(
            body.len() <= MAX_RESPONSE_BYTES,
            "the model's answer is longer than {MAX_RESPONSE_BYTES} bytes"
        );
        ensure!(
            status.is_success(),
            "the model call failed ({status}): {}",
            error_message(body)
        );
        serde_json::from_slice(body).context("the model's answer is not JSON")
    }

    fn named(name: &str) -> Option<Self> {
        match name {
            "anthropic" => Some(Self::Anthropic),
            "openai" => Some(Self::OpenAi),
            _ => None,
        }
    }

    fn model(self, name: &str) -> Model {
        Model {
            api: self,
            name: name.to_owned(),
        }
    }
}

fn covers(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, name))
}

/// `*` stands for any run of characters.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, end) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    name.strip_prefix(start)
        .and_then(|rest| rest.strip_suffix(end))
        .and_then(|rest| {
            middle
                .split('*')
                .try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_matches_any_run_and_the_rest_matches_exactly() {
        for (pattern, name) in [
            ("*", ""),
            ("a-*", "a-1"),
            ("*-b-*-d", "a-b-c-d"),
            ("a", "a"),
        ] {
            assert!(matches(pattern, name), "{pattern} should match {name}");
        }
        for (pattern, name) in [("a", "ab"), ("a*a", "a"), ("*b*c*", "cb"), ("a-*", "xa-1")] {
            assert!(!matches(pattern, name), "{pattern} should not match {name}");
        }
    }
}
