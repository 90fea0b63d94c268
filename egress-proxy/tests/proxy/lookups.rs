//! A look-up of a name that the sandbox chose is itself a message to the outside.

use bulkhead_grants::{Grant, Rule, TunnelRule};

use crate::world::{LOG, SECRET, World};

fn was_looked_up(host: &str) -> bool {
    let line = format!("looking up host={host}");
    LOG.lock().unwrap().contains(&line)
}

fn once(rule: Rule) -> Grant {
    Grant {
        uses: Some(1),
        ..rule.into()
    }
}

/// Reads of, and tunnels to, any name under wild.test. Neither allows the names' addresses.
fn wildcards(world: &World) -> [Rule; 2] {
    let host = || world.authority("*.wild.test").parse().unwrap();
    let addresses = Vec::new();
    [
        world.site(|rule| (rule.host, rule.addresses) = (host(), Vec::new())),
        Rule::Tunnel(TunnelRule {
            host: host(),
            addresses,
        }),
    ]
}

/// Tries both a request and a CONNECT, and returns the rule that refused the request.
async fn reach(world: &World, host: &str) -> String {
    let authority = world.authority(host);
    let connect = format!("CONNECT {authority} HTTP/1.1\r\n\r\n");
    world.sandbox.raw(&connect).await;
    let reply = world.sandbox.get(&format!("https://{authority}/")).await;
    reply.rule().to_owned()
}

#[tokio::test]
async fn a_look_up_under_a_wildcard_takes_a_use_even_if_it_leads_nowhere() {
    let world = World::new().await;
    for rule in wildcards(&world) {
        world.grant(once(rule)).await;
    }
    assert_eq!(reach(&world, "first.wild.test").await, "private_address");
    assert_eq!(reach(&world, "second.wild.test").await, "no_grant");
    assert!(was_looked_up("first.wild.test"));
    assert!(!was_looked_up("second.wild.test"));
}

#[tokio::test]
async fn a_look_up_under_a_wildcard_is_not_made_unless_it_is_recorded() {
    let world = World::new().await;
    for rule in wildcards(&world) {
        world.grant(rule).await;
    }
    world.jam_journal().await;
    let rule = reach(&world, "unrecorded.wild.test").await;
    assert_eq!(rule, "audit_unavailable");
    assert!(!was_looked_up("unrecorded.wild.test"));
}

#[tokio::test]
async fn a_request_under_a_wildcard_takes_one_use_and_carries_its_secret() {
    let world = World::new().await;
    let port = world.server.plain;
    let rule = world.site(|rule| {
        rule.host = format!("*.site.test:{port}").parse().unwrap();
        rule.secret = "token".parse().ok();
    });
    world.grant(once(rule)).await;
    let url = format!("http://a.site.test:{port}/");
    assert_eq!(world.sandbox.get(&url).await.status, 200);
    let sent = world.server.last().head.headers;
    assert_eq!(sent["authorization"], format!("Bearer {SECRET}"));
    assert_eq!(world.events("request.allowed").await.len(), 1);
}
