//! Walks a request's JSON once, building no tree, and shows each part to a [`Judge`].
//!
//! `serde_json` does the parsing, and refuses to nest more than 128 deep.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::Malformed;
use crate::body::{Judge, Object};
use crate::keys::{self, Place};

/// The keys of an object and of those around it, which are all that the walk remembers.
const MAX_OPEN_KEYS: usize = 16 * 1024;

/// As much of a value as the object around it needs to know.
pub enum Value<'de> {
    Null,
    True,
    Number(f64),
    /// A string that is a type or a model.
    Name(Cow<'de, str>),
    /// A URL for the server to fetch, or an array that has one.
    RemoteUrl,
    Text {
        bytes: usize,
    },
    Object {
        kind: Option<Cow<'de, str>>,
    },
    Other,
}

pub fn walk(body: &[u8], judge: &mut Judge) -> Result<(), Malformed> {
    let text = str::from_utf8(body).map_err(|_| Malformed::new("the body must be UTF-8"))?;
    if !text.trim_ascii_start().starts_with('{') {
        return Err(Malformed::new("the body must be a JSON object"));
    }
    let mut parser = serde_json::Deserializer::from_str(text);
    let top = Walk {
        place: Place::Top,
        judge,
        open_keys: &mut Vec::new(),
    };
    top.deserialize(&mut parser)
        .and_then(|_| parser.end())
        .map_err(|error| Malformed::new(format!("in the JSON body: {error}")))
}

struct Walk<'a, 'j, 'de> {
    place: Place,
    judge: &'a mut Judge<'j>,
    open_keys: &'a mut Vec<Cow<'de, str>>,
}

/// Borrowed from the body, unless it has an escape.
#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'j, 'de> Walk<'_, 'j, 'de> {
    fn at(&mut self, place: Place) -> Walk<'_, 'j, 'de> {
        Walk {
            place,
            judge: self.judge,
            open_keys: self.open_keys,
        }
    }

    fn string<E: Error>(
        self,
        text: &str,
        keep: impl FnOnce() -> Cow<'de, str>,
    ) -> Result<Value<'de>, E> {
        let is_remote = self.judge.string(self.place, text).map_err(E::custom)?;
        Ok(match self.place {
            Place::Type | Place::Model => Value::Name(keep()),
            _ if is_remote => Value::RemoteUrl,
            _ => Value::Text { bytes: text.len() },
        })
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_, '_, 'de> {
    type Value = Value<'de>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value<'de>, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_, '_, 'de> {
    type Value = Value<'de>;

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Value<'de>, A::Error> {
        let (outer, first_key) = (self.place, self.open_keys.len());
        let mut object = Object::default();
        while let Some(Key(key)) = map.next_key()? {
            if self.open_keys.len() >= MAX_OPEN_KEYS {
                let problem = format!("an object has more than {MAX_OPEN_KEYS} keys");
                return Err(Error::custom(problem));
            }
            let inner = outer.under(&key).map_err(Error::custom)?;
            let value = map.next_value_seed(self.at(inner))?;
            self.judge
                .entry((outer, inner), &key, value, &mut object)
                .map_err(Error::custom)?;
            self.open_keys.push(key);
        }
        let keys = &mut self.open_keys[first_key..];
        keys::check_unique(outer, keys)
            .and_then(|()| self.judge.object(outer, &object, keys))
            .map_err(Error::custom)?;
        self.open_keys.truncate(first_key);
        Ok(Value::Object { kind: object.kind })
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Value<'de>, A::Error> {
        let (place, mut array) = (self.place, Value::Other);
        while let Some(item) = items.next_element_seed(self.at(place))? {
            if matches!(item, Value::RemoteUrl) {
                array = item;
            }
        }
        Ok(array)
    }

    fn visit_borrowed_str<E: Error>(self, text: &'de str) -> Result<Value<'de>, E> {
        self.string(text, || text.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value<'de>, E> {
        self.string(text, || text.to_owned().into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value<'de>, E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value<'de>, E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value<'de>, E> {
        Ok(Value::Number(number))
    }

    fn visit_bool<E>(self, is_true: bool) -> Result<Value<'de>, E> {
        Ok(if is_true { Value::True } else { Value::Other })
    }

    fn visit_unit<E>(self) -> Result<Value<'de>, E> {
        Ok(Value::Null)
    }

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON value")
    }
}
