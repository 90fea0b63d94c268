use std::sync::{Arc, Mutex};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use bulkhead_proto::gateway::v1::{ChangeState, MessageKind};
use bulkhead_proto::guest::v1::ModelAccess;
use bulkhead_proto::guest::v1::inbound::Chat;
use bulkhead_proto::guest::v1::outbound::Reply;
use bulkhead_proto::sandbox::{ANTHROPIC_PREFIX, DUMMY_KEY, OPENAI_PREFIX};
use http::StatusCode;
use serde_json::{Value, json};

use crate::harness::{Sandbox, in_time};
use crate::queues::Exchange;

in_a_sandbox!(the_agent_works_over_anthropic_messages("scratch"): over_anthropic);
in_a_sandbox!(the_agent_works_over_openai_chat("scratch"): over_openai);

async fn over_anthropic(sandbox: &mut Sandbox) {
    every_case(sandbox, "anthropic").await;
}

async fn over_openai(sandbox: &mut Sandbox) {
    every_case(sandbox, "openai").await;
}

async fn every_case(sandbox: &Sandbox, api: &'static str) {
    let agent = &mut Agent::start(sandbox, api).await;
    in_time("context", the_model_sees_the_persona_and_the_history(agent)).await;
    in_time("files", file_tools_do_their_work(agent, sandbox)).await;
    in_time(
        "enabling",
        only_enabled_tools_are_offered_or_run(agent, sandbox),
    )
    .await;
    in_time(
        "fetching",
        a_fetch_is_an_absolute_request_to_the_proxy(agent),
    )
    .await;
    in_time("asking", a_change_request_returns_its_outcome(agent)).await;
    in_time("failing", every_failure_ends_its_turn(agent)).await;
    in_time("limits", replies_and_history_are_bounded(agent)).await;
}

async fn the_model_sees_the_persona_and_the_history(agent: &mut Agent) {
    assert!(agent.turn("first words").await.text.contains("first words"));
    let last = agent.turn("second words").await;
    assert_eq!(last.kind(), MessageKind::Agent);

    let request = agent.last_request();
    assert_eq!(request["model"], "demo-1");
    for text in ["You are terse.", "old words", "first words", "second words"] {
        assert!(request.to_string().contains(text), "no {text} in {request}");
    }
}

async fn file_tools_do_their_work(agent: &mut Agent, sandbox: &Sandbox) {
    let script = r#"call write_file {"path": "src/a.txt", "content": "naïve one"}
        call edit_file {"path": "src/a.txt", "old": "one", "new": "two"}
        call read_file {"path": "src/a.txt"}
        call list_files {"path": "."}
        call read_file {"path": "/.bulkhead/run/session.key"}
        call write_file {"path": 1}
        call absent {}"#;
    let answer = agent.turn(script).await.text;
    for text in [
        "naïve two",
        "src/",
        "outside the workspace",
        "the string `path`",
        "no such tool",
    ] {
        assert!(answer.contains(text), "no {text} in {answer}");
    }
    assert_eq!(
        agent.tool_lines[..2],
        ["write_file src/a.txt", "edit_file src/a.txt"]
    );
    assert_eq!(sandbox.sh("cat src/a.txt").await, "naïve two");
}

async fn only_enabled_tools_are_offered_or_run(agent: &mut Agent, sandbox: &Sandbox) {
    let script = r#"call write_file {"path": "b.txt", "content": "b"}
        call http_fetch {"url": "https://docs.test/"}"#;
    agent.exchange.chat(Chat {
        enabled_tools: vec!["read".into()],
        ..agent.chat(script)
    });
    assert_eq!(agent.ending().await.text.matches("not enabled").count(), 2);
    assert_eq!(sandbox.sh("ls").await, "src\n");

    let request = agent.last_request();
    let tools = request["tools"].as_array().unwrap().iter();
    let names: Vec<_> = tools
        .map(|tool| &tool.get("function").unwrap_or(tool)["name"])
        .collect();
    assert_eq!(names, ["read_file", "list_files", "request_change"]);
}

async fn a_fetch_is_an_absolute_request_to_the_proxy(agent: &mut Agent) {
    let script = r#"call http_fetch {"url": "https://docs.test/a?b=c#d"}
        call http_fetch {"url": "https://refused.test/"}
        call http_fetch {"url": "/anthropic/v1/models"}
        call http_fetch {"url": "https://endless.test/"}"#;
    let answer = agent.turn(script).await.text;
    for text in [
        "GET https://docs.test/a?b=c on docs.test",
        "403 Forbidden: ask first",
        "must begin with",
    ] {
        assert!(answer.contains(text), "no {text} in {answer}");
    }
    assert!(agent.last_request().to_string().contains("zz… [cut]"));
}

