//! The recent traces, in memory. The oldest go first, whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bulkhead_mesh::Service;
use bulkhead_mesh::telemetry::SESSION_ID;
use bulkhead_proto::collector::v1::SearchTracesResponse;
use bulkhead_proto::gateway::v1::{SearchTracesRequest, Span, TraceSummary};
use memchr::memmem::Finder;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1 as otlp;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use prost::Message;

use crate::admit::MAX_VALUE_BYTES;
use crate::api::Error;

const MAX_SPANS: usize = 120_000;
const MAX_BYTES: usize = 128 << 20;
/// So that any trace fits in one reply.
const MAX_TRACE_SPANS: usize = 2000;
const MAX_TRACE_BYTES: usize = 2 << 20;
const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
const NANOS: u64 = 1_000_000_000;

pub type TraceId = [u8; 16];
/// When a trace started, in nanoseconds since 1970, and its id.
type Place = (u64, TraceId);

#[derive(Default)]
pub struct Window {
    traces: BTreeMap<Place, Trace>,
    starts: HashMap<TraceId, u64>,
    spans: usize,
    bytes: usize,
}

#[derive(Default)]
struct Trace {
    /// Each span's id, and the [`Span`] encoded, which takes a fraction of the memory.
    spans: Vec<(Vec<u8>, Vec<u8>)>,
    /// All that a search can find, in lower case.
    text: String,
    bytes: usize,
    name: String,
    end: u64,
    services: BTreeSet<&'static str>,
    session: String,
    failed: bool,
}

pub struct Query {
    search: SearchTracesRequest,
    text: Finder<'static>,
    size: usize,
    before: Place,
}

impl Window {
    /// The spans must have been admitted.
    pub fn extend(&mut self, service: Service, spans: &[otlp::Span]) {
        for span in spans {
            self.insert(service, span);
        }
        while (self.spans > MAX_SPANS || self.bytes > MAX_BYTES)
            && let Some(&oldest) = self.traces.keys().next()
        {
            self.remove(&oldest.1);
        }
    }

    pub fn search(&self, query: &Query) -> SearchTracesResponse {
        let newest_first = self.traces.range(..query.before).rev();
        let found = newest_first.filter(|(_, trace)| query.matches(trace));
        let mut page: Vec<_> = found.take(query.size + 1).collect();
        let mut next_page_token = String::new();
        if page.len() > query.size {
            page.pop();
            let (start, id) = page[query.size - 1].0;
            next_page_token = format!("{start}-{}", hex::encode(id));
        }
        let traces = page.iter().map(|(place, trace)| trace.summary(place));
        SearchTracesResponse {
            traces: traces.collect(),
            next_page_token,
        }
    }

    pub fn spans(&self, id: &TraceId) -> Option<Vec<Span>> {
        let trace = self.traces.get(&(*self.starts.get(id)?, *id))?;
        let encoded = trace.spans.iter().map(|(_, encoded)| &encoded[..]);
        let mut spans: Vec<_> = encoded.flat_map(Span::decode).collect();
        spans.sort_by_key(|span| span.start_time.map(|time| (time.seconds, time.nanos)));
        Some(spans)
    }

    fn insert(&mut self, service: Service, span: &otlp::Span) {
        let Ok(id) = TraceId::try_from(&span.trace_id[..]) else {
            return;
        };
        let (mut start, mut trace) = self.remove(&id).unwrap_or_else(|| {
            let trace = Trace {
                text: hex::encode(id),
                ..Trace::default()
            };
            (u64::MAX, trace)
        });
        if trace.has_room_for(span) {
            trace.push(service, span);
            if span.start_time_unix_nano < start {
                start = span.start_time_unix_nano;
                trace.name.clone_from(&span.name);
            }
        }
        self.spans += trace.spans.len();
        self.bytes += trace.bytes;
        self.starts.insert(id, start);
        self.traces.insert((start, id), trace);
    }

    fn remove(&mut self, id: &TraceId) -> Option<(u64, Trace)> {
        let start = self.starts.remove(id)?;
        let trace = self.traces.remove(&(start, *id))?;
        self.spans -= trace.spans.len();
        self.bytes -= trace.bytes;
        Some((start, trace))
    }
}

