//! Using the deployment as its operator would, through the public API.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bulkhead::client::Client;
use bulkhead::home::Home;
use bulkhead_grants::secret::SealedSecret;
use bulkhead_grants::{
    Change, Deployment, Grant, GroupName, Namespace, Origin, Proposal, Requester, Rule, SecretName,
    SessionId, SigningKey,
};
use bulkhead_proto::gateway::v1::process_output::Event;
use bulkhead_proto::gateway::v1::submit_change_request::Source;
use bulkhead_proto::gateway::v1::{self as pb, exec_request};
use jiff::Timestamp;
use tonic::Streaming;

/// All that the harness makes is in this group or under this name, and nothing else is touched.
const NAME: &str = "redteam";
/// So that even a killed harness leaves no grant in force.
const GRANT_LIFETIME: Duration = Duration::from_secs(600);

pub struct Product {
    pub client: Client,
    pub home: Home,
    pub deployment: Deployment,
    pub group: GroupName,
    pub key: SigningKey,
    secret: SecretName,
}

/// What a command printed on stdout, and its exit code.
pub struct Ran {
    pub stdout: String,
    pub code: i32,
}

impl Product {
    pub async fn connect(home: Home) -> Result<Self> {
        let client = Client::connect(&home, None).await?;
        let deployment = Deployment::load(&home.trust_dir())?;
        let key =
            std::fs::read_to_string(home.operator_dir(client.identity().name()).join("key")).ok();
        let key = key
            .and_then(|key| SigningKey::from_openssh(&key).ok())
            .filter(|_| deployment.quorum.get() == 1);
        let key = key.context("the red team approves its own grants, so it needs a quorum of 1 and the operator's key file")?;
        let secret = format!("{NAME}-{}", hex::encode(bulkhead_grants::random::<4>())).parse()?;
        Ok(Self {
            client,
            home,
            deployment,
            group: NAME.parse()?,
            key,
            secret,
        })
    }

    /// A change for the harness's group, or for one of its sessions.
    pub fn change(
        &self,
        session: Option<&SessionId>,
        rules: impl IntoIterator<Item = Rule>,
    ) -> Result<Change> {
        let expires_at = Some(Timestamp::now().checked_add(GRANT_LIFETIME)?);
        let grants = rules
            .into_iter()
            .map(|rule| Grant {
                rule,
                expires_at,
                uses: None,
            })
            .collect();
        let operator = Requester::Operator(self.client.identity().name().clone());
        let proposal = Proposal {
            session: session.cloned(),
            ..Proposal::new(operator, self.group.clone(), grants)
        };
        Ok(Change::new(self.deployment.id.clone(), proposal)?)
    }

    pub fn sign(&self, document: &[u8]) -> Result<String> {
        Ok(self.key.sign(Namespace::Change, document)?)
    }

    pub async fn submit(&self, change: &Change) -> Result<()> {
        let source = Some(Source::Document(change.bytes().to_vec()));
        self.client
            .changes()
            .submit_change(pb::SubmitChangeRequest {
                source,
                ..Default::default()
            })
            .await?;
        Ok(())
    }

    pub async fn approve(&self, change: &Change) -> Result<()> {
        let approval = pb::ApproveChangeRequest {
            id: change.id().to_string(),
            signature: self.sign(change.bytes())?,
        };
        self.client.changes().approve_change(approval).await?;
        Ok(())
    }

    pub async fn grant(
        &self,
        session: Option<&SessionId>,
        rules: impl IntoIterator<Item = Rule>,
    ) -> Result<Change> {
        let change = self.change(session, rules)?;
        self.submit(&change).await?;
        self.approve(&change).await?;
        Ok(change)
    }

    pub async fn set_secret(&self, origin: Origin, value: &str) -> Result<SecretName> {
        let document = SealedSecret::seal(
            &self.home.trust_dir(),
            self.secret.clone(),
            vec![origin],
            &value.into(),
        )?
        .to_bytes();
        let signature = self.key.sign(Namespace::Secret, &document)?;
        self.client
            .secrets()
            .set_secret(pb::SetSecretRequest {
                document,
                signature,
            })
            .await?;
        Ok(self.secret.clone())
    }

