use std::fs;

use age::pq::Identity;
use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::secret::SealedSecret;
use bulkhead_grants::{Invalid, Namespace, OperatorName, SigningKey, Trust};
use secrecy::ExposeSecret;
use tempfile::TempDir;

use crate::support::{line, trust};

struct Vault {
    dir: TempDir,
    trust: Trust,
    alice: SigningKey,
    master: Identity,
}

impl Vault {
    fn new() -> Self {
        let (alice, master) = (SigningKey::generate(), Identity::generate());
        let (dir, trust) = (TempDir::new().unwrap(), trust(1, &line("alice", &alice)));
        let write = |name, text| fs::write(dir.path().join(name), text).unwrap();
        write(Trust::DEPLOYMENT_FILE, trust.deployment.to_toml());
        write(Trust::RECIPIENT_FILE, master.to_public().to_string());
        Self {
            dir,
            trust,
            alice,
            master,
        }
    }

    fn seal(&self, value: &str) -> Result<String, Invalid> {
        let (name, origin) = ("github".parse()?, "api.good.test".parse()?);
        let sealed = SealedSecret::seal(self.dir.path(), name, vec![origin], &value.into())?;
        Ok(String::from_utf8(sealed.to_bytes()).unwrap())
    }

    fn signed(&self, document: &str) -> SealedSecret {
        let document = document.as_bytes();
        let signature = self.alice.sign(Namespace::Secret, document).unwrap();
        self.trust.verify_secret(document, &signature).unwrap().0
    }
}

#[test]
fn a_secret_opens_only_with_the_master_key() {
    let vault = Vault::new();
    let document = vault.seal("canary-value").unwrap();
    assert!(!document.contains("canary"));
    let sealed = vault.signed(&document);
    let value = sealed.open(&vault.master).unwrap();
    assert_eq!(value.expose_secret(), "canary-value");
    assert!(sealed.open(&Identity::generate()).is_err());
}

#[test]
fn not_even_an_approver_can_sign_a_secret_over_to_another_origin_or_name() {
    let vault = Vault::new();
    let document = vault.seal("canary-value").unwrap();
    for (from, to) in [
        ("api.good.test", "api.evil.test"),
        ("https://", "http://"),
        (":443", ":444"),
        ("\"github\"", "\"gitlab\""),
    ] {
        let moved = vault.signed(&document.replace(from, to));
        let error = moved.open(&vault.master).unwrap_err().to_string();
        assert!(error.contains("another name or origin"), "{error}");
    }
}

#[test]
fn a_secret_needs_an_approvers_signature_in_its_own_namespace() {
    let vault = Vault::new();
    let document = vault.seal("value").unwrap().into_bytes();
    for signature in [
        vault.alice.sign(Namespace::Change, &document),
        SigningKey::generate().sign(Namespace::Secret, &document),
    ] {
        let verified = vault.trust.verify_secret(&document, &signature.unwrap());
        assert!(verified.is_err());
    }
}

#[test]
fn a_value_that_could_end_a_header_is_refused_and_not_repeated() {
    let vault = Vault::new();
    for value in ["", "canary\r\nX: y", "canary\0", &"canary".repeat(2000)] {
        let error = vault.seal(value).unwrap_err().to_string();
        assert!(!error.contains("canary"), "{error}");
    }
}

#[test]
fn a_token_is_stored_hashed_and_ends_when_replaced_or_removed() {
    let alice: OperatorName = "alice".parse().unwrap();
    let mut operators = Operators::default();
    let old = operators.issue(alice.clone(), Role::Operator);
    let new = operators.issue(alice.clone(), Role::Viewer);
    let (old, new) = (old.expose_secret(), new.expose_secret());

    let (dir, stored) = (TempDir::new().unwrap(), operators.to_toml());
    assert!(!stored.contains(&new[4..]));
    fs::write(dir.path().join(Operators::FILE), &stored).unwrap();
    let mut operators = Operators::load(dir.path()).unwrap();
    assert_eq!(operators.authenticate(new), Some((&alice, Role::Viewer)));
    let hash = stored.rsplit('"').nth(1).unwrap();
    for wrong in [old, hash, "", &new[..new.len() - 1]] {
        assert_eq!(operators.authenticate(wrong), None);
    }
    assert!(operators.remove(&alice));
    assert_eq!(operators.authenticate(new), None);
}
