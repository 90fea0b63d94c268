//! The warm pool: what it holds, what a claim checks, and when it lets go.

use std::time::Duration;

use bulkhead_grants::{Limits, Posture, Rule, Workspace};
use bulkhead_isolator::Config;
use bulkhead_proto::gateway::v1::{Runtime, StopReason};
use bulkhead_proto::isolator::v1::*;
use bulkhead_testkit::eventually;
use serde_json::Value;
use tonic::{Code, Status};

use crate::docker::{docker, inspect};
use crate::relay::Fault;
use crate::rig::{Rig, assert_refused, busybox};

const DISK: Rule = Rule::Workspace(Workspace::Disk);

impl Rig {
    async fn pooling(adjust: impl FnOnce(&mut Config)) -> Self {
        let mut rig = Self::unstarted(Posture::Demo);
        rig.config.pool.size = 1;
        adjust(&mut rig.config);
        rig.boot().await;
        rig
    }

    async fn pool(&self) -> Vec<Sandbox> {
        let lists = self.client().watch_pool(WatchPoolRequest {}).await;
        let list = lists.unwrap().into_inner().message().await;
        list.unwrap().unwrap().sandboxes
    }

    /// The id of a ready sandbox other than `not`.
    async fn pooled(&self, not: &str) -> String {
        eventually("the pool is filled", async || {
            let mut ready = self.pool().await.into_iter().filter(|it| it.running);
            ready
                .find(|it| it.session_id != not)
                .map(|it| it.session_id)
        })
        .await
    }

    /// Uses the group once, and returns the id of what is then pooled.
    async fn warm(&self, runtime: Runtime) -> String {
        self.remove(&self.run(runtime).await.0).await;
        self.pooled("").await
    }

    async fn claim(&self, id: &str) -> Result<Sandbox, Status> {
        let session_id = id.into();
        let request = ClaimSandboxRequest { session_id };
        let reply = self.client().claim_sandbox(request).await?;
        Ok(reply.into_inner().sandbox.unwrap())
    }

    fn has_trace_of(&self, id: &str) -> bool {
        let layout = &self.fixture.layout;
        let names = [self.containers(), self.volumes()].concat();
        names.iter().any(|name| name.contains(id))
            || [layout.control(), layout.egress()]
                .iter()
                .any(|dir| dir.join(id).exists())
    }

