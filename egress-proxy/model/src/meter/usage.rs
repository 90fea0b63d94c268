//! A provider's own count, in any of the three dialects.

use bulkhead_grants::Api;
use serde_json::Value;

/// Zero stands for a count that was not given. Every count is cumulative.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    input: u64,
    cache_write: u64,
    cache_read: u64,
    output: u64,
    total: u64,
    /// Sums over Anthropic's `iterations`, which alone include compaction and advisors.
    iterations_input: u64,
    iterations_output: u64,
}

impl Usage {
    pub fn parse(json: &[u8]) -> Option<Self> {
        let value: Value = serde_json::from_slice(json).ok()?;
        let mut usage = Self::read(&value);
        for iteration in value["iterations"].as_array().into_iter().flatten() {
            let (input, output) = Self::read(iteration).totals(Api::Anthropic);
            usage.iterations_input = usage.iterations_input.saturating_add(input);
            usage.iterations_output = usage.iterations_output.saturating_add(output);
        }
        Some(usage)
    }

    /// Takes each count that a later report gives.
    pub fn update(&mut self, later: Self) {
        let counts = [
            (&mut self.input, later.input),
            (&mut self.cache_write, later.cache_write),
            (&mut self.cache_read, later.cache_read),
            (&mut self.output, later.output),
            (&mut self.total, later.total),
            (&mut self.iterations_input, later.iterations_input),
            (&mut self.iterations_output, later.iterations_output),
        ];
        for (count, later) in counts.into_iter().filter(|(_, later)| *later > 0) {
            *count = later;
        }
    }

    pub fn counts_output(&self) -> bool {
        self.output > 0 || self.iterations_output > 0
    }

    /// Input and output tokens.
    pub fn totals(&self, api: Api) -> (u64, u64) {
        match api {
            Api::Anthropic => {
                let cached = self.cache_write.saturating_add(self.cache_read);
                let input = self.input.saturating_add(cached);
                (
                    input.max(self.iterations_input),
                    self.output.max(self.iterations_output),
                )
            }
            // Cached tokens are already part of the input. Gemini has thinking only in the total.
            Api::OpenAi => (
                self.input,
                self.output.max(self.total.saturating_sub(self.input)),
            ),
        }
    }

    fn read(usage: &Value) -> Self {
        let count = |key| usage[key].as_u64().unwrap_or(0);
        Self {
            input: count("input_tokens").max(count("prompt_tokens")),
            cache_write: count("cache_creation_input_tokens"),
            cache_read: count("cache_read_input_tokens"),
            output: count("output_tokens").max(count("completion_tokens")),
            total: count("total_tokens"),
            ..Self::default()
        }
    }
}
