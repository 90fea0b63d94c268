//! A session's life, and its commands.

use bulkhead_enforcer::Event;
use bulkhead_grants::{Posture, Rule, SessionId};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::process_output::Event as Output;
use bulkhead_proto::gateway::v1::*;
use bulkhead_proto::isolator::v1::Sandbox;
use bulkhead_testkit::eventually;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::{StreamExt, stream};
use secrecy::ExposeSecret;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UnixStream};
use tonic::{Status, Streaming};

use crate::guest::{EXIT, Guest};
use crate::world::{Client, GROUP, World};

impl World {
    pub async fn with_group() -> Self {
        let world = Self::start(Posture::Demo).await;
        world.grant(Rule::Persona("Be brief.".into())).await;
        world
    }

    pub async fn create(&self, group: &str) -> Result<String, Status> {
        let request = CreateSessionRequest {
            group: group.into(),
            ..Default::default()
        };
        Ok(self
            .alice()
            .sessions()
            .create_session(request)
            .await?
            .into_inner()
            .session
            .unwrap()
            .id)
    }

    pub async fn session(&self, id: &str) -> Result<Session, Status> {
        let reply = self
            .alice()
            .sessions()
            .get_session(GetSessionRequest { id: id.into() })
            .await?;
        Ok(reply.into_inner().session.unwrap())
    }

    pub fn guest(&self, id: &str) -> Guest {
        self.books.open().guests[id].0.clone()
    }

    async fn stop_reason(&self, id: &str) -> StopReason {
        let stopped = async || {
            self.session(id)
                .await
                .ok()
                .filter(|it| it.state() == SessionState::Stopped)
        };
        eventually("it has stopped", stopped).await.stop_reason()
    }

    async fn until_nothing_is_left(&self) {
        let database = self.database().await;
        eventually("nothing is left", async || {
            let row = sqlx::query("SELECT 1 FROM sessions")
                .fetch_optional(database.readers())
                .await;
            (row.unwrap().is_none() && self.books.open().has_no_session()).then_some(())
        })
        .await;
    }
}

struct Cat {
    input: UnboundedSender<ExecRequest>,
    output: Streaming<ExecResponse>,
}

impl Cat {
    async fn start(
        world: &World,
        id: &str,
        main: bool,
        delete_session_on_exit: bool,
    ) -> Result<Self, Status> {
        let (input, frames) = unbounded();
        input
            .unbounded_send(start(id, main, delete_session_on_exit))
            .unwrap();
        let output = world.alice().sessions().exec(frames).await?.into_inner();
        let mut cat = Self { input, output };
        assert!(matches!(cat.next().await?, Output::Started(_)));
        Ok(cat)
    }

    fn write(&self, bytes: Vec<u8>) {
        let input = ProcessInput {
            event: Some(process_input::Event::Stdin(bytes.into())),
        };
        self.input
            .unbounded_send(ExecRequest {
                frame: Some(exec_request::Frame::Input(input)),
            })
            .unwrap();
    }

    async fn next(&mut self) -> Result<Output, Status> {
        Ok(self
            .output
            .message()
            .await?
            .unwrap()
            .output
            .unwrap()
            .event
            .unwrap())
    }

    /// Closes stdin, and counts the output up to the exit status.
    async fn finish(mut self) -> usize {
        self.input.close_channel();
        let mut total = 0;
        loop {
            match self.next().await.unwrap() {
                Output::Stdout(bytes) => total += bytes.len(),
                last => break assert_eq!(last, Output::Exit(EXIT)),
            }
        }
        total
    }
}

fn start(id: &str, main: bool, delete_session_on_exit: bool) -> ExecRequest {
    let start = exec_request::Start {
        session_id: id.into(),
        command: Some(cat()),
        main,
        delete_session_on_exit,
    };
    ExecRequest {
        frame: Some(exec_request::Frame::Start(start)),
    }
}

fn cat() -> Command {
    Command {
        argv: vec!["cat".into(), "canary-argument".into()],
        ..Default::default()
    }
}

