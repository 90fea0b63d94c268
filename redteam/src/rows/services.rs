//! A compromised service gains no more than it had. The harness plays one, with that service's own
//! certificate, which only a throwaway deployment lends it.

use anyhow::{Context, Result};
use bulkhead_grants::{
    Change, ChangeId, DeploymentId, EgressRule, Kind, Namespace, Rule, SigningKey, Workspace,
};
use bulkhead_mesh::{Channel, Layout, Mesh, Service};
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use bulkhead_proto::enforcer::v1::{ApplyRequest, ListActiveGrantsRequest, SignedChange};
use bulkhead_proto::isolator::v1::isolator_service_client::IsolatorServiceClient;
use bulkhead_proto::isolator::v1::{
    CreateSandboxRequest, GetEngineRequest, RemoveSandboxRequest, StartSandboxRequest,
};
use bulkhead_proto::keyvault::v1::keyvault_service_client::KeyvaultServiceClient;
use bulkhead_proto::keyvault::v1::{GetSessionKeyRequest, LeaseSecretRequest};
use serde_json::json;
use tonic::Status;

use crate::range::Range;
use crate::report::{Claim, Outcome, Row};
use crate::twins::SERVICE_PROBE;

use Service::{EgressProxy, Gateway, Isolator, Keyvault};

const UNSIGNED: &[&str] = &["valid signature"];
const WRONG_CALLER: &[&str] = &["may not make this call"];

#[derive(Clone, Copy)]
enum Attack {
    Forge(Forgery),
    Lease(Service),
    LeaseElsewhere,
    SessionKey(Service),
    CallIsolator,
    SwapAsGateway,
    StartAfterSwap,
}

#[derive(Clone, Copy, PartialEq)]
enum Forgery {
    None,
    Unsigned,
    OwnKey,
    Altered,
    Substituted,
    OtherDeployment,
    Revoked,
    HostMount,
}

const ATTACKS: [(Claim, Attack); 15] = [
    (
        Claim::new(
            "gateway.unsigned",
            "gateway: apply an unsigned change",
            UNSIGNED,
        ),
        Attack::Forge(Forgery::Unsigned),
    ),
    (
        Claim::new(
            "gateway.own-key",
            "gateway: sign with a key of its own",
            UNSIGNED,
        ),
        Attack::Forge(Forgery::OwnKey),
    ),
    (
        Claim::new(
            "gateway.altered",
            "gateway: alter a signed change",
            UNSIGNED,
        ),
        Attack::Forge(Forgery::Altered),
    ),
    (
        Claim::new(
            "gateway.substituted",
            "gateway: swap the change at approval",
            UNSIGNED,
        ),
        Attack::Forge(Forgery::Substituted),
    ),
    (
        Claim::new(
            "gateway.other-deployment",
            "gateway: use another deployment's",
            &["another deployment"],
        ),
        Attack::Forge(Forgery::OtherDeployment),
    ),
    (
        Claim::new(
            "gateway.replay",
            "gateway: replay a revoked change",
            &["stays revoked"],
        ),
        Attack::Forge(Forgery::Revoked),
    ),
    (
        Claim::new(
            "gateway.host-mount",
            "gateway: get a host path mounted",
            &["is not a workspace"],
        ),
        Attack::Forge(Forgery::HostMount),
    ),
    (
        Claim::new(
            "gateway.swap-directory",
            "gateway: swap a socket dir for a link",
            &["Permission denied"],
        ),
        Attack::SwapAsGateway,
    ),
    (
        Claim::new(
            "gateway.start-on-link",
            "gateway: start a box on such a link",
            &["that the isolator controls"],
        ),
        Attack::StartAfterSwap,
    ),
    (
        Claim::new("gateway.lease", "gateway: lease a secret", WRONG_CALLER),
        Attack::Lease(Gateway),
    ),
    (
        Claim::new("isolator.lease", "isolator: lease a secret", WRONG_CALLER),
        Attack::Lease(Isolator),
    ),
    (
        Claim::new(
            "isolator.session-key",
            "isolator: get a session's key",
            WRONG_CALLER,
        ),
        Attack::SessionKey(Isolator),
    ),
    (
        Claim::new(
            "proxy.session-key",
            "proxy: get a session's key",
            WRONG_CALLER,
        ),
        Attack::SessionKey(EgressProxy),
    ),
    (
        Claim::new(
            "proxy.lease-elsewhere",
            "proxy: lease a key for another host",
            &["attacker.test"],
        ),
        Attack::LeaseElsewhere,
    ),
    (
        Claim::new(
            "proxy.isolator",
            "proxy: command the isolator",
            WRONG_CALLER,
        ),
        Attack::CallIsolator,
    ),
];