    async fn until_gone(&self, id: &str) {
        eventually("it is gone", async || {
            (!self.has_trace_of(id)).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_pooled_sandbox_is_built_as_any_other_and_claimed_once() {
    let rig = Rig::pooling(|_| {}).await;
    let limits = Limits {
        memory_bytes: 200 << 20,
        ..Limits::DEFAULT
    };
    rig.grant([busybox(), DISK, Rule::Limits(limits)]).await;
    let (cold, _) = rig.run(Runtime::Runsc).await;
    let id = rig.pooled("").await;
    let built = |id: &str| {
        let found = inspect("container", &rig.name(id));
        let parts = Value::from(["Config", "HostConfig"].map(|part| found[part].clone()));
        parts.to_string().replace(id, "ID")
    };
    assert_eq!(built(&id), built(&cold));

    let listed = rig.client().list_sandboxes(ListSandboxesRequest {}).await;
    assert_eq!(listed.unwrap().into_inner().sandboxes.len(), 1);
    assert_refused(rig.start(&id).await, Code::NotFound, "no session");
    assert!(rig.events("sandbox.started", &id).await.is_empty());

    let (first, second) = tokio::join!(rig.claim(&id), rig.claim(&id));
    assert_ne!(first.is_ok(), second.is_ok());
    assert!(rig.get(&id).await.unwrap().running);
    let started = rig.events("sandbox.started", &id).await;
    assert_eq!(started[0].details["warm"], "true");
    rig.stop(&id).await;
    for used in [&id, &cold] {
        assert_refused(rig.claim(used).await, Code::FailedPrecondition, "not ready");
    }
    rig.pooled(&id).await;
    assert!(rig.get(&cold).await.unwrap().running);
}

#[tokio::test]
async fn a_claim_refuses_and_destroys_a_sandbox_that_is_not_as_built() {
    let rig = Rig::pooling(|_| {}).await;
    rig.grant([busybox(), DISK]).await;
    let mut id = rig.warm(Runtime::Runc).await;
    let meddlings: [&[&str]; 4] = [
        &["update", "--pids-limit=4000", "NAME"],
        &["pause", "NAME"],
        &["pause", "NAME-meter"],
        &["exec", "--detach", "NAME", "sleep", "600"],
    ];
    for meddling in meddlings {
        let words: Vec<_> = meddling
            .iter()
            .map(|it| it.replace("NAME", &rig.name(&id)))
            .collect();
        docker(&words.iter().map(String::as_str).collect::<Vec<_>>());
        assert_refused(
            rig.claim(&id).await,
            Code::FailedPrecondition,
            "been changed",
        );
        rig.until_gone(&id).await;
        id = rig.pooled(&id).await;
    }
    docker(&["kill", &rig.name(&id)]);
    rig.until_gone(&id).await;
}

#[tokio::test]
async fn a_pooled_sandbox_goes_with_its_grants() {
    let rig = Rig::pooling(|_| {}).await;
    let image = rig.grant([busybox()]).await;
    let revoked = rig.warm(Runtime::Runc).await;
    rig.grant([Rule::Persona(String::new())]).await;
    assert_eq!(rig.pooled("").await, revoked);
    rig.revoke(&image).await;
    assert!(!rig.has_trace_of(&revoked));

    let outdated = rig.pooled(&revoked).await;
    rig.grant([DISK]).await;
    rig.until_gone(&outdated).await;
    let current = rig.claim(&rig.pooled(&outdated).await).await.unwrap();
    assert!(rig.volumes().contains(&rig.name(&current.session_id)));
}

#[tokio::test]
async fn a_claim_checks_the_grants_itself() {
    let rig = Rig::pooling(|config| config.pool.size = 2).await;
    rig.grant([Rule::Persona(String::new())]).await;
    rig.run(Runtime::Runc).await;
    let id = rig.pooled("").await;
    let spare = rig.pooled(&id).await;
    // A refill that the engine keeps waiting also keeps the pool from being swept.
    rig.relay.set(Fault::Hold("/start"));
    rig.claim(&spare).await.unwrap();
    eventually("it is held", async || rig.relay.saw("/start").then_some(())).await;
    rig.grant([Rule::Limits(Limits::DEFAULT)]).await;
    assert_refused(
        rig.claim(&id).await,
        Code::FailedPrecondition,
        "grants have changed",
    );
    rig.relay.set(Fault::None);
}

#[tokio::test]
async fn the_lifetime_counts_from_the_claim() {
    const LIFETIME: Duration = Duration::from_secs(2);
    let rig = Rig::pooling(|_| {}).await;
    let brief = Limits {
        lifetime_seconds: LIFETIME.as_secs(),
        ..Limits::DEFAULT
    };
    rig.grant([Rule::Limits(brief)]).await;
    let id = rig.warm(Runtime::Runc).await;
    let (later, _) = rig.run(Runtime::Runc).await;
    assert_eq!(rig.reported_end(&later).await, StopReason::Lifetime);

    let claimed = std::time::Instant::now();
    rig.claim(&id).await.unwrap();
    assert_eq!(rig.reported_end(&id).await, StopReason::Lifetime);
    assert!(claimed.elapsed() >= LIFETIME);
}

#[tokio::test]
async fn the_pool_gives_way_to_sessions() {
    let rig = Rig::pooling(|config| config.max_sessions = 2).await;
    rig.grant([Rule::Persona(String::new())]).await;
    rig.run(Runtime::Runc).await;
    let id = rig.pooled("").await;
    let (second, _) = rig.run(Runtime::Runc).await;
    assert!(!rig.has_trace_of(&id));
    let third = rig.try_create(Runtime::Runc).await;
    assert_refused(third, Code::ResourceExhausted, "BULKHEAD_MAX_SESSIONS");
    rig.stop(&second).await;
    rig.pooled(&id).await;
}

#[tokio::test]
async fn only_the_latest_groups_are_served_and_idle_ones_expire() {
    let mut rig = Rig::pooling(|config| config.pool.groups = 1).await;
    rig.grant([Rule::Persona(String::new())]).await;
    let earlier = rig.warm(Runtime::Runc).await;
    rig.remove(&rig.run(Runtime::Runsc).await.0).await;
    rig.pooled(&earlier).await;
    assert!(!rig.has_trace_of(&earlier));

    rig.halt().await;
    rig.config.pool.idle = Duration::from_secs(3);
    rig.boot().await;
    let lists = rig.client().watch_pool(WatchPoolRequest {}).await;
    let mut lists = lists.unwrap().into_inner();
    rig.run(Runtime::Runc).await;
    let pooled = eventually("one is pooled", async || {
        lists.message().await.ok()??.sandboxes.pop()
    });
    rig.until_gone(&pooled.await.session_id).await;
    assert!(rig.pool().await.is_empty());
}

#[tokio::test]
async fn a_sandbox_that_nobody_claims_is_replaced_however_busy_its_group() {
    let rig = Rig::pooling(|config| config.pool.idle = Duration::from_secs(3)).await;
    rig.grant([Rule::Persona(String::new())]).await;
    let lists = rig.client().watch_pool(WatchPoolRequest {}).await;
    let mut lists = lists.unwrap().into_inner();
    rig.run(Runtime::Runc).await;
    let pooled = eventually("one is pooled", async || {
        lists.message().await.ok()??.sandboxes.pop()
    });
    let id = pooled.await.session_id;
    eventually("it is gone", async || {
        rig.remove(&rig.run(Runtime::Runc).await.0).await;
        (!rig.has_trace_of(&id)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_restart_removes_the_pool_and_keeps_what_was_claimed() {
    let mut rig = Rig::pooling(|_| {}).await;
    rig.grant([DISK]).await;
    let claimed = rig.warm(Runtime::Runc).await;
    rig.claim(&claimed).await.unwrap();
    let pooled = rig.pooled(&claimed).await;
    // So that it cannot tidy up, as if it were killed.
    rig.relay.set(Fault::Down);
    rig.halt().await;
    assert!(rig.has_trace_of(&pooled));

    rig.relay.set(Fault::None);
    rig.boot().await;
    assert!(!rig.has_trace_of(&pooled));
    assert!(rig.get(&claimed).await.unwrap().running);
}
