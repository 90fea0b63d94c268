//! From the start of `bulkhead change approve` to a request that succeeds from inside a sandbox.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bulkhead_proto::sandbox::EGRESS_PORT;
use bulkhead_tests::{eventually, serve};
use bytes::Bytes;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full};
use tokio::process::Child;

use crate::Bench;
use crate::commands::beside_docker_exec;
use crate::measure::{Connection, block_on, http_over, millis_since, pause, timed};
use crate::report::Row;
use crate::rig::{Rig, Session};

const GREETING: &str = "let through";
const PATIENCE: Duration = Duration::from_secs(10);

pub fn rows(bench: &mut Bench) -> Result<Vec<Row>> {
    beside_docker_exec(bench, "approval", 0.5, |rig, session, _| {
        // A new port is a new host, which no earlier grant covers.
        let server = serve(axum::Router::new().fallback(async || GREETING));
        one_approval(rig, session, server)
    })
}

fn one_approval(rig: &Rig, session: &Session, server: SocketAddr) -> Result<f64> {
    let (_relay, mut connection) = connect_from_inside(rig, session)?;
    ensure!(
        !gets_through(&mut connection, server)?,
        "it needed no approval"
    );
    let change = eventually("the refusal is a pending change", || {
        let pending = rig.json(&["change", "pending"]);
        Some(pending[0]["id"].as_str()?.to_owned())
    });
    pause();

    let began = Instant::now();
    timed(rig.cli(&["change", "approve", &change]))?;
    while !gets_through(&mut connection, server)? {
        ensure!(began.elapsed() < PATIENCE, "the approval had no effect");
    }
    Ok(millis_since(began))
}

/// A connection that `nc` makes in the sandbox, so that a request needs no new process there.
fn connect_from_inside(rig: &Rig, session: &Session) -> Result<(Child, Connection)> {
    let port = EGRESS_PORT.to_string();
    let mut nc = rig.cli(&["exec", &session.id, "--", "nc", "127.0.0.1", &port]);
    nc.stdin(Stdio::piped()).stdout(Stdio::piped());
    block_on(async {
        let mut relay = nc.stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        let pipes = relay.stdout.take().zip(relay.stdin.take());
        let (output, input) = pipes.context("no pipes")?;
        Ok((relay, http_over(tokio::io::join(output, input)).await?))
    })
}

fn gets_through(connection: &mut Connection, server: SocketAddr) -> Result<bool> {
    let request = Request::get(format!("http://{server}/"))
        .header("host", server.to_string())
        .body(Full::<Bytes>::default())?;
    block_on(async {
        connection.ready().await?;
        let (head, body) = connection.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        let refused = head.status == StatusCode::FORBIDDEN;
        ensure!(refused || body == GREETING, "{}: {body:?}", head.status);
        Ok(!refused)
    })
}
