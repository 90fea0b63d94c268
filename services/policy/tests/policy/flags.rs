use bulkhead_grants::{Kind, Rule};
use bulkhead_policy::Policy;

use crate::support::{approved, dev, diff, file, flag};

#[test]
fn a_flag_means_what_the_same_key_does_in_a_file() {
    for (kind, value, body) in [
        ("persona", "Say \"a=b\".\n", "persona='Say \"a=b\".'"),
        (
            "enabled_tools",
            "read, write",
            "enabled_tools=['read','write']",
        ),
        ("enabled_tools", "[\"read\"]", "enabled_tools=['read']"),
        ("image", "agent:1", "image='agent:1'"),
        ("workspace", "DISK", "workspace='disk'"),
        ("limits", "memory=4g, cpus=2", "limits={memory='4g',cpus=2}"),
        ("model", "{api=\"openai\"}", "model={api='openai'}"),
        ("egress", "*.a.test:8443", "egress='*.a.test:8443'"),
        (
            "egress",
            "host=\"a.test\", methods=[\"PUT\"]",
            "egress={host='a.test',methods='PUT'}",
        ),
        ("tunnel", "[::1]:22", "tunnel='[::1]:22'"),
        (
            "tunnel",
            "host=a.test:22,uses=1",
            "tunnel={host='a.test:22',uses=1}",
        ),
    ] {
        assert_eq!(diff(&flag(kind, value), &[]), diff(&file(body), &[]));
    }
}

#[test]
fn no_value_means_the_default_persona_and_otherwise_gets_an_example_that_works() {
    let policy = Policy::from_flags(dev(), Kind::Persona, None).unwrap();
    let default = Rule::Persona(Rule::DEFAULT_PERSONA.into());
    assert_eq!(approved(&policy)[0].grant.rule, default);
    assert_eq!(
        policy.notes(),
        ["no value given: using the default persona"]
    );

    for &kind in Kind::ALL.iter().filter(|&&kind| kind != Kind::Persona) {
        let error = Policy::from_flags(dev(), kind, Some(" ")).unwrap_err();
        let error = error.to_string();
        let example = error.split_once("--value ").unwrap().1.trim_matches('\'');
        let held = approved(&flag(kind.as_str(), example));
        assert_eq!(held[0].grant.rule.kind(), kind);
    }
}

#[test]
fn a_bad_value_gets_a_remedy_and_cannot_smuggle_another_grant() {
    let huge = "a".repeat(Policy::MAX_BYTES + 1);
    for (kind, value, remedy) in [
        (
            Kind::Egress,
            "https://a.test/?a=b",
            "write host = \"a.test\"",
        ),
        (Kind::Egress, "*.co.uk", "too wide"),
        (
            Kind::Egress,
            "host='a.test'}\n[tunnel]\nx={a=1",
            "For example",
        ),
        (
            Kind::Egress,
            "host='a.test', tunnel='b.test:22'",
            "unknown key",
        ),
        (Kind::Model, "anthropic", "For example"),
        (Kind::Limits, "memory=4096", "has no unit"),
        (Kind::Limits, "memory=“4g”", "straight"),
        (Kind::Limits, &huge, "128 KiB"),
    ] {
        let error = Policy::from_flags(dev(), kind, Some(value)).unwrap_err();
        let error = error.to_string();
        assert!(
            error.contains(remedy) && !error.starts_with("line"),
            "{error}"
        );
    }
}
