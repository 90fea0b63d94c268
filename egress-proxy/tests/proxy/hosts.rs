//! Approved hosts: what is allowed, and what the server then sees.

use bulkhead_grants::{Grant, Method, Rule};
use http::Version;
use tokio::io::AsyncWriteExt;

use crate::sandbox::{Reply, compress, over, request, rest};
use crate::world::{GROUP, LOG, PROXY, World, loopback};

#[tokio::test]
async fn with_no_grant_or_only_revoked_ones_everything_is_refused() {
    let world = World::new().await;
    let refused = world.sandbox.get(&world.url("/")).await;
    assert_eq!((refused.status, refused.rule()), (403, "no_grant"));
    assert!(refused.text.contains("bulkhead change pending"));
    assert_eq!(world.server.connections(), 0);

    let change = world.grant(world.site(|_| {})).await;
    assert_eq!(world.sandbox.get(&world.url("/a?token=x")).await.text, "ok");
    world.revoke(&change).await;
    assert_eq!(world.sandbox.get(&world.url("/")).await.rule(), "no_grant");

    let allowed = world.events("request.allowed").await;
    assert_eq!((allowed.len(), world.server.seen().len()), (1, 1));
    assert_eq!(allowed[0]["path"], "/a");
    assert_eq!(allowed[0]["origin"], world.url(""));
    assert_eq!(allowed[0]["grant"], format!("{}.0", change.id()));
}

#[tokio::test]
async fn a_grant_reaches_only_its_group_and_session() {
    let world = World::new().await;
    let mut proposal = world.fixture.proposal(GROUP, [world.site(|_| {})]);
    proposal.session = Some(world.sandbox.id.clone());
    world
        .fixture
        .apply(PROXY, &[&world.fixture.change(proposal)], &[])
        .await;

    assert_eq!(world.sandbox.get(&world.url("/")).await.status, 200);
    for group in [GROUP, "other"] {
        assert_eq!(
            world.open(group).await.get(&world.url("/")).await.status,
            403
        );
    }
}

#[tokio::test]
async fn every_spelling_of_a_name_gets_one_verdict() {
    let world = World::new().await;
    let port = world.server.plain;
    world
        .grant(world.site(|rule| rule.host = format!("*.site.test:{port}").parse().unwrap()))
        .await;
    for (host, rule) in [
        ("a.site.test", ""),
        ("A.Site.TEST.", ""),
        ("site.test", "no_grant"),
        ("evilsite.test", "no_grant"),
        ("a.site.test@evilsite.test", "bad_request"),
    ] {
        let reply = world.sandbox.get(&format!("http://{host}:{port}/")).await;
        assert_eq!(reply.rule(), rule, "{host}");
    }
    assert_eq!(
        world.server.last().head.headers["host"],
        format!("a.site.test:{port}")
    );
}

#[tokio::test]
async fn a_private_address_must_be_named_even_with_a_connection_open_to_it() {
    let world = World::new().await;
    world
        .grant(world.site(|rule| rule.paths = vec!["/named".parse().unwrap()]))
        .await;
    world.grant(world.site(|rule| rule.addresses.clear())).await;

    assert_eq!(world.sandbox.get(&world.url("/named")).await.status, 200);
    assert_eq!(
        world.sandbox.get(&world.url("/other")).await.rule(),
        "private_address"
    );
    assert_eq!(world.server.seen().len(), 1);

    assert_eq!(world.last_proposal().await, world.site(|_| {}));
    world.grant(world.last_proposal().await).await;
    assert_eq!(world.sandbox.get(&world.url("/other")).await.status, 200);
}

#[tokio::test]
async fn no_grant_reaches_the_deployments_own_ports() {
    let mut world = World::new().await;
    let port = world.server.plain;
    let hosts = ["127.0.0.1", "localhost", "site.test"];
    for host in hosts {
        world
            .grant(world.site(|rule| rule.host = format!("{host}:{port}").parse().unwrap()))
            .await;
    }
    for (own_ports, rule) in [("", ""), (&*format!("1,{port}"), "own_port")] {
        world.kill_and_restart(own_ports).await;
        for host in hosts.into_iter().chain(["0x7f.1", "[::ffff:127.0.0.1]"]) {
            let reply = world.sandbox.get(&format!("http://{host}:{port}/")).await;
            assert_eq!(reply.rule(), rule, "{host}");
        }
    }
    assert_eq!(world.server.seen().len(), 5);
}

