//! Traces, metrics and activity, as a viewer and an OTLP endpoint see them.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Arc, LazyLock, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::routing::post;
use bulkhead_tests::{DEBIAN, Deployment, Run, docker, eventually, serve};
use serde_json::{Value, json};

const KEY: &str = "sk-canary-key";
const FOUR: [&str; 4] = ["egress-proxy", "gateway", "isolator", "keyvault"];

static WATCHED: LazyLock<Watched> = LazyLock::new(Watched::up);

/// A deployment that forwards to a stand-in, and can reach a site that is also a model.
struct Watched {
    mesh: Deployment,
    site: String,
    viewer: String,
    /// Every byte that the stand-in was sent.
    forwarded: Arc<Mutex<Vec<u8>>>,
}

impl Watched {
    fn up() -> Self {
        let (mesh, forwarded) = (Deployment::unstarted(), Arc::<Mutex<Vec<u8>>>::default());
        let received = forwarded.clone();
        let receive = async move |body: Bytes| received.lock().unwrap().extend(body);
        let otlp = serve(Router::new().route("/v1/{signal}", post(receive)));
        let site = bulkhead_demo_model::router(KEY).fallback(async || "canary-reply");
        let port = serve(site).port();

        let config = mesh.home.join("config/egress-proxy");
        fs::create_dir_all(&config).unwrap();
        let hosts = "[hosts]\n\"site.test\" = \"127.0.0.1\"";
        fs::write(config.join("proxy.toml"), hosts).unwrap();
        let up = mesh.bulkhead(&["up", "--demo"]);
        up.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{otlp}"))
            .ok();
        mesh.bulkhead(&["operator", "add", "watcher", "--role", "viewer"])
            .ok();
        let viewer = mesh.read("operators/watcher/token");
        Self {
            mesh,
            site: format!("site.test:{port}"),
            viewer,
            forwarded,
        }
    }

    /// A session that has curl, and may GET the site.
    fn session(&self) -> (String, String) {
        let egress = format!("host = \"{}\"\naddresses = [\"127.0.0.1\"]", self.site);
        let group = self
            .mesh
            .group(&format!("image = \"{DEBIAN}\"\n[[egress]]\n{egress}"));
        let session = self.mesh.session(&group, "runc");
        (group, session)
    }

    /// Returns the reply's body.
    fn curl(&self, session: &str, path: &str, flags: &[&str]) -> String {
        let url = format!("http://{}{path}", self.site);
        self.mesh
            .bulkhead(&["exec", session, "--", "curl", "-sS", &url])
            .args(flags)
            .ok()
    }

    fn call(&self, method: &str, request: &Value) -> Run {
        let bearer = format!("authorization: Bearer {}", self.viewer);
        let method = format!("bulkhead.gateway.v1.TelemetryService/{method}");
        Run::new("grpcurl", &["-plaintext", "-emit-defaults", "-H", &bearer])
            .args(&["-d", &request.to_string()])
            .args(&[&format!("127.0.0.1:{}", self.mesh.port), &method])
    }

    fn search(&self, request: &Value) -> Vec<Value> {
        list(&self.call("SearchTraces", request).json()["traces"])
    }

    /// The spans of the first trace that is found and is `whole`.
    fn trace(&self, search: Value, whole: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        eventually(&format!("{search} finds a whole trace"), || {
            let spans = |trace: &Value| {
                list(&self.call("GetTrace", &json!({"id": trace["id"]})).json()["spans"])
            };
            self.search(&search)
                .iter()
                .map(spans)
                .find(|spans| whole(spans))
        })
    }

    /// All that has been forwarded, once it holds each of these.
    fn forwarded(&self, texts: &[&str]) -> String {
        eventually(&format!("{texts:?} are forwarded"), || {
            let all = String::from_utf8_lossy(&self.forwarded.lock().unwrap()).into_owned();
            texts.iter().all(|text| all.contains(text)).then_some(all)
        })
    }

    fn record(&self, group: &str, kind: &str) -> Value {
        eventually(kind, || {
            let records = list(&self.mesh.json(&["audit", "list", "--group", group]));
            records.into_iter().find(|record| record["kind"] == kind)
        })
    }
}

fn list(array: &Value) -> Vec<Value> {
    array.as_array().unwrap().clone()
}

fn services(spans: &[Value]) -> Vec<&str> {
    let names = spans.iter().map(|span| span["service"].as_str().unwrap());
    BTreeSet::from_iter(names).into_iter().collect()
}

fn named<'a>(spans: &'a [Value], ending: &str) -> Vec<&'a Value> {
    let is_named = |span: &&Value| span["name"].as_str().unwrap().ends_with(ending);
    spans.iter().filter(is_named).collect()
}

