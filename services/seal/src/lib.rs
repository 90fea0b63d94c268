//! Seals queue items under a session's key.
//!
//! A sealed item is a format byte, the key's 8-byte id, a 24-byte nonce and XChaCha20-Poly1305
//! ciphertext. Its queue and its place are authenticated too, so it cannot be moved or reflected.

use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

const FORMAT: u8 = 1;
const HEADER_BYTES: usize = 9;

/// Which of a session's stores an item belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// From the gateway to the guest.
    Inbound = 1,
    /// From the guest to the gateway.
    Outbound = 2,
    /// The chat as operators read it. It never leaves the gateway sealed.
    Transcript = 3,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("a session key has 32 bytes")]
    KeyLength,
    #[error("the item is in an unknown format, or sealed under another key")]
    OtherKey,
    #[error("the item was altered or moved")]
    Forged,
}

/// One session's key.
#[derive(Clone)]
pub struct SessionKey {
    bytes: Zeroizing<[u8; 32]>,
    header: [u8; HEADER_BYTES],
}

impl SessionKey {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let bytes: Zeroizing<[u8; 32]> =
            Zeroizing::new(bytes.try_into().map_err(|_| Error::KeyLength)?);
        let id = Sha256::new()
            .chain_update(b"bulkhead session key id")
            .chain_update(&bytes[..])
            .finalize();
        let mut header = [FORMAT; HEADER_BYTES];
        header[1..].copy_from_slice(&id[..HEADER_BYTES - 1]);
        Ok(Self { bytes, header })
    }

    pub fn expose(&self) -> &[u8] {
        &self.bytes[..]
    }

    pub fn seal(&self, queue: Queue, sequence: u64, plaintext: &[u8]) -> Vec<u8> {
        let mut nonce = XNonce::default();
        getrandom::fill(&mut nonce).expect("the operating system supplies randomness");
        let payload = Payload {
            msg: plaintext,
            aad: &self.context(queue, sequence),
        };
        let ciphertext = self
            .cipher()
            .encrypt(&nonce, payload)
            .expect("items are far below 256 GB");
        [&self.header[..], &nonce, &ciphertext].concat()
    }

    pub fn open(&self, queue: Queue, sequence: u64, sealed: &[u8]) -> Result<Vec<u8>, Error> {
        let body = sealed.strip_prefix(&self.header).ok_or(Error::OtherKey)?;
        let (nonce, ciphertext) = body.split_first_chunk::<24>().ok_or(Error::Forged)?;
        let payload = Payload {
            msg: ciphertext,
            aad: &self.context(queue, sequence),
        };
        self.cipher()
            .decrypt(&XNonce::from(*nonce), payload)
            .map_err(|_| Error::Forged)
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new((&*self.bytes).into())
    }

    fn context(&self, queue: Queue, sequence: u64) -> Vec<u8> {
        [&self.header[..], &[queue as u8], &sequence.to_be_bytes()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_opens_only_under_its_key_and_in_its_place() {
        let key = SessionKey::from_bytes(&[1; 32]).unwrap();
        let sibling = SessionKey::from_bytes(&[2; 32]).unwrap();
        let sealed = key.seal(Queue::Inbound, 7, b"hello");

        assert_eq!(key.open(Queue::Inbound, 7, &sealed).unwrap(), b"hello");
        assert_eq!(
            sibling.open(Queue::Inbound, 7, &sealed),
            Err(Error::OtherKey)
        );
        assert_eq!(key.open(Queue::Outbound, 7, &sealed), Err(Error::Forged));
        assert_eq!(key.open(Queue::Inbound, 8, &sealed), Err(Error::Forged));
        for length in 0..sealed.len() {
            assert!(key.open(Queue::Inbound, 7, &sealed[..length]).is_err());
        }
    }
}
