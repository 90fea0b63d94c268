//! Starting sessions from the isolator's pool.

use bulkhead_grants::{Rule, SessionId};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::status_service_client::StatusServiceClient;
use bulkhead_proto::gateway::v1::{GetStatusRequest, SessionState};
use bulkhead_proto::isolator::v1::Sandbox;
use bulkhead_testkit::eventually;

use crate::guest::Guest;
use crate::world::{GROUP, World};

impl World {
    /// Pools a sandbox, and waits until this many are ready.
    async fn add_to_pool(&self, ready: u32) -> String {
        let (id, layout) = (SessionId::generate().to_string(), &self.fixture.layout);
        std::fs::create_dir(layout.control().join(&id)).unwrap();
        let sandbox = Sandbox {
            session_id: id.clone(),
            group: GROUP.into(),
            running: true,
            ..Default::default()
        };
        self.books
            .open()
            .guests
            .insert(id.clone(), Guest::start(layout, &id));
        self.books
            .open()
            .pool
            .send_modify(|pool| pool.push(sandbox));
        self.until_ready(ready).await;
        id
    }

    async fn until_ready(&self, count: u32) {
        let mut client = StatusServiceClient::new(self.alice().0);
        eventually("the pool is ready", async || {
            let status = client.get_status(GetStatusRequest {}).await.unwrap();
            (status.into_inner().pool?.groups.pop()?.ready == count).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_pooled_sandbox_gets_its_key_and_way_out_only_when_its_own_group_claims_it() {
    let mut world = World::with_group().await;
    let id = world.add_to_pool(1).await;
    world.restart(Service::Gateway).await;
    world.until_ready(1).await;
    assert!(world.books.open().has_no_session() && !world.guest(&id).has_key());
    assert_refused!(world.session(&id).await, NotFound, "no session");

    let other = world
        .fixture
        .proposal("other", [Rule::Persona(String::new())]);
    let other = world.fixture.change(other);
    world.alice().submit(&other).await.unwrap();
    world.approve(&other).await.unwrap();
    assert_ne!(world.create("other").await.unwrap(), id);

    assert_eq!(world.create(GROUP).await.unwrap(), id);
    assert!(world.guest(&id).has_key() && world.books.open().open_sessions.contains(&id));
    // A late list still has it. It is not offered again.
    let next = world.add_to_pool(1).await;
    assert_eq!(world.create(GROUP).await.unwrap(), next);
}

#[tokio::test]
async fn a_pooled_sandbox_that_has_died_means_a_cold_start() {
    let world = World::with_group().await;
    for dies_after_its_claim in [false, true] {
        let dead = world.add_to_pool(1).await;
        if dies_after_its_claim {
            world.books.open().claimed_sandboxes_die = true;
        } else {
            world.books.open().guests.remove(&dead);
        }
        let id = world.create(GROUP).await.unwrap();
        assert_ne!(id, dead);
        assert_eq!(
            world.session(&id).await.unwrap().state(),
            SessionState::Running
        );
        assert_refused!(world.session(&dead).await, NotFound, "no session");
        let books = world.books.open();
        assert!(!books.keys.contains_key(&dead) && !books.open_sessions.contains(&dead));
        books.pool.send_modify(Vec::clear);
    }
}