#[tokio::test]
async fn a_refused_host_is_never_looked_up() {
    let world = World::new().await;
    world.grant(world.site(|_| {})).await;
    let authority = world.authority("refused.test");
    assert_eq!(
        world
            .sandbox
            .get(&format!("https://{authority}/"))
            .await
            .status,
        403
    );
    let tls = world.sandbox.tls(&authority, "refused.test").await.unwrap();
    assert_eq!(
        over(tls, request("GET", "/", &[], ()))
            .await
            .unwrap()
            .status(),
        403
    );
    assert_eq!(world.server.connections(), 0);

    world.sandbox.get(&world.url("/")).await;
    let log = LOG.lock().unwrap().clone();
    assert!(log.contains("looking up host=site.test"));
    assert!(!log.contains("looking up host=refused.test"));
}

#[tokio::test]
async fn the_server_gets_exactly_the_path_that_was_judged() {
    let world = World::new().await;
    world
        .grant(world.site(|rule| rule.paths = vec!["/open/**".parse().unwrap()]))
        .await;
    for path in [
        "/open/../shut",
        "/open/%2e%2e/shut",
        "/open/..%2Fshut",
        "/open/..;/shut",
    ] {
        assert_eq!(
            world.sandbox.get(&world.url(path)).await.rule(),
            "bad_path",
            "{path}"
        );
    }
    assert_eq!(
        world.sandbox.get(&world.url("/openly")).await.rule(),
        "no_grant"
    );
    assert_eq!(world.server.connections(), 0);

    let target = "/open/@scope%2Fname//x?a=%2e%2e&b";
    world.sandbox.get(&world.url(target)).await;
    assert_eq!(world.server.last().target(), target);
}

#[tokio::test]
async fn nothing_in_a_request_overrides_what_was_judged() {
    let world = World::new().await;
    world.grant(world.site(|_| {})).await;
    let dropped = [
        ("x-http-method-override", "DELETE"),
        ("x_original_url", "/admin"),
        ("x-forwarded-host", "other.test"),
        ("proxy-authorization", "x"),
        ("connection", "x-hop, upgrade"),
        ("x-hop", "1"),
        ("upgrade", "h2c"),
    ];
    let headers = [&dropped[..], &[("x-kept", "1")]].concat();
    let plain = format!("site.test:{}", world.server.plain);
    world
        .grant(world.site(|rule| rule.host = plain.parse().unwrap()))
        .await;
    world
        .sandbox
        .send(request("GET", &format!("http://{plain}/"), &headers, ()))
        .await;
    let seen = world.server.last().head.headers;
    assert_eq!(seen.keys().collect::<Vec<_>>(), ["x-kept", "host"]);

    for (method, path, body) in [
        ("GET", "/?%5Fmethod=PUT", ""),
        ("GET", "/", "x"),
        ("TRACE", "/", ""),
    ] {
        let reply = world
            .sandbox
            .send(request(method, &world.url(path), &[], body))
            .await;
        assert_eq!(reply.rule(), "bad_method", "{method} {path}");
    }
}

#[tokio::test]
async fn each_pipelined_request_gets_its_own_verdict() {
    let world = World::new().await;
    world.grant(world.site(|_| {})).await;
    let mut tls = world
        .sandbox
        .tls(&world.authority("site.test"), "site.test")
        .await
        .unwrap();
    let requests = "GET /1 HTTP/1.1\r\n\r\nDELETE /2 HTTP/1.1\r\n\r\n\
        CONNECT other.test:443 HTTP/1.1\r\n\r\n";
    tls.write_all(requests.as_bytes()).await.unwrap();
    tls.write_all(b"GET /3 HTTP/1.1\r\nconnection: close\r\n\r\n")
        .await
        .unwrap();
    let answers = rest(&mut tls).await;
    let statuses: Vec<_> = answers
        .split("HTTP/1.1 ")
        .skip(1)
        .map(|answer| &answer[..3])
        .collect();
    assert_eq!(statuses[..3], ["200", "403", "403"]);
    assert!(
        world
            .server
            .seen()
            .iter()
            .all(|seen| seen.head.method == "GET")
    );
}

