//! Inspects model requests and meters model replies.
