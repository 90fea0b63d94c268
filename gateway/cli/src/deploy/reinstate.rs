//! After a restore: one pending change for each group, holding the grants that it had.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bulkhead_grants::{
    Change, ChangeId, Deployment, Grant, GrantId, GroupName, Proposal, Requester,
};
use bulkhead_proto::gateway::v1::submit_change_request::Source;
use bulkhead_proto::gateway::v1::{self as pb, ChangeState, GrantState};

use crate::client::Client;
use crate::home::Home;

const REASON: &str = "Restored from a backup. Reject this if any of it has been revoked since.";

pub async fn propose(home: &Home) -> Result<Vec<ChangeId>> {
    let client = Client::connect(home, None).await?;
    reject_pending(&client).await?;

    let deployment = Deployment::load(&home.trust_dir())?.id;
    let mut proposed = Vec::new();
    for (group, grants) in restored_grants(&client).await? {
        let mut proposal = Proposal::new(
            Requester::Operator(client.identity().name().clone()),
            group,
            grants,
        );
        proposal.reason = REASON.to_owned();
        let change = Change::new(deployment.clone(), proposal)?;
        let source = Some(Source::Document(change.bytes().to_vec()));
        client
            .changes()
            .submit_change(pb::SubmitChangeRequest {
                source,
                ..Default::default()
            })
            .await?;
        proposed.push(change.id().clone());
    }
    Ok(proposed)
}

pub async fn secret_names(home: &Home) -> Result<Vec<String>> {
    let mut secrets = Client::connect(home, None).await?.secrets();
    let listed = secrets.list_secrets(pb::ListSecretsRequest {}).await?;
    let listed = listed.into_inner().secrets;
    Ok(listed.into_iter().map(|secret| secret.name).collect())
}

/// What was pending then is older than the restore, so approving it would have no effect.
async fn reject_pending(client: &Client) -> Result<()> {
    loop {
        let request = pb::ListChangesRequest {
            state: ChangeState::Pending.into(),
            ..Default::default()
        };
        let pending = client
            .changes()
            .list_changes(request)
            .await?
            .into_inner()
            .changes;
        if pending.is_empty() {
            return Ok(());
        }
        for change in pending {
            client
                .changes()
                .reject_change(pb::RejectChangeRequest { id: change.id })
                .await?;
        }
    }
}

/// Whole groups' grants only: a session's own are asked for again when it needs them.
async fn restored_grants(client: &Client) -> Result<BTreeMap<GroupName, Vec<Grant>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let mut request = pb::ListGrantsRequest {
        include_inactive: true,
        ..Default::default()
    };
    loop {
        let page = client
            .changes()
            .list_grants(request.clone())
            .await?
            .into_inner();
        for listed in page.grants {
            if listed.state() != GrantState::Restored
                || !listed.session_id.is_empty()
                || listed.uses_left == Some(0)
            {
                continue;
            }
            let id: GrantId = listed.id.parse()?;
            let reply = client
                .changes()
                .get_change(pb::GetChangeRequest {
                    id: id.change.to_string(),
                })
                .await?;
            let change = Change::parse(reply.into_inner().change.unwrap_or_default().document)?;
            ensure!(
                *change.id() == id.change,
                "the gateway sent another change than {}",
                id.change
            );
            let grant = change
                .proposal()
                .grants
                .get(id.index)
                .context("the gateway listed an unknown grant")?;
            let uses = grant
                .uses
                .map(|uses| uses.min(listed.uses_left.unwrap_or(uses)));
            groups
                .entry(change.proposal().group.clone())
                .or_default()
                .push(Grant {
                    uses,
                    ..grant.clone()
                });
        }
        if page.next_page_token.is_empty() {
            return Ok(groups);
        }
        request.page_token = page.next_page_token;
    }
}
