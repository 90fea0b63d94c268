//! What the gateway reports of sessions and pending changes.

use std::sync::LazyLock;
use std::time::Duration;

use bulkhead_mesh::telemetry::metrics::{Gauge, Histogram};
use bulkhead_mesh::telemetry::{self, KeyValue};
use bulkhead_proto::gateway::v1::{ChangeState, Session, SessionState};

use crate::error::Result;
use crate::store::{Store, now};

const GAUGE_INTERVAL: Duration = Duration::from_secs(10);
const STATES: [(SessionState, &str); 3] = [
    (SessionState::Starting, "starting"),
    (SessionState::Running, "running"),
    (SessionState::Stopped, "stopped"),
];

static START: LazyLock<Histogram<f64>> =
    LazyLock::new(|| telemetry::seconds("bulkhead.session.start.duration"));

pub fn note_start(session: &Session, took: Duration) {
    let runtime = session.runtime().as_str_name();
    let runtime = runtime.trim_start_matches("RUNTIME_").to_lowercase();
    let attributes = [KeyValue::new("bulkhead.runtime", runtime)];
    START.record(took.as_secs_f64(), &attributes);
}

pub async fn keep_gauges(store: Store) {
    let meter = telemetry::meter();
    let sessions = meter.u64_gauge("bulkhead.sessions").with_unit("{session}");
    let pending = meter.u64_gauge("bulkhead.changes.pending");
    let oldest = meter.f64_gauge("bulkhead.changes.pending.age");
    let gauges = Gauges {
        sessions: sessions.build(),
        pending: pending.with_unit("{change}").build(),
        oldest: oldest.with_unit("s").build(),
    };
    loop {
        if let Err(error) = gauges.read(&store).await {
            tracing::debug!(?error, "cannot read the gauges");
        }
        tokio::time::sleep(GAUGE_INTERVAL).await;
    }
}

struct Gauges {
    sessions: Gauge<u64>,
    pending: Gauge<u64>,
    oldest: Gauge<f64>,
}

impl Gauges {
    async fn read(&self, store: &Store) -> Result<()> {
        for (state, name) in STATES {
            let count = sqlx::query_scalar("SELECT count(*) FROM sessions WHERE state = ?");
            let count = count.bind(state as i32).fetch_one(store.readers()).await?;
            let attributes = [KeyValue::new("bulkhead.session.state", name)];
            self.sessions.record(count, &attributes);
        }
        let (count, oldest): (u64, Option<i64>) =
            sqlx::query_as("SELECT count(*), min(created) FROM changes WHERE state = ?")
                .bind(ChangeState::Pending as i32)
                .fetch_one(store.readers())
                .await?;
        self.pending.record(count, &[]);
        let age = oldest.map_or(0, |created| (now() - created).max(0));
        self.oldest.record(age as f64 / 1e6, &[]);
        Ok(())
    }
}
