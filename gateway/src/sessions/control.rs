//! A session's `control.sock`. Whoever dials it is that session, and is trusted with nothing else.

use std::net::Shutdown;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bulkhead_grants::{SessionId, text};
use bulkhead_mesh::socket;
use bulkhead_proto::egress::v1::OpenSessionRequest;
use bulkhead_proto::guest::v1::{ConfigureRequest, WaitMainRequest};
use bulkhead_proto::sandbox::{CONTROL_SOCKET, GREETING};
use futures::future::{Fuse, FutureExt, pending, ready};
use futures::{Stream, StreamExt};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tonic::transport::Endpoint;
use tonic::{Code, Response, Status};

use super::live::{Guest, Live};
use super::rows::Row;
use super::{Sessions, locked};
use crate::error::{Error, Result};
use crate::peers::call;

const MAX_HANDSHAKES: usize = 4;
/// The least time between two connections to one socket.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the isolator gets to say why a sandbox went quiet.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_FRAME_BYTES: usize = (1 << 20) + 4096;
const MAX_HEADER_BYTES: u32 = 8192;
const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that a stalled client holds up no other.
const CONNECTION_WINDOW: u32 = 16 << 20;
const MAX_QUOTED_CHARS: usize = 300;

/// A configured guest. Dropping this ends every call on the connection.
struct Connection {
    guest: Guest,
    _socket: Hangup,
}

struct Hangup(std::os::unix::net::UnixStream);

impl Drop for Hangup {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// A control socket that is listened on. Its guest can dial, and waits to be answered.
pub(super) struct Door {
    listener: UnixListener,
    caller: Option<UnixStream>,
}

impl Door {
    pub(super) fn has_caller(&mut self) -> bool {
        if self.caller.is_none()
            && let Some(Ok((stream, _))) = self.listener.accept().now_or_never()
        {
            self.caller = Some(stream);
        }
        self.caller.is_some()
    }

