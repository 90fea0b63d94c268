use std::time::Duration;

use bulkhead_grants::{
    Change, ChangeId, DeploymentId, Grant, Image, Limits, Narrowing, Proposal, Rule, SessionId,
    TunnelRule, Workspace,
};
use jiff::Timestamp;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{egress, proposal, seeded};

fn make(proposal: Proposal) -> Result<Change, bulkhead_grants::Invalid> {
    Change::new(DeploymentId::generate(), proposal)
}

/// A document with every kind of rule that is an object.
fn sample() -> String {
    let image = Image {
        name: "agent:latest".into(),
        id: format!("sha256:{}", "a".repeat(64)),
    };
    let tunnel = TunnelRule {
        host: "git.test:22".parse().unwrap(),
        addresses: Vec::new(),
    };
    let url = "https://model.test".parse().unwrap();
    let model = bulkhead_grants::ModelRule::new(bulkhead_grants::Api::OpenAi, url);
    let grants = vec![
        egress("api.example.test"),
        Rule::Image(image).into(),
        Rule::Limits(Limits::DEFAULT).into(),
        Rule::Tunnel(tunnel).into(),
        Rule::Model(model).into(),
    ];
    String::from_utf8(make(proposal(grants)).unwrap().bytes().to_vec()).unwrap()
}

fn refusal(document: impl ToString) -> String {
    let document = document.to_string();
    match Change::parse(document.clone().into_bytes()) {
        Ok(_) => panic!("accepted {document}"),
        Err(why) => why.to_string(),
    }
}

/// The JSON pointer of every object.
fn objects(value: &Value, pointer: String) -> Vec<String> {
    let within = |key: &dyn std::fmt::Display, child| objects(child, format!("{pointer}/{key}"));
    match value {
        Value::Object(map) => {
            let inner = map.iter().flat_map(|(key, child)| within(key, child));
            inner.chain([pointer.clone()]).collect()
        }
        Value::Array(list) => (0..list.len()).flat_map(|n| within(&n, &list[n])).collect(),
        _ => Vec::new(),
    }
}

/// Edits each object of the sample in turn, once for each of its keys.
fn each_edit(edit: impl Fn(&mut Value, &str)) -> Vec<String> {
    let sample: Value = serde_json::from_str(&sample()).unwrap();
    assert!(Change::parse(sample.to_string().into_bytes()).is_ok());
    let mut edited = Vec::new();
    for pointer in objects(&sample, String::new()) {
        let object = sample.pointer(&pointer).unwrap().as_object().unwrap();
        for key in object.keys() {
            let mut copy = sample.clone();
            edit(copy.pointer_mut(&pointer).unwrap(), key);
            edited.push(copy.to_string());
        }
    }
    assert!(edited.len() > 50);
    edited
}

#[test]
fn an_unknown_field_is_refused_at_any_depth() {
    for document in each_edit(|object, _| object["extra"] = json!(1)) {
        refusal(document);
    }
}

#[test]
fn a_duplicate_key_is_refused_at_any_depth() {
    for document in each_edit(|object, key| object[format!("AGAIN{key}")] = object[key].clone()) {
        refusal(document.replace("AGAIN", ""));
    }
}

#[test]
fn no_field_can_be_left_to_a_default() {
    for document in each_edit(|object, key| drop(object.as_object_mut().unwrap().remove(key))) {
        refusal(document);
    }
}

#[test]
fn fields_cannot_go_unnamed() {
    let unnamed = |object: &mut Value, _: &str| {
        *object = object.as_object().unwrap().values().cloned().collect();
    };
    for document in each_edit(unnamed) {
        refusal(document);
    }
}

#[test]
fn a_look_alike_host_cannot_stand_in_a_document() {
    let cyrillic = sample().replace("api.example", "\u{430}pi.example");
    assert!(refusal(cyrillic).contains("respells"));
}

