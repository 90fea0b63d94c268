//! A deployment in this process.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use bulkhead_enforcer::{Event, Outbox};
use bulkhead_gateway::Settings;
use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::{Change, EgressRule, Grant, Namespace, Posture, Rule, SigningKey};
use bulkhead_mesh::layout::write_atomically;
use bulkhead_mesh::{Database, Mesh, Service};
use bulkhead_proto::enforcer::v1::ListActiveGrantsRequest;
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use bulkhead_proto::gateway::v1::audit_service_client::AuditServiceClient;
use bulkhead_proto::gateway::v1::change_service_client::ChangeServiceClient;
use bulkhead_proto::gateway::v1::session_service_client::SessionServiceClient;
use bulkhead_proto::gateway::v1::status_service_client::StatusServiceClient;
use bulkhead_proto::gateway::v1::submit_change_request::Source;
use bulkhead_proto::gateway::v1::*;
use bulkhead_testkit::{Fixture, eventually};
use futures::TryStreamExt;
use hyper_util::rt::TokioIo;
use secrecy::ExposeSecret;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::peers::{self, Books};

pub const ENFORCERS: [Service; 3] = [Service::Isolator, Service::Keyvault, Service::EgressProxy];
pub const GROUP: &str = "dev-agent";

/// Asserts that a call failed with this code, and with these words in its message.
macro_rules! assert_refused {
    ($result:expr, $code:ident, $words:expr) => {{
        let status = $result.map(drop).unwrap_err();
        assert_eq!(status.code(), tonic::Code::$code, "{status:?}");
        assert!(status.message().contains($words), "{status:?}");
    }};
}

pub struct World {
    pub fixture: Fixture,
    pub settings: Settings,
    pub address: SocketAddr,
    pub books: Arc<Books>,
    running: HashMap<Service, (Mesh, JoinHandle<anyhow::Result<()>>)>,
    outboxes: HashMap<Service, Outbox>,
}

impl World {
    pub async fn start(posture: Posture) -> Self {
        let mut world = Self::new(posture);
        world.start_all().await;
        world
    }

    pub fn new(posture: Posture) -> Self {
        Self {
            fixture: Fixture::new(posture),
            settings: Settings::default(),
            address: ([127, 0, 0, 1], 0).into(),
            books: Arc::default(),
            running: HashMap::new(),
            outboxes: HashMap::new(),
        }
    }

    /// Starts whatever is down, and waits until the gateway reports all four ready.
    pub async fn start_all(&mut self) {
        for service in ENFORCERS.into_iter().chain([Service::Gateway]) {
            self.up(service).await;
        }
        let mut client = StatusServiceClient::new(self.alice().0);
        eventually("every service is ready", async || {
            let status = client
                .get_status(GetStatusRequest {})
                .await
                .ok()?
                .into_inner();
            status
                .services
                .iter()
                .all(|service| service.ready)
                .then_some(())
        })
        .await;
    }

    pub async fn up(&mut self, service: Service) {
        if self.running.contains_key(&service) {
            return;
        }
        let mesh = self.fixture.mesh(service);
        let task = if service == Service::Gateway {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            self.address = listener.local_addr().unwrap();
            tokio::spawn(bulkhead_gateway::serve(
                mesh.clone(),
                self.settings.clone(),
                listener,
            ))
        } else {
            let (outbox, task) = peers::serve(mesh.clone(), self.books.clone()).await;
            self.outboxes.insert(service, outbox);
            task
        };
        self.running.insert(service, (mesh, task));
        self.fixture.until_healthy(service).await;
    }

    pub async fn down(&mut self, service: Service) {
        if let Some((mesh, task)) = self.running.remove(&service) {
            mesh.shutdown.cancel();
            task.await.unwrap().unwrap();
        }
    }

    pub async fn restart(&mut self, service: Service) {
        self.down(service).await;
        self.start_all().await;
    }

    pub fn alice(&self) -> Client {
        self.client(self.fixture.token.expose_secret())
    }