    fn callers(self) -> impl Stream<Item = UnixStream> {
        let Self { listener, caller } = self;
        async_stream::stream! {
            if let Some(caller) = caller {
                yield caller;
            }
            loop {
                yield socket::accept(&listener).await;
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

impl Sessions {
    pub(super) fn open_door(&self, id: &SessionId) -> Result<Door> {
        let listener = socket::listen(&self.control_socket(id)).map_err(|error| {
            Error::Unavailable(format!(
                "cannot listen for the sandbox: {error}; run `bulkhead doctor`"
            ))
        })?;
        Ok(Door {
            listener,
            caller: None,
        })
    }

    pub(super) fn make_live(&self, row: &Row) -> Arc<Live> {
        let live = Live::new(row);
        locked(&self.live).insert(row.id.clone(), live.clone());
        live
    }

    /// Takes the guest's connections until the session ends.
    pub(super) fn answer_guest(self: &Arc<Self>, live: &Arc<Live>, door: Door) {
        let serving = self.clone().take_connections(live.clone(), door);
        let serving = live.ended.clone().run_until_cancelled_owned(serving);
        self.tasks.background(serving.map(drop));
    }

    pub(super) fn control_socket(&self, id: &SessionId) -> PathBuf {
        self.layout.control().join(id.as_str()).join(CONTROL_SOCKET)
    }

    /// Opens the session's way out, once.
    pub(super) async fn ca_certificate<'a>(&self, live: &'a Live) -> Result<&'a String> {
        let open = || async {
            let request = OpenSessionRequest {
                session_id: live.id.to_string(),
                group: live.group.to_string(),
            };
            Ok(call!(self.peers, proxy.open_session(request))
                .await?
                .ca_certificate_pem)
        };
        live.ca_certificate.get_or_try_init(open).await
    }

    /// Waits for a guest's reply, but not for long, and not past the session's end.
    pub(super) async fn guest_reply<T>(
        &self,
        live: &Live,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        let reply = tokio::select! {
            reply = tokio::time::timeout(REPLY_TIMEOUT, call) => reply,
            error = live.cut_off() => return Err(error),
        };
        match reply {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(status)) => Err(blame(live, Some(status)).await),
            Err(_) => Err(blame(live, None).await),
        }
    }

    /// One connection serves at a time, and the next that completes its handshake replaces it.
    async fn take_connections(self: Arc<Self>, live: Arc<Live>, door: Door) {
        let handshakes = door.callers().map(|stream| self.handshake(&live, stream));
        let mut handshakes = pin!(handshakes.buffer_unordered(MAX_HANDSHAKES));
        let mut serving = pin!(Fuse::terminated());
        loop {
            let error = tokio::select! {
                Some(handshake) = handshakes.next() => match handshake {
                    Ok(connection) => {
                        live.guest.send_replace(None);
                        serving.set(self.serve(&live, connection).fuse());
                        continue;
                    }
                    Err(error) => error,
                },
                error = &mut serving => {
                    live.guest.send_replace(None);
                    error
                }
            };
            live.doubt();
            let why = text::excerpt(&format!("{error:#}"), MAX_QUOTED_CHARS);
            tracing::debug!(session = %live.id, why, "dropped a guest's connection");
        }
    }

    async fn handshake(&self, live: &Live, mut stream: UnixStream) -> anyhow::Result<Connection> {
        let mut greeting = [0; GREETING.len()];
        tokio::time::timeout(GREETING_TIMEOUT, stream.read_exact(&mut greeting)).await??;
        ensure!(greeting == GREETING, "it is no guest, or another version");

        let stream = stream.into_std()?;
        let socket = Hangup(stream.try_clone()?);
        let mut stream = Some(TokioIo::new(UnixStream::from_std(stream)?));
        let only_once =
            tower::service_fn(move |_| ready(stream.take().context("the guest has gone")));
        let channel = Endpoint::from_static("http://guest")
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .http2_max_header_list_size(MAX_HEADER_BYTES)
            .connect_with_connector_lazy(only_once);
        let mut guest = Guest::new(channel).max_decoding_message_size(MAX_FRAME_BYTES);

        let request = ConfigureRequest {
            session_id: live.id.to_string(),
            session_key: self.key(live).await?.expose().to_vec(),
            ca_certificate_pem: self.ca_certificate(live).await?.clone(),
        };
        tokio::time::timeout(REPLY_TIMEOUT, guest.configure(request)).await??;
        Ok(Connection {
            guest,
            _socket: socket,
        })
    }

    /// Runs until the connection is of no more use, and returns why.
    async fn serve(self: &Arc<Self>, live: &Arc<Live>, connection: Connection) -> anyhow::Error {
        let mut guest = connection.guest.clone();
        let await_main = async {
            if let Ok(reply) = guest.wait_main(WaitMainRequest {}).await {
                let exit = reply.into_inner().exit.unwrap_or_default();
                live.main
                    .send_modify(|main| main.exit = main.exit.or(Some(exit)));
            }
            pending().await
        };
        tokio::select! {
            Err(error) = self.exchange(live, connection.guest.clone()) => error,
            never = await_main => never,
        }
    }
}

/// What to tell a client whose call to the guest failed. A refusal is quoted, as text. Anything
/// else may mean that the sandbox has ended, and then the isolator knows why.
pub(super) async fn blame(live: &Live, status: Option<Status>) -> Error {
    const REFUSALS: [Code; 5] = [
        Code::InvalidArgument,
        Code::FailedPrecondition,
        Code::NotFound,
        Code::AlreadyExists,
        Code::ResourceExhausted,
    ];
    if let Some(status) = status.filter(|status| REFUSALS.contains(&status.code())) {
        let words = text::excerpt(status.message(), MAX_QUOTED_CHARS);
        return Error::Refused(status.code(), format!("the sandbox says: {words}"));
    }
    live.doubt();
    let verdict = tokio::time::timeout(VERDICT_TIMEOUT, live.cut_off()).await;
    verdict.unwrap_or_else(|_| {
        Error::Unavailable(format!(
            "the sandbox's guest does not answer; try again, or run `bulkhead session stop {}`",
            live.id
        ))
    })
}
