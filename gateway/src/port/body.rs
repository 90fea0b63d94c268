//! Ends both directions of a call when its token is withdrawn.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt};
use http::HeaderMap;
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tonic::Status;
use tonic::body::Body;

type Item = Result<Frame<Bytes>, Status>;

pub fn request(body: Incoming, withdrawn: impl Future<Output = Status> + Send + 'static) -> Body {
    // tonic would report a client that hung up as one that finished, which for Exec closes stdin.
    let body = Body::new(body.map_err(|_| Status::aborted("the client has gone")));
    Body::new(Guarded(Some((body, withdrawn.map(Err).boxed()))))
}

pub fn response(body: Body, withdrawn: impl Future<Output = Status> + Send + 'static) -> Body {
    let trailers = withdrawn.map(|status| {
        let mut trailers = HeaderMap::new();
        status.add_header(&mut trailers)?;
        Ok(Frame::trailers(trailers))
    });
    Body::new(Guarded(Some((body, trailers.boxed()))))
}

/// A body, and the last item that takes its place if that comes first.
struct Guarded(Option<(Body, BoxFuture<'static, Item>)>);

impl HttpBody for Guarded {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Item>> {
        let Some((body, last)) = &mut self.0 else {
            return Poll::Ready(None);
        };
        if let Poll::Ready(last) = last.poll_unpin(context) {
            self.0 = None;
            return Poll::Ready(Some(last));
        }
        Pin::new(body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0
            .as_ref()
            .map(|(body, _)| body.size_hint())
            .unwrap_or_default()
    }
}
