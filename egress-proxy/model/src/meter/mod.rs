//! Counts a reply's tokens as its bytes pass, in bounded memory, however they are split.

mod events;
mod scan;
mod usage;

use bulkhead_grants::Api;

use self::events::{Events, Piece};
use self::scan::{Found, Scanner};
use self::usage::Usage;
use crate::{Call, TEXT_BYTES_PER_TOKEN};

/// What a call cost. Cached input is counted once, at full weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// Whether any of it is our estimate, and not the provider's count.
    pub estimated: bool,
}

pub struct Meter {
    api: Api,
    is_metered: bool,
    input_estimate: u64,
    /// `None` for a reply that is one JSON document.
    events: Option<Events>,
    scanner: Scanner,
    /// Of the events that have ended.
    tally: Tally,
}

impl Meter {
    /// `content_type` is the reply's. Without one, the reply is taken to be what the call asked for.
    pub fn new(call: &Call, content_type: Option<&str>) -> Self {
        let is_stream = content_type.map_or(call.summary.is_streamed, |value| {
            value.to_ascii_lowercase().contains("text/event-stream")
        });
        Self {
            api: call.api,
            is_metered: call.is_metered(),
            input_estimate: call.input_estimate(),
            events: is_stream.then(Events::default),
            scanner: Scanner::new(is_stream),
            tally: Tally::default(),
        }
    }

    /// The reply's next bytes, decompressed.
    pub fn feed(&mut self, mut bytes: &[u8]) {
        let Some(events) = &mut self.events else {
            return self.scanner.feed(bytes);
        };
        while let Some(piece) = events.next(&mut bytes) {
            match piece {
                Piece::Data(data) => self.scanner.feed(data),
                Piece::End => {
                    self.tally = self.tally.with(self.scanner.found());
                    self.scanner.reset();
                }
            }
        }
    }

    /// Input and output tokens together, were the reply to end here.
    pub fn so_far(&self) -> u64 {
        let spent = self.finish();
        spent.input_tokens.saturating_add(spent.output_tokens)
    }

    /// What to charge, whether the reply ended or was cut.
    pub fn finish(&self) -> Spent {
        if !self.is_metered {
            return Spent::default();
        }
        let tally = self.tally.with(self.scanner.found());
        let (input, output) = tally.usage.totals(self.api);
        let uncounted = tally.uncounted_bytes.div_ceil(TEXT_BYTES_PER_TOKEN);
        let uncounted = uncounted.max(tally.uncounted_events);
        Spent {
            input_tokens: if input > 0 {
                input
            } else {
                self.input_estimate
            },
            output_tokens: output.saturating_add(uncounted),
            estimated: !tally.has_closing_usage || input == 0 || uncounted > 0,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    usage: Usage,
    has_closing_usage: bool,
    /// Output since the provider last counted it. An event with any text is at least one token.
    uncounted_bytes: u64,
    uncounted_events: u64,
}

impl Tally {
    fn with(mut self, event: &Found) -> Self {
        self.uncounted_bytes += event.output_bytes;
        self.uncounted_events += u64::from(event.output_bytes > 0);
        let Some(usage) = event.usage else {
            return self;
        };
        self.usage.update(usage);
        self.has_closing_usage = !event.is_opening;
        if usage.counts_output() {
            (self.uncounted_bytes, self.uncounted_events) = (0, 0);
        }
        self
    }
}
