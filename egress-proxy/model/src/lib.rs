//! Inspects model requests and meters model replies. Nothing here does I/O.
//!
//! A model endpoint is a way out of the sandbox: a request can ask the provider to fetch a URL, run
//! code or read the account's files. [`Call::inspect`] reads a request once and notes all that it
//! asks for beyond the closed lists in `lists.rs`. [`Call::fits`] holds that against a grant. A
//! [`Meter`] then counts the reply's tokens as they pass. No request or reply is ever rewritten.

mod body;
mod call;
mod errors;
mod keys;
mod lists;
mod meter;
mod needs;
mod providers;
mod target;
mod walk;

pub use call::Call;
pub use errors::{Malformed, Refusal, error_body, stream_error};
pub use meter::{Meter, Spent};
pub use providers::{forwards_request_header, is_provider_host, provider_api};

/// For estimates, where a provider has not given its own count.
const TEXT_BYTES_PER_TOKEN: u64 = 4;
