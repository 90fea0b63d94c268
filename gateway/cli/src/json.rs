//! The gateway's messages as `--json` prints them: the protos' field names, enums as lower-case
//! words, RFC 3339 times, and `null` for an unset enum, time or message.

use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::time::from_proto;
use serde_json::{Value, json};

/// An enum's value without its prefix, in lower case. There is none for `UNSPECIFIED`.
pub trait Word: Copy {
    fn word(self) -> Option<String>;

    /// For a table's cell.
    fn text(self) -> String {
        self.word().unwrap_or_default()
    }
}

macro_rules! words {
    ($($name:ident),*) => {$(
        impl Word for pb::$name {
            fn word(self) -> Option<String> {
                let prefix = Self::Unspecified.as_str_name().strip_suffix("UNSPECIFIED")?;
                let word = self.as_str_name().strip_prefix(prefix)?;
                (self != Self::Unspecified).then(|| word.to_ascii_lowercase())
            }
        }
    )*};
}

words!(
    ChangeState,
    GrantState,
    MessageKind,
    Posture,
    RequesterKind,
    Role,
    Runtime,
    SessionState,
    StopReason,
    Workspace
);

pub fn time(time: Option<prost_types::Timestamp>) -> Option<String> {
    time.and_then(from_proto).map(|time| time.to_string())
}

pub fn session(session: &pb::Session) -> Value {
    let seconds = |span: prost_types::Duration| format!("{}s", span.seconds);
    json!({
        "id": session.id,
        "group": session.group,
        "state": session.state().word(),
        "runtime": session.runtime().word(),
        "workspace": session.workspace().word(),
        "image": session.image,
        "image_id": session.image_id,
        "limits": session.limits.map(|limits| json!({
            "memory_bytes": limits.memory_bytes,
            "disk_bytes": limits.disk_bytes,
            "millicpus": limits.millicpus,
            "processes": limits.processes,
            "lifetime": limits.lifetime.map(seconds),
            "idle": limits.idle.map(seconds),
        })),
        "created_by": session.created_by,
        "create_time": time(session.create_time),
        "stop_time": time(session.stop_time),
        "stop_reason": session.stop_reason().word(),
        "program": session.program,
        "exit": session.exit.map(|exit| json!({
            "code": exit.code,
            "signal": exit.signal,
            "out_of_memory": exit.out_of_memory,
        })),
    })
}

pub fn message(message: &pb::Message) -> Value {
    json!({
        "sequence": message.sequence,
        "kind": message.kind().word(),
        "text": message.text,
        "reply_to": message.reply_to,
        "ends_turn": message.ends_turn,
        "change_id": message.change_id,
        "create_time": time(message.create_time),
    })
}

pub fn grant(grant: &pb::Grant) -> Value {
    json!({
        "id": grant.id,
        "change_id": grant.change_id,
        "state": grant.state().word(),
        "group": grant.group,
        "session_id": grant.session_id,
        "kind": grant.kind,
        "summary": grant.summary,
        "rule": serde_json::from_str::<Value>(&grant.rule_json).ok(),
        "expire_time": time(grant.expire_time),
        "uses_left": grant.uses_left,
    })
}

pub fn secret(secret: &pb::Secret) -> Value {
    json!({
        "id": secret.name,
        "name": secret.name,
        "origins": secret.origins,
        "revision": secret.revision,
        "set_by": secret.set_by,
        "set_time": time(secret.set_time),
    })
}

pub fn record(record: &pb::AuditRecord) -> Value {
    json!({
        "sequence": record.sequence,
        "time": time(record.time),
        "kind": record.kind,
        "service": record.service,
        "operator": record.operator,
        "group": record.group,
        "session_id": record.session_id,
        "details": record.details,
        "trace_id": record.trace_id,
        "hash": record.hash,
    })
}

pub fn usage(usage: &pb::Usage) -> Value {
    json!({
        "session_id": usage.session_id,
        "group": usage.group,
        "model": usage.model,
        "requests": usage.requests,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "estimated_requests": usage.estimated_requests,
    })
}

pub fn status(status: &pb::GetStatusResponse) -> Value {
    let service = |service: &pb::ServiceHealth| json!({ "name": service.name, "ready": service.ready, "problem": service.problem });
    json!({
        "deployment_id": status.deployment_id,
        "posture": status.posture().word(),
        "version": status.version,
        "operator": status.operator,
        "role": status.role().word(),
        "quorum": status.quorum,
        "engine": status.engine.as_ref().map(|engine| json!({
            "version": engine.version,
            "api_version": engine.api_version,
            "default_runtime": engine.default_runtime().word(),
            "runtimes": engine.runtimes().map(Word::word).collect::<Value>(),
            "user_namespace": engine.user_namespace,
        })),
        "services": status.services.iter().map(service).collect::<Value>(),
        "pool": status.pool.as_ref().map(|pool| json!({
            "size": pool.size,
            "groups": pool.groups.iter().map(|entry| json!({
                "group": entry.group,
                "runtime": entry.runtime().word(),
                "ready": entry.ready,
            })).collect::<Value>(),
        })),
    })
}