#[test]
fn hidden_characters_stand_in_a_document_only_as_escapes() {
    let mut hostile = proposal(Vec::new());
    hostile.reason = "a\u{202e}\u{9b}\u{e0041}".into();
    let change = make(hostile.clone()).unwrap();
    assert!(change.bytes().is_ascii());
    assert_eq!(*change.proposal(), hostile);

    let text = str::from_utf8(change.bytes()).unwrap();
    assert!(refusal(text.replace("\\u202e", "\u{202e}")).contains("hidden"));
    assert!(refusal(text.replace('\n', "\r")).contains("hidden"));
}

#[test]
fn another_version_trailing_text_and_great_size_are_refused() {
    assert!(refusal(sample().replace("\"version\": 1", "\"version\": 2")).contains("upgrade"));
    assert!(refusal(sample() + "{}").contains("not a change"));
    assert!(refusal(sample() + &" ".repeat(Change::MAX_BYTES)).contains("at most"));
}

#[test]
fn an_id_is_the_digest_of_bytes_that_never_repeat() {
    let deployment = DeploymentId::generate();
    let [a, b] = [(); 2].map(|()| Change::new(deployment.clone(), proposal(vec![])).unwrap());
    assert_eq!(*a.id(), ChangeId::of(a.bytes()));
    assert_ne!(a.id(), b.id());
}

#[test]
fn grants_that_cannot_be_enforced_are_refused() {
    let disk = Grant::from(Rule::Workspace(Workspace::Disk));
    let counted = |grant, uses| Grant {
        uses: Some(uses),
        ..grant
    };
    let unlimited = Limits {
        memory_bytes: 0,
        ..Limits::DEFAULT
    };
    let mut one_session = proposal(vec![disk.clone()]);
    one_session.session = Some(SessionId::generate());
    for (bad, cause) in [
        (proposal(vec![disk.clone(), disk.clone()]), "only once"),
        (proposal(vec![counted(disk, 1)]), "no uses"),
        (proposal(vec![counted(egress("a.test"), 0)]), "at least 1"),
        (proposal(vec![Rule::Limits(unlimited).into()]), "range"),
        (proposal(vec![egress("a.test"); 257]), "at most 256"),
        (one_session, "grant it to the group"),
    ] {
        let error = make(bad).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn narrowing_never_widens(
        uses in any::<[Option<u8>; 2]>(),
        hours in any::<[Option<u8>; 2]>(),
        sessions in any::<[Option<bool>; 2]>(),
    ) {
        let uses = uses.map(|uses| uses.map(|uses| u64::from(uses) + 1));
        let time = hours.map(|hours| hours.map(|hours| Duration::from_hours(hours.into())));
        let session = |which| format!("{:016}", u8::from(which)).parse::<SessionId>().unwrap();
        let [own, asked] = sessions.map(|which| which.map(session));

        let expires_at = time[0].map(|time| Timestamp::now() + time);
        let mut wide = proposal(vec![Grant { uses: uses[0], expires_at, ..egress("a.test") }]);
        wide.session = own.clone();
        let wide = make(wide)?;
        let narrowing = Narrowing { uses: uses[1], duration: time[1], session: asked.clone() };
        let narrow = wide.narrowed(&narrowing);
        let conflicts = own.is_some() && asked.is_some() && own != asked;
        prop_assert_eq!(narrow.is_err(), conflicts);

        if let Ok(narrow) = narrow {
            let (narrow, grant) = (narrow.proposal(), &narrow.proposal().grants[0]);
            prop_assert_eq!(&narrow.session, &own.or(asked));
            prop_assert_eq!(narrow.narrows.as_ref(), Some(wide.id()));
            prop_assert_eq!(&grant.rule, &wide.proposal().grants[0].rule);
            for most in uses.into_iter().flatten() {
                prop_assert!(grant.uses.is_some_and(|uses| uses <= most));
            }
            for latest in expires_at.into_iter().chain(time[1].map(|time| Timestamp::now() + time)) {
                prop_assert!(grant.expires_at.is_some_and(|end| end <= latest));
            }
        }
    }
}
