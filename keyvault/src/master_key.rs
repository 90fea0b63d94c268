//! The master key, and the blobs that are sealed under it.
//!
//! A blob is an ordinary age file. Its plaintext is one line, which names the format, the key and
//! the row that it belongs to, and then the value. It does not open in any other row.

use age::pq::{Identity, Recipient};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

const FORMAT: &str = "bulkhead-keyvault/1";

pub(crate) struct MasterKey {
    identity: Identity,
    recipient: Recipient,
    id: String,
}

impl MasterKey {
    pub(crate) fn new(identity: Identity) -> Self {
        let recipient = identity.to_public();
        let id = hex::encode(&Sha256::digest(recipient.to_string())[..8]);
        Self {
            identity,
            recipient,
            id,
        }
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn recipient(&self) -> String {
        self.recipient.to_string()
    }

    /// The start of the recipient's SHA-256. It is public.
    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn seal(&self, row: &str, value: &[u8]) -> Vec<u8> {
        let plaintext = Zeroizing::new([self.header(row).as_bytes(), value].concat());
        age::encrypt(&self.recipient, &plaintext).expect("one native recipient, written to memory")
    }

    /// `None` if the blob was altered, or sealed under another key or for another row.
    pub(crate) fn open(&self, row: &str, blob: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        let plaintext = Zeroizing::new(age::decrypt(&self.identity, blob).ok()?);
        let value = plaintext.strip_prefix(self.header(row).as_bytes())?;
        Some(Zeroizing::new(value.to_vec()))
    }

    fn header(&self, row: &str) -> String {
        format!("{FORMAT} {} {row}\n", self.id)
    }
}
