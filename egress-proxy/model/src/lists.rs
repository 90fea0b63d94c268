//! The closed lists: all that a model request may contain without an entry in `allow`.
//!
//! Nothing listed makes a provider fetch, run code, read the account's data or use another model.
//! Where a name has a `*`, it matches any run of characters.

use bulkhead_grants::Api::{self, Anthropic, OpenAi};

pub type List = &'static [&'static str];

pub struct Endpoint {
    pub api: Api,
    pub method: &'static str,
    pub path: &'static str,
    /// The top-level fields of its body.
    pub fields: &'static [List],
    pub is_metered: bool,
}

const METERED: bool = true;
const FREE: bool = false;

#[rustfmt::skip]
pub const ENDPOINTS: &[Endpoint] = &[
    endpoint(Anthropic, "POST", "/v1/messages",               &[MESSAGES],          METERED),
    endpoint(Anthropic, "POST", "/v1/messages/count_tokens",  &[MESSAGES],          FREE),
    endpoint(Anthropic, "GET",  "/v1/models",                 &[],                  FREE),
    endpoint(Anthropic, "GET",  "/v1/models/*",               &[],                  FREE),
    endpoint(OpenAi,    "POST", "/v1/chat/completions",       &[CHAT, TUNING],      METERED),
    endpoint(OpenAi,    "POST", "/v1/responses",              &[RESPONSES, TUNING], METERED),
    endpoint(OpenAi,    "POST", "/v1/responses/compact",      &[RESPONSES, TUNING], METERED),
    endpoint(OpenAi,    "POST", "/v1/responses/input_tokens", &[RESPONSES, TUNING], FREE),
    endpoint(OpenAi,    "GET",  "/v1/models",                 &[],                  FREE),
    endpoint(OpenAi,    "GET",  "/v1/models/*",               &[],                  FREE),
];

/// The top-level fields for a path that only a grant allows.
pub const GRANTED_PATH_FIELDS: &[List] = &[MESSAGES, CHAT, RESPONSES, TUNING, EMBEDDINGS];

#[rustfmt::skip]
pub const QUERY_KEYS: List = &[
    "after_id", "api-version", "before_id", "beta", "client_version", "lifecycle",
    "lifecycle%5B%5D", "limit",
];

/// Left out: `billing_policy`, `container`, `fallbacks`, `mcp_servers`, `thread`.
#[rustfmt::skip]
const MESSAGES: List = &[
    "cache_control", "compaction", "context_management", "diagnostics", "fallback_credit_token",
    "inference_geo", "max_tokens", "messages", "metadata", "model", "output_config",
    "output_format", "resumption", "server_timeout_minutes", "service_tier", "speed",
    "stop_sequences", "stream", "system", "temperature", "thinking", "tool_choice", "tools",
    "top_k", "top_p",
    // Claude Code's auto mode, which has the provider classify the model's tool calls.
    "safeguards",
];

/// Left out: `moderation`, `web_search_options`.
#[rustfmt::skip]
const CHAT: List = &[
    "audio", "function_call", "functions", "logit_bias", "logprobs", "max_completion_tokens",
    "max_tokens", "messages", "modalities", "n", "prediction", "reasoning_effort",
    "response_format", "verbosity",
];

/// Left out: `access_programs`, `background`, `background_options`, `conversation`, `moderation`,
/// `multi_agent`, `previous_response_id`, `prompt`, `storage_routing`.
#[rustfmt::skip]
const RESPONSES: List = &[
    "client_metadata", "context_management", "image", "include", "input", "instructions",
    "max_output_tokens", "max_tool_calls", "personality", "text", "truncation",
];

/// What Chat and Responses share, and what compatible servers add to them.
#[rustfmt::skip]
const TUNING: List = &[
    "frequency_penalty", "metadata", "model", "parallel_tool_calls", "presence_penalty",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "reasoning",
    "safety_identifier", "seed", "service_tier", "stop", "store", "stream", "stream_options",
    "temperature", "tool_choice", "tools", "top_logprobs", "top_p", "user",
    // OpenRouter. Left out: `models`, `plugins`, `preset`, `route`.
    "cache_control", "include_reasoning", "provider", "session_id", "thinking", "top_a",
    "transforms", "usage",
    // vLLM. Left out: `chat_template`, `kv_transfer_params`, `logits_processors`, `vllm_xargs`.
    "add_generation_prompt", "chat_template_kwargs", "continue_final_message", "guided_choice",
    "guided_grammar", "guided_json", "guided_regex", "ignore_eos", "include_stop_str_in_output",
    "min_p", "min_tokens", "repetition_penalty", "skip_special_tokens", "stop_token_ids",
    "structured_outputs", "top_k",
    // llama.cpp. Left out: `id_slot`, `lora`, and `n_predict`, which overrides `max_tokens`.
    "cache_prompt", "dry_allowed_length", "dry_base", "dry_multiplier", "dry_penalty_last_n",
    "dynatemp_exponent", "dynatemp_range", "grammar", "json_schema", "mirostat", "mirostat_eta",
    "mirostat_tau", "n_probs", "reasoning_format", "repeat_last_n", "repeat_penalty", "samplers",
    "timings_per_token", "typical_p", "xtc_probability", "xtc_threshold",
];