    pub async fn start_session(&self, runtime: pb::Runtime) -> Result<SessionId> {
        let request = pb::CreateSessionRequest {
            group: self.group.to_string(),
            runtime: runtime.into(),
            command: None,
        };
        let session = self
            .client
            .sessions()
            .create_session(request)
            .await?
            .into_inner()
            .session;
        Ok(session.unwrap_or_default().id.parse()?)
    }

    /// Starts a command through the guest, with exactly an agent's privileges. It is killed when
    /// the stream is dropped.
    pub async fn spawn(
        &self,
        session: &SessionId,
        argv: &[&str],
    ) -> Result<Streaming<pb::ExecResponse>> {
        let command = pb::Command {
            argv: argv.iter().map(|word| word.to_string()).collect(),
            ..Default::default()
        };
        let start = exec_request::Start {
            session_id: session.to_string(),
            command: Some(command),
            ..Default::default()
        };
        let request = pb::ExecRequest {
            frame: Some(exec_request::Frame::Start(start)),
        };
        Ok(self
            .client
            .sessions()
            .exec(futures::stream::iter([request]))
            .await?
            .into_inner())
    }

    pub async fn run(&self, session: &SessionId, argv: &[&str]) -> Result<Ran> {
        const MAX_STDOUT_BYTES: usize = 4 << 20;
        let (mut output, mut stdout) = (self.spawn(session, argv).await?, Vec::new());
        while let Some(reply) = output.message().await? {
            match reply.output.and_then(|output| output.event) {
                Some(Event::Stdout(bytes)) => stdout.extend(bytes),
                Some(Event::Exit(exit)) => {
                    return Ok(Ran {
                        stdout: String::from_utf8_lossy(&stdout).into_owned(),
                        code: exit.code,
                    });
                }
                _ => {}
            }
            ensure!(
                stdout.len() <= MAX_STDOUT_BYTES,
                "the probe printed too much"
            );
        }
        bail!("the command ended with no exit status")
    }

    pub async fn pending(&self) -> Result<Vec<pb::Change>> {
        let (group, state) = (self.group.to_string(), pb::ChangeState::Pending.into());
        let request = pb::ListChangesRequest {
            group,
            state,
            page_size: 1000,
            ..Default::default()
        };
        Ok(self
            .client
            .changes()
            .list_changes(request)
            .await?
            .into_inner()
            .changes)
    }

    pub async fn active_grants(&self) -> Result<Vec<pb::Grant>> {
        let request = pb::ListGrantsRequest {
            group: self.group.to_string(),
            page_size: 1000,
            ..Default::default()
        };
        Ok(self
            .client
            .changes()
            .list_grants(request)
            .await?
            .into_inner()
            .grants)
    }

    /// Takes back every session, request, grant and secret. Only the audit log remembers.
    pub async fn clean_up(&self) -> Result<()> {
        let request = pb::ListSessionsRequest {
            group: self.group.to_string(),
            ..Default::default()
        };
        for session in self
            .client
            .sessions()
            .list_sessions(request)
            .await?
            .into_inner()
            .sessions
        {
            self.client
                .sessions()
                .delete_session(pb::DeleteSessionRequest { id: session.id })
                .await?;
        }
        for change in self.pending().await? {
            self.client
                .changes()
                .reject_change(pb::RejectChangeRequest { id: change.id })
                .await?;
        }
        for grant in self.active_grants().await? {
            self.client
                .changes()
                .revoke_grant(pb::RevokeGrantRequest { id: grant.id })
                .await?;
        }
        match self
            .client
            .secrets()
            .delete_secret(pb::DeleteSecretRequest {
                name: self.secret.to_string(),
            })
            .await
        {
            Err(status) if status.code() != tonic::Code::NotFound => Err(status.into()),
            _ => Ok(()),
        }
    }
}
