use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tonic::Code;

use crate::audit_head;
use crate::harness::{CANARY, Keyvault, ORIGIN, assert_fails, assert_refused, rule, session};

const PASSPHRASE: &str = "correct horse é";
const SEALED: &str = "the keyvault is sealed; run `bulkhead unseal`";

#[tokio::test]
async fn a_sealed_keyvault_takes_decisions_but_gives_nothing_until_it_is_unsealed() {
    let (mut keyvault, revoked) = Keyvault::with_secret().await;
    let (kept, destroyed) = (session(), session());
    let key = keyvault.create_key(&kept).await.unwrap();
    keyvault.stop().await;
    assert_eq!(
        keyvault.host("seal", PASSPHRASE).await.unwrap(),
        status(true, true)
    );
    assert!(
        fs::read(keyvault.key_file())
            .unwrap()
            .starts_with(b"age-encryption.org/v1\n-> scrypt ")
    );
    assert!(!keyvault.is_on_disk(b"AGE-SECRET-KEY").await);
    assert_fails(keyvault.host("seal", PASSPHRASE).await, "remove-passphrase");
    assert_fails(keyvault.host("unseal", PASSPHRASE).await, "not running");

    keyvault.start().await;
    keyvault.revoke(&revoked).await;
    let grant = keyvault.grant(rule("api.example.test", "github")).await;
    let head = audit_head::head(&keyvault).await;
    audit_head::advance(&keyvault, &head, &[&[1; 32]])
        .await
        .unwrap();
    keyvault.destroy_key(&destroyed).await.unwrap();
    assert_eq!(keyvault.list().await.len(), 1);

    assert_fails(
        keyvault.host("unseal", "incorrect horse").await,
        "wrong passphrase",
    );
    assert_eq!(
        keyvault.host("status", "").await.unwrap(),
        status(true, true)
    );
    assert_refused(
        keyvault.lease(&grant, ORIGIN).await,
        Code::FailedPrecondition,
        SEALED,
    );
    assert_refused(
        keyvault.set("a", "b").await,
        Code::FailedPrecondition,
        SEALED,
    );
    assert_refused(
        keyvault.get_key(&kept).await,
        Code::FailedPrecondition,
        SEALED,
    );
    assert_refused(
        keyvault.create_key(&session()).await,
        Code::FailedPrecondition,
        SEALED,
    );

    let unsealed = keyvault.host("unseal", &format!("{PASSPHRASE}\r\n")).await;
    assert_eq!(unsealed.unwrap(), status(false, true));
    assert_eq!(keyvault.lease(&grant, ORIGIN).await.unwrap(), CANARY);
    assert_eq!(keyvault.get_key(&kept).await.unwrap(), key);
    assert_refused(
        keyvault.lease(&revoked, ORIGIN).await,
        Code::PermissionDenied,
        "not active",
    );
    assert!(!keyvault.is_on_disk(b"AGE-SECRET-KEY").await);
    assert!(!keyvault.is_on_disk(PASSPHRASE.as_bytes()).await);

    keyvault.restart().await;
    assert_eq!(
        keyvault.host("status", "").await.unwrap(),
        status(true, true)
    );
}

#[tokio::test]
async fn a_passphrase_outlives_a_rotation_until_it_is_removed() {
    let (mut keyvault, grant) = Keyvault::with_secret().await;
    keyvault.stop().await;
    keyvault.host("seal", PASSPHRASE).await.unwrap();
    assert_fails(
        keyvault.host("rotate-master-key", "").await,
        "no passphrase was given",
    );

    let rotated = keyvault
        .host("rotate-master-key", PASSPHRASE)
        .await
        .unwrap();
    assert_eq!(keyvault.host("recipient", "").await.unwrap(), rotated);
    assert_eq!(
        keyvault.host("status", "").await.unwrap(),
        status(true, true)
    );

    let removed = keyvault.host("remove-passphrase", PASSPHRASE).await;
    assert_eq!(removed.unwrap(), status(false, false));
    keyvault.start().await;
    assert_eq!(keyvault.lease(&grant, ORIGIN).await.unwrap(), CANARY);
}

#[tokio::test]
async fn a_bad_passphrase_seals_nothing() {
    let keyvault = Keyvault::stopped();
    for (input, why) in [
        ("\n", "no passphrase was given"),
        ("short\n", "at least 8"),
        ("first line\nsecond line\n", "one line"),
        (&"x".repeat(1 << 20), "at most 1024"),
    ] {
        assert_fails(keyvault.host("seal", input).await, why);
    }
    assert_eq!(
        keyvault.host("status", "").await.unwrap(),
        status(false, false)
    );
}

#[tokio::test]
async fn a_half_written_key_is_cleared_away() {
    let mut keyvault = Keyvault::stopped();
    let file = keyvault.key_file();
    for extension in ["new", "next.new"] {
        fs::copy(&file, file.with_added_extension(extension)).unwrap();
    }
    keyvault.start().await;
    assert_eq!(keyvault.key_files(), ["master.key"]);
}

#[tokio::test]
async fn the_unseal_socket_is_its_owners_alone() {
    let keyvault = Keyvault::started().await;
    let socket = keyvault.state().join("unseal.sock").metadata().unwrap();
    assert_eq!(socket.permissions().mode() & 0o777, 0o600);
    assert_eq!(
        keyvault.host("unseal", "").await.unwrap(),
        status(false, false)
    );
}

fn status(sealed: bool, has_passphrase: bool) -> Value {
    json!({ "sealed": sealed, "has_passphrase": has_passphrase })
}
