//! One inspected request, and whether a grant allows it.

use bulkhead_grants::{Api, BaseUrl, Extra, ModelRule, Rule};

use crate::body::{self, Summary};
use crate::errors::quote;
use crate::lists::GRANTED_PATH_FIELDS;
use crate::needs::Needs;
use crate::target::Target;
use crate::{Malformed, Refusal};

/// A request that every server will read the same way. It keeps nothing of the prompt.
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) api: Api,
    pub(crate) target: Target,
    pub(crate) summary: Summary,
    is_metered: bool,
    /// An error for a request that no grant can allow.
    needs: Result<Needs, Refusal>,
}

impl Call {
    /// `path_and_query` starts at `/v1`, and `body` has been decompressed.
    pub fn inspect(
        api: Api,
        method: &str,
        path_and_query: &str,
        body: &[u8],
    ) -> Result<Self, Malformed> {
        let target = Target::parse(path_and_query)?;
        let endpoint = target.endpoint(api, method);
        let mut needs = Needs::default();
        target.inspect_query(&mut needs)?;
        let summary = match endpoint {
            Some(endpoint) if method == "POST" => {
                Some(body::inspect(api, endpoint.fields, body, &mut needs)?)
            }
            Some(_) if body.is_empty() => Some(Summary::default()),
            Some(_) => return Err(Malformed::new("a GET cannot have a body")),
            None if method == "POST" && target.is_in_api() => {
                needs.add(Extra::Path, target.path())?;
                body::inspect(api, GRANTED_PATH_FIELDS, body, &mut needs).ok()
            }
            None => None,
        };
        let needs = summary.is_some().then_some(needs).ok_or_else(|| Refusal {
            rule: "model_path",
            message: format!(
                "{} is not a model call, and no grant can allow it: `allow` adds only paths \
                 under /v1 that take a POST of JSON",
                quote(&format!("{method} {}", target.path()))
            ),
        });
        Ok(Self {
            api,
            target,
            summary: summary.unwrap_or_default(),
            is_metered: endpoint.is_none_or(|endpoint| endpoint.is_metered),
            needs,
        })
    }

    /// The top-level model, as the sandbox spelt it: escape it before showing it.
    pub fn model(&self) -> Option<&str> {
        self.summary.model.as_deref()
    }

    /// Whether the call spends tokens. Listing models and counting tokens do not.
    pub fn is_metered(&self) -> bool {
        self.is_metered
    }

    /// The input tokens, judged by the body's size.
    pub fn input_estimate(&self) -> u64 {
        self.summary.input_estimate
    }

    /// The most output tokens that the call asks for over all its choices, if it sets a limit.
    pub fn max_output(&self) -> Option<u64> {
        let each = self.summary.max_tokens?;
        let all = each.saturating_mul(self.summary.choices.unwrap_or(1));
        (all < u64::MAX).then_some(all)
    }

    pub fn fits(&self, rule: &ModelRule) -> Result<(), Refusal> {
        let unmet = self.unmet_by(rule)?;
        Refusal::of(&unmet).map_or(Ok(()), Err)
    }

    /// `rule`, with just the names added that this call lacks, if a grant can name them.
    pub fn widen(&self, rule: &ModelRule) -> Option<ModelRule> {
        let unmet = self.unmet_by(rule).ok().filter(Needs::can_be_named)?;
        let mut wider = rule.clone();
        wider.models.extend(unmet.models);
        wider.allow.extend(unmet.extras);
        Rule::Model(wider.clone()).validate().ok()?;
        Some(wider)
    }

    /// The path and query to send to the server at `base`.
    pub fn upstream_path(&self, base: &BaseUrl) -> String {
        self.target.under(self.api, base)
    }

    fn unmet_by(&self, rule: &ModelRule) -> Result<Needs, Refusal> {
        if rule.api != self.api {
            return Err(Refusal {
                rule: "model_api",
                message: format!(
                    "this call needs a [[model]] grant with api = \"{}\"",
                    self.api
                ),
            });
        }
        match &self.needs {
            Ok(needs) => Ok(needs.beyond(rule)),
            Err(refusal) => Err(refusal.clone()),
        }
    }
}