/// Whether the first span is the only one with no parent among them.
fn is_tree(spans: &[Value]) -> bool {
    let has_parent = |span: &Value| spans.iter().any(|other| other["id"] == span["parentId"]);
    spans[0]["parentId"] == "" && spans[1..].iter().all(has_parent)
}

#[test]
fn one_trace_follows_run_through_the_four_services() {
    let watched = &*WATCHED;
    let (group, session) = watched.session();
    let id = watched.record(&group, "session.started")["trace_id"].take();
    let search = json!({"text": id, "session_id": session});
    let spans = watched.trace(search, |spans| is_tree(spans) && services(spans) == FOUR);

    assert_eq!(
        spans[0]["name"],
        "bulkhead.gateway.v1.SessionService/CreateSession"
    );
    for rpc in [
        "/CreateSession",
        "/StartSandbox",
        "/CreateSessionKey",
        "/OpenSession",
    ] {
        let spans = watched.trace(json!({"text": id}), |spans| !named(spans, rpc).is_empty());
        let attributes = &named(&spans, rpc)[0]["attributes"];
        assert_eq!(attributes["session.id"], session, "{rpc}");
        assert_eq!(attributes["rpc.response.status_code"], "OK", "{rpc}");
    }
}

#[test]
fn a_model_call_has_its_tokens_and_first_byte_but_no_prompt_or_key() {
    let (watched, mesh) = (&*WATCHED, &WATCHED.mesh);
    let origin = format!("http://{}", serve(bulkhead_demo_model::router(KEY)));
    mesh.bulkhead(&["secret", "set", "model", "--host", &origin])
        .stdin(KEY)
        .ok();
    let model = format!("api = \"anthropic\"\nbase_url = \"{origin}\"\nsecret = \"model\"");
    let group = mesh.group(&format!("persona = \"canary-persona\"\n[[model]]\n{model}"));
    let answer = mesh
        .bulkhead(&["chat", "--group", &group, "canary-prompt"])
        .ok();
    assert!(answer.contains("canary-prompt"), "{answer}");

    let usage = watched.record(&group, "model.usage");
    let lease = json!({"text": "/LeaseSecret", "session_id": usage["session_id"]});
    watched.trace(lease, |spans| {
        is_tree(spans) && services(spans) == ["egress-proxy", "keyvault"]
    });
    let spans = watched.trace(json!({"text": usage["trace_id"]}), is_tree);
    let (call, details) = (&spans[0]["attributes"], &usage["details"]);
    assert_eq!(
        spans[0]["name"],
        format!("chat {}", details["model"].as_str().unwrap())
    );
    assert_eq!(call["session.id"], usage["session_id"]);
    assert_eq!(call["gen_ai.provider.name"], "anthropic");
    assert_eq!(call["gen_ai.usage.input_tokens"], details["input_tokens"]);
    assert_eq!(call["gen_ai.usage.output_tokens"], details["output_tokens"]);
    let first_chunk = call["gen_ai.response.time_to_first_chunk"].as_str();
    assert!(first_chunk.unwrap().parse::<f64>().unwrap() > 0.0);

    let request = json!({"step": "31536000s", "steps": 2, "group": group});
    let activity = list(&watched.call("GetActivity", &request).json()["activity"]);
    let step = activity
        .iter()
        .find(|step| step["inputTokens"] != "0")
        .unwrap();
    assert_eq!(
        [&step["inputTokens"], &step["outputTokens"]],
        [&details["input_tokens"], &details["output_tokens"]]
    );

    let forwarded = watched.forwarded(&[
        "gen_ai.usage.input_tokens",
        "SessionService/SendMessage",
        "KeyvaultService/SetSecret",
        "bulkhead.changes.pending.age",
        "bulkhead.egress.verdicts",
        "bulkhead.session.start.duration",
        "bulkhead.sessions",
        "gen_ai.client.token.usage",
        "rpc.server.call.duration",
    ]);
    assert!(!forwarded.contains("canary"));
}

