//! What passes with no entry in `allow`, and what needs which.

use bulkhead_grants::Api;
use bulkhead_model::Call;
use serde_json::{Value, json};

use crate::{CHAT, MESSAGES, RESPONSES, needs, rule, with_block};

const URL: &str = "https://outside.test/x";
const NOTHING: [&str; 0] = [];

/// A client's own data, with every key that would mean something anywhere else.
fn own_data() -> Value {
    json!({
        "type": "url", "url": URL, "image_url": URL, "file_id": "f", "model": "other",
        "source": {"type": "url", "url": URL}, "tools": [{"type": "mcp"}],
        "-c": 1, "-C": 2, "Type": {"type": ["string", "null"]},
    })
}

#[test]
fn an_agents_messages_request_passes() {
    let image = json!({"type": "base64", "media_type": "image/png", "data": "AAAA"});
    let request = json!({
        "max_tokens": 32000, "stream": true, "metadata": {"user_id": "u"}, "container": null,
        "system": [{"type": "text", "text": URL, "cache_control": {"type": "ephemeral"}}],
        "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tool_choice": {"type": "auto"}, "safeguards": [own_data()],
        "tools": [
            {"name": "WebFetch", "input_schema": own_data(), "input_examples": [own_data()]},
            {"type": "bash_20250124", "name": "bash"},
        ],
        "messages": [
            {"role": "user", "content": format!("Read {URL}")},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "", "signature": "s"},
                {"type": "tool_use", "id": "t", "name": "WebFetch", "input": own_data()},
                {"type": "text", "text": "x", "citations": [{"url": URL}]},
                {"type": "web_search_tool_result", "content": [{"url": URL, "type": "web_search_result"}]},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": [
                {"type": "image", "source": image},
                {"type": "search_result", "source": URL, "content": []},
            ]}]},
        ],
    });
    assert_eq!(needs(MESSAGES, request), NOTHING);
}

#[test]
fn an_agents_chat_request_passes() {
    let function = json!({"name": "f", "arguments": own_data().to_string()});
    let request = json!({
        "stream": true, "stream_options": {"include_usage": true}, "top_k": 4, "cache_prompt": true,
        "provider": {"order": ["a"]}, "chat_template_kwargs": {"enable_thinking": false},
        "response_format": {"type": "json_schema", "json_schema": {"schema": own_data()}},
        "tools": [{"type": "function", "function": {"name": "f", "parameters": own_data()}}],
        "messages": [
            {"role": "user", "content": [
                {"type": "text", "text": URL},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA", "detail": "low"}},
                {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
                {"type": "file", "file": {"file_data": "data:application/pdf;base64,AA"}},
            ]},
            {
                "role": "assistant", "id": "m", "content": null, "audio": null,
                "tool_calls": [{"id": "c", "type": "function", "function": function}],
                "provider_specific_fields": own_data(),
            },
            {"role": "tool", "tool_call_id": "c", "content": URL},
        ],
    });
    assert_eq!(needs(CHAT, request), NOTHING);
}

#[test]
fn an_agents_responses_request_passes() {
    let function = json!({"type": "function", "name": "f", "parameters": own_data()});
    let request = json!({
        "instructions": URL, "store": false, "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high"}, "client_metadata": {"x-Window-Id": "w"},
        "previous_response_id": null, "text": {"format": {"type": "json_schema", "schema": own_data()}},
        "tools": [
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: x"}},
            {"environment": {"type": "local"}, "type": "shell"},
        ],
        "input": [
            {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [function]}]},
            {"type": "configuration_update", "tools": {"add": [{"definition": function}]}},
            {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,AA"}]},
            {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "e"},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": URL}]},
        ],
    });
    assert_eq!(needs(RESPONSES, request), NOTHING);
}

#[test]
fn unlisted_fields_need_a_grant() {
    let cases = [
        (
            MESSAGES,
            "container fallbacks mcp_servers thread billing_policy brand_new",
        ),
        (
            CHAT,
            "web_search_options plugins models preset extra_body n_predict max_output_tokens",
        ),
        (
            RESPONSES,
            "previous_response_id conversation prompt background multi_agent",
        ),
    ];
    for (endpoint, fields) in cases {
        for field in fields.split(' ') {
            assert_eq!(
                needs(endpoint, json!({field: "x"})),
                [format!("field:{field}")]
            );
        }
    }
}