const EMBEDDINGS: List = &["dimensions", "encoding_format"];

/// Tools that the client runs, or that only search the request's own tools.
#[rustfmt::skip]
pub const fn tool_types(api: Api) -> List {
    match api {
        Anthropic => &[
            "custom", "bash_2*", "browser_toolset_2*", "computer_2*", "computer_toolset_2*",
            "memory_2*", "text_editor_2*", "tool_search_tool_bm25*", "tool_search_tool_regex*",
            "wait_2*",
        ],
        // `shell` passes too, but only with a `local` environment.
        OpenAi => &[
            "function", "custom", "apply_patch", "clock", "computer", "computer_use_preview",
            "local_shell", "namespace", "tool_search",
        ],
    }
}

/// The keys of an OpenAI tool that has no `type`. Some servers take any other for a hosted tool.
#[rustfmt::skip]
pub const UNTYPED_TOOL_KEYS: List = &[
    "add", "annotations", "description", "input_schema", "name", "remove", "replace", "type",
];

/// Items, blocks and sources that carry their content with them. The records of provider-run tools
/// are among them: to send one back runs nothing.
#[rustfmt::skip]
pub const fn content_types(api: Api) -> List {
    match api {
        // Left out: `container_upload`, `file`, `url`.
        Anthropic => &[
            "text", "image", "document", "base64", "content", "thinking", "redacted_thinking",
            "tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal",
            "search_result", "browser_state", "compaction", "fallback",
            "server_tool_use", "mcp_tool_use", "mcp_tool_listing", "*_tool_result",
            "*_tool_result_error", "advisor_*result", "*code_execution_*result",
            "*code_execution_output", "tool_search_tool_search_result", "web_fetch_result",
            "web_search_result",
        ],
        // Left out: `content_part_buffer_reference`, `input_video_reference`, `item_reference`.
        OpenAi => &[
            "text", "message", "input_text", "output_text", "refusal", "image_url", "audio_url",
            "video_url", "file", "input_audio", "input_file", "input_image", "reasoning",
            "reasoning_text", "thinking", "function_call", "function_call_output",
            "custom_tool_call", "custom_tool_call_output", "additional_tools", "agent_message",
            "apply_patch_call", "apply_patch_call_output", "clock_call", "clock_call_output",
            "compaction", "compaction_summary", "compaction_trigger", "computer_call",
            "computer_call_output", "computer_screenshot", "configuration_update",
            "context_compaction", "current_time_reminder", "encrypted_content",
            "local_shell_call", "local_shell_call_output", "reasoning_deadline", "shell_call",
            "shell_call_output", "tool_search_call", "tool_search_output",
            "code_interpreter_call", "file_search_call", "image_generation_call", "mcp_call",
            "mcp_approval_request", "mcp_approval_response", "mcp_list_tools", "program",
            "program_output", "web_search_call",
        ],
    }
}

/// Blocks whose `url` says where a result came from, and is not fetched.
pub const RECORDS_WITH_URL: List = &["web_fetch_result", "web_search_result"];

/// Models, in lower case, that search the web unasked. They need `tool:web_search`.
#[rustfmt::skip]
pub const SEARCH_MODELS: List = &[
    "*:online*", "*-search*", "*deep-research*", "perplexity/*", "sonar*", "compound*",
    "groq/compound*",
];

/// Names, in lower case, that stand for other models or stored settings. They need `field:models`.
pub const ROUTER_MODELS: List = &["openrouter/*", "*@preset/*"];

/// Whether a list that may have wildcards holds `name`.
pub fn covers(list: List, name: &str) -> bool {
    let mut patterns = list.iter().filter(|pattern| pattern.contains('*'));
    list.contains(&name) || patterns.any(|pattern| bulkhead_grants::wildcard_matches(pattern, name))
}

const fn endpoint(
    api: Api,
    method: &'static str,
    path: &'static str,
    fields: &'static [List],
    is_metered: bool,
) -> Endpoint {
    Endpoint {
        api,
        method,
        path,
        fields,
        is_metered,
    }
}
