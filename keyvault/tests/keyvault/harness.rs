//! A deployment with one keyvault, and short forms of its calls.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use bulkhead_grants::{Change, EgressRule, Grant, Posture, Rule, SessionId, Trust};
use bulkhead_mesh::{Channel, Database, Service};
use bulkhead_proto::gateway::v1::Secret;
use bulkhead_proto::keyvault::v1 as pb;
use bulkhead_proto::keyvault::v1::keyvault_service_client::KeyvaultServiceClient;
use bulkhead_testkit::Fixture;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

pub const ORIGIN: &str = "https://api.example.test:443";
pub const CANARY: &str = "canary-7f3a9c-value";

pub type Signed = (Vec<u8>, String);

pub struct Keyvault {
    pub fixture: Fixture,
    running: Option<(CancellationToken, JoinHandle<anyhow::Result<()>>)>,
}

impl Keyvault {
    pub fn stopped() -> Self {
        Self {
            fixture: Fixture::new(Posture::Hardened),
            running: None,
        }
    }

    pub async fn started() -> Self {
        let mut keyvault = Self::stopped();
        keyvault.start().await;
        keyvault
    }

    /// Running, with the secret `github` set to [`CANARY`] and a grant, whose id this returns.
    pub async fn with_secret() -> (Self, String) {
        let keyvault = Self::started().await;
        keyvault.set("github", CANARY).await.unwrap();
        let grant = keyvault.grant(rule("api.example.test", "github")).await;
        (keyvault, grant)
    }

    pub async fn start(&mut self) {
        let mesh = self.fixture.mesh(Service::Keyvault);
        let shutdown = mesh.shutdown.clone();
        let mut task = tokio::spawn(bulkhead_keyvault::serve(mesh));
        tokio::select! {
            () = self.fixture.until_healthy(Service::Keyvault) => {}
            result = &mut task => panic!("the keyvault stopped: {result:?}"),
        }
        self.fixture.apply(Service::Keyvault, &[], &[]).await;
        self.running = Some((shutdown, task));
    }

