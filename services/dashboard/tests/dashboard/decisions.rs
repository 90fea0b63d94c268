//! What is shown is what is signed.

use std::sync::Arc;

use bulkhead_grants::{Change, ChangeId};
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::gateway::v1::submit_change_request::Source;

use crate::support::{Pen, Rig, SESSION, change, pending};

async fn with_pending(pen: Pen) -> (Rig, Arc<Pen>, Change) {
    let (pen, asked) = (Arc::new(pen), change("docs.test", "to read"));
    let rig = Rig::new(Some(pen.clone())).await;
    rig.gateway.holds(pending(&asked));
    (rig, pen, asked)
}

fn route(id: impl std::fmt::Display, action: &str) -> String {
    format!("/api/changes/{id}{action}")
}

#[tokio::test]
async fn a_change_and_its_grants_are_described_from_its_bytes() {
    let (rig, _, asked) = with_pending(Pen::default()).await;
    let changes = pb::ListChangesResponse {
        changes: vec![pending(&asked)],
        ..Default::default()
    };
    let grants = pb::ListGrantsResponse {
        grants: vec![pb::Grant {
            id: format!("{}.0", asked.id()),
            group: "a-lie".into(),
            summary: "a-lie".into(),
            rule_json: "a-lie".into(),
            ..Default::default()
        }],
        ..Default::default()
    };
    rig.gateway.always("ListChanges", changes);
    rig.gateway.always("ListGrants", grants);
    for answer in [
        rig.get("/api/changes").await,
        rig.get("/api/grants").await,
        rig.get(&route(asked.id(), "")).await,
        rig.post(&route(asked.id(), "/review")).await,
    ] {
        let text = answer.ok().to_string();
        assert!(
            text.contains("GET, HEAD to docs.test") && !text.contains("a-lie"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn another_document_under_the_same_id_is_neither_shown_nor_signed() {
    let (rig, pen, asked) = with_pending(Pen::default()).await;
    let swapped = pb::Change {
        id: asked.id().to_string(),
        ..pending(&change("thief.test", ""))
    };
    rig.gateway.holds(swapped);
    let id = asked.id();
    rig.get(&route(id, "")).await.fails(502, "compromised");
    rig.post(&route(id, "/review"))
        .await
        .fails(502, "compromised");
    assert_eq!(rig.post(&route(id, "/approve")).await.status, 409);
    assert!(pen.signed.lock().unwrap().is_empty());
}

#[tokio::test]
async fn only_a_pending_change_that_was_reviewed_is_signed() {
    let (rig, pen, asked) = with_pending(Pen::default()).await;
    let (review, approve) = (route(asked.id(), "/review"), route(asked.id(), "/approve"));
    let change = Some(pending(&asked));
    let approvals = rig
        .gateway
        .on("ApproveChange", move |_: pb::ApproveChangeRequest| {
            let change = change.clone();
            vec![pb::ApproveChangeResponse { change }]
        });
    rig.post(&approve).await.fails(409, "not been reviewed");
    assert!(pen.signed.lock().unwrap().is_empty());

    rig.post(&review).await.ok();
    rig.post(&approve).await.ok();
    let signature = approvals.lock().unwrap()[0].signature.clone();
    assert_eq!(signature, format!("signature of {}", asked.id()));

    rig.gateway.holds(pb::Change {
        state: pb::ChangeState::Rejected.into(),
        ..pending(&asked)
    });
    rig.post(&review).await.fails(409, "rejected");
    assert_eq!(rig.post(&approve).await.status, 409);
    assert_eq!(pen.signed.lock().unwrap().len(), 1);
}

#[tokio::test]
async fn narrowing_signs_the_copy_that_was_shown_and_never_the_original() {
    let (rig, pen, asked) = with_pending(Pen::default()).await;
    let gateway = rig.gateway.clone();
    rig.gateway
        .on("SubmitChange", move |request: pb::SubmitChangeRequest| {
            let Some(Source::Document(bytes)) = request.source else {
                panic!("the copy must be made by the dashboard");
            };
            let change = Some(pending(&Change::parse(bytes).unwrap()));
            let reply = pb::ApproveChangeResponse {
                change: change.clone(),
            };
            gateway.always("ApproveChange", reply);
            vec![pb::SubmitChangeResponse { change }]
        });
    let review = route(asked.id(), "/review?uses=1&seconds=60&session=true");
    let shown = rig.post(&review).await.ok();
    let line = shown["lines"][0]["text"].as_str().unwrap();
    for part in ["good for 1 use", "until", SESSION] {
        assert!(line.contains(part), "{line}");
    }
    assert_eq!(rig.post(&route(asked.id(), "/approve")).await.status, 409);

    let copy: ChangeId = shown["id"].as_str().unwrap().parse().unwrap();
    rig.post(&route(&copy, "/approve")).await.ok();
    let signed = pen.signed.lock().unwrap();
    assert_eq!(Vec::from_iter(signed.iter().map(Change::id)), [&copy]);
    assert_eq!(signed[0].proposal().narrows.as_ref(), Some(asked.id()));
}

#[tokio::test]
async fn a_choice_that_is_not_understood_is_refused() {
    let (rig, _, asked) = with_pending(Pen::default()).await;
    for choice in [
        "use=1",
        "uses=0",
        "uses=one",
        "seconds=18446744073709551615",
    ] {
        let answer = rig
            .post(&route(asked.id(), &format!("/review?{choice}")))
            .await;
        assert_eq!(answer.status, 400, "{choice}");
    }
}

#[tokio::test]
async fn a_key_that_fails_leaves_no_copy_behind() {
    let broken = Pen {
        is_broken: true,
        ..Default::default()
    };
    let (rig, _, asked) = with_pending(broken).await;
    let submissions = rig.gateway.on("SubmitChange", |(): ()| vec![()]);
    let shown = rig.post(&route(asked.id(), "/review?uses=1")).await.ok();
    let approve = route(shown["id"].as_str().unwrap(), "/approve");
    rig.post(&approve).await.fails(403, "not plugged in");
    assert!(submissions.lock().unwrap().is_empty());
}
