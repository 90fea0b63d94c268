//! `FileService`.

use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::gateway::v1::file_service_server::FileService;
use bulkhead_proto::guest::v1::file_frame::{Control, Read, Write};
use futures::future::ready;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Streaming};

use super::sessions::first;
use super::{Api, Frames, Reply, open, parse, reply, stream};
use crate::error::{Error, Result};
use crate::sessions::Parts;

#[tonic::async_trait]
impl FileService for Api {
    type ReadFilesStream = Frames<pb::ReadFilesResponse>;
    type CompareFilesStream = Frames<pb::CompareFilesResponse>;

    async fn read_files(
        &self,
        request: Request<pb::ReadFilesRequest>,
    ) -> Reply<Self::ReadFilesStream> {
        let (caller, pb::ReadFilesRequest { session_id, path }) = open(request)?;
        let (job, input) = (Control::Read(Read { path }), stream::empty().boxed());
        let output = (self.sessions).move_files(caller.name, parse(&session_id)?, job, input);
        stream(output, |parts| pb::ReadFilesResponse { parts })
    }

    async fn write_files(
        &self,
        request: Request<Streaming<pb::WriteFilesRequest>>,
    ) -> Reply<pb::WriteFilesResponse> {
        let (caller, mut frames) = open(request)?;
        let start = first(&mut frames).await?;
        let id = parse(&start.session_id)?;
        let (path, name) = (start.path.clone(), start.name.clone());
        let job = Control::Write(Write { path, name });
        let input = input(start, frames, |frame| frame.parts);
        let output = self.sessions.move_files(caller.name, id, job, input);
        output.try_for_each(|_| ready(Ok(()))).await?;
        reply(pb::WriteFilesResponse {})
    }

    async fn compare_files(
        &self,
        request: Request<Streaming<pb::CompareFilesRequest>>,
    ) -> Reply<Self::CompareFilesStream> {
        let (caller, mut frames) = open(request)?;
        let start = first(&mut frames).await?;
        let id = parse(&start.session_id)?;
        let input = input(start, frames, |frame| {
            let part = |entry| pb::FilePart {
                entry: Some(entry),
                ..Default::default()
            };
            frame.known.into_iter().map(part).collect()
        });
        let output = (self.sessions).move_files(caller.name, id, Control::Compare(true), input);
        stream(output, |parts| pb::CompareFilesResponse { parts })
    }
}

fn input<T: Send + 'static>(
    start: T,
    rest: Streaming<T>,
    parts: fn(T) -> Parts,
) -> BoxStream<'static, Result<Parts>> {
    let rest = rest.map_err(|status| Error::Refused(status.code(), status.message().to_owned()));
    stream::iter([Ok(start)]).chain(rest).map_ok(parts).boxed()
}