async fn a_change_request_returns_its_outcome(agent: &mut Agent) {
    for (wait, outcome) in [
        (false, "change c1 is pending"),
        (true, "change c1 is approved"),
    ] {
        let arguments = json!({"kind": "egress", "value": "a.test", "reason": "why", "wait": wait});
        agent
            .exchange
            .chat(agent.chat(&format!("call request_change {arguments}")));
        let message = agent.exchange.inbound;
        let (sequence, request) = agent.exchange.change_request().await;
        assert_eq!(
            (request.reply_to, request.value.as_str()),
            (message, "a.test")
        );
        agent.exchange.decide(sequence, ChangeState::Pending);
        if wait {
            agent.exchange.decide(sequence, ChangeState::Approved);
        }
        assert!(agent.ending().await.text.contains(outcome));
    }
}

async fn every_failure_ends_its_turn(agent: &mut Agent) {
    for (model, problem) in [
        ("refused", "ask first"),
        ("garbled", "not JSON"),
        ("endless", "longer than"),
    ] {
        agent.exchange.chat(Chat {
            model: model.into(),
            ..agent.chat("hello")
        });
        let last = agent.ending().await;
        assert!(
            last.kind() == MessageKind::Error && last.text.contains(problem),
            "{last:?}"
        );
    }
    let last = agent.turn(&"call list_files {}\n".repeat(40)).await;
    assert!(
        last.kind() == MessageKind::Error && last.text.contains("32 steps"),
        "{last:?}"
    );
}

async fn replies_and_history_are_bounded(agent: &mut Agent) {
    for _ in 0..3 {
        agent.exchange.chat(Chat {
            model: "wordy".into(),
            ..agent.chat("hello")
        });
        let last = agent.ending().await;
        assert!(last.text.len() <= 64 << 10 && last.text.ends_with("é… [cut]"));
    }
    assert!(!agent.last_request().to_string().contains("first words"));
}

/// The built-in agent, as its gateway and its proxy see it.
struct Agent {
    api: &'static str,
    exchange: Exchange,
    last_request: Arc<Mutex<Value>>,
    /// Those of the last turn.
    tool_lines: Vec<String>,
}

impl Agent {
    async fn start(sandbox: &Sandbox, api: &'static str) -> Self {
        let last_request = Arc::<Mutex<Value>>::default();
        let seen = Arc::clone(&last_request);
        let prefix = if api == "anthropic" {
            ANTHROPIC_PREFIX
        } else {
            OPENAI_PREFIX
        };
        let router = Router::new()
            .nest_service(prefix, bulkhead_demo_model::router(DUMMY_KEY))
            .layer(from_fn(move |request, next| {
                proxy(Arc::clone(&seen), request, next)
            }));
        tokio::spawn(axum::serve(sandbox.listen_as_proxy(), router).into_future());

        let exchange = Exchange::open(sandbox, 1, 0).await;
        exchange.chat_at(
            1,
            Chat {
                text: "old words".into(),
                ..Chat::default()
            },
        );
        Self {
            api,
            exchange,
            last_request,
            tool_lines: Vec::new(),
        }
    }

    fn chat(&self, text: &str) -> Chat {
        Chat {
            text: text.into(),
            persona: "You are terse.".into(),
            enabled_tools: ["read", "write", "http_fetch"].map(String::from).into(),
            model_access: vec![ModelAccess {
                api: self.api.into(),
                models: vec!["demo-*".into()],
            }],
            ..Chat::default()
        }
    }

    async fn turn(&mut self, text: &str) -> Reply {
        self.exchange.chat(self.chat(text));
        let last = self.ending().await;
        assert_eq!(last.reply_to, self.exchange.inbound);
        last
    }

    async fn ending(&mut self) -> Reply {
        self.tool_lines.clear();
        loop {
            let reply = self.exchange.reply().await;
            if reply.ends_turn {
                return reply;
            }
            if reply.kind() == MessageKind::Tool {
                self.tool_lines.push(reply.text);
            }
        }
    }

    fn last_request(&self) -> Value {
        self.last_request.lock().unwrap().clone()
    }
}

/// Misbehaves as the host or the model is named, and otherwise lets the demo model answer.
async fn proxy(seen: Arc<Mutex<Value>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    seen.lock().unwrap().clone_from(&json);

    match head
        .uri
        .host()
        .or(json["model"].as_str())
        .unwrap_or_default()
    {
        "docs.test" => {
            let host = head.headers["host"].to_str().unwrap();
            format!("{} {} on {host}", head.method, head.uri).into_response()
        }
        "refused" | "refused.test" => (
            StatusCode::FORBIDDEN,
            Json(json!({"error": {"message": "ask first"}})),
        )
            .into_response(),
        "endless" | "endless.test" => {
            let chunks = futures::stream::repeat_with(|| std::io::Result::Ok("z".repeat(1 << 16)));
            Body::from_stream(chunks).into_response()
        }
        "garbled" => "<html>".into_response(),
        // Both APIs' shapes at once, with no usage and no tool calls.
        "wordy" => {
            let text = "é".repeat(100_000);
            let (content, choice) = (
                json!({"type": "text", "text": text}),
                json!({"message": {"content": text}}),
            );
            Json(json!({"content": [content], "choices": [choice]})).into_response()
        }
        _ => next.run(Request::from_parts(head, body.into())).await,
    }
}
