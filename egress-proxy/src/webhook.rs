//! Tells the host's webhook that a change is waiting.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_grants::{ChangeId, GroupName, Kind};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use crate::api::Error;
use crate::dial::Protocol;
use crate::resolver::Resolver;
use crate::settings::HostUrl;
use crate::upstream::{Outbound, Pools};
use crate::{Proxy, content, lock};

const MAX_POSTS: usize = 20;
const WINDOW: Duration = Duration::from_secs(60);
const POST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Webhook {
    url: Option<HostUrl>,
    resolver: Resolver,
    recent: Mutex<VecDeque<Instant>>,
}

impl Webhook {
    pub fn new(url: Option<HostUrl>) -> Self {
        Self {
            url,
            resolver: Resolver::default(),
            recent: Mutex::default(),
        }
    }

    fn take_turn(&self) -> Result<(), Error> {
        let mut recent = lock(&self.recent);
        recent.retain(|posted| posted.elapsed() < WINDOW);
        if recent.len() >= MAX_POSTS {
            return Err(Error::WebhookBusy);
        }
        recent.push_back(Instant::now());
        Ok(())
    }
}

impl Proxy {
    /// Takes only parsed values, so that the message can hold no agent's words.
    pub(crate) async fn announce(
        &self,
        change: &ChangeId,
        group: &GroupName,
        kinds: &BTreeSet<Kind>,
    ) -> Result<(), Error> {
        let Some(url) = &self.webhook.url else {
            return Ok(());
        };
        self.webhook.take_turn()?;
        let kinds: Vec<_> = kinds.iter().map(|kind| kind.as_str()).collect();
        let kinds = if kinds.is_empty() {
            "removals".to_owned()
        } else {
            kinds.join(", ")
        };
        let text = format!(
            "A Bulkhead change for `{group}` is waiting ({kinds}). Review it with `bulkhead change show {change}`"
        );
        let posting = self.post(url, serde_json::json!({ "text": text }).to_string());
        // The causes name the URL's host, so they are left out.
        match tokio::time::timeout(POST_TIMEOUT, posting).await {
            Ok(Some(status)) if status.is_success() => Ok(()),
            Ok(Some(status)) => Err(Error::Webhook(format!("answered {status}"))),
            Ok(None) => Err(Error::Webhook("cannot be reached".to_owned())),
            Err(_) => Err(Error::Webhook("did not answer in time".to_owned())),
        }
    }

    async fn post(&self, url: &HostUrl, json: String) -> Option<StatusCode> {
        let destination = self
            .network
            .route_setting(url, &self.webhook.resolver)
            .await
            .ok()?;
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.extend(url.credentials.clone().map(|value| (AUTHORIZATION, value)));
        let outbound = Outbound {
            method: Method::POST,
            target: url.path.to_string(),
            headers,
            body: content::full(json.into()),
            newest: Protocol::Http1,
        };
        let reply = Pools::new(self.dialler.clone())
            .send(&destination, outbound)
            .await;
        reply.ok().map(|reply| reply.status())
    }
}