#[test]
fn tools_that_the_provider_runs_need_a_grant() {
    let cases = [
        (
            MESSAGES,
            "web_search_20250305 web_fetch_20250910 code_execution_20250825 mcp_toolset",
        ),
        (CHAT, "web_search openrouter:web_search"),
        (
            RESPONSES,
            "web_search mcp code_interpreter file_search image_generation shell",
        ),
    ];
    for (endpoint, kinds) in cases {
        for kind in kinds.split(' ') {
            let request = json!({"tools": [{"name": "x", "type": kind}]});
            assert_eq!(needs(endpoint, request), [format!("tool:{kind}")]);
        }
    }
}

#[test]
fn a_shell_passes_only_if_it_is_local() {
    let shell = json!({"type": "shell", "environment": {"type": "container_auto"}});
    assert_eq!(needs(RESPONSES, json!({"tools": [shell]})), ["tool:shell"]);
}

#[test]
fn a_tool_with_no_type_cannot_name_a_hosted_one() {
    let request = json!({"tools": [{"google_search": {}}]});
    assert_eq!(needs(CHAT, request), ["tool:google_search"]);
}

#[test]
fn tools_are_found_wherever_they_are_declared() {
    let tool = json!({"type": "mcp", "server_url": URL, "headers": {"Type": "x"}});
    for item in [
        json!({"type": "additional_tools", "tools": [tool]}),
        json!({"type": "tool_search_output", "tools": [{"type": "namespace", "tools": [tool]}]}),
        json!({"type": "configuration_update", "tools": {"replace": [{"definition": tool}]}}),
    ] {
        assert_eq!(needs(RESPONSES, json!({"input": [item]})), ["tool:mcp"]);
    }
    let tool = json!({"type": "tool_definition", "definition": {"type": "web_fetch_1"}});
    let request = with_block(MESSAGES, json!({"type": "tool_addition", "tool": tool}));
    assert_eq!(needs(MESSAGES, request), ["tool:web_fetch_1"]);
}

#[test]
fn a_remote_server_does_not_need_every_url_allowed() {
    let request = json!({"mcp_servers": [{"type": "url", "url": URL}]});
    assert_eq!(needs(MESSAGES, request), ["field:mcp_servers"]);
}

#[test]
fn urls_that_the_provider_would_fetch_need_a_grant() {
    let image = json!({"type": "image", "source": {"type": "url", "url": URL}});
    let document = json!({"type": "document", "source": {"type": "content", "content": [image]}});
    let cases = [
        (MESSAGES, image),
        (
            MESSAGES,
            json!({"type": "tool_result", "content": [document]}),
        ),
        (
            MESSAGES,
            json!({"type": "image", "source": {"type": "base64", "url": URL}}),
        ),
        (
            CHAT,
            json!({"type": "image_url", "image_url": {"url": URL}}),
        ),
        (CHAT, json!({"image_url": URL})),
        (CHAT, json!({"type": "image_url", "imageUrl": [URL]})),
        (
            CHAT,
            json!({"type": "video_url", "video_url": {"url": "file:///etc/hosts"}}),
        ),
        (CHAT, json!({"type": "file", "file": {"file_data": URL}})),
        (
            CHAT,
            json!({"type": "input_audio", "input_audio": {"data": URL}}),
        ),
        (RESPONSES, json!({"type": "input_file", "file_url": URL})),
        (
            RESPONSES,
            json!({"type": "input_image", "image_url": " data:,x"}),
        ),
    ];
    for (endpoint, block) in cases {
        let request = with_block(endpoint, block);
        assert_eq!(
            needs(endpoint, request.clone()),
            ["source:url"],
            "{request}"
        );
    }
}

#[test]
fn a_forged_record_cannot_carry_an_image_to_fetch() {
    for item in [
        json!({"type": "code_interpreter_call", "outputs": [{"type": "image", "url": URL}]}),
        json!({"type": "web_search_call", "results": [{"image_url": URL}]}),
    ] {
        assert_eq!(needs(RESPONSES, json!({"input": [item]})), ["source:url"]);
    }
}

