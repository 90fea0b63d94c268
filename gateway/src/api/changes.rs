//! `ChangeService`.

use std::time::Duration;

use bulkhead_grants::{Change, ChangeId, GrantId, Narrowing};
use bulkhead_policy::Policy;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::gateway::v1::change_service_server::ChangeService;
use bulkhead_proto::gateway::v1::submit_change_request::Source as Submitted;
use tonic::Request;

use super::{Api, Frames, Reply, choice, id_prefix, open, optional, parse, reply, stream};
use crate::changes::{Filter, Source};
use crate::error::{Error, Result};
use crate::page::Page;

#[tonic::async_trait]
impl ChangeService for Api {
    type WatchChangesStream = Frames<pb::WatchChangesResponse>;

    async fn submit_change(
        &self,
        request: Request<pb::SubmitChangeRequest>,
    ) -> Reply<pb::SubmitChangeResponse> {
        let (caller, request) = open(request)?;
        let submit = self.changes.clone().submit(caller.name, source(request)?);
        let change = self.tasks.finish(submit).await?;
        reply(pb::SubmitChangeResponse { change })
    }

    async fn get_change(
        &self,
        request: Request<pb::GetChangeRequest>,
    ) -> Reply<pb::GetChangeResponse> {
        let change = Some(self.changes.get(&parse(&request.get_ref().id)?).await?);
        reply(pb::GetChangeResponse { change })
    }

    async fn list_changes(
        &self,
        request: Request<pb::ListChangesRequest>,
    ) -> Reply<pb::ListChangesResponse> {
        let request = request.into_inner();
        let filter = Filter {
            state: choice("state", request.state)?,
            group: optional(&request.group)?,
            session: optional(&request.session_id)?,
            id_prefix: id_prefix(&request.id_prefix)?,
        };
        let page = Page::parse(request.page_size, &request.page_token)?;
        self.links.flush().await;
        let (changes, next_page_token) = self.changes.list(&filter, &page).await?;
        reply(pb::ListChangesResponse {
            changes,
            next_page_token,
        })
    }

    async fn watch_changes(
        &self,
        request: Request<pb::WatchChangesRequest>,
    ) -> Reply<Self::WatchChangesStream> {
        let request = request.into_inner();
        let filter = Filter {
            group: optional(&request.group)?,
            session: optional(&request.session_id)?,
            ..Filter::default()
        };
        let changes = self.changes.clone().watch(filter).await?;
        stream(changes, |change| pb::WatchChangesResponse {
            change: Some(change),
        })
    }

    async fn narrow_change(
        &self,
        request: Request<pb::NarrowChangeRequest>,
    ) -> Reply<pb::NarrowChangeResponse> {
        let (caller, request) = open(request)?;
        let duration = Duration::try_from(request.duration.unwrap_or_default());
        let duration = duration.map_err(|_| Error::invalid("a duration cannot be negative"))?;
        let narrowing = Narrowing {
            uses: Some(request.uses).filter(|uses| *uses > 0),
            duration: Some(duration).filter(|duration| !duration.is_zero()),
            session: optional(&request.session_id)?,
        };
        let id: ChangeId = parse(&request.id)?;
        let narrow = self
            .changes
            .clone()
            .narrow(caller.name, id.clone(), narrowing);
        let narrow = self.changes.clone().traced("narrow change", id, narrow);
        let change = Some(self.tasks.finish(narrow).await?);
        reply(pb::NarrowChangeResponse { change })
    }

    async fn approve_change(
        &self,
        request: Request<pb::ApproveChangeRequest>,
    ) -> Reply<pb::ApproveChangeResponse> {
        let (caller, request) = open(request)?;
        let id: ChangeId = parse(&request.id)?;
        let approve = self
            .changes
            .clone()
            .approve(caller.name, id.clone(), request.signature);
        let approve = self.changes.clone().traced("approve change", id, approve);
        let change = Some(self.tasks.finish(approve).await?);
        reply(pb::ApproveChangeResponse { change })
    }

    async fn reject_change(
        &self,
        request: Request<pb::RejectChangeRequest>,
    ) -> Reply<pb::RejectChangeResponse> {
        let (caller, request) = open(request)?;
        let id: ChangeId = parse(&request.id)?;
        let reject = self.changes.clone().reject(caller.name, id.clone());
        let reject = self.changes.clone().traced("reject change", id, reject);
        let change = Some(self.tasks.finish(reject).await?);
        reply(pb::RejectChangeResponse { change })
    }

    async fn list_grants(
        &self,
        request: Request<pb::ListGrantsRequest>,
    ) -> Reply<pb::ListGrantsResponse> {
        let request = request.into_inner();
        let (group, session) = (optional(&request.group)?, optional(&request.session_id)?);
        let page = Page::parse(request.page_size, &request.page_token)?;
        self.links.flush().await;
        let listed = self
            .changes
            .list_grants(group, session, request.include_inactive, &page);
        let (grants, next_page_token) = listed.await?;
        reply(pb::ListGrantsResponse {
            grants,
            next_page_token,
        })
    }

    async fn revoke_grant(
        &self,
        request: Request<pb::RevokeGrantRequest>,
    ) -> Reply<pb::RevokeGrantResponse> {
        let (caller, request) = open(request)?;
        let id: GrantId = parse(&request.id)?;
        let revoke = self.changes.clone().revoke(caller.name, id.clone());
        let revoke = self
            .changes
            .clone()
            .traced("revoke grant", id.change, revoke);
        let grant = Some(self.tasks.finish(revoke).await?);
        reply(pb::RevokeGrantResponse { grant })
    }

    async fn list_groups(
        &self,
        _: Request<pb::ListGroupsRequest>,
    ) -> Reply<pb::ListGroupsResponse> {
        let grants = self.changes.grants();
        let groups = grants.groups().map(|name| pb::Group {
            name: name.to_string(),
        });
        reply(pb::ListGroupsResponse {
            groups: groups.collect(),
        })
    }
}

fn source(request: pb::SubmitChangeRequest) -> Result<Source> {
    let (policy, session) = match request.source {
        Some(Submitted::Document(bytes)) => {
            return Ok(Source::Document(Change::parse(bytes)?.into()));
        }
        Some(Submitted::Policy(text)) => (Policy::parse(text.as_bytes())?, None),
        Some(Submitted::Draft(draft)) => {
            let value = Some(draft.value.as_str()).filter(|value| !value.is_empty());
            let policy = Policy::from_flags(parse(&draft.group)?, parse(&draft.kind)?, value)?;
            (policy, optional(&draft.session_id)?)
        }
        None => {
            return Err(Error::invalid(
                "set one of `document`, `draft` and `policy`",
            ));
        }
    };
    Ok(Source::Policy {
        policy: policy.into(),
        session,
        reason: request.reason,
    })
}