impl Trace {
    /// An export that was sent again adds nothing.
    fn has_room_for(&self, span: &otlp::Span) -> bool {
        self.spans.len() < MAX_TRACE_SPANS
            && self.bytes < MAX_TRACE_BYTES
            && self.spans.iter().all(|(id, _)| *id != span.span_id)
    }

    fn push(&mut self, service: Service, span: &otlp::Span) {
        let view = view(service, span);
        let searched = self.text.len();
        for text in [&view.name].into_iter().chain(view.attributes.values()) {
            self.text.push('\n');
            self.text += &text.to_lowercase();
        }
        if self.session.is_empty() {
            self.session = view.attributes.get(SESSION_ID).cloned().unwrap_or_default();
        }
        self.end = self.end.max(span.end_time_unix_nano);
        self.failed |= view.failed;
        self.services.insert(service.name());

        let encoded = view.encode_to_vec();
        self.bytes += encoded.len() + self.text.len() - searched;
        self.spans.push((span.span_id.clone(), encoded));
    }

    fn summary(&self, (start, id): &Place) -> TraceSummary {
        TraceSummary {
            id: hex::encode(id),
            name: self.name.clone(),
            start_time: Some(timestamp(*start)),
            duration: Some(duration(self.end - start)),
            span_count: self.spans.len() as u32,
            services: self.services.iter().map(ToString::to_string).collect(),
            failed: self.failed,
            session_id: self.session.clone(),
        }
    }
}

impl Query {
    pub fn parse(search: SearchTracesRequest) -> Result<Self, Error> {
        if search.text.len() > MAX_VALUE_BYTES {
            return Err(Error::LongSearch);
        }
        Ok(Self {
            text: Finder::new(&search.text.trim().to_lowercase()).into_owned(),
            size: match search.page_size as usize {
                0 => DEFAULT_PAGE,
                size => size.min(MAX_PAGE),
            },
            before: match search.page_token.as_str() {
                "" => (u64::MAX, TraceId::default()),
                token => parse_token(token).ok_or(Error::BadToken)?,
            },
            search,
        })
    }

    fn matches(&self, trace: &Trace) -> bool {
        let search = &self.search;
        (trace.failed || !search.only_failed)
            && (search.session_id.is_empty() || search.session_id == trace.session)
            && (search.service.is_empty() || trace.services.contains(search.service.as_str()))
            && self.text.find(trace.text.as_bytes()).is_some()
    }
}

fn parse_token(token: &str) -> Option<Place> {
    let (start, id) = token.split_once('-')?;
    Some((start.parse().ok()?, hex::decode(id).ok()?.try_into().ok()?))
}

fn view(service: Service, span: &otlp::Span) -> Span {
    let status = span.status.as_ref().map(otlp::Status::code);
    Span {
        id: hex::encode(&span.span_id),
        parent_id: hex::encode(&span.parent_span_id),
        service: service.to_string(),
        name: span.name.clone(),
        attributes: span.attributes.iter().filter_map(as_text).collect(),
        start_time: Some(timestamp(span.start_time_unix_nano)),
        duration: Some(duration(
            span.end_time_unix_nano - span.start_time_unix_nano,
        )),
        failed: status == Some(StatusCode::Error),
    }
}

fn as_text(pair: &KeyValue) -> Option<(String, String)> {
    let text = match pair.value.as_ref()?.value.as_ref()? {
        Value::StringValue(text) => text.clone(),
        Value::BoolValue(value) => value.to_string(),
        Value::IntValue(value) => value.to_string(),
        Value::DoubleValue(value) => value.to_string(),
        _ => return None,
    };
    Some((pair.key.clone(), text))
}

fn timestamp(nanos: u64) -> prost_types::Timestamp {
    let prost_types::Duration { seconds, nanos } = duration(nanos);
    prost_types::Timestamp { seconds, nanos }
}

fn duration(nanos: u64) -> prost_types::Duration {
    prost_types::Duration {
        seconds: (nanos / NANOS).cast_signed(),
        nanos: (nanos % NANOS) as i32,
    }
}