#[tokio::test]
async fn odd_framing_cannot_hide_a_second_request() {
    let world = World::new().await;
    let authority = format!("site.test:{}", world.server.plain);
    let rule = world
        .site(|rule| (rule.host, rule.methods) = (authority.parse().unwrap(), vec![Method::Post]));
    world.grant(rule).await;
    let hidden = "DELETE /x HTTP/1.1\r\n\r\n";
    let chunked = format!(
        "{:x}\r\n{hidden}\r\n0\r\nx-trailer: 1\r\n\r\n",
        hidden.len()
    );
    let head = format!("POST http://{authority}/ HTTP/1.1\r\ncontent-length: 0\r\n");
    world
        .sandbox
        .raw(&format!(
            "{head}transfer-encoding: chunked\r\n\r\n{chunked}"
        ))
        .await;
    let (_, answer) = world
        .sandbox
        .raw(&format!("{head}content-length: 5\r\n\r\nhello"))
        .await;

    assert!(answer.starts_with("HTTP/1.1 400"), "{answer}");
    assert_eq!(world.server.seen().len(), 1);
    assert_eq!(world.server.last().body, hidden);
}

#[tokio::test]
async fn connect_server_name_and_host_must_agree() {
    let world = World::new().await;
    let (site, other) = (world.authority("site.test"), world.authority("other.test"));
    world.grant(world.site_with_secret("bearer")).await;
    world
        .grant(world.site(|rule| rule.host = other.parse().unwrap()))
        .await;

    assert!(world.sandbox.tls(&site, "other.test").await.is_err());
    assert_eq!(world.events("request.blocked").await.len(), 1);
    let elsewhere = format!("https://{other}/");
    for (url, host) in [("/", &other), (&*elsewhere, &other), (&*elsewhere, &site)] {
        let tls = world.sandbox.tls(&site, "site.test").await.unwrap();
        let reply = over(tls, request("GET", url, &[("host", host)], ())).await;
        assert_eq!(Reply::read(reply.unwrap()).await.rule(), "host_mismatch");
    }
    assert_eq!(world.server.connections(), 0);
}

#[tokio::test]
async fn a_redirect_is_passed_on_and_an_unproven_server_gets_nothing() {
    let world = World::new().await;
    world.grant(world.site_with_secret("bearer")).await;
    let elsewhere = format!("https://{}/", world.authority("uncertified.test"));
    world.server.reply(302, &[("location", &elsewhere)], ());
    let reply = world.sandbox.get(&world.url("/")).await;
    assert_eq!(
        (reply.status, &reply.headers["location"]),
        (302, &elsewhere.parse().unwrap())
    );

    world
        .grant(world.site(|rule| rule.host = world.authority("uncertified.test").parse().unwrap()))
        .await;
    let reply = world.sandbox.get(&elsewhere).await;
    assert_eq!((reply.status, reply.rule()), (502, "upstream_failed"));
    assert_eq!(world.server.seen().len(), 1);
    assert_eq!(world.events("request.failed").await.len(), 1);
}

#[tokio::test]
async fn requests_share_one_http2_connection_and_bodies_pass_untouched() {
    let world = World::new().await;
    world
        .grant(world.site(|rule| rule.methods.push(Method::Post)))
        .await;
    let packed = compress("gzip", b"want abc").await;
    for body in [packed.clone(), vec![7; 2 << 20]] {
        let tls = world
            .sandbox
            .tls(&world.authority("site.test"), "site.test")
            .await
            .unwrap();
        world
            .server
            .reply(200, &[("content-encoding", "gzip")], packed.clone());
        let push = request(
            "POST",
            "/push",
            &[("content-encoding", "gzip")],
            body.clone(),
        );
        let reply = Reply::read(over(tls, push).await.unwrap()).await;
        assert_eq!(reply.text, String::from_utf8_lossy(&packed));
        assert_eq!(reply.headers["content-length"], packed.len().to_string());
        assert!(world.server.last().body == body);
    }
    world.server.reply(200, &[("content-length", "99")], ());
    let reply = world
        .sandbox
        .send(request("HEAD", &world.url("/"), &[], ()))
        .await;
    assert_eq!(reply.headers["content-length"], "99");
    assert_eq!(world.server.last().head.version, Version::HTTP_2);
    assert_eq!(world.server.connections(), 1);
}

