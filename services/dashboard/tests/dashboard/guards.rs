//! Who may ask.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use bulkhead_proto::gateway::v1 as pb;

use crate::support::{KEY, Rig};

const DECISIONS: [&str; 5] = [
    "/api/changes/x/review",
    "/api/changes/x/approve",
    "/api/changes/x/reject",
    "/api/grants/x/revoke",
    "/api/sessions/x/stop",
];

async fn deciding() -> Rig {
    let rig = Rig::new(Some(Arc::default())).await;
    rig.gateway.always("GetStatus", ());
    rig.gateway.always("StopSession", ());
    rig
}

#[tokio::test]
async fn only_the_key_in_its_header_logs_in() {
    let rig = deciding().await;
    let (cookie, longer) = (format!("key={KEY}"), format!("Bearer {KEY}x"));
    let shorter = format!("Bearer {}", &KEY[..KEY.len() - 1]);
    for offered in ["", "Bearer ", KEY, &longer, &shorter] {
        let headers = [("authorization", offered), ("cookie", &cookie)];
        let path = format!("/api/status?key={KEY}");
        rig.send("GET", &path, &headers).await.fails(401, "link");
        for path in DECISIONS {
            rig.send("POST", path, &headers).await.fails(401, "link");
        }
    }
    assert!(rig.gateway.tokens.lock().unwrap().is_empty());

    let answer = rig.get("/api/status").await;
    assert!(answer.status == 200 && !answer.headers.contains_key("set-cookie"));
    assert_eq!(*rig.gateway.tokens.lock().unwrap(), ["Bearer token"]);
}

#[tokio::test]
async fn a_name_that_was_rebound_to_loopback_gets_nothing() {
    let rig = deciding().await;
    for (host, status) in [
        ("127.0.0.1:8788", 200),
        ("localhost:8788", 200),
        ("[::1]:8788", 200),
        ("rebound.test:8788", 403),
        ("localhost.rebound.test:8788", 403),
        ("rebound.test@localhost:8788", 403),
        ("127.0.0.1:18788", 403),
        ("127.0.0.1", 403),
        ("", 403),
    ] {
        for path in ["/", "/api/status"] {
            let answer = rig
                .send("GET", path, &[("host", host), ("origin", "")])
                .await;
            assert_eq!(answer.status, status, "{host}{path}");
        }
    }
}

#[tokio::test]
async fn another_origin_is_refused_even_with_the_key() {
    let rig = deciding().await;
    let stop = "/api/sessions/x/stop";
    for origin in ["http://other.test", "http://127.0.0.1:9999", "null"] {
        for (method, path) in [("GET", "/api/status"), ("POST", stop), ("OPTIONS", stop)] {
            let answer = rig.send(method, path, &[("origin", origin)]).await;
            answer.fails(403, "its own page");
            assert!(!answer.headers.contains_key("access-control-allow-origin"));
        }
    }
    let unnamed = [("origin", "")];
    assert_eq!(rig.send("POST", stop, &unnamed).await.status, 403);
    assert_eq!(rig.send("GET", stop, &unnamed).await.status, 405);
    assert!(rig.gateway.tokens.lock().unwrap().is_empty());
    rig.post(stop).await.ok();
}

#[tokio::test]
async fn without_a_signer_nothing_can_be_decided_whatever_the_token_allows() {
    let rig = Rig::new(None).await;
    for path in DECISIONS {
        assert_eq!(rig.post(path).await.status, 404, "{path}");
    }
    assert!(rig.gateway.tokens.lock().unwrap().is_empty());
    let status = pb::GetStatusResponse {
        role: pb::Role::Operator.into(),
        ..Default::default()
    };
    rig.gateway.always("GetStatus", status);
    assert_eq!(rig.get("/api/status").await.ok()["canDecide"], false);
}

#[tokio::test]
async fn every_reply_forbids_inline_code_framing_and_caching() {
    let rig = deciding().await;
    for path in ["/", "/icon.svg", "/missing", "/api/status", "/api/traces"] {
        let headers = rig.get(path).await.headers;
        let policy = headers["content-security-policy"].to_str().unwrap();
        for rule in [
            "default-src 'none'",
            "frame-ancestors 'none'",
            "require-trusted-types-for 'script'",
            "trusted-types 'none'",
        ] {
            assert!(
                policy.contains(rule) && !policy.contains("unsafe"),
                "{path}"
            );
        }
        assert_eq!(headers["x-content-type-options"], "nosniff");
        assert_eq!(headers["cache-control"], "no-store");
    }
}

#[tokio::test]
async fn every_script_and_style_sheet_is_served() {
    let rig = Rig::new(None).await;
    let assets = Path::new(env!("CARGO_MANIFEST_DIR")).join("assets");
    for folder in ["", "pages/"] {
        for entry in fs::read_dir(assets.join(folder)).unwrap() {
            let name = format!("{folder}{}", entry.unwrap().file_name().display());
            if name.ends_with(".js") || name.ends_with(".css") {
                let served = rig.get(&format!("/{name}")).await.text;
                assert!(
                    served == fs::read_to_string(assets.join(&name)).unwrap(),
                    "{name}"
                );
            }
        }
    }
}
