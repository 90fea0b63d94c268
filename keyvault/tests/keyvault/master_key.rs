use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use bulkhead_testkit::eventually;
use secrecy::ExposeSecret;
use tonic::Code;

use crate::harness::{CANARY, Keyvault, ORIGIN, assert_fails, assert_refused, session};

const ROTATE: &str = "rotate-master-key";

#[tokio::test]
async fn a_missing_garbled_or_foreign_key_stops_the_service_and_is_left_alone() {
    let (mut keyvault, grant) = Keyvault::with_secret().await;
    keyvault.stop().await;
    let file = keyvault.key_file();
    let right = fs::read_to_string(&file).unwrap();

    fs::remove_file(&file).unwrap();
    let refusal = keyvault.refusal_to_start().await;
    assert!(
        refusal.contains("No such file") && refusal.contains("bulkhead restore"),
        "{refusal}"
    );
    assert!(!file.exists());

    let foreign = age::pq::Identity::generate().to_string();
    for (contents, why) in [
        ("", "no post-quantum age identity"),
        (&right[..40], "no post-quantum age identity"),
        (&format!("{right}\n{right}"), "more than one"),
        (&"#".repeat(1 << 20), "too large"),
        (
            foreign.expose_secret(),
            "not the key that the store was sealed under",
        ),
    ] {
        fs::write(&file, contents).unwrap();
        let refusal = keyvault.refusal_to_start().await;
        assert!(
            refusal.contains(why) && !refusal.contains("AGE-SECRET"),
            "{refusal}"
        );
        assert_fails(keyvault.host(ROTATE, "").await, why);
        assert_eq!(fs::read_to_string(&file).unwrap(), contents);
    }

    fs::write(
        &file,
        format!("# a comment, as age-keygen writes\r\n{right}\r\n"),
    )
    .unwrap();
    keyvault.start().await;
    assert_eq!(keyvault.lease(&grant, ORIGIN).await.unwrap(), CANARY);
}

#[tokio::test]
async fn nothing_changes_the_key_under_a_running_service() {
    let keyvault = Keyvault::started().await;
    let before = fs::read(keyvault.key_file()).unwrap();
    for command in [ROTATE, "seal", "remove-passphrase"] {
        assert_fails(
            keyvault.host(command, "long enough").await,
            "the keyvault is running",
        );
    }
    assert_eq!(fs::read(keyvault.key_file()).unwrap(), before);
}

#[tokio::test]
async fn rotation_keeps_every_value_and_retires_the_old_key() {
    let mut store = Store::filled(70).await;
    let keyvault = &mut store.keyvault;
    let old_recipient = keyvault.host("recipient", "").await.unwrap();
    let old_blob = keyvault.blob_ending("SELECT sealed FROM secrets").await;
    let for_old_key = keyvault.sign("late", "value");

    let rotated = keyvault.host(ROTATE, "").await.unwrap();
    assert_ne!(rotated, old_recipient);
    assert!(!keyvault.is_on_disk(&old_blob).await);
    let mode = keyvault.key_file().metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    store.check().await;

    let keyvault = &mut store.keyvault;
    keyvault.start().await;
    assert_eq!(keyvault.host("recipient", "").await.unwrap(), rotated);
    assert!(
        keyvault
            .event_kinds()
            .await
            .contains(&"master_key.rotated".into())
    );
    assert_refused(
        keyvault.submit(&for_old_key).await,
        Code::InvalidArgument,
        "recipient",
    );
    keyvault.publish_recipient(&rotated);
    keyvault.set("late", "value").await.unwrap();
}

#[tokio::test]
async fn a_rotation_killed_at_any_point_loses_nothing() {
    const POINTS: u32 = 24;
    let mut store = Store::filled(4).await;
    let started = Instant::now();
    store.keyvault.host(ROTATE, "").await.unwrap();
    let whole = started.elapsed();

    for point in 0..POINTS {
        let mut rotation = store.keyvault.spawn(&[ROTATE], "").await;
        // The delay only spreads the kills. Wherever one lands, the outcome must be the same.
        tokio::time::sleep(whole * point / POINTS).await;
        rotation.kill().await.unwrap();
        if point % 2 == 1 {
            store.keyvault.host(ROTATE, "").await.unwrap();
        }
        store.check().await;
    }
}

