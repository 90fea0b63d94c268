//! OpenSSH signatures (SSHSIG), as `ssh-keygen -Y sign` makes them.

use ssh_key::private::Ed25519Keypair;
use ssh_key::public::KeyData;
use ssh_key::{HashAlg, LineEnding, PrivateKey, PublicKey, SshSig};
use zeroize::Zeroizing;

use crate::{Invalid, random};

const MAX_SIGNATURES: usize = 32;
const MAX_SIGNATURE_BYTES: usize = 16 * 1024;

word_enum! {
    /// Each type of document is signed in its own namespace, so none can pass for another.
    Namespace, "a namespace" {
        Change = "bulkhead-change",
        Secret = "bulkhead-secret",
    }
}

/// The keys that really signed one document. Whose they are is for [`crate::Approvers`] to say.
#[derive(Clone, Debug)]
pub struct Signers {
    pub(crate) namespace: Namespace,
    pub(crate) keys: Vec<KeyData>,
}

impl Signers {
    /// Signatures that are malformed, or are not over this document, count for nothing. Nor does
    /// one from a security key that nobody touched.
    pub fn of(namespace: Namespace, document: &[u8], signatures: &[impl AsRef<str>]) -> Self {
        let signer = |armored: &str| {
            let signature = SshSig::from_pem(armored.trim()).ok()?;
            let key = PublicKey::from(signature.public_key().clone());
            key.verify(namespace.as_str(), document, &signature).ok()?;
            was_attended(&signature).then(|| key.key_data().clone())
        };
        let bounded = signatures.iter().take(MAX_SIGNATURES).map(AsRef::as_ref);
        let keys = bounded
            .filter(|text| text.len() <= MAX_SIGNATURE_BYTES)
            .filter_map(signer);
        Self {
            namespace,
            keys: keys.collect(),
        }
    }
}

/// A security key also signs when asked not to wait for a touch, and says so only in a flag.
fn was_attended(signature: &SshSig) -> bool {
    const USER_PRESENT: u8 = 0x01;
    match signature.public_key() {
        KeyData::SkEd25519(_) | KeyData::SkEcdsaSha2NistP256(_) => {
            // The signed trailer is the flags, then a four-byte counter.
            let trailer = signature.signature_bytes().last_chunk::<5>();
            trailer.is_some_and(|[flags, ..]| flags & USER_PRESENT != 0)
        }
        _ => true,
    }
}

/// An unencrypted OpenSSH private key.
pub struct SigningKey(PrivateKey);

impl SigningKey {
    pub fn generate() -> Self {
        let seed = Zeroizing::new(random::<32>());
        Self(Ed25519Keypair::from_seed(&seed).into())
    }

    pub fn from_openssh(pem: &str) -> Result<Self, Invalid> {
        let key = PrivateKey::from_openssh(pem);
        key.map(Self)
            .map_err(|error| invalid!("this is not an OpenSSH private key: {error}"))
    }

    pub fn to_openssh(&self) -> Zeroizing<String> {
        self.0
            .to_openssh(LineEnding::LF)
            .expect("a key in memory can be encoded")
    }

    /// The public half, as a `.pub` file holds it.
    pub fn public_key(&self) -> String {
        self.0
            .public_key()
            .to_openssh()
            .expect("a key in memory can be encoded")
    }

    /// An armored signature. Fails for a key that has a passphrase or lives in hardware.
    pub fn sign(&self, namespace: Namespace, document: &[u8]) -> Result<String, Invalid> {
        let signature = self.0.sign(namespace.as_str(), HashAlg::Sha512, document);
        signature
            .and_then(|signature| signature.to_pem(LineEnding::LF))
            .map_err(|error| invalid!("this key cannot sign without ssh-keygen: {error}"))
    }
}