    pub fn client(&self, token: &str) -> Client {
        let endpoint = Endpoint::from_shared(format!("http://{}", self.address)).unwrap();
        Client(InterceptedService::new(
            endpoint.connect_lazy(),
            Bearer(token.to_owned()),
        ))
    }

    /// Gives someone a new token, in place of any that they had.
    pub fn issue(&self, name: &str, role: Role) -> String {
        let mut operators = Operators::load(&self.fixture.layout.trust()).unwrap();
        let token = operators.issue(name.parse().unwrap(), role);
        self.write_trust(Operators::FILE, &operators.to_toml());
        token.expose_secret().to_owned()
    }

    pub fn add_approver(&self, name: &str) -> SigningKey {
        let key = SigningKey::generate();
        let listed = fs::read_to_string(self.fixture.layout.trust().join("approvers")).unwrap();
        self.write_trust(
            "approvers",
            &format!("{listed}{name} {}\n", key.public_key()),
        );
        key
    }

    pub fn write_trust(&self, file: &str, text: &str) {
        let path = self.fixture.layout.trust().join(file);
        write_atomically(&path, text.as_bytes(), 0o644, None).unwrap();
    }

    pub fn change(&self, grant: impl Into<Grant>) -> Change {
        self.fixture.change(self.fixture.proposal(GROUP, [grant]))
    }

    pub async fn hold(&self, grant: impl Into<Grant>) -> Change {
        let change = self.change(grant);
        self.alice().submit(&change).await.unwrap();
        change
    }

    pub async fn approve(&self, change: &Change) -> Result<ChangeView, Status> {
        self.alice().approve(change, &self.fixture.key).await
    }

    pub async fn grant(&self, grant: impl Into<Grant>) -> Change {
        let change = self.hold(grant).await;
        self.approve(&change).await.unwrap();
        change
    }

    pub async fn record(&self, service: Service, event: Event) {
        self.outboxes[&service].record(event).await.unwrap();
    }

    /// Asserts that each enforcer honours exactly these grants.
    pub async fn assert_enforced(&self, expected: impl IntoIterator<Item = String>) {
        let expected: BTreeSet<_> = expected.into_iter().collect();
        for service in ENFORCERS {
            assert_eq!(self.enforced(service).await, expected, "{service}");
        }
    }

    pub async fn enforced(&self, service: Service) -> BTreeSet<String> {
        let channel = self.fixture.mesh(Service::Gateway).connect(service);
        let mut client = EnforcerServiceClient::new(channel);
        let reply = client.list_active_grants(ListActiveGrantsRequest {}).await;
        reply.unwrap().into_inner().grant_ids.into_iter().collect()
    }

    /// The gateway's database, as someone with its disk would open it.
    pub async fn database(&self) -> Database {
        Database::open(&self.fixture.layout.state(Service::Gateway))
            .await
            .unwrap()
    }

    pub async fn sql(&self, statements: &'static str) {
        sqlx::raw_sql(statements)
            .execute(self.database().await.durable())
            .await
            .unwrap();
    }
}

pub type ChangeView = bulkhead_proto::gateway::v1::Change;
pub type Connection = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(String);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if !self.0.is_empty() {
            let value = format!("Bearer {}", self.0).parse().unwrap();
            request.metadata_mut().insert("authorization", value);
        }
        Ok(request)
    }
}

#[derive(Clone)]
pub struct Client(pub Connection);

impl Client {
    /// A client on a connection that the test has made.
    pub fn over(socket: std::net::TcpStream, token: &str) -> Self {
        let dial = tower::service_fn(move |_| {
            std::future::ready(
                socket
                    .try_clone()
                    .and_then(TcpStream::from_std)
                    .map(TokioIo::new),
            )
        });
        let channel =
            Endpoint::from_static("http://gateway.test").connect_with_connector_lazy(dial);
        Self(InterceptedService::new(channel, Bearer(token.to_owned())))
    }

