use bulkhead_proto::keyvault::v1::{AdvanceAuditHeadRequest, AuditHead, GetAuditHeadRequest};
use sha2::{Digest, Sha256};
use tonic::{Code, Status};

use crate::harness::{Keyvault, assert_refused};

#[tokio::test]
async fn the_head_follows_the_chain_and_survives_a_restart() {
    let mut keyvault = Keyvault::started().await;
    let empty = head(&keyvault).await;
    assert_eq!((empty.sequence, &empty.hash[..]), (0, &[0; 32][..]));

    let advanced = advance(&keyvault, &empty, &[&[1; 32], &[2; 32]])
        .await
        .unwrap();
    let first = Sha256::digest([[0; 32], [1; 32]].concat());
    let second = Sha256::digest([&first[..], &[2; 32]].concat());
    assert_eq!((advanced.sequence, &advanced.hash[..]), (2, &second[..]));

    keyvault.restart().await;
    assert_eq!(head(&keyvault).await, advanced);
}

#[tokio::test]
async fn the_head_cannot_be_rewound_or_forked() {
    let keyvault = Keyvault::started().await;
    let empty = head(&keyvault).await;
    let (one, other) = tokio::join!(
        advance(&keyvault, &empty, &[&[1; 32]]),
        advance(&keyvault, &empty, &[&[2; 32]])
    );
    assert_ne!(one.is_ok(), other.is_ok());
    let winner = one.or(other).unwrap();

    let forked = AuditHead {
        sequence: 1,
        hash: vec![9; 32],
    };
    for from in [empty, forked] {
        let result = advance(&keyvault, &from, &[&[3; 32]]).await;
        assert_refused(result, Code::FailedPrecondition, "bulkhead audit verify");
    }
    assert_eq!(head(&keyvault).await, winner);
}

#[tokio::test]
async fn a_digest_of_another_length_moves_nothing() {
    let keyvault = Keyvault::started().await;
    let empty = head(&keyvault).await;
    let result = advance(&keyvault, &empty, &[&[1; 32], &[2; 31]]).await;
    assert_refused(result, Code::InvalidArgument, "32 bytes");
    assert_eq!(head(&keyvault).await, empty);
}

pub async fn head(keyvault: &Keyvault) -> AuditHead {
    let reply = keyvault
        .gateway()
        .get_audit_head(GetAuditHeadRequest {})
        .await;
    reply.unwrap().into_inner().head.unwrap()
}

pub async fn advance(
    keyvault: &Keyvault,
    from: &AuditHead,
    digests: &[&[u8]],
) -> Result<AuditHead, Status> {
    let request = AdvanceAuditHeadRequest {
        from: Some(from.clone()),
        record_digests: digests.iter().map(|digest| digest.to_vec()).collect(),
    };
    let reply = keyvault.gateway().advance_audit_head(request).await?;
    Ok(reply.into_inner().head.unwrap())
}