#[tokio::test]
async fn the_main_commands_end_stops_the_session_only_after_all_its_output() {
    let world = World::with_group().await;
    let id = world.create(GROUP).await.unwrap();
    assert_eq!(
        Cat::start(&world, &id, false, false)
            .await
            .unwrap()
            .finish()
            .await,
        0
    );

    let main = Cat::start(&world, &id, true, false).await.unwrap();
    (0..16).for_each(|_| main.write(vec![0; 1 << 20]));
    main.input.close_channel();
    world.guest(&id).until(|seen| seen.inputs_ended == 2).await;
    assert_eq!(
        world.session(&id).await.unwrap().state(),
        SessionState::Running
    );
    assert_eq!(main.finish().await, 16 << 20);

    let session = world.session(&id).await.unwrap();
    assert_eq!(
        (session.stop_reason(), session.exit, &*session.program),
        (StopReason::Exited, Some(EXIT), "cat")
    );
    assert_refused!(
        Cat::start(&world, &id, false, false).await,
        FailedPrecondition,
        "session resume"
    );
    let records = world
        .alice()
        .read(ReadRecordsRequest {
            session_id: id,
            ..Default::default()
        })
        .await;
    assert!(!format!("{records:?}").contains("canary"));
    let kinds: Vec<_> = records
        .iter()
        .map(|record| record.kind.split_once('.').unwrap().1)
        .collect();
    assert_eq!(
        kinds,
        [
            "started", "started", "exited", "started", "exited", "stopped"
        ]
    );
}

#[tokio::test]
async fn a_session_can_delete_itself_on_exit_but_not_when_its_client_merely_leaves() {
    let world = World::with_group().await;
    let id = world.create(GROUP).await.unwrap();
    Cat::start(&world, &id, true, true)
        .await
        .unwrap()
        .finish()
        .await;
    assert_refused!(world.session(&id).await, NotFound, "no session");
    world.until_nothing_is_left().await;

    // A client that cancels its call, as gRPC libraries do, with a reset of its one stream.
    const CANCEL_STREAM_1: &[u8] = b"\0\0\x04\x03\0\0\0\0\x01\0\0\0\x08";
    let id = world.create(GROUP).await.unwrap();
    let socket = TcpStream::connect(world.address)
        .await
        .unwrap()
        .into_std()
        .unwrap();
    let client = Client::over(
        socket.try_clone().unwrap(),
        world.fixture.token.expose_secret(),
    );
    let frames = stream::iter([start(&id, true, true)]).chain(stream::pending());
    let mut output = client.sessions().exec(frames).await.unwrap().into_inner();
    output.message().await.unwrap();
    std::io::Write::write_all(&mut &socket, CANCEL_STREAM_1).unwrap();
    world.guest(&id).until(|seen| seen.inputs_ended == 1).await;
    assert!(!world.guest(&id).seen.borrow().stdin_closed);
    assert_eq!(
        world.session(&id).await.unwrap().state(),
        SessionState::Running
    );
}

#[tokio::test]
async fn a_start_that_fails_or_is_abandoned_leaves_nothing() {
    let world = World::with_group().await;
    assert_refused!(
        world.create("typo").await,
        NotFound,
        "the groups are: dev-agent"
    );

    world.books.open().refuses_to_start = true;
    assert_refused!(world.create(GROUP).await, NotFound, "the image is gone");
    assert!(world.books.open().has_no_session());

    world.books.open().refuses_to_start = false;
    world.books.open().starts_no_guest = true;
    let has_key = eventually("it is starting", async || {
        world.books.open().keys.keys().next().cloned()
    });
    tokio::select! {
        created = world.create(GROUP) => panic!("{created:?}"),
        _ = has_key => {}
    }
    world.until_nothing_is_left().await;
    assert_eq!(world.alice().records("session").await, []);
}

#[tokio::test]
async fn a_command_whose_sandbox_dies_is_told_why() {
    let world = World::with_group().await;
    let id = world.create(GROUP).await.unwrap();
    let mut cat = Cat::start(&world, &id, false, false).await.unwrap();
    world.books.open().end_sandbox(&id, StopReason::OutOfMemory);
    assert_refused!(cat.next().await, Aborted, "out of memory");

    let resume = ResumeSessionRequest {
        id: id.clone(),
        command: None,
    };
    world
        .alice()
        .sessions()
        .resume_session(resume)
        .await
        .unwrap();
    assert_eq!(
        Cat::start(&world, &id, false, false)
            .await
            .unwrap()
            .finish()
            .await,
        0
    );

    // This time the connection stays up, and only the isolator's event tells.
    let mut sandbox = world.books.open().sandboxes[&id].clone();
    (sandbox.running, sandbox.stop_reason) = (false, StopReason::Lifetime.into());
    world.books.open().sandboxes.insert(id.clone(), sandbox);
    world
        .record(
            Service::Isolator,
            Event::new("sandbox.ended").session(&id.parse().unwrap()),
        )
        .await;
    assert_eq!(world.stop_reason(&id).await, StopReason::Lifetime);
}

