//! Makes up a tool's arguments from their JSON schema.

use serde_json::{Map, Value, json};

use crate::conversation::items;

/// How many parts of a schema are visited. With `$ref`, a small schema can be endless.
const MAX_STEPS: usize = 100;

/// An object with a value for each required property, or for every one if none is required.
pub fn arguments(schema: &Value) -> Value {
    let mut maker = Maker {
        root: schema,
        steps: 0..MAX_STEPS,
    };
    Some(maker.value(schema))
        .filter(Value::is_object)
        .unwrap_or_else(|| json!({}))
}

struct Maker<'a> {
    root: &'a Value,
    steps: std::ops::Range<usize>,
}

impl Maker<'_> {
    fn value(&mut self, schema: &Value) -> Value {
        if self.steps.next().is_none() {
            return Value::Null;
        }
        let given = [&schema["const"], &schema["enum"][0], &schema["default"]];
        if let Some(value) = given.into_iter().find(|value| !value.is_null()) {
            return value.clone();
        }
        let pointer = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
        let other = pointer
            .and_then(|pointer| self.root.pointer(pointer))
            .or_else(|| {
                ["anyOf", "oneOf", "allOf"]
                    .iter()
                    .find_map(|key| schema[key].get(0))
            });
        if let Some(other) = other {
            return self.value(other);
        }
        match schema["type"].get(0).unwrap_or(&schema["type"]).as_str() {
            Some("integer" | "number") => schema.get("minimum").cloned().unwrap_or(json!(1)),
            Some("boolean") => json!(false),
            Some("null") => Value::Null,
            Some("array") => json!([self.value(&schema["items"])]),
            Some("object") => self.object(schema),
            _ if schema["properties"].is_object() => self.object(schema),
            _ => json!("demo"),
        }
    }

    fn object(&mut self, schema: &Value) -> Value {
        let required = items(&schema["required"]);
        let properties = schema["properties"].as_object().into_iter().flatten();
        let fields = properties
            .take(self.steps.len())
            .filter(|(name, _)| required.is_empty() || required.iter().any(|item| item == *name))
            .map(|(name, schema)| (name.clone(), self.value(schema)));
        fields.collect::<Map<_, _>>().into()
    }
}
