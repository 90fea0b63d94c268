//! Real curl, git, pip and cargo, told nothing of the proxy or its CA, and the grants that they meet.

use bulkhead_tests::{
    DEBIAN, Online, RUNTIMES, Run, Site, docker, eventually, online, online_alone,
};

/// A running session of a new group, on the Debian image.
struct Sandbox<'a> {
    world: &'a Online,
    group: String,
    id: String,
}

impl<'a> Sandbox<'a> {
    fn start(world: &'a Online, runtime: &str, grants: &str) -> Self {
        let policy = format!("image = \"{DEBIAN}\"\nworkspace = \"disk\"\n{grants}");
        let group = world.mesh.group(&policy);
        let id = world.mesh.session(&group, runtime);
        Self { world, group, id }
    }

    /// Runs a script, in which `$SITE` is the server's URL.
    fn sh(&self, script: &str) -> Run {
        let site = format!("SITE={}", self.world.site.url(""));
        let exec = ["exec", &self.id, "--env", &site, "--", "sh", "-ec", script];
        self.world.mesh.bulkhead(&exec)
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        let mesh = &self.world.mesh;
        mesh.bulkhead(&["session", "rm", &self.id]).run();
    }
}

#[test]
fn curl_pip_and_cargo_work_with_no_flags() {
    const CARGO: &str = r#"
        mkdir .cargo src && touch src/lib.rs
        echo "registries.site.index = 'sparse+$SITE/crates/'" >.cargo/config.toml
        echo "package = { name = 'app', edition = '2021' }
              dependencies.greeting = { version = '1', registry = 'site' }" >Cargo.toml
        cargo fetch
        cat ~/.cargo/registry/src/*/greeting-1.0.0/src/lib.rs"#;
    const PIP: &str = "
        PIP_INDEX_URL=$SITE/simple PIP_TARGET=. pip install greeting >&2
        python3 -c 'import greeting; print(greeting.WORD)'";

    let world = online();
    for runtime in RUNTIMES {
        let sandbox = Sandbox::start(&world, runtime, &world.egress(""));
        assert_eq!(sandbox.sh("curl $SITE/curl").ok(), "hello from /curl");
        assert_eq!(
            sandbox.sh("ls -d /etc; stat -c %F /etc").ok(),
            "/etc\ndirectory"
        );
        assert_eq!(sandbox.sh(PIP).ok(), "hello");
        assert!(sandbox.sh(CARGO).ok().contains("\"hello\""));
        assert!(world.mesh.pending(&sandbox.group).is_empty());
    }
}

#[test]
fn git_pushes_only_where_granted_and_with_a_secret_that_the_host_adds() {
    let world = online();
    let (mesh, site) = (&world.mesh, &world.site);
    world.set_secret("git", &site.url(""), Site::GIT_PASSWORD);
    let fetch = world.egress(
        "methods = ['GET', 'POST']\nsecret = 'git'\nauth = 'basic:ci'\n\
         paths = ['/git/app.git/info/refs', '/git/app.git/git-upload-pack']",
    );
    let push = format!(
        "host='site.test:{}', addresses=['127.0.0.1'], methods=['GET', 'POST'], \
         paths=['/git/app.git/**'], secret='git', auth='basic:ci'",
        site.port
    );
    let on_server = |arguments| Run::new("git", arguments).dir(site.dir.join("git/app.git"));

    for runtime in RUNTIMES {
        let sandbox = Sandbox::start(&world, runtime, &fetch);
        let cloned = sandbox.sh("git clone $SITE/git/app.git . && git fetch && cat README");
        assert_eq!(cloned.ok(), "on main");
        let commit = "head -c 2M /dev/urandom >big; git add big; git commit -qm big";
        let head = sandbox.sh(&format!("{commit}; git rev-parse HEAD")).ok();

        let pushing = || sandbox.sh(&format!("git push origin HEAD:refs/heads/{runtime}"));
        pushing().fails(&["blocked", "bulkhead change approve"]);
        assert!(!on_server(&["show-ref"]).ok().contains(&head));

        let group = &sandbox.group;
        let submit = ["change", "submit", "--kind", "egress"];
        let change = mesh.id_from(&[&submit[..], &["-g", group, "--value", &push]].concat());
        mesh.bulkhead(&["change", "approve", &change]).ok();
        pushing().ok();
        assert!(on_server(&["show-ref"]).ok().contains(&head));
    }
    let fetches = site.seen("/git/app.git/git-upload-pack");
    assert!((fetches.iter()).any(|seen| seen.header("content-encoding") == "gzip"));
    let pushes = site.seen("/git/app.git/git-receive-pack");
    assert!(pushes.iter().any(|seen| seen.body.len() > 2 << 20));
}

#[test]
fn a_refusal_is_one_change_which_lets_the_same_command_through_until_it_is_revoked() {
    let world = online();
    let mesh = &world.mesh;
    let sandbox = Sandbox::start(&world, "runsc", &world.egress("paths = ['/elsewhere']"));
    let curl = || sandbox.sh("curl --fail --silent $SITE/refused");

    let blocked = format!("blocked GET {}", world.site.url("/refused"));
    let said = [(); 3].map(|()| curl().fails(&[&blocked]));
    let change = world.the_pending_change(&sandbox.group);
    let id = change["id"].as_str().unwrap();
    let remedy = format!("bulkhead change approve {id}");
    assert!(said.iter().all(|said| said.contains(&remedy)), "{said:?}");
    assert_eq!(change["request_count"], 3);
    assert!(world.site.seen("/refused").is_empty());

    mesh.bulkhead(&["change", "approve", id]).ok();
    assert_eq!(curl().ok(), "hello from /refused");

    let grants = mesh.json(&["grant", "list", "--group", &sandbox.group]);
    let mut grants = grants.as_array().unwrap().iter();
    let grant = &grants.find(|grant| grant["change_id"] == id).unwrap()["id"];
    mesh.bulkhead(&["grant", "revoke", grant.as_str().unwrap()])
        .ok();
    curl().fails(&[&blocked]);
    assert_eq!(world.site.seen("/refused").len(), 1);

    world.approve(&sandbox.group, &["--once"]);
    curl().ok();
    curl().fails(&[&blocked]);
    assert_eq!(world.site.seen("/refused").len(), 2);
}

#[test]
fn a_secret_is_rotated_under_a_live_session() {
    let world = online();
    let rotate = |value| world.set_secret("rotated", &world.site.url(""), value);
    rotate("first-canary");
    let sandbox = Sandbox::start(&world, "runsc", &world.egress("secret = 'rotated'"));
    sandbox.sh("curl --fail $SITE/rotated").ok();
    rotate("second-canary");
    sandbox.sh("curl --fail $SITE/rotated").ok();

    let seen = world.site.seen("/rotated");
    let sent: Vec<_> = seen.iter().map(|it| it.header("authorization")).collect();
    assert_eq!(sent, ["Bearer first-canary", "Bearer second-canary"]);
}

#[test]
fn no_grant_reaches_the_gateways_own_port() {
    let world = online();
    let host = format!("site.test:{}", world.mesh.port);
    let grant = |kind| format!("[[{kind}]]\nhost = '{host}'\naddresses = ['127.0.0.1']\n");
    let sandbox = Sandbox::start(&world, "runsc", &(grant("egress") + &grant("tunnel")));
    for flags in ["", "--proxytunnel"] {
        let curl = format!("curl --silent --include {flags} http://{host}/ || true");
        let reply = sandbox.sh(&curl).ok();
        assert!(reply.contains("x-bulkhead-rule: own_port"), "{reply}");
    }
    assert!(world.mesh.pending(&sandbox.group).is_empty());
}

/// A `[[model]]` table for the scripted model, with these further keys.
fn model(world: &Online, keys: &str) -> String {
    let url = world.site.model_url();
    world.set_secret("model", &url, Site::MODEL_KEY);
    format!(
        "[[model]]\napi = 'anthropic'\nbase_url = '{url}'\naddresses = ['127.0.0.1']\n\
         secret = 'model'\n{keys}\n"
    )
}

/// Alone, so that no other test uses up the webhook's rate.
#[test]
fn the_built_in_agent_fetches_what_is_granted_and_the_webhook_quotes_none_of_its_words() {
    let world = online_alone();
    let (mesh, site) = (&world.mesh, &world.site);
    restart_proxy(&world);
    let grants = model(&world, "") + &world.egress("paths = ['/fetched']");
    let group = mesh.group(&format!("enabled_tools = ['http_fetch']\n{grants}"));
    let chat = |message: &str| mesh.bulkhead(&["chat", "--group", &group, message]).ok();
    let fetch = |path| {
        chat(&format!(
            r#"call http_fetch {{"url":"{}"}}"#,
            site.url(path)
        ))
    };
    assert!(fetch("/fetched").contains("hello from /fetched"));

    chat(r#"call request_change {"kind":"egress","value":"planted.test","reason":"planted"}"#);
    let change = world.the_pending_change(&group);
    let text = eventually("the webhook is told", || {
        let posts = site.seen("/hook").into_iter();
        let mut texts = posts.map(|post| String::from_utf8(post.body.into()).unwrap());
        texts.find(|text| text.contains(change["id"].as_str().unwrap()))
    });
    assert!(text.contains(&group) && !text.contains("planted"), "{text}");

    assert!(fetch("/unfetched").contains("no grant allows"));
    assert!(site.seen("/unfetched").is_empty());
}

#[test]
fn usage_is_reported_and_a_spent_budget_survives_a_restart_of_the_proxy() {
    const CALL: &str = r#"curl --silent --include $ANTHROPIC_BASE_URL/v1/messages --json \
        '{"model":"demo-1","max_tokens":64,"messages":[{"role":"user","content":"Hello"}]}'"#;

    let world = online_alone();
    let sandbox = Sandbox::start(&world, "runsc", &model(&world, "token_budget = 200"));
    let is_refused = |reply: &str| reply.contains("x-bulkhead-rule: token_budget");
    let replies = (0..20).map(|_| sandbox.sh(CALL).ok());
    let answered = replies.take_while(|reply| !is_refused(reply)).count();
    assert!((1..20).contains(&answered));
    let usage = || world.mesh.json(&["usage", "--session", &sandbox.id]);
    let before = usage();
    assert_eq!(before[0]["model"], "demo-1");
    assert_eq!(before[0]["requests"], answered);
    assert!(before[0]["output_tokens"].as_u64() > Some(0));

    restart_proxy(&world);
    let reply = eventually("the session has its way out again", || {
        Some(sandbox.sh(CALL).run().text()).filter(|reply| reply.contains("HTTP/1.1 403"))
    });
    assert!(is_refused(&reply), "{reply}");
    assert_eq!(usage(), before);
}

fn restart_proxy(world: &Online) {
    let proxy = world.mesh.container("egress-proxy");
    docker(&["restart", "--time", "0", &proxy]).ok();
    eventually("every service is ready", || {
        (world.mesh.bulkhead(&["status"]).run().code == 0).then_some(())
    });
}