#[tokio::test]
async fn a_detached_command_and_the_idle_limit_each_stop_a_session() {
    let world = World::with_group().await;
    let request = CreateSessionRequest {
        group: GROUP.into(),
        command: Some(cat()),
        ..Default::default()
    };
    let detached = world
        .alice()
        .sessions()
        .create_session(request)
        .await
        .unwrap();
    assert_eq!(
        world
            .stop_reason(&detached.into_inner().session.unwrap().id)
            .await,
        StopReason::Exited
    );

    world.books.open().idle_seconds = Some(1);
    let id = world.create(GROUP).await.unwrap();
    assert_eq!(world.stop_reason(&id).await, StopReason::Idle);
}

#[tokio::test]
async fn strays_on_the_socket_and_the_guests_words_do_no_harm() {
    let world = World::with_group().await;
    let id = world.create(GROUP).await.unwrap();
    let mut cat = Cat::start(&world, &id, false, false).await.unwrap();
    let socket = world
        .fixture
        .layout
        .control()
        .join(&id)
        .join("control.sock");
    let _silent = UnixStream::connect(&socket).await.unwrap();
    for bytes in [
        &b"bulkhead-guest/2\n"[..],
        b"bulkhead-guest/1\nnot HTTP/2 at all",
    ] {
        let mut stray = UnixStream::connect(&socket).await.unwrap();
        stray.write_all(bytes).await.unwrap();
        stray.shutdown().await.unwrap();
        let _ = tokio::io::copy(&mut stray, &mut tokio::io::sink()).await;
    }
    cat.write(b"alive".to_vec());
    assert_eq!(cat.next().await.unwrap(), Output::Stdout("alive".into()));

    let attach = AttachRequest {
        frame: Some(attach_request::Frame::SessionId(id.clone())),
    };
    let attached = world
        .alice()
        .sessions()
        .attach(stream::iter([attach]))
        .await;
    assert_refused!(
        attached,
        FailedPrecondition,
        r"the sandbox says: \u{1b}[2Jno main\r\n"
    );
    cat.write(vec![0; (1 << 20) + 1]);
    assert_refused!(cat.next().await, InvalidArgument, "at most 1 MiB");
}

#[tokio::test]
async fn a_restarted_gateway_adopts_what_runs_and_finishes_what_was_half_done() {
    let mut world = World::with_group().await;
    let create = || world.create(GROUP);
    let (kept, lost, deleted) = tokio::try_join!(create(), create(), create()).unwrap();
    world.down(Service::Keyvault).await;
    let delete = world
        .alice()
        .sessions()
        .delete_session(DeleteSessionRequest {
            id: deleted.clone(),
        })
        .await;
    assert_refused!(delete, Unavailable, "as soon as it can be");
    assert_refused!(world.session(&deleted).await, NotFound, "no session");

    world.down(Service::Gateway).await;
    world.books.open().end_sandbox(&lost, StopReason::Lost);
    let orphan = Sandbox {
        session_id: SessionId::generate().to_string(),
        group: GROUP.into(),
        ..Default::default()
    };
    world
        .books
        .open()
        .sandboxes
        .insert(orphan.session_id.clone(), orphan);
    world.start_all().await;

    assert_eq!(world.stop_reason(&lost).await, StopReason::Lost);
    assert_eq!(
        Cat::start(&world, &kept, false, false)
            .await
            .unwrap()
            .finish()
            .await,
        0
    );
    for id in [kept, lost] {
        world
            .alice()
            .sessions()
            .delete_session(DeleteSessionRequest { id })
            .await
            .unwrap();
    }
    world.until_nothing_is_left().await;
}
