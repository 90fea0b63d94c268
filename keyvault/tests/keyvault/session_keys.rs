use tonic::Code;

use crate::harness::{Keyvault, assert_refused, session};

#[tokio::test]
async fn each_session_keeps_its_own_key() {
    let mut keyvault = Keyvault::started().await;
    let (one, other) = (session(), session());
    assert_refused(keyvault.get_key(&one).await, Code::NotFound, "has no key");
    assert_refused(
        keyvault.create_key("../x").await,
        Code::InvalidArgument,
        "not a session id",
    );

    let key = keyvault.create_key(&one).await.unwrap();
    assert_eq!(key.len(), 32);
    assert_ne!(keyvault.create_key(&other).await.unwrap(), key);
    assert_eq!(keyvault.create_key(&one).await.unwrap(), key);
    assert!(!keyvault.is_on_disk(&key).await);

    keyvault.restart().await;
    assert_eq!(keyvault.get_key(&one).await.unwrap(), key);
}

#[tokio::test]
async fn a_destroyed_key_is_in_no_file() {
    let keyvault = Keyvault::started().await;
    let session = session();
    keyvault.create_key(&session).await.unwrap();
    let blob = keyvault
        .blob_ending("SELECT sealed FROM session_keys")
        .await;

    keyvault.destroy_key(&session).await.unwrap();
    assert!(!keyvault.is_on_disk(&blob).await);
    keyvault.destroy_key(&session).await.unwrap();
    assert_eq!(keyvault.event_kinds().await, ["key.destroyed"]);
}

#[tokio::test]
async fn a_destroyed_session_never_gets_another_key() {
    let mut keyvault = Keyvault::started().await;
    let (keyed, keyless) = (session(), session());
    keyvault.create_key(&keyed).await.unwrap();
    for session in [&keyed, &keyless] {
        keyvault.destroy_key(session).await.unwrap();
        keyvault.restart().await;
        assert_refused(
            keyvault.create_key(session).await,
            Code::NotFound,
            "destroyed",
        );
        assert_refused(keyvault.get_key(session).await, Code::NotFound, "destroyed");
    }
}

#[tokio::test]
async fn a_key_does_not_open_in_another_sessions_row() {
    let keyvault = Keyvault::started().await;
    keyvault.create_key(&session()).await.unwrap();
    keyvault
        .edit_store("UPDATE session_keys SET session_id = '0000000000000000'")
        .await;
    assert_refused(
        keyvault.get_key("0000000000000000").await,
        Code::DataLoss,
        "damaged",
    );
}