#[tokio::test]
async fn a_rotation_killed_before_its_commit_leaves_the_old_key_in_force() {
    let mut store = Store::filled(1).await;
    let before = store.keyvault.host("recipient", "").await.unwrap();
    // Keeps the rotation from reaching its commit.
    store.keyvault.edit_store(
        "CREATE TRIGGER stall BEFORE UPDATE ON master_key BEGIN SELECT count(*) FROM \
         (WITH RECURSIVE n(i) AS (VALUES (0) UNION ALL SELECT i + 1 FROM n WHERE i < 1e9) SELECT i FROM n); END",
    ).await;
    let mut rotation = store.keyvault.spawn(&[ROTATE], "").await;
    let next = store.keyvault.key_file().with_added_extension("next");
    eventually("the new key is saved", async || next.exists().then_some(())).await;
    rotation.kill().await.unwrap();

    store.check().await;
    assert_eq!(store.keyvault.host("recipient", "").await.unwrap(), before);
}

#[tokio::test]
async fn a_rotation_killed_after_its_commit_is_finished_by_the_service() {
    let mut store = Store::filled(1).await;
    let before = store.keyvault.host("recipient", "").await.unwrap();
    let old_key = fs::read(store.keyvault.key_file()).unwrap();
    store.keyvault.host(ROTATE, "").await.unwrap();
    // The files as they are just before the last step.
    let file = store.keyvault.key_file();
    fs::rename(&file, file.with_added_extension("next")).unwrap();
    fs::write(&file, &old_key).unwrap();

    store.check().await;
    assert_ne!(fs::read(file).unwrap(), old_key);
    assert_ne!(store.keyvault.host("recipient", "").await.unwrap(), before);
}

#[tokio::test]
async fn a_damaged_row_stops_a_rotation_before_it_changes_anything() {
    let mut store = Store::filled(1).await;
    let before = store.keyvault.host("recipient", "").await.unwrap();
    store
        .keyvault
        .edit_store("INSERT INTO session_keys VALUES ('ffffffffffffffff', x'00')")
        .await;
    assert_fails(
        store.keyvault.host(ROTATE, "").await,
        "bulkhead session rm ffffffffffffffff",
    );
    store.check().await;
    assert_eq!(store.keyvault.host("recipient", "").await.unwrap(), before);
}

/// A stopped keyvault, and what it must still hold.
struct Store {
    keyvault: Keyvault,
    grant: String,
    keys: Vec<(String, Vec<u8>)>,
    destroyed: String,
}

impl Store {
    async fn filled(sessions: usize) -> Self {
        let (mut keyvault, grant) = Keyvault::with_secret().await;
        let (mut keys, destroyed) = (Vec::new(), session());
        for session in std::iter::repeat_with(session).take(sessions) {
            let key = keyvault.create_key(&session).await.unwrap();
            keys.push((session, key));
        }
        keyvault.destroy_key(&destroyed).await.unwrap();
        keyvault.stop().await;
        Self {
            keyvault,
            grant,
            keys,
            destroyed,
        }
    }

    async fn check(&mut self) {
        let keyvault = &mut self.keyvault;
        keyvault.start().await;
        assert_eq!(keyvault.key_files(), ["master.key"]);
        assert_eq!(keyvault.lease(&self.grant, ORIGIN).await.unwrap(), CANARY);
        for (session, key) in &self.keys {
            assert_eq!(&keyvault.get_key(session).await.unwrap(), key);
        }
        assert_refused(
            keyvault.create_key(&self.destroyed).await,
            Code::NotFound,
            "destroyed",
        );
        keyvault.stop().await;
    }
}