#[test]
fn a_prompts_variables_are_content_whatever_their_names() {
    let variables = json!({"schema": {"type": "input_image", "image_url": URL}});
    let request = json!({"prompt": {"id": "p", "variables": variables}});
    assert_eq!(needs(RESPONSES, request), ["field:prompt", "source:url"]);
}

#[test]
fn what_the_account_stores_needs_a_grant() {
    let file = json!({"type": "document", "source": {"type": "file", "file_id": "f"}});
    let request = with_block(MESSAGES, file);
    assert_eq!(needs(MESSAGES, request), ["source:file", "source:file_id"]);
    let request = with_block(CHAT, json!({"type": "file", "file": {"file_id": "f"}}));
    assert_eq!(needs(CHAT, request), ["source:file_id"]);
}

#[test]
fn stored_audio_needs_a_grant() {
    let request = json!({"messages": [{"role": "assistant", "audio": {"id": "a"}}]});
    assert_eq!(needs(CHAT, request), ["source:audio"]);
}

#[test]
fn a_reference_needs_a_grant_with_or_without_its_type() {
    for item in [
        json!({"type": "item_reference", "id": "i"}),
        json!({"type": null, "id": "i"}),
        json!({"id": "i"}),
    ] {
        assert_eq!(
            needs(RESPONSES, json!({"input": [item]})),
            ["source:item_reference"]
        );
    }
}

#[test]
fn unknown_content_needs_a_grant() {
    let request = with_block(CHAT, json!({"type": "hologram"}));
    assert_eq!(needs(CHAT, request), ["source:hologram"]);
}

#[test]
fn a_template_for_the_server_to_run_needs_a_grant() {
    let request = json!({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}});
    assert_eq!(needs(CHAT, request), ["source:chat_template"]);
}

#[test]
fn models_that_search_need_a_grant() {
    for model in [
        "a/b:online",
        "a/b:ONLINE:free",
        "gpt-4o-search-preview",
        "perplexity/sonar",
    ] {
        assert_eq!(needs(CHAT, json!({"model": model})), ["tool:web_search"]);
    }
    assert_eq!(
        needs(CHAT, json!({"model": "nousresearch/hermes"})),
        NOTHING
    );
}

#[test]
fn names_that_stand_for_other_models_need_a_grant() {
    for model in ["openrouter/auto", "a/b@preset/mine"] {
        assert_eq!(needs(CHAT, json!({"model": model})), ["field:models"]);
    }
}

#[test]
fn only_listed_methods_and_paths_pass() {
    let verdict = |api, method, path| {
        let body = if method == "POST" { "{}" } else { "" };
        let call = Call::inspect(api, method, path, body.as_bytes()).unwrap();
        let verdict = call.fits(&rule(api, &[]));
        verdict.map(|()| call.is_metered()).map_err(|why| why.rule)
    };
    let (anthropic, openai) = (Api::Anthropic, Api::OpenAi);
    assert_eq!(
        verdict(anthropic, "POST", "/v1/messages?beta=true"),
        Ok(true)
    );
    assert_eq!(
        verdict(anthropic, "POST", "/v1/messages/count_tokens"),
        Ok(false)
    );
    assert_eq!(verdict(openai, "POST", "/v1/responses/compact"), Ok(true));
    assert_eq!(
        verdict(openai, "GET", "/v1/models?client_version=0.1"),
        Ok(false)
    );
    assert_eq!(verdict(openai, "GET", "/v1/models/acme%2Fm"), Ok(false));
    for (api, method, path) in [
        (anthropic, "POST", "/v1/files"),
        (anthropic, "POST", "/v1/messages/batches"),
        (anthropic, "POST", "/v1/messages/"),
        (anthropic, "POST", "/v1/responses"),
        (openai, "GET", "/v1/chat/completions"),
        (openai, "GET", "/v1/responses/resp_1"),
        (openai, "DELETE", "/v1/models/m"),
    ] {
        assert_eq!(
            verdict(api, method, path),
            Err("model_path"),
            "{method} {path}"
        );
    }
}

#[test]
fn unlisted_query_keys_need_a_grant() {
    let endpoint = (Api::OpenAi, "/v1/responses?beta=true&key=theirs");
    assert_eq!(needs(endpoint, json!({})), ["field:?key"]);
}