    pub async fn stop(&mut self) {
        let (shutdown, task) = self.running.take().unwrap();
        shutdown.cancel();
        task.await.unwrap().unwrap();
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    /// Why the service does not start.
    pub async fn refusal_to_start(&self) -> String {
        tokio::select! {
            () = self.fixture.until_healthy(Service::Keyvault) => panic!("the keyvault started"),
            result = bulkhead_keyvault::serve(self.fixture.mesh(Service::Keyvault)) => {
                format!("{:#}", result.unwrap_err())
            }
        }
    }

    pub fn gateway(&self) -> KeyvaultServiceClient<Channel> {
        KeyvaultServiceClient::new(
            self.fixture
                .mesh(Service::Gateway)
                .connect(Service::Keyvault),
        )
    }

    pub fn proxy(&self) -> KeyvaultServiceClient<Channel> {
        KeyvaultServiceClient::new(
            self.fixture
                .mesh(Service::EgressProxy)
                .connect(Service::Keyvault),
        )
    }

    pub fn change(&self, grant: impl Into<Grant>) -> (Change, String) {
        let change = self.fixture.change(self.fixture.proposal("dev", [grant]));
        let id = format!("{}.0", change.id());
        (change, id)
    }

    pub async fn grant(&self, grant: impl Into<Grant>) -> String {
        let (change, id) = self.change(grant);
        self.fixture.apply(Service::Keyvault, &[&change], &[]).await;
        id
    }

    pub async fn revoke(&self, grant: &str) {
        self.fixture
            .apply(Service::Keyvault, &[], &[grant.to_owned()])
            .await;
    }

    pub fn sign(&self, name: &str, value: &str) -> Signed {
        self.fixture.secret(name, &[ORIGIN], value)
    }

    pub async fn set(&self, name: &str, value: &str) -> Result<Secret, Status> {
        self.submit(&self.sign(name, value)).await
    }

    pub async fn submit(&self, signed: &Signed) -> Result<Secret, Status> {
        let (document, signature) = signed.clone();
        let request = pb::SetSecretRequest {
            document,
            signature,
        };
        let reply = self.gateway().set_secret(request).await?;
        Ok(reply.into_inner().secret.unwrap())
    }

    pub async fn list(&self) -> Vec<Secret> {
        let reply = self.gateway().list_secrets(pb::ListSecretsRequest {}).await;
        reply.unwrap().into_inner().secrets
    }

    pub async fn delete(&self, name: &str) -> Result<(), Status> {
        let request = pb::DeleteSecretRequest { name: name.into() };
        self.gateway().delete_secret(request).await.map(drop)
    }

    pub async fn lease(&self, grant: &str, origin: &str) -> Result<String, Status> {
        let (grant_id, origin) = (grant.into(), origin.into());
        let request = pb::LeaseSecretRequest { grant_id, origin };
        let reply = self.proxy().lease_secret(request).await?;
        Ok(String::from_utf8(reply.into_inner().value).unwrap())
    }

    pub async fn create_key(&self, session: &str) -> Result<Vec<u8>, Status> {
        let request = pb::CreateSessionKeyRequest {
            session_id: session.into(),
        };
        Ok(self
            .gateway()
            .create_session_key(request)
            .await?
            .into_inner()
            .key)
    }

    pub async fn get_key(&self, session: &str) -> Result<Vec<u8>, Status> {
        let request = pb::GetSessionKeyRequest {
            session_id: session.into(),
        };
        Ok(self
            .gateway()
            .get_session_key(request)
            .await?
            .into_inner()
            .key)
    }

    pub async fn destroy_key(&self, session: &str) -> Result<(), Status> {
        let request = pb::DestroySessionKeyRequest {
            session_id: session.into(),
        };
        self.gateway().destroy_session_key(request).await.map(drop)
    }

    pub async fn event_kinds(&self) -> Vec<String> {
        let events = self.fixture.events(Service::Keyvault).await;
        events.into_iter().map(|event| event.kind).collect()
    }

    /// The real binary, given `input` and then the end of its stdin.
    pub async fn spawn(&self, arguments: &[&str], input: &str) -> Child {
        let mut child = Command::new(env!("CARGO_BIN_EXE_bulkhead-keyvault"))
            .args(arguments)
            .env(
                "BULKHEAD_ROOT",
                self.fixture.layout.trust().parent().unwrap(),
            )
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        // A command may refuse, and exit, before it reads.
        let _ = child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .await;
        child
    }

    /// A host command's JSON, or its complaint.
    pub async fn host(&self, command: &str, input: &str) -> Result<Value, String> {
        let child = self.spawn(&[command], input).await;
        let output = child.wait_with_output().await.unwrap();
        if !output.status.success() {
            assert_eq!(output.stdout, b"");
            return Err(String::from_utf8(output.stderr).unwrap());
        }
        Ok(serde_json::from_slice(&output.stdout).unwrap())
    }

    /// Does the host's part after a rotation.
    pub fn publish_recipient(&self, output: &Value) {
        let file = self.fixture.layout.trust().join(Trust::RECIPIENT_FILE);
        fs::write(file, output["recipient"].as_str().unwrap()).unwrap();
    }

    pub fn state(&self) -> PathBuf {
        self.fixture.layout.state(Service::Keyvault)
    }

    pub fn key_file(&self) -> PathBuf {
        self.fixture.layout.master_key_file()
    }

    pub fn key_files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.fixture.layout.master()).unwrap();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    pub async fn edit_store(&self, statement: &'static str) {
        let database = Database::open(&self.state()).await.unwrap();
        sqlx::query(statement)
            .execute(database.durable())
            .await
            .unwrap();
    }

    /// The last bytes of a stored blob, by which to find it in a file.
    pub async fn blob_ending(&self, query: &'static str) -> Vec<u8> {
        let database = Database::open(&self.state()).await.unwrap();
        let blob = sqlx::query_scalar(query).fetch_one(database.readers());
        let blob: Vec<u8> = blob.await.unwrap();
        let ending = blob[blob.len() - 16..].to_vec();
        assert!(self.is_on_disk(&ending).await);
        ending
    }

    /// Whether any of the keyvault's files holds these bytes. Another process reads them: closing
    /// the database's file here would drop the locks of the service in this one.
    pub async fn is_on_disk(&self, bytes: &[u8]) -> bool {
        let mut find = Command::new("find");
        find.args([self.state(), self.fixture.layout.master()]);
        find.args(["-type", "f", "-exec", "cat", "{}", "+"]);
        let contents = find.output().await.unwrap().stdout;
        assert!(contents.len() > 4096);
        contents.windows(bytes.len()).any(|window| window == bytes)
    }
}

/// Sends `secret` to `host`.
pub fn rule(host: &str, secret: &str) -> Rule {
    Rule::Egress(EgressRule {
        secret: Some(secret.parse().unwrap()),
        ..EgressRule::new(host.parse().unwrap())
    })
}

pub fn session() -> String {
    SessionId::generate().to_string()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, Status>, code: Code, message: &str) {
    let Err(status) = result else {
        panic!("expected {code:?}: {message}");
    };
    assert_eq!(status.code(), code, "{status}");
    assert!(status.message().contains(message), "{status}");
}

#[track_caller]
pub fn assert_fails(result: Result<Value, String>, message: &str) {
    let complaint = result.unwrap_err();
    assert!(complaint.contains(message), "{complaint}");
}
