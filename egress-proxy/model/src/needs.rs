//! What a request asks for that only a grant can allow.

use bulkhead_grants::{Extra, ModelRule, wildcard_matches};

use crate::Malformed;
use crate::lists::{ROUTER_MODELS, SEARCH_MODELS, covers};

/// Of models, and of entries beyond the closed lists.
const MAX_NEEDS: usize = 32;
const MAX_NAME_BYTES: usize = 240;

#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// Every model that the request names. An empty name is the server's default.
    pub models: Vec<String>,
    pub extras: Vec<Extra>,
}

impl Needs {
    pub fn add_model(&mut self, name: &str) -> Result<(), Malformed> {
        if self.models.iter().any(|model| model == name) {
            return Ok(());
        }
        push(&mut self.models, checked(name)?)?;
        let name = name.trim().to_ascii_lowercase();
        if covers(SEARCH_MODELS, &name) {
            self.add(Extra::Tool, "web_search")?;
        }
        if covers(ROUTER_MODELS, &name) {
            self.add(Extra::Field, "models")?;
        }
        Ok(())
    }

    pub fn add(&mut self, kind: fn(String) -> Extra, name: &str) -> Result<(), Malformed> {
        let extra = kind(checked(name)?);
        if self.extras.contains(&extra) {
            return Ok(());
        }
        push(&mut self.extras, extra)
    }

    /// Those that `rule` does not meet.
    pub fn beyond(&self, rule: &ModelRule) -> Self {
        let mut unmet = self.clone();
        unmet.models.retain(|name| {
            let mut patterns = rule.models.iter();
            !patterns.any(|pattern| wildcard_matches(pattern, name))
        });
        unmet
            .extras
            .retain(|need| !rule.allow.iter().any(|entry| permits(entry, need)));
        unmet
    }

    /// Whether a grant could name each of these, and by that allow nothing else.
    pub fn can_be_named(&self) -> bool {
        let is_literal = |name: &str| {
            !name.is_empty()
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_graphic() && byte != b'*')
        };
        self.models.iter().all(|name| is_literal(name))
            && self.extras.iter().all(|extra| is_literal(name_of(extra)))
    }
}

fn permits(entry: &Extra, need: &Extra) -> bool {
    std::mem::discriminant(entry) == std::mem::discriminant(need)
        && wildcard_matches(name_of(entry), name_of(need))
}

fn name_of(extra: &Extra) -> &str {
    let (Extra::Path(name) | Extra::Field(name) | Extra::Tool(name) | Extra::Source(name)) = extra;
    name
}

fn checked(name: &str) -> Result<String, Malformed> {
    if name.len() > MAX_NAME_BYTES {
        let problem = format!("is longer than the {MAX_NAME_BYTES} bytes that a name may have");
        return Err(Malformed::about(name, &problem));
    }
    Ok(name.to_owned())
}

fn push<T>(list: &mut Vec<T>, item: T) -> Result<(), Malformed> {
    if list.len() == MAX_NEEDS {
        return Err(Malformed::new(format!(
            "the request has more than {MAX_NEEDS} models, or unknown fields and types; send fewer"
        )));
    }
    list.push(item);
    Ok(())
}
