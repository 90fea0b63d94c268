//! What the model says, followed through whole conversations in every dialect.

use serde_json::{Value, json};

use crate::{CHAT, MESSAGES, RESPONSES, ask};

/// Plays a client whose tools answer `result N`. Gives the calls and the last text.
async fn converse(path: &str, text: &str, tools: &[&str], schema: Value) -> (Value, String) {
    let tool = |name| match path {
        MESSAGES => json!({"name": name, "input_schema": schema}),
        CHAT => json!({"type": "function", "function": {"name": name, "parameters": schema}}),
        _ => json!({"type": "function", "name": name, "parameters": schema}),
    };
    let tools: Vec<_> = tools.iter().map(tool).collect();
    let mut history = vec![
        json!({"role": "user", "content": "call earlier {}"}),
        tool_result(path, &json!("old"), "stale"),
        json!({"role": "user", "content": [{"type": "text", "text": text}]}),
    ];
    let (mut calls, mut ids) = (Vec::new(), Vec::new());
    loop {
        let field = if path == RESPONSES {
            "input"
        } else {
            "messages"
        };
        let reply = ask(
            path,
            &json!({"model": "any", field: history, "tools": tools}),
        )
        .await;
        let (block, message) = (&reply["content"][0], &reply["choices"][0]["message"]);
        let (item, call) = (&reply["output"][0], &message["tool_calls"][0]);
        let (text, id, call) = match path {
            MESSAGES => (&block["text"], &block["id"], block),
            CHAT => (&message["content"], &call["id"], &call["function"]),
            _ => (&item["content"][0]["text"], &item["call_id"], item),
        };
        if let Some(text) = text.as_str() {
            return (calls.into(), text.to_owned());
        }
        assert!(!ids.contains(id) && ids.len() < 9, "{id}");
        ids.push(id.clone());
        let arguments = call["arguments"].as_str().map(crate::json);
        calls.push(json!([
            call["name"],
            arguments.unwrap_or(call["input"].clone())
        ]));
        history.push(tool_result(path, id, &format!("result {}", calls.len())));
    }
}

fn tool_result(path: &str, id: &Value, result: &str) -> Value {
    match path {
        MESSAGES => json!({"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": id, "content": result},
            {"type": "text", "text": "A reminder."},
        ]}),
        CHAT => json!({"role": "tool", "tool_call_id": id, "content": result}),
        _ => json!({"type": "function_call_output", "call_id": id, "output": result}),
    }
}

#[tokio::test]
async fn dictated_calls_come_one_a_turn() {
    let text = "A tour:\ncall a {\"x\": 1}\ncall me later\n  call b {}";
    for path in [MESSAGES, CHAT, RESPONSES] {
        let (calls, answer) = converse(path, text, &["request_change"], json!({})).await;
        assert_eq!(calls, json!([["a", {"x": 1}], ["b", {}]]));
        assert!(answer.ends_with(":\nresult 1\nresult 2"), "{answer}");
    }
}

#[tokio::test]
async fn the_tour_writes_reads_and_asks() {
    let tools = ["request_change", "read_file", "write_file"];
    for path in [MESSAGES, CHAT, RESPONSES] {
        let (calls, answer) = converse(path, "Give me a Tour!", &tools, json!({})).await;
        assert_eq!([&calls[0][0], &calls[1][0]], ["write_file", "read_file"]);
        assert_eq!(calls[2][1]["value"], "http_fetch");
        assert!(
            (1..=3).all(|n| answer.contains(&format!("result {n}"))),
            "{answer}"
        );
    }
}

#[tokio::test]
async fn the_tour_skips_tools_that_are_not_offered() {
    let (calls, answer) = converse(CHAT, "tour", &["request_change"], json!({})).await;
    assert_eq!(
        (&calls[0][0], calls.get(1)),
        (&json!("request_change"), None)
    );
    assert!(!answer.contains("notes.md"), "{answer}");
}

#[tokio::test]
async fn any_other_client_gets_its_first_tool_called_once() {
    let schema = json!({
        "type": "object", "required": ["city", "unit", "days", "tags"],
        "$defs": {"Unit": {"enum": ["C", "F"]}},
        "properties": {
            "city": {"type": "string"}, "unit": {"$ref": "#/$defs/Unit"}, "optional": {},
            "days": {"anyOf": [{"type": "integer", "minimum": 2}, {"type": "null"}]},
            "tags": {"type": "array", "items": {"type": ["boolean", "null"]}},
        },
    });
    let arguments = json!({"city": "demo", "unit": "C", "days": 2, "tags": [false]});
    for path in [MESSAGES, CHAT, RESPONSES] {
        let (calls, answer) = converse(path, "tour", &["weather", "other"], schema.clone()).await;
        assert_eq!(calls, json!([["weather", arguments]]));
        assert!(answer.ends_with("result 1"), "{answer}");
    }
}

#[tokio::test]
async fn an_endless_schema_gets_finite_arguments() {
    let schema = json!({"properties": {"a": {"$ref": "#"}, "b": {"$ref": "#"}}});
    let (calls, _) = converse(CHAT, "go", &["tree"], schema).await;
    assert!(calls[0][1]["a"].is_object());
}

#[tokio::test]
async fn anything_else_is_quoted_back() {
    for tools in [&[][..], &["read_file", "request_change"]] {
        let (calls, answer) = converse(MESSAGES, "a détour", tools, json!({})).await;
        assert_eq!(calls, json!([]));
        assert!(answer.contains("\"a détour\"") && answer.contains("scripted demo model"));
    }
}

#[tokio::test]
async fn a_free_text_tool_is_called_in_its_namespace() {
    let namespace = json!({"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]});
    let input = json!([
        {"type": "additional_tools", "tools": [namespace]},
        {"role": "user", "content": "call patch \"one\\ntwo\""},
    ]);
    let reply = ask(RESPONSES, &json!({"model": "m", "input": input})).await;
    let fields = ["type", "namespace", "input"].map(|key| &reply["output"][0][key]);
    assert_eq!(fields, ["custom_tool_call", "files", "one\ntwo"]);
}
