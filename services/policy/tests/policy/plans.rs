//! A policy against the grants in force.

use bulkhead_grants::{Requester, SessionId};
use bulkhead_policy::Policy;
use jiff::SignedDuration;

use crate::support::{approved, diff, examples, file, flag, plan};

#[test]
fn submitting_a_file_again_changes_nothing() {
    for example in examples() {
        let policy = Policy::parse(example.as_bytes()).unwrap();
        assert_eq!(plan(&policy, &approved(&policy)), None);
    }
}

#[test]
fn order_and_repeats_do_not_matter() {
    let held = approved(&file(
        "egress=[{host='a.test',paths=['/a','/b']},'b.test','B.test']
         model={api='openai',models=['x','y'],allow=['tool:a','field:b']}",
    ));
    assert_eq!(held.len(), 3);
    let shuffled = file(
        "model={api='openai',models=['y','x'],allow=['field:b','tool:a']}
         egress=['b.test',{host='a.test',paths=['/b','/a','/b']}]",
    );
    assert_eq!(plan(&shuffled, &held), None);
}

#[test]
fn a_file_adds_what_is_missing_and_removes_what_is_gone() {
    let held = approved(&file("persona='x'\negress=['kept.test','gone.test']"));
    assert_eq!(
        diff(&file("egress=['kept.test','new.test']"), &held),
        [
            "- persona: \"x\"",
            "- egress: GET, HEAD to gone.test, any path",
            "+ egress: GET, HEAD to new.test, any path",
        ]
    );
}

#[test]
fn a_changed_setting_is_superseded_and_not_removed() {
    let held = approved(&file("persona='old'\nimage='agent:1'"));
    let proposal = plan(&file("persona='new'\nimage='agent:1'"), &held).unwrap();
    assert_eq!((proposal.grants.len(), proposal.removes.len()), (1, 0));
}

#[test]
fn an_image_is_pinned_again_when_its_tag_moves() {
    let policy = file("image='agent:latest'");
    let (held, moved) = (approved(&policy), format!("sha256:{}", "f".repeat(64)));
    let plan = |id| policy.plan(Requester::Operator("bob".parse().unwrap()), id, &held);
    assert_eq!(plan(Some(&moved)).unwrap().unwrap().grants.len(), 1);
    assert!(plan(None).unwrap_err().to_string().contains("pull"));
    assert!(plan(Some("latest")).is_err());
}

#[test]
fn a_running_countdown_is_kept_unless_the_file_is_stricter() {
    let with = |terms: &str| file(&format!("egress={{host='a.test',{terms}}}"));
    let mut held = approved(&with("expires='2h'"));
    let end = held[0].grant.expires_at.as_mut().unwrap();
    *end -= SignedDuration::from_mins(30);
    assert_eq!(plan(&with("expires='2h'"), &held), None);

    let replaces = |terms, held: &[_]| {
        let proposal = plan(&with(terms), held).unwrap();
        (proposal.grants.len(), proposal.removes.len()) == (1, 1)
    };
    for terms in [
        "expires='1h'",
        "",
        "expires='2h',uses=1",
        "expires=2999-01-01T00:00:00Z",
    ] {
        assert!(replaces(terms, &held), "{terms}");
    }
    assert!(replaces("expires='2h'", &approved(&with(""))));
}

#[test]
fn a_sessions_own_grants_are_neither_counted_nor_removed() {
    let mut held = approved(&file("egress='a.test'"));
    held[0].session = Some(SessionId::generate());
    assert_eq!(plan(&file(""), &held), None);
    let proposal = plan(&file("egress='a.test'"), &held).unwrap();
    assert_eq!((proposal.grants.len(), proposal.removes.len()), (1, 0));
}

#[test]
fn a_file_with_only_a_name_creates_the_group() {
    assert_eq!(diff(&file(""), &[]), ["+ group dev, with no new grants"]);
}

#[test]
fn flags_only_add() {
    let held = approved(&file("egress=['a.test','b.test']"));
    let added = ["+ egress: GET, HEAD to a.test, any path"];
    assert_eq!(diff(&flag("egress", "a.test"), &held), added);
}

#[test]
fn a_limits_flag_starts_from_those_in_force_and_a_file_from_the_defaults() {
    let held = approved(&file("limits={memory='8g'}"));
    assert!(diff(&flag("limits", "cpus=2"), &held)[1].contains("memory 8GiB, disk 256MiB, cpus 2"));
    assert!(diff(&file("limits={cpus=2}"), &held)[1].contains("memory 512MiB"));
}