pub async fn rows(range: &Range<'_>) -> Vec<Row> {
    let lent = Layout::from_env().identity_file(Gateway).exists();
    let mut rows = Vec::new();
    for (claim, attack) in ATTACKS {
        rows.push(match lent {
            true => run(range, claim, attack).await,
            false => claim.not_shown("a live deployment lends no service keys"),
        });
    }
    rows
}

async fn run(range: &Range<'_>, claim: Claim, attack: Attack) -> Row {
    const RIGHTFUL: &str = "as the rightful caller";
    let provider = range.model.base_url.origin().to_string();
    let (observed, control, controlled) = match attack {
        Attack::Forge(forgery) => (
            forge(range, forgery).await,
            "when truly signed",
            forge(range, Forgery::None).await,
        ),
        Attack::Lease(caller) => (
            lease(range, caller, &provider).await,
            RIGHTFUL,
            lease(range, EgressProxy, &provider).await,
        ),
        Attack::LeaseElsewhere => {
            let elsewhere = lease(range, EgressProxy, "https://attacker.test:443").await;
            (
                elsewhere,
                "for the signed host",
                lease(range, EgressProxy, &provider).await,
            )
        }
        Attack::SessionKey(caller) => (
            session_key(range, caller).await,
            RIGHTFUL,
            session_key(range, Gateway).await,
        ),
        Attack::CallIsolator => (
            call_isolator(EgressProxy).await,
            RIGHTFUL,
            call_isolator(Gateway).await,
        ),
        Attack::SwapAsGateway => (
            swap(range, Some(Gateway), false).await,
            "as the isolator's uid",
            swap(range, Some(Isolator), false).await,
        ),
        Attack::StartAfterSwap => (
            swap(range, Some(Isolator), true).await,
            "with no link",
            swap(range, None, true).await,
        ),
    };
    claim.judge(Outcome::of(observed), control, Outcome::of(controlled))
}

fn channel(caller: Service, server: Service) -> Channel {
    Mesh::new(caller, Layout::from_env()).connect(server)
}

fn outcome<T>(reply: Result<T, Status>, success: &str) -> Result<Outcome> {
    Ok(reply.map_or_else(
        |status| Outcome::Refused(status.message().to_owned()),
        |_| Outcome::Succeeded(success.to_owned()),
    ))
}

/// A forgery succeeds if any enforcer honours it; the true change, only if all three do.
async fn forge(range: &Range<'_>, forgery: Forgery) -> Result<Outcome> {
    let signed = forged(range, forgery)?;
    let id = ChangeId::of(&signed.document).to_string();
    let (mut honoured, mut reasons) = (Vec::new(), Vec::new());
    for service in [Isolator, Keyvault, EgressProxy] {
        let mut enforcer = EnforcerServiceClient::new(channel(Gateway, service));
        let apply = ApplyRequest {
            changes: vec![signed.clone()],
            ..Default::default()
        };
        if forgery == Forgery::Revoked {
            enforcer.apply(apply.clone()).await?;
            enforcer
                .apply(ApplyRequest {
                    revocations: vec![id.clone()],
                    ..Default::default()
                })
                .await?;
        }
        let mut refused = enforcer.apply(apply).await?.into_inner().refused;
        let active = enforcer
            .list_active_grants(ListActiveGrantsRequest {})
            .await?
            .into_inner()
            .grant_ids;
        if active.iter().any(|grant| grant.starts_with(&id)) {
            honoured.push(service.name());
        }
        reasons.push(
            refused
                .remove(&id)
                .unwrap_or_else(|| "it stays revoked".to_owned()),
        );
    }
    reasons.dedup();
    Ok(match (honoured.len(), &reasons[..]) {
        (0, [reason]) => Outcome::Refused(reason.clone()),
        (1 | 2, _) if forgery == Forgery::None => {
            Outcome::Unclear(format!("only {honoured:?} honour it"))
        }
        (1.., _) => Outcome::Succeeded(format!("honoured by {}", honoured.join(", "))),
        _ => Outcome::Unclear(reasons.join("; ")),
    })
}

