use std::fs;
use std::path::Path;

use bulkhead_grants::{Namespace, SigningKey, Trust};
use bulkhead_mesh::Service;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tonic::Code;

use crate::harness::{CANARY, Keyvault, ORIGIN, assert_refused, rule};

#[tokio::test]
async fn a_secret_is_listed_leased_replaced_and_deleted() {
    let (mut keyvault, grant) = Keyvault::with_secret().await;
    let [first] = keyvault.list().await.try_into().unwrap();
    assert_eq!((&*first.name, &*first.set_by), ("github", "alice"));
    assert_eq!(first.origins, [ORIGIN]);
    assert_eq!(keyvault.lease(&grant, ORIGIN).await.unwrap(), CANARY);

    let second = keyvault.set("github", "second").await.unwrap();
    assert!(second.revision > first.revision);
    keyvault.restart().await;
    assert_eq!(keyvault.list().await, [second]);
    assert_eq!(keyvault.lease(&grant, ORIGIN).await.unwrap(), "second");

    keyvault.delete("github").await.unwrap();
    assert_eq!(keyvault.list().await, []);
    let remedy = format!("run `bulkhead secret set github --host {ORIGIN}`");
    assert_refused(
        keyvault.lease(&grant, ORIGIN).await,
        Code::NotFound,
        &remedy,
    );
    assert_refused(
        keyvault.delete("github").await,
        Code::NotFound,
        "no secret github",
    );
    assert_eq!(
        keyvault.event_kinds().await,
        [
            "secret.set",
            "secret.leased",
            "secret.set",
            "secret.leased",
            "secret.deleted"
        ]
    );
}

#[tokio::test]
async fn only_an_approver_of_this_deployment_sets_a_secret() {
    let (keyvault, elsewhere) = (Keyvault::started().await, Keyvault::stopped());
    let alice = &keyvault.fixture.key;
    let (ours, theirs) = (keyvault.sign("a", "x").0, elsewhere.sign("a", "x").0);
    for (document, key, namespace, why) in [
        (
            &ours,
            &SigningKey::generate(),
            Namespace::Secret,
            "signature",
        ),
        (&ours, alice, Namespace::Change, "signature"),
        (&theirs, alice, Namespace::Secret, "another deployment"),
    ] {
        let signed = (document.clone(), key.sign(namespace, document).unwrap());
        assert_refused(keyvault.submit(&signed).await, Code::PermissionDenied, why);
    }

    let redirected = String::from_utf8(ours)
        .unwrap()
        .replace("api.example", "other");
    let signature = alice
        .sign(Namespace::Secret, redirected.as_bytes())
        .unwrap();
    let result = keyvault.submit(&(redirected.into(), signature)).await;
    assert_refused(result, Code::InvalidArgument, "another name or origin");
    assert_eq!(keyvault.list().await, []);
}

#[tokio::test]
async fn a_repeat_changes_nothing_and_an_older_document_is_refused() {
    let keyvault = Keyvault::started().await;
    let (old, new) = (
        keyvault.sign("github", "old"),
        keyvault.sign("github", "new"),
    );
    keyvault.submit(&old).await.unwrap();
    let stored = keyvault.submit(&new).await.unwrap();

    assert_eq!(keyvault.submit(&new).await.unwrap(), stored);
    assert_refused(
        keyvault.submit(&old).await,
        Code::FailedPrecondition,
        "was set or deleted after",
    );
    assert_eq!(keyvault.event_kinds().await, ["secret.set", "secret.set"]);
}

#[tokio::test]
async fn a_delete_defeats_every_earlier_document() {
    let mut keyvault = Keyvault::started().await;
    let (seen, held_back) = (keyvault.sign("github", "a"), keyvault.sign("github", "b"));
    keyvault.submit(&seen).await.unwrap();
    keyvault.delete("github").await.unwrap();
    keyvault.restart().await;

    for replay in [seen, held_back] {
        assert_refused(
            keyvault.submit(&replay).await,
            Code::FailedPrecondition,
            "deleted after",
        );
    }
    keyvault.set("github", "fresh").await.unwrap();
}

#[tokio::test]
async fn a_lease_needs_an_active_grant() {
    let (keyvault, revoked) = Keyvault::with_secret().await;
    let (_, unapproved) = keyvault.change(rule("api.example.test", "github"));
    keyvault.revoke(&revoked).await;
    for grant in [unapproved, revoked] {
        assert_refused(
            keyvault.lease(&grant, ORIGIN).await,
            Code::PermissionDenied,
            "not active",
        );
    }
}

#[tokio::test]
async fn removing_an_approver_stops_leases_at_once() {
    let (keyvault, grant) = Keyvault::with_secret().await;
    let approvers = keyvault.fixture.layout.trust().join(Trust::APPROVERS_FILE);
    fs::write(
        approvers,
        format!("bob {}\n", SigningKey::generate().public_key()),
    )
    .unwrap();
    assert_refused(
        keyvault.lease(&grant, ORIGIN).await,
        Code::PermissionDenied,
        "not active",
    );
}

