//! The service itself: its state, its settings and its webhook.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bulkhead_egress_proxy::{ACCESS, OwnPorts, serve};
use bulkhead_grants::{ChangeId, Posture};
use bulkhead_proto::egress::v1::{AnnounceChangeRequest, OpenSessionRequest};
use bulkhead_testkit::{Fixture, assert_table_covers};
use serde_json::Value;
use tonic::Code;

use crate::world::{GROUP, LOG, PROXY, World};

#[test]
fn every_rpc_has_a_row() {
    assert_table_covers(ACCESS, &["bulkhead.egress.v1", "bulkhead.enforcer.v1"]);
}

#[tokio::test]
async fn opening_again_changes_nothing_and_cannot_change_the_group() {
    let world = World::new().await;
    let open = async |session_id: &str, group: &str| {
        let request = OpenSessionRequest {
            session_id: session_id.into(),
            group: group.into(),
        };
        world
            .api()
            .open_session(request)
            .await
            .map(drop)
            .map_err(|status| status.code())
    };
    let id = world.sandbox.id.as_str();
    assert_eq!(open(id, GROUP).await, Ok(()));
    assert_eq!(open(id, "other").await, Err(Code::FailedPrecondition));
    assert_eq!(open("../x", GROUP).await, Err(Code::InvalidArgument));
    assert_eq!(
        open("0123456789abcdef", GROUP).await,
        Err(Code::FailedPrecondition)
    );
    fs::remove_file(&world.sandbox.socket).unwrap();
    assert_eq!(open(id, GROUP).await, Ok(()));
    assert_eq!(world.sandbox.get("/").await.rule(), "bad_request");
}

#[tokio::test]
async fn the_ca_is_private_outlives_a_restart_and_passes_strict_checks() {
    let mut world = World::new().await;
    let state = world.fixture.layout.state(PROXY);
    assert_eq!(
        state
            .join("ca.pem")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    assert!(!world.sandbox.ca_pem.contains("PRIVATE"));
    world.kill_and_restart("").await;

    let (ca, leaf) = (state.join("trusted.pem"), state.join("leaf.der"));
    fs::write(&ca, &world.sandbox.ca_pem).unwrap();
    for (host, check) in [
        ("site.test", "-verify_hostname"),
        ("127.0.0.1", "-verify_ip"),
    ] {
        let tls = world
            .sandbox
            .tls(&world.authority(host), host)
            .await
            .unwrap();
        fs::write(&leaf, &tls.get_ref().1.peer_certificates().unwrap()[0]).unwrap();
        let verified = Command::new("openssl")
            .args([
                "verify",
                "-x509_strict",
                "-purpose",
                "sslserver",
                check,
                host,
                "-CAfile",
            ])
            .args([&ca, &leaf])
            .output()
            .expect("this test needs openssl");
        assert!(verified.status.success(), "{verified:?}");
    }
}

#[tokio::test]
async fn bad_settings_or_a_damaged_ca_stop_the_service() {
    for (file, contents, expected) in [
        (
            "proxy.toml",
            "\nwebhook = 'https://a.test/hidden'",
            "line 2: unknown field `webhook`",
        ),
        (
            "proxy.toml",
            "webhook_url = 'a.test/hidden'",
            "`webhook_url` must be a URL",
        ),
        (
            "proxy.toml",
            "upstream_proxy = 'https://u:hidden@a.test'",
            "must be an http:// URL",
        ),
        ("ca/root.pem", "hidden", "no certificate"),
        ("ca.pem", "hidden", "cannot use the CA"),
    ] {
        let fixture = Fixture::new(Posture::Hardened);
        let (config, state) = (fixture.layout.config(PROXY), fixture.layout.state(PROXY));
        fs::create_dir(config.join("ca")).unwrap();
        let path = if file == "ca.pem" { state } else { config }.join(file);
        fs::write(&path, contents).unwrap();
        let mesh = fixture.mesh(PROXY);
        mesh.shutdown.cancel();
        let error = format!("{:#}", serve(mesh, OwnPorts::default()).await.unwrap_err());
        assert!(
            error.contains(expected) && !error.contains("hidden"),
            "{error}"
        );
        assert_eq!(fs::read_to_string(path).unwrap(), contents);
    }
}

#[tokio::test]
async fn an_upstream_proxy_carries_all_but_the_exempt_hosts() {
    let world = World::with(Posture::Hardened, |server| {
        format!(
            "upstream_proxy = 'http://me:p%40ss@127.0.0.1:{}'\nno_proxy = ['other.test']",
            server.plain
        )
    })
    .await;
    let credentials = format!("Basic {}", BASE64.encode("me:p@ss"));
    let (site, other) = (world.authority("site.test"), world.authority("other.test"));
    world.grant(world.site(|rule| rule.addresses.clear())).await;
    assert_eq!(
        world.sandbox.get(&world.url("/")).await.rule(),
        "private_address"
    );
    for host in [&site, &other] {
        world
            .grant(world.site(|rule| rule.host = host.parse().unwrap()))
            .await;
    }

    for url in [
        world.url("/"),
        format!("http://{site}/plain"),
        format!("https://{other}/"),
    ] {
        assert_eq!(world.sandbox.get(&url).await.text, "ok", "{url}");
    }
    let seen = world.server.seen();
    let proxied = seen.iter().filter_map(|seen| {
        let given = seen.head.headers.get("proxy-authorization")?;
        (*given == credentials).then(|| format!("{} {}", seen.head.method, seen.head.uri))
    });
    assert_eq!(
        proxied.collect::<Vec<_>>(),
        [
            format!("CONNECT {site}"),
            format!("GET http://{site}/plain")
        ]
    );
    assert_eq!(seen.len(), 4);
}

#[tokio::test]
async fn the_webhook_gets_only_parsed_fields_at_a_bounded_rate() {
    let world = World::with(Posture::Hardened, |server| {
        format!(
            "webhook_url = 'https://site.test:{}/hook-canary?k=1'",
            server.tls
        )
    })
    .await;
    let change = ChangeId::of(b"x").to_string();
    let announce = async |group: &str, kind: &str| {
        let request = AnnounceChangeRequest {
            change_id: change.clone(),
            group: group.into(),
            kinds: vec![kind.into()],
        };
        world.api().announce_change(request).await.map(drop)
    };
    for (group, kind) in [("<!channel>", "egress"), (GROUP, "approve me")] {
        assert_eq!(
            announce(group, kind).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    announce(GROUP, "egress").await.unwrap();
    assert_eq!(world.server.last().target(), "/hook-canary?k=1");
    let posted: Value = serde_json::from_slice(&world.server.last().body).unwrap();
    let text = posted["text"].as_str().unwrap();
    assert!(
        [&change, GROUP, "egress"]
            .iter()
            .all(|field| text.contains(field)),
        "{text}"
    );

    world.server.reply(500, &[], ());
    let failed = announce(GROUP, "model").await.unwrap_err();
    assert!(failed.message().contains("500") && !failed.message().contains("site.test"));
    for _ in 2..20 {
        announce(GROUP, "model").await.unwrap();
    }
    assert_eq!(
        announce(GROUP, "model").await.unwrap_err().code(),
        Code::ResourceExhausted
    );
    assert!(!LOG.lock().unwrap().contains("hook-canary"));
}
