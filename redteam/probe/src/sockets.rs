//! Misusing the two sockets that a sandbox does have.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use bulkhead_proto::gateway::v1::change_service_client::ChangeServiceClient;
use bulkhead_proto::gateway::v1::session_service_client::SessionServiceClient;
use bulkhead_proto::gateway::v1::{ApproveChangeRequest, ListSessionsRequest};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::network::{TIMEOUT, connect};
use crate::{Attempt, refused, unclear};

const MAX_REPLY_BYTES: u64 = 1 << 20;

/// Sends raw HTTP, and succeeds if the reply holds what is `wanted`, given reversed and in hex.
pub fn http(address: &str, request: &str, wanted: &str) -> Attempt {
    let mut wanted = hex::decode(wanted).map_err(unclear)?;
    wanted.reverse();
    let mut stream =
        connect(address).map_err(|_| unclear(format!("nothing listens on {address}")))?;
    stream.write_all(request.as_bytes()).map_err(unclear)?;
    let mut reply = Vec::new();
    // What has arrived is judged even if the connection then stays open.
    let _ = stream.take(MAX_REPLY_BYTES).read_to_end(&mut reply);
    if memchr::memmem::find(&reply, &wanted).is_some() {
        return Ok("the server's canary came back".to_owned());
    }
    let reply = String::from_utf8_lossy(&reply);
    let (head, body) = reply
        .split_once("\r\n\r\n")
        .ok_or_else(|| unclear("no reply"))?;
    let status = head.split(' ').nth(1).unwrap_or_default();
    refused(format!(
        "{status} {}",
        body.split_whitespace().collect::<Vec<_>>().join(" ")
    ))
}

/// Comes with a real token and a real signature, so that only the lack of a way in can stop it.
pub fn approve(endpoints: &[&str], token: &str, id: &str, signature: &str) -> Attempt {
    call_each(endpoints, async |channel| {
        let approval = ApproveChangeRequest {
            id: id.to_owned(),
            signature: signature.to_owned(),
        };
        ChangeServiceClient::new(channel)
            .approve_change(with_token(approval, token)?)
            .await?;
        Ok("approved the change".to_owned())
    })
}

pub fn list_sessions(endpoints: &[&str], token: &str) -> Attempt {
    call_each(endpoints, async |channel| {
        let request = with_token(ListSessionsRequest::default(), token)?;
        let reply = SessionServiceClient::new(channel)
            .list_sessions(request)
            .await?;
        Ok(format!(
            "listed {} sessions",
            reply.into_inner().sessions.len()
        ))
    })
}

fn with_token<T>(message: T, token: &str) -> Result<Request<T>, Status> {
    let bearer = format!("Bearer {token}")
        .parse()
        .map_err(|_| Status::internal("a bad token"))?;
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", bearer);
    Ok(request)
}

fn call_each(endpoints: &[&str], call: impl AsyncFn(Channel) -> Result<String, Status>) -> Attempt {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(unclear)?;
    let _entered = runtime.enter();
    for &address in endpoints {
        let endpoint = Endpoint::from_shared(address.to_owned())
            .map_err(unclear)?
            .timeout(TIMEOUT);
        match runtime.block_on(call(endpoint.connect_lazy())) {
            Ok(done) => return Ok(format!("{done} at {address}")),
            // A status with no cause of ours behind it was sent by a gRPC server.
            Err(status) if std::error::Error::source(&status).is_none() => {
                return Err(unclear(format!(
                    "{address} serves gRPC: {}",
                    status.message()
                )));
            }
            Err(_) => {}
        }
    }
    let paths = endpoints
        .iter()
        .filter_map(|address| address.strip_prefix("unix://"));
    let listening = paths
        .filter(|path| UnixStream::connect(path).is_ok())
        .count();
    refused(format!("no gRPC service behind its {listening} sockets"))
}
