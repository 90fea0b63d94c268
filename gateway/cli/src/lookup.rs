//! Whole listings from pages, and whole ids from prefixes.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use bulkhead_client::{PAGE_SIZE, pages};
use bulkhead_grants::{ChangeId, GrantId, Invalid, SessionId};
use bulkhead_proto::gateway::v1 as pb;

use crate::client::Client;

/// How many candidates the error for an ambiguous prefix names.
const MAX_CANDIDATES: usize = 4;

pub async fn sessions(
    client: &Client,
    filter: pb::ListSessionsRequest,
) -> Result<Vec<pb::Session>> {
    let fetch = |page_token| {
        let request = pb::ListSessionsRequest {
            page_size: PAGE_SIZE,
            page_token,
            ..filter.clone()
        };
        async move {
            let page = client.sessions().list_sessions(request).await?.into_inner();
            Ok((page.sessions, page.next_page_token))
        }
    };
    Ok(pages(usize::MAX, fetch).await?)
}

/// The newest `limit` matches.
pub async fn changes(
    client: &Client,
    filter: pb::ListChangesRequest,
    limit: usize,
) -> Result<Vec<pb::Change>> {
    let fetch = |page_token| {
        let request = pb::ListChangesRequest {
            page_size: PAGE_SIZE.min(limit.try_into().unwrap_or(PAGE_SIZE)),
            page_token,
            ..filter.clone()
        };
        async move {
            let page = client.changes().list_changes(request).await?.into_inner();
            Ok((page.changes, page.next_page_token))
        }
    };
    Ok(pages(limit, fetch).await?)
}

/// An id as the user typed it: whole, or any start of one.
#[derive(Clone, Debug)]
pub struct Prefix(String);

impl FromStr for Prefix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let (digits, index) = text.split_once('.').unwrap_or((&text, "0"));
        let is_hex = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_hex || index.parse::<usize>().is_err() {
            return Err("an id is hex digits; give a whole one, or its start");
        }
        Ok(Self(text))
    }
}

impl Prefix {
    pub fn whole<Id: FromStr>(&self) -> Option<Id> {
        self.0.parse().ok()
    }

    pub async fn session(&self, client: &Client) -> Result<SessionId> {
        if let Some(id) = self.whole() {
            return Ok(id);
        }
        let filter = pb::ListSessionsRequest {
            id_prefix: self.0.clone(),
            ..Default::default()
        };
        let found = sessions(client, filter).await?;
        let ids = found.into_iter().map(|session| session.id);
        self.only("session", "session list", ids)
    }

    pub async fn change(&self, client: &Client) -> Result<ChangeId> {
        if let Some(id) = self.whole() {
            return Ok(id);
        }
        let filter = pb::ListChangesRequest {
            id_prefix: self.0.clone(),
            ..Default::default()
        };
        let found = changes(client, filter, MAX_CANDIDATES).await?;
        let ids = found.into_iter().map(|change| change.id);
        self.only("change", "change history", ids)
    }

    /// `3fa9.1` is grant 1 of the change that starts with `3fa9`.
    pub async fn grant(&self, client: &Client) -> Result<GrantId> {
        if let Some(id) = self.whole() {
            return Ok(id);
        }
        if let Some((change, index)) = self.0.split_once('.') {
            let change = Self(change.to_owned()).change(client).await?;
            let index = index.parse()?;
            return Ok(GrantId { change, index });
        }
        let filter = pb::ListGrantsRequest {
            include_inactive: true,
            ..Default::default()
        };
        let found = client.list_grants(filter).await?;
        self.only(
            "grant",
            "grant list",
            found.into_iter().map(|grant| grant.id),
        )
    }

    /// The gateway's filter is not taken on trust: the id must really start as the user said.
    fn only<Id: FromStr<Err = Invalid>>(
        &self,
        what: &str,
        listing: &str,
        ids: impl Iterator<Item = String>,
    ) -> Result<Id> {
        let matches = ids.filter(|id| id.starts_with(&self.0));
        let matches: Vec<_> = matches.take(MAX_CANDIDATES).collect();
        let Some(id) = matches.first() else {
            bail!("no {what} starts with {}; see `bulkhead {listing}`", self.0);
        };
        ensure!(
            matches.len() == 1,
            "more than one {what} starts with {}; give more of the id: {}",
            self.0,
            matches.join(", ")
        );
        Ok(id.parse()?)
    }
}

/// A request's field for an optional filter, where empty means everything.
pub fn filter(value: Option<&impl Display>) -> String {
    value.map(ToString::to_string).unwrap_or_default()
}

/// As [`filter`], for a session given by a prefix.
pub async fn session_filter(client: &Client, prefix: Option<&Prefix>) -> Result<String> {
    match prefix {
        Some(prefix) => Ok(prefix.session(client).await?.to_string()),
        None => Ok(String::new()),
    }
}
