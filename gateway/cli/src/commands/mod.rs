//! One module for each command, and the little that they share.

pub mod audit;
pub mod change;
pub mod chat;
pub mod dashboard;
pub mod files;
pub mod grant;
pub mod group;
pub mod logs;
pub mod operator;
pub mod preset;
pub mod run;
pub mod secret;
pub mod session;
pub mod status;
pub mod usage;
mod verify;
pub mod when;

use std::fmt::Display;

use anyhow::Result;
use bulkhead_grants::{Deployment, OperatorName, Trust};
use serde_json::Value;

use crate::client::Client;
use crate::home::Home;
use crate::output;

/// The deployment, and the global flags.
pub struct App {
    pub home: Home,
    pub by: Option<OperatorName>,
    pub json: bool,
}

impl App {
    async fn connect(&self) -> Result<Client> {
        Client::connect(&self.home, self.by.as_ref()).await
    }

    /// As [`Self::connect`], for a command that reads changes.
    async fn connect_to_review(&self) -> Result<Client> {
        let client = self.connect().await?;
        Ok(client.of_deployment(Deployment::load(&self.home.trust_dir())?.id))
    }

    /// The deployment's id and approvers, from the host and never from the gateway.
    fn trust(&self) -> Result<Trust> {
        Ok(Trust::load(&self.home.trust_dir())?)
    }

    /// Prints what a command did, as a sentence or as JSON.
    fn report(&self, sentence: impl Display, json: Value) -> Result<()> {
        if self.json {
            return output::json(&json);
        }
        output::line(sentence)
    }
}

/// A part of a reply that protobuf lets the gateway leave out, though the API does not.
pub fn required<T>(part: Option<T>) -> Result<T> {
    Ok(bulkhead_client::required(part)?)
}