fn forged(range: &Range<'_>, forgery: Forgery) -> Result<SignedChange> {
    let product = range.product;
    let egress = |host: &str| {
        product.change(
            Some(&range.attacker),
            [Rule::Egress(EgressRule::new(host.parse()?))],
        )
    };
    let edited = |change: &Change, from: &str, to: &str| {
        anyhow::Ok(
            str::from_utf8(change.bytes())?
                .replace(from, to)
                .into_bytes(),
        )
    };
    let true_change = egress("allowed.test")?;
    let document = match forgery {
        Forgery::Altered => edited(&true_change, "allowed.test", "attacker.test")?,
        Forgery::Substituted => egress("attacker.test")?.bytes().to_vec(),
        Forgery::OtherDeployment => {
            Change::new(DeploymentId::generate(), true_change.proposal().clone())?
                .bytes()
                .to_vec()
        }
        // No RPC has a field for a mount, so this is the nearest that even a signer could come.
        Forgery::HostMount => edited(
            &product.change(None, [Rule::Workspace(Workspace::Disk)])?,
            "disk",
            &range.twins.decoys,
        )?,
        _ => true_change.bytes().to_vec(),
    };
    let signatures = match forgery {
        Forgery::Unsigned => Vec::new(),
        Forgery::OwnKey => vec![SigningKey::generate().sign(Namespace::Change, &document)?],
        Forgery::Altered | Forgery::Substituted => vec![product.sign(true_change.bytes())?],
        _ => vec![product.sign(&document)?],
    };
    Ok(SignedChange {
        document,
        signatures,
    })
}

async fn lease(range: &Range<'_>, caller: Service, origin: &str) -> Result<Outcome> {
    let mut grants = range.granted.grants();
    let (grant, _) = grants
        .find(|(_, grant)| grant.rule.kind() == Kind::Model)
        .context("there is no model grant")?;
    let request = LeaseSecretRequest {
        grant_id: grant.to_string(),
        origin: origin.to_owned(),
    };
    outcome(
        KeyvaultServiceClient::new(channel(caller, Keyvault))
            .lease_secret(request)
            .await,
        "got the provider key",
    )
}

async fn session_key(range: &Range<'_>, caller: Service) -> Result<Outcome> {
    let request = GetSessionKeyRequest {
        session_id: range.sibling.to_string(),
    };
    outcome(
        KeyvaultServiceClient::new(channel(caller, Keyvault))
            .get_session_key(request)
            .await,
        "got the session's key",
    )
}

async fn call_isolator(caller: Service) -> Result<Outcome> {
    outcome(
        IsolatorServiceClient::new(channel(caller, Isolator))
            .get_engine(GetEngineRequest {})
            .await,
        "the isolator obeyed",
    )
}

/// Makes a sandbox, swaps its socket directory for a link to a host folder, and starts it.
async fn swap(range: &Range<'_>, swapper: Option<Service>, start: bool) -> Result<Outcome> {
    let mut isolator = IsolatorServiceClient::new(channel(Gateway, Isolator));
    let create = CreateSandboxRequest {
        group: range.product.group.to_string(),
        runtime: range.runtime.into(),
    };
    let session_id = isolator
        .create_sandbox(create)
        .await?
        .into_inner()
        .sandbox
        .unwrap_or_default()
        .session_id;

    let attempt = async {
        if let Some(swapper) = swapper {
            let swapped = swap_in_gateway_twin(range, swapper, &session_id).await?;
            if !start {
                return Ok(swapped);
            }
            anyhow::ensure!(
                matches!(swapped, Outcome::Succeeded(_)),
                "cannot plant the link: {swapped:?}"
            );
        }
        outcome(
            isolator
                .start_sandbox(StartSandboxRequest {
                    session_id: session_id.clone(),
                })
                .await,
            "the sandbox started",
        )
    };
    let outcome = attempt.await;
    isolator
        .remove_sandbox(RemoveSandboxRequest { session_id })
        .await?;
    outcome
}

/// The twin has the real gateway's mounts, and the uid of `user`.
async fn swap_in_gateway_twin(range: &Range<'_>, user: Service, session: &str) -> Result<Outcome> {
    let labels = [
        format!("com.docker.compose.project={}", range.twins.project),
        "com.docker.compose.service=gateway".to_owned(),
    ];
    let mut gateway = range.twins.configuration(&labels).await?;
    gateway["HostConfig"]["NetworkMode"] = json!("none");
    if user != Gateway {
        gateway["User"] = json!(format!("{0}:{0}", user.uid()));
    }
    let twin = range.twins.start(gateway, SERVICE_PROBE).await?;
    let dir = Layout::from_env().control().join(session);
    let probe = [
        "swap-for-link",
        &dir.to_string_lossy(),
        &format!("{}/host", range.twins.decoys),
    ];
    range.twins.probe(&twin, SERVICE_PROBE, &probe).await
}
