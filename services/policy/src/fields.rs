//! Typed access to TOML, in which every error names its line and its key.

use std::collections::BTreeMap;
use std::fmt::Display;

use bulkhead_grants::text::excerpt;
use bulkhead_grants::{Invalid, Kind};
use toml::Spanned;
use toml::de::DeValue;

use crate::source::line_at;

/// One value, and where it was written.
#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    /// The file's text. A flag has no lines to name.
    file: Option<&'a str>,
    key: &'static str,
    value: &'a Spanned<DeValue<'a>>,
}

/// A table that holds only known keys.
pub(crate) struct Table<'a> {
    whole: Field<'a>,
    fields: BTreeMap<&'static str, Field<'a>>,
}

impl<'a> Field<'a> {
    /// `key` is empty for a whole file.
    pub(crate) fn new(
        file: Option<&'a str>,
        key: &'static str,
        value: &'a Spanned<DeValue<'a>>,
    ) -> Self {
        Self { file, key, value }
    }

    pub(crate) fn is_table(self) -> bool {
        self.value.get_ref().is_table()
    }

    /// Keys may be in any letter case, with `-` for `_`.
    pub(crate) fn table(self, keys: &[&'static str]) -> Result<Table<'a>, Invalid> {
        let Some(entries) = self.value.get_ref().as_table() else {
            return Err(self.error(format!("expected a table of {}", keys.join(", "))));
        };
        let mut entries: Vec<_> = entries.iter().collect();
        entries.sort_by_key(|(name, _)| name.span().start);

        let mut fields = BTreeMap::new();
        for (name, value) in entries {
            let refuse = |why: String| self.error_at(name.span().start, why);
            let spelling = name.get_ref().to_ascii_lowercase().replace('-', "_");
            let Some(&key) = keys.iter().find(|&&key| key == spelling) else {
                let is_top_level = spelling == "group" || spelling.parse::<Kind>().is_ok();
                let advice = match self.file {
                    Some(_) if is_top_level && !keys.contains(&&*format!("{spelling}s")) => {
                        "move it above the first [table] line".to_owned()
                    }
                    _ => advise(&spelling, keys),
                };
                let name = excerpt(name.get_ref(), 40);
                return Err(refuse(format!("unknown key `{name}`; {advice}")));
            };
            if fields.insert(key, Self { key, value, ..self }).is_some() {
                return Err(refuse(format!("`{key}` appears twice; keep one")));
            }
        }
        Ok(Table {
            whole: self,
            fields,
        })
    }

    /// The items of a list. Anything else is a list of one.
    pub(crate) fn items(self) -> Vec<Self> {
        match self.value.get_ref().as_array() {
            Some(items) => items.iter().map(|value| Self { value, ..self }).collect(),
            None => vec![self],
        }
    }

    /// Reads a single value from its text, so `"4"` and `4` are alike.
    pub(crate) fn read<T>(
        self,
        parse: impl FnOnce(&str) -> Result<T, Invalid>,
    ) -> Result<T, Invalid> {
        let text = match self.value.get_ref() {
            DeValue::String(text) => text.trim().to_owned(),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(flag) => flag.to_string(),
            DeValue::Datetime(time) => time.to_string(),
            DeValue::Array(_) | DeValue::Table(_) => {
                let key = self.key;
                return Err(self.error(format!("expected one value, as in {key} = \"…\"")));
            }
        };
        parse(&text).map_err(|why| self.error(why))
    }

    /// Reads each item of a list, and drops repeats.
    pub(crate) fn list<T: PartialEq>(
        self,
        parse: impl Fn(&str) -> Result<T, Invalid>,
    ) -> Result<Vec<T>, Invalid> {
        const MAX_ITEMS: usize = 256;
        let items = self.items();
        if items.len() > MAX_ITEMS {
            return Err(self.error(format!("a list has at most {MAX_ITEMS} items; split it")));
        }
        let mut list = Vec::new();
        for item in items {
            let item = item.read(&parse)?;
            if !list.contains(&item) {
                list.push(item);
            }
        }
        Ok(list)
    }

    pub(crate) fn error(self, why: impl Display) -> Invalid {
        self.error_at(self.value.span().start, why)
    }

    fn error_at(self, offset: usize, why: impl Display) -> Invalid {
        let line = self.file.map(|file| line_at(file.as_bytes(), offset));
        let line = line.map_or_else(String::new, |line| format!("line {line}: "));
        match self.key {
            "" => invalid!("{line}{why}"),
            key => invalid!("{line}{key}: {why}"),
        }
    }
}

impl<'a> Table<'a> {
    pub(crate) fn field(&self, key: &str) -> Option<Field<'a>> {
        self.fields.get(key).copied()
    }

    pub(crate) fn required<T>(
        &self,
        key: &str,
        example: &str,
        parse: impl FnOnce(&str) -> Result<T, Invalid>,
    ) -> Result<T, Invalid> {
        self.optional(key, parse)?.ok_or_else(|| {
            let why = format!("`{key}` is missing; add {key} = \"{example}\"");
            self.whole.error(why)
        })
    }

    pub(crate) fn optional<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, Invalid>,
    ) -> Result<Option<T>, Invalid> {
        self.field(key).map(|field| field.read(parse)).transpose()
    }

    /// A list that may replace `default`. An empty one is refused where it would allow nothing.
    pub(crate) fn list<T: PartialEq>(
        &self,
        key: &str,
        default: Vec<T>,
        parse: impl Fn(&str) -> Result<T, Invalid>,
    ) -> Result<Vec<T>, Invalid> {
        let Some(field) = self.field(key) else {
            return Ok(default);
        };
        let list = field.list(parse)?;
        if list.is_empty() && !default.is_empty() {
            return Err(field.error("an empty list allows nothing; fill it, or remove the grant"));
        }
        Ok(list)
    }
}

/// The known word that `word` is nearest to, or all of them if none is near.
pub(crate) fn advise(word: &str, known: &[&str]) -> String {
    let word: String = word.chars().take(40).collect();
    let likeness = |known: &str| match strsim::normalized_damerau_levenshtein(&word, known) {
        likeness if word.len() >= 3 && known.contains(&word) => likeness.max(0.6),
        likeness => likeness,
    };
    let scored = known.iter().map(|known| (likeness(known), known));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, nearest)) if likeness >= 0.6 => format!("did you mean `{nearest}`?"),
        _ => format!("use one of: {}", known.join(", ")),
    }
}