#[tokio::test]
async fn plain_http_inside_a_connect_is_judged_too() {
    let world = World::new().await;
    let authority = format!("site.test:{}", world.server.plain);
    world
        .grant(world.site(|rule| rule.host = authority.parse().unwrap()))
        .await;
    for (method, status) in [("GET", 200), ("PUT", 403)] {
        let reply = over(
            world.sandbox.connect(&authority).await,
            request(method, "/", &[], ()),
        );
        assert_eq!(reply.await.unwrap().status(), status);
    }
}

#[tokio::test]
async fn a_counted_grant_is_good_for_that_many_requests_at_once() {
    let world = World::new().await;
    world
        .grant(Grant {
            uses: Some(2),
            ..world.site(|_| {}).into()
        })
        .await;
    let url = world.url("/");
    let replies = futures::future::join_all((0..8).map(|_| world.sandbox.get(&url))).await;
    assert_eq!(
        replies.iter().filter(|reply| reply.status == 200).count(),
        2
    );
    let used = world.events("grant.used").await;
    assert_eq!(used.iter().map(|event| &event["uses"]).max().unwrap(), "2");
}

#[tokio::test]
async fn one_approval_covers_a_hosts_reads_or_one_write() {
    let world = World::new().await;
    world.sandbox.get(&world.url("/simple/a/")).await;
    assert_eq!(
        world.last_proposal().await,
        world.site(|rule| rule.addresses.clear())
    );

    let mut held = world.site_with_secret("bearer");
    if let Rule::Egress(rule) = &mut held {
        rule.paths = vec!["/mine/**".parse().unwrap()];
    }
    world.grant(held).await;
    for (path, secret) in [
        ("/mine/issues", "token".parse().ok()),
        ("/theirs/issues", None),
    ] {
        world.sandbox.post(&world.url(path), "{}").await;
        let expected = world.site(|rule| {
            (rule.methods, rule.paths) = (vec![Method::Post], vec![path.parse().unwrap()]);
            (rule.secret, rule.addresses) = (secret, loopback());
        });
        assert_eq!(world.last_proposal().await, expected);
    }
}

#[tokio::test]
async fn one_approval_allows_a_git_fetch_and_no_push() {
    let world = World::new().await;
    let url = |path: &str| format!("http://127.0.0.1:{}/a/b.git/{path}", world.server.plain);
    let refs = url("info/refs?service=git-upload-pack");
    assert_eq!(world.sandbox.get(&refs).await.status, 403);
    world.grant(world.last_proposal().await).await;

    assert_eq!(world.sandbox.get(&refs).await.status, 200);
    assert_eq!(
        world
            .sandbox
            .post(&url("git-upload-pack"), "0000")
            .await
            .status,
        200
    );
    assert_eq!(
        world
            .sandbox
            .post(&url("git-receive-pack"), vec![0; 2 << 20])
            .await
            .status,
        403
    );
    world.grant(world.last_proposal().await).await;
    assert_eq!(
        world
            .sandbox
            .post(&url("git-receive-pack"), "0000")
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn a_repeated_refusal_stops_being_recorded_and_hides_no_other() {
    let world = World::new().await;
    for number in 0..30 {
        assert_eq!(
            world
                .sandbox
                .get(&world.url(&format!("/{number}")))
                .await
                .status,
            403
        );
    }
    world.sandbox.post(&world.url("/new"), "x").await;
    let blocked = world.events("request.blocked").await;
    assert_eq!(blocked.len(), 21);
    assert_eq!(
        (&*blocked[20]["path"], &*blocked[20]["unrecorded"]),
        ("/new", "10")
    );
}