#[tokio::test]
async fn a_lease_needs_an_origin_that_the_grant_covers() {
    let (keyvault, _) = Keyvault::with_secret().await;
    let grant = keyvault.grant(rule("other.test", "github")).await;
    assert_refused(
        keyvault.lease(&grant, ORIGIN).await,
        Code::PermissionDenied,
        "sends no secret",
    );
}

#[tokio::test]
async fn a_lease_needs_an_origin_that_the_secret_lists() {
    let (keyvault, _) = Keyvault::with_secret().await;
    let grant = keyvault.grant(rule("*.example.test", "github")).await;
    assert_eq!(keyvault.lease(&grant, ORIGIN).await.unwrap(), CANARY);
    for origin in ["https://www.example.test:443", "http://api.example.test:80"] {
        let remedy = format!("`bulkhead secret set github --host {origin}`");
        assert_refused(
            keyvault.lease(&grant, origin).await,
            Code::PermissionDenied,
            &remedy,
        );
    }
}

#[tokio::test]
async fn editing_a_row_does_not_redirect_its_value() {
    let (keyvault, _) = Keyvault::with_secret().await;
    let grant = keyvault.grant(rule("other.test", "github")).await;
    keyvault
        .edit_store("UPDATE secrets SET origins = 'https://other.test:443'")
        .await;
    let result = keyvault.lease(&grant, "https://other.test:443").await;
    assert_refused(result, Code::DataLoss, "damaged");
}

#[tokio::test]
async fn a_lease_that_cannot_be_audited_is_refused() {
    let (keyvault, grant) = Keyvault::with_secret().await;
    keyvault.edit_store("DROP TABLE outbox").await;
    assert_refused(
        keyvault.lease(&grant, ORIGIN).await,
        Code::Unavailable,
        "audit",
    );
}

#[tokio::test]
async fn a_replaced_or_deleted_secret_is_in_no_file() {
    let (keyvault, _) = Keyvault::with_secret().await;
    let replaced = keyvault.blob_ending("SELECT sealed FROM secrets").await;
    keyvault.set("github", "second").await.unwrap();
    assert!(!keyvault.is_on_disk(&replaced).await);

    let deleted = keyvault.blob_ending("SELECT sealed FROM secrets").await;
    keyvault.delete("github").await.unwrap();
    assert!(!keyvault.is_on_disk(&deleted).await);
}

#[tokio::test]
async fn a_value_is_in_no_file_event_or_log() {
    let keyvault = Keyvault::stopped();
    let service = keyvault.spawn(&[], "").await;
    keyvault.fixture.until_healthy(Service::Keyvault).await;
    keyvault.set("github", CANARY).await.unwrap();
    let grant = keyvault.grant(rule("api.example.test", "github")).await;
    assert_eq!(keyvault.lease(&grant, ORIGIN).await.unwrap(), CANARY);
    assert!(!keyvault.is_on_disk(CANARY.as_bytes()).await);

    keyvault.edit_store("UPDATE secrets SET revision = 1").await;
    let refusal = keyvault.lease(&grant, ORIGIN).await.unwrap_err();
    let events = keyvault.fixture.events(Service::Keyvault).await;
    let pid = Pid::from_raw(service.id().unwrap().cast_signed()).unwrap();
    kill_process(pid, Signal::TERM).unwrap();
    let output = service.wait_with_output().await.unwrap();
    assert!(output.status.success());
    let log = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(log.contains("damaged"), "{log}");
    assert!(!format!("{refusal:?} {events:?} {log}").contains(CANARY));
}

#[tokio::test]
async fn the_documented_recovery_works_with_a_stock_age() {
    let (mut keyvault, _) = Keyvault::with_secret().await;
    keyvault.stop().await;
    keyvault.host("rotate-master-key", "").await.unwrap();

    let mut blocks = include_str!("../../../docs/keys.md").split("```");
    let commands = blocks
        .find(|block| block.contains("age --decrypt"))
        .unwrap();
    let commands = commands.strip_prefix("sh\n").unwrap();
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/bin");
    assert!(tools.join("age").exists(), "run scripts/tools.sh");
    let copy = keyvault.state().with_file_name("copy");
    fs::create_dir(&copy).unwrap();

    let script = format!("PATH=$1:$PATH; cp \"$2\"/* \"$3\" .\n{commands}");
    let mut shell = Command::new("sh");
    shell.current_dir(copy).args(["-ec", &script, "sh"]);
    shell.args([tools, keyvault.state(), keyvault.key_file()]);
    let output = shell.output().await.unwrap();
    assert_eq!(output.stdout, CANARY.as_bytes(), "{output:?}");
}