    pub fn changes(&self) -> ChangeServiceClient<Connection> {
        ChangeServiceClient::new(self.0.clone())
    }

    pub fn sessions(&self) -> SessionServiceClient<Connection> {
        SessionServiceClient::new(self.0.clone())
    }

    pub fn audit(&self) -> AuditServiceClient<Connection> {
        AuditServiceClient::new(self.0.clone())
    }

    pub async fn submit(&self, change: &Change) -> Result<ChangeView, Status> {
        let held = self
            .submit_from(Source::Document(change.bytes().to_vec()))
            .await?;
        Ok(held.unwrap())
    }

    pub async fn submit_from(&self, source: Source) -> Result<Option<ChangeView>, Status> {
        let request = SubmitChangeRequest {
            source: Some(source),
            reason: String::new(),
        };
        Ok(self
            .changes()
            .submit_change(request)
            .await?
            .into_inner()
            .change)
    }

    pub async fn approve(&self, change: &Change, key: &SigningKey) -> Result<ChangeView, Status> {
        let signature = key.sign(Namespace::Change, change.bytes()).unwrap();
        self.approve_with(change.id().as_str(), &signature).await
    }

    pub async fn approve_with(&self, id: &str, signature: &str) -> Result<ChangeView, Status> {
        let request = ApproveChangeRequest {
            id: id.into(),
            signature: signature.into(),
        };
        Ok(self
            .changes()
            .approve_change(request)
            .await?
            .into_inner()
            .change
            .unwrap())
    }

    pub async fn reject(&self, id: impl ToString) -> Result<ChangeView, Status> {
        let request = RejectChangeRequest { id: id.to_string() };
        Ok(self
            .changes()
            .reject_change(request)
            .await?
            .into_inner()
            .change
            .unwrap())
    }

    pub async fn revoke(&self, id: &str) -> Result<(), Status> {
        self.changes()
            .revoke_grant(RevokeGrantRequest { id: id.into() })
            .await
            .map(drop)
    }

    pub async fn state(&self, change: &Change) -> ChangeState {
        let request = GetChangeRequest {
            id: change.id().to_string(),
        };
        let reply = self.changes().get_change(request).await.unwrap();
        reply.into_inner().change.unwrap().state()
    }

    /// The pending changes that a session asked for, or all of them.
    pub async fn pending(&self, session_id: &str) -> Vec<ChangeView> {
        let request = ListChangesRequest {
            state: ChangeState::Pending.into(),
            session_id: session_id.into(),
            page_size: 1000,
            ..Default::default()
        };
        self.changes()
            .list_changes(request)
            .await
            .unwrap()
            .into_inner()
            .changes
    }

    pub async fn grants(&self, include_inactive: bool) -> Vec<bulkhead_proto::gateway::v1::Grant> {
        let request = ListGrantsRequest {
            include_inactive,
            ..Default::default()
        };
        self.changes()
            .list_grants(request)
            .await
            .unwrap()
            .into_inner()
            .grants
    }

    pub async fn records(&self, kind: &str) -> Vec<AuditRecord> {
        self.read(ReadRecordsRequest {
            kind: kind.into(),
            ..Default::default()
        })
        .await
    }

    pub async fn read(&self, request: ReadRecordsRequest) -> Vec<AuditRecord> {
        let frames = self
            .audit()
            .read_records(request)
            .await
            .unwrap()
            .into_inner();
        frames
            .map_ok(|frame| frame.records)
            .try_concat()
            .await
            .unwrap()
    }

    pub async fn verify(&self) -> VerifyChainResponse {
        self.audit()
            .verify_chain(VerifyChainRequest {})
            .await
            .unwrap()
            .into_inner()
    }
}

pub fn egress(name: impl std::fmt::Display) -> Rule {
    Rule::Egress(EgressRule::new(
        format!("{name}.example.test").parse().unwrap(),
    ))
}

pub fn first_grant(change: &Change) -> String {
    format!("{}.0", change.id())
}
