//! The built-in agent, and the changes that shape it.

use bulkhead_tests::{demo, hardened, serve};

const WRITE_THEN_READ: &str = r#"call write_file {"path":"a.txt","content":"written inside"}
call read_file {"path":"a.txt"}"#;

#[test]
fn the_agent_uses_its_tools_over_both_apis_with_a_key_that_it_never_holds() {
    let (mesh, key) = (hardened(), "sk-chat-canary");
    let origin = format!("http://{}", serve(bulkhead_demo_model::router(key)));
    let set = |value: &str| {
        mesh.bulkhead(&["secret", "set", "chat", "--host", &origin])
            .stdin(format!("{value}\n"))
            .ok()
    };
    for api in ["anthropic", "openai"] {
        let model =
            format!("[[model]]\napi = \"{api}\"\nbase_url = \"{origin}\"\nsecret = \"chat\"");
        let group = mesh.group(&format!("enabled_tools = [\"read\", \"write\"]\n{model}"));
        let chat = || mesh.bulkhead(&["chat", "--group", &group, WRITE_THEN_READ]);

        set(key);
        assert!(chat().ok().contains("written inside"), "{api}");
        assert!(!mesh.bulkhead(&["secret", "list"]).ok().contains(key));
        set("sk-wrong");
        chat().fails(&["401"]);
        mesh.bulkhead(&["secret", "rm", "chat"]).ok();
        chat().fails(&["secret set chat"]);
    }
}

#[test]
fn a_tool_that_the_agent_asks_for_is_held_until_it_is_approved() {
    let mesh = demo();
    let group = mesh.group("[[model]]\napi = \"anthropic\"\nbase_url = \"http://demo-model.test\"\nsecret = \"demo-model\"");
    let chat = |message: &str| mesh.bulkhead(&["chat", "--group", &group, message]).ok();

    chat(r#"call request_change {"kind":"enabled_tools","value":"read,write","reason":"to edit"}"#);
    let [asked] = &mesh.pending(&group)[..] else {
        panic!("expected one pending change")
    };
    assert_eq!(
        [&asked["requester_kind"], &asked["reason"]],
        ["agent", "to edit"]
    );
    assert!(!chat(WRITE_THEN_READ).contains("written inside"));

    mesh.bulkhead(&["change", "approve", asked["id"].as_str().unwrap()])
        .ok();
    assert!(chat(WRITE_THEN_READ).contains("written inside"));
}

#[test]
fn a_persona_is_held_from_submit_until_approve() {
    let mesh = demo();
    let has_persona = || {
        mesh.json(&["grant", "list", "--group", "dev-agent"])
            .as_array()
            .unwrap()
            .iter()
            .any(|grant| grant["kind"] == "persona")
    };

    let submitted = mesh
        .bulkhead(&[
            "change",
            "submit",
            "--kind",
            "persona",
            "--group",
            "dev-agent",
            "--by",
            "alice",
        ])
        .run();
    assert!(
        submitted.code == 0 && (submitted.text() + &submitted.stderr).contains("default persona"),
        "{submitted:?}"
    );
    let pending = mesh.pending("dev-agent");
    let id = pending
        .iter()
        .find(|change| change["kinds"][0] == "persona")
        .unwrap()["id"]
        .as_str()
        .unwrap();
    assert!(
        submitted.text().contains(id) && mesh.bulkhead(&["change", "pending"]).ok().contains(id)
    );
    assert!(!has_persona());

    mesh.bulkhead(&["change", "approve", id, "--by", "alice"])
        .ok();
    assert!(has_persona());
    assert_eq!(mesh.json(&["change", "show", id])["state"], "approved");
}

#[test]
fn a_rejected_change_cannot_be_approved() {
    let (mesh, group) = (demo(), demo().group(""));
    let id = mesh.id_from(&[
        "change",
        "submit",
        "--group",
        &group,
        "--kind",
        "egress",
        "--value",
        "pages.test",
    ]);
    mesh.bulkhead(&["change", "reject", &id]).ok();
    mesh.bulkhead(&["change", "approve", &id])
        .fails(&["rejected"]);
    assert_eq!(
        mesh.json(&["grant", "list", "--group", &group]),
        serde_json::json!([])
    );
}