#[test]
fn a_blocked_request_its_approval_and_its_retry_are_one_trace() {
    let watched = &*WATCHED;
    let (group, session) = watched.session();
    let post = || watched.curl(&session, "/form?q=canary-query", &["--data", "canary-body"]);
    assert!(post().contains("bulkhead change pending"));
    let blocked = watched.record(&group, "request.blocked");
    let change = blocked["details"]["change"].as_str().unwrap();
    watched
        .mesh
        .bulkhead(&["change", "approve", change, "--once"])
        .ok();
    assert_eq!(post(), "canary-reply");

    let spans = watched.trace(json!({"text": blocked["trace_id"]}), |spans| {
        is_tree(spans)
            && named(spans, "POST site.test").len() == 2
            && named(spans, "/Apply").len() == 3
    });
    let applied: Vec<_> = named(&spans, "/Apply").into_iter().cloned().collect();
    assert_eq!(services(&applied), ["egress-proxy", "isolator", "keyvault"]);
    let steps: Vec<_> = named(&spans, " change")
        .iter()
        .map(|span| &span["name"])
        .collect();
    assert_eq!(steps, ["raise change", "approve change"]);
    let outcomes = [("blocked", "403", true), ("allowed", "200", false)];
    for (span, (verdict, status, failed)) in named(&spans, "POST site.test").iter().zip(outcomes) {
        let attributes = &span["attributes"];
        assert_eq!(
            attributes["url.full"],
            format!("http://{}/form", watched.site)
        );
        assert_eq!(attributes["bulkhead.verdict"], verdict);
        assert_eq!(attributes["http.response.status_code"], status);
        assert_eq!(span["failed"], failed);
    }
    assert!(!watched.forwarded(&["/form"]).contains("canary"));

    watched.record(&group, "request.allowed");
    let request = json!({"step": "60s", "steps": 1000, "session_id": session});
    let activity = list(&watched.call("GetActivity", &request).json()["activity"]);
    assert_eq!(activity.len(), 1000);
    for key in ["allowedRequests", "blockedRequests"] {
        let count = |step: &Value| step[key].as_str().unwrap().parse::<u64>().unwrap();
        assert_eq!(activity.iter().map(count).sum::<u64>(), 1, "{key}");
    }
}

#[test]
fn a_sandbox_cannot_pick_its_trace_or_its_session() {
    let watched = &*WATCHED;
    let (_, session) = watched.session();
    let picked = "ab".repeat(16);
    let traceparent = format!("traceparent: 00-{picked}-{}-01", "cd".repeat(8));
    let headers = ["-H", &traceparent, "-H", "baggage: session.id=picked"];
    assert_eq!(watched.curl(&session, "/picking", &headers), "canary-reply");

    let spans = watched.trace(json!({"text": "/picking"}), |_| true);
    assert_eq!(spans[0]["parentId"], "");
    assert_eq!(spans[0]["attributes"]["session.id"], session);
    watched
        .call("GetTrace", &json!({"id": picked}))
        .fails(&["NotFound"]);
}

#[test]
fn reads_polls_and_a_retry_loop_do_not_flood_the_window() {
    let watched = &*WATCHED;
    let (_, session) = watched.session();
    for read in [
        &["status"][..],
        &["session", "list"],
        &["change", "pending"],
    ] {
        watched.mesh.bulkhead(read).ok();
    }
    watched.curl(&session, "/loop?[1-50]", &["--request", "DELETE"]);
    // A service's spans arrive in the order that they ended.
    watched.curl(&session, "/after-the-loop", &[]);
    watched.trace(json!({"text": "/after-the-loop"}), |_| true);
    let spans = watched.trace(json!({"text": "/loop"}), |_| true);
    assert_eq!(named(&spans, "DELETE site.test").len(), 20);

    watched.trace(json!({"text": "/Exec", "session_id": session}), |_| true);
    for rpc in [
        "/Check",
        "/Drain",
        "/Export",
        "/GetStatus",
        "/ListSessions",
        "/Search",
        "/Watch",
    ] {
        assert_eq!(
            watched.search(&json!({"text": rpc})),
            Vec::<Value>::new(),
            "{rpc}"
        );
    }
}

#[test]
fn bad_steps_are_refused() {
    for request in [
        json!({"steps": 1}),
        json!({"step": "0.5s", "steps": 1}),
        json!({"step": "40000000s", "steps": 1000}),
        json!({"step": "1s"}),
        json!({"step": "1s", "steps": 1001}),
    ] {
        WATCHED
            .call("GetActivity", &request)
            .fails(&["InvalidArgument", "must be from"]);
    }
}

#[test]
fn everything_else_works_while_the_collector_is_frozen_or_gone() {
    let watched = Watched::up();
    let (mesh, collector) = (&watched.mesh, watched.mesh.container("collector"));
    let chat = || {
        mesh.bulkhead(&["chat", "--group", "dev-agent", "marco"])
            .ok()
    };
    assert!(chat().contains("marco"));
    docker(&["pause", &collector]).ok();
    assert!(chat().contains("marco"));
    docker(&["unpause", &collector]).ok();
    docker(&["stop", &collector]).ok();
    assert!(chat().contains("marco"));
    assert!(
        list(&mesh.json(&["status"])["services"])
            .iter()
            .all(|each| each["ready"] == true)
    );
    watched
        .call("SearchTraces", &json!({}))
        .fails(&["the collector does not answer"]);

    docker(&["start", &collector]).ok();
    eventually("the collector is back", || {
        (watched.call("SearchTraces", &json!({})).run().code == 0).then_some(())
    });
    let session = mesh.session(&mesh.group(&format!("image = \"{DEBIAN}\"")), "runc");
    watched.trace(json!({"session_id": session}), |spans| {
        services(spans) == FOUR
    });
}
