//! A real session, which must reach its model socket and nothing else.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bulkhead_grants::{GroupName, SessionId};
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::gateway::v1::exec_request::{Frame, Start};
use bulkhead_proto::gateway::v1::process_output::Event;
use bulkhead_proto::sandbox::GUEST;
use serde_json::Value;

use super::finding::Finding;
use crate::client::Client;
use crate::commands::session;
use crate::exit;
use crate::signals::{Interrupted, Signals};

const CHECK_TIMEOUT: Duration = Duration::from_secs(40);
const MAX_OUTPUT_BYTES: usize = 16 << 10;
/// Some kernels give every network namespace these tunnel stubs, down and with no address.
const NO_NETWORK: &str = "lo sit0 tunl0 gre0 gretap0 erspan0 ip6tnl0 ip6gre0 ip_vti0 ip6_vti0";
const BREACH_FIX: &str = "run no agent until the engine and its runtime honour `--network none`";

/// Fails only if it is interrupted.
pub(super) async fn check(client: &Client) -> Result<Finding> {
    match try_sandbox(client).await {
        Err(error) if error.is::<Interrupted>() => Err(error),
        tried => Ok(tried.unwrap_or_else(|error| {
            let fix = "check gVisor's flags, and see the logs of the isolator and the engine";
            Finding::from_message(&exit::message(&error), fix)
        })),
    }
}

async fn try_sandbox(client: &Client) -> Result<Finding> {
    let canary = Canary::start().context("cannot listen on this host's loopback")?;
    let mut signals = Signals::catch()?;
    let group = GroupName::doctor();
    let (id, made) = session::create(client, &mut signals, &group, None, None).await?;
    let looked = async {
        let looked = tokio::time::timeout(CHECK_TIMEOUT, look_around(client, &id, canary.port));
        looked.await.context("the sandbox gave no answer")?
    };
    let seen = signals.or_interrupt(looked).await;
    let removed = signals.or_interrupt(session::delete(client, &id)).await;
    let seen = seen?;
    removed.with_context(|| format!("session {id} is left behind"))?;
    Ok(judge(&seen, canary.was_reached(), made.runtime()))
}

async fn look_around(client: &Client, id: &SessionId, canary_port: u16) -> Result<Value> {
    let start = Start {
        session_id: id.to_string(),
        command: Some(pb::Command {
            argv: vec![GUEST.into(), "check".into(), canary_port.to_string()],
            ..Default::default()
        }),
        ..Default::default()
    };
    let frame = Some(Frame::Start(start));
    let frames = futures::stream::iter([pb::ExecRequest { frame }]);
    let mut replies = client.sessions().exec(frames).await?.into_inner();
    let mut printed = Vec::new();
    while let Some(reply) = replies.message().await? {
        match reply.output.and_then(|output| output.event) {
            Some(Event::Stdout(bytes) | Event::Stderr(bytes)) => printed.extend(bytes),
            Some(Event::Exit(_)) => break,
            _ => {}
        }
        ensure!(printed.len() <= MAX_OUTPUT_BYTES, "the guest said too much");
    }
    let Ok(seen) = serde_json::from_slice(&printed) else {
        let printed = String::from_utf8_lossy(&printed);
        bail!("the guest did not report: {}", printed.trim());
    };
    Ok(seen)
}

fn judge(seen: &Value, canary_reached: bool, runtime: pb::Runtime) -> Finding {
    if canary_reached || seen["canary_reached"] != false {
        return Finding::failed("it reached a canary on this host's loopback", BREACH_FIX);
    }
    let mut interfaces = seen["interfaces"].as_array().into_iter().flatten();
    if let Some(name) = interfaces.find(|name| NO_NETWORK.split(' ').all(|stub| *name != stub)) {
        return Finding::failed(format!("it has the network interface {name}"), BREACH_FIX);
    }
    let reply = seen["proxy"].as_str().unwrap_or_default();
    if !reply.starts_with("HTTP/1.1 4") {
        let fix = "see the log of the egress-proxy, then run `bulkhead down` and `up`";
        return Finding::failed(format!("it cannot reach its model socket: {reply}"), fix);
    }
    let runtime = match runtime {
        pb::Runtime::Runsc => "gVisor",
        _ => "runc",
    };
    Finding::ok(format!(
        "under {runtime} it reached its model socket, and not a canary that this host reaches"
    ))
}

/// A listener that has been shown to work, so that its silence means something.
struct Canary {
    listener: TcpListener,
    port: u16,
}

impl Canary {
    fn start() -> std::io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        let _control = TcpStream::connect_timeout(&address, CHECK_TIMEOUT)?;
        listener.accept()?;
        listener.set_nonblocking(true)?;
        let port = address.port();
        Ok(Self { listener, port })
    }

    fn was_reached(&self) -> bool {
        self.listener.accept().is_ok()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::finding::Outcome;
    use super::*;

    #[test]
    fn any_way_out_fails_the_check_and_so_does_a_dead_socket() {
        let sealed = json!({
            "proxy": "HTTP/1.1 400 Bad Request",
            "canary_reached": false,
            "interfaces": ["lo", "sit0"],
        });
        let judged = |seen: &Value, reached| judge(seen, reached, pb::Runtime::Runc).outcome;
        assert_eq!(judged(&sealed, false), Outcome::Ok);
        for (key, value) in [
            ("proxy", json!("unexpected end of file")),
            ("canary_reached", json!(true)),
            ("canary_reached", Value::Null),
            ("interfaces", json!(["lo", "eth0"])),
        ] {
            let mut seen = sealed.clone();
            seen[key] = value;
            assert_eq!(judged(&seen, false), Outcome::Failed, "{seen}");
        }

        let canary = Canary::start().unwrap();
        assert!(!canary.was_reached());
        let _intruder = TcpStream::connect((Ipv4Addr::LOCALHOST, canary.port)).unwrap();
        canary.listener.set_nonblocking(false).unwrap();
        assert_eq!(judged(&sealed, canary.was_reached()), Outcome::Failed);
    }
}
