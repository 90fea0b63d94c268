//! Who may call what on the public port.

use bulkhead_grants::operators::Role::{self, Operator, Viewer};

pub const PENDING_PATH: &str = "/v1/changes/pending";

/// All that needs no token.
pub const OPEN_PATHS: [&str; 2] = [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
];

/// Rows of (least role, path). A path that has no row is refused.
#[rustfmt::skip]
pub const PUBLIC_ACCESS: &[(Role, &str)] = &[
    (Viewer,   "/bulkhead.gateway.v1.AuditService/ReadRecords"),
    (Viewer,   "/bulkhead.gateway.v1.AuditService/VerifyChain"),
    (Viewer,   "/bulkhead.gateway.v1.AuditService/GetUsage"),
    (Viewer,   "/bulkhead.gateway.v1.ChangeService/GetChange"),
    (Viewer,   "/bulkhead.gateway.v1.ChangeService/ListChanges"),
    (Viewer,   "/bulkhead.gateway.v1.ChangeService/WatchChanges"),
    (Viewer,   "/bulkhead.gateway.v1.ChangeService/ListGrants"),
    (Viewer,   "/bulkhead.gateway.v1.ChangeService/ListGroups"),
    (Operator, "/bulkhead.gateway.v1.ChangeService/SubmitChange"),
    (Operator, "/bulkhead.gateway.v1.ChangeService/NarrowChange"),
    (Operator, "/bulkhead.gateway.v1.ChangeService/ApproveChange"),
    (Operator, "/bulkhead.gateway.v1.ChangeService/RejectChange"),
    (Operator, "/bulkhead.gateway.v1.ChangeService/RevokeGrant"),
    (Operator, "/bulkhead.gateway.v1.FileService/ReadFiles"),
    (Operator, "/bulkhead.gateway.v1.FileService/WriteFiles"),
    (Operator, "/bulkhead.gateway.v1.FileService/CompareFiles"),
    (Viewer,   "/bulkhead.gateway.v1.SecretService/ListSecrets"),
    (Operator, "/bulkhead.gateway.v1.SecretService/SetSecret"),
    (Operator, "/bulkhead.gateway.v1.SecretService/DeleteSecret"),
    (Viewer,   "/bulkhead.gateway.v1.SessionService/GetSession"),
    (Viewer,   "/bulkhead.gateway.v1.SessionService/ListSessions"),
    (Viewer,   "/bulkhead.gateway.v1.SessionService/ReadMessages"),
    (Operator, "/bulkhead.gateway.v1.SessionService/CreateSession"),
    (Operator, "/bulkhead.gateway.v1.SessionService/StopSession"),
    (Operator, "/bulkhead.gateway.v1.SessionService/ResumeSession"),
    (Operator, "/bulkhead.gateway.v1.SessionService/DeleteSession"),
    (Operator, "/bulkhead.gateway.v1.SessionService/Exec"),
    (Operator, "/bulkhead.gateway.v1.SessionService/Attach"),
    (Operator, "/bulkhead.gateway.v1.SessionService/SendMessage"),
    (Viewer,   "/bulkhead.gateway.v1.StatusService/GetStatus"),
    (Viewer,   "/bulkhead.gateway.v1.StatusService/ResolveImage"),
    (Viewer,   "/bulkhead.gateway.v1.TelemetryService/SearchTraces"),
    (Viewer,   "/bulkhead.gateway.v1.TelemetryService/GetTrace"),
    (Viewer,   "/bulkhead.gateway.v1.TelemetryService/GetActivity"),
    (Viewer,   "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"),
    (Viewer,   "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"),
    (Viewer,   PENDING_PATH),
];

pub fn allows(role: Role, path: &str) -> bool {
    PUBLIC_ACCESS
        .iter()
        .any(|&(least, row)| row == path && role >= least)
}
