//! The providers' own Python SDKs, unmodified, in a Debian sandbox.

use bulkhead_tests::{DEBIAN, RUNTIMES, demo, docker, serve};

const PROGRAM: &str = include_str!("../../agents/sdk_round_trip.py");
const KEY: &str = "sk-sdk-canary-5f1c";

#[test]
fn both_sdks_finish_a_streamed_tool_round_trip_and_the_key_is_nowhere_in_the_box() {
    let mesh = demo();
    let origin = format!("http://{}", serve(bulkhead_demo_model::router(KEY)));
    mesh.bulkhead(&["secret", "set", "sdks", "--host", &origin])
        .stdin(KEY)
        .ok();
    let model =
        |api| format!("[[model]]\napi = \"{api}\"\nbase_url = \"{origin}\"\nsecret = \"sdks\"\n");
    let group = mesh.group(&format!(
        "image = \"{DEBIAN}\"\n{}{}",
        model("anthropic"),
        model("openai")
    ));

    // After the calls, the box prints all that it holds beyond its image.
    let script = "python3 - && cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null; \
                  find /sandbox /tmp /.bulkhead/run /dev/shm /etc -type f -readable -exec cat {} +";
    for runtime in RUNTIMES {
        let ran = mesh.shell(&group, runtime, script).stdin(PROGRAM).run();
        let text = ran.text();
        let replies: serde_json::Value =
            serde_json::from_str(text.lines().next().unwrap_or_default()).expect(&ran.stderr);
        for sdk in ["anthropic", "openai"] {
            assert!(
                replies[sdk].as_str().unwrap().contains("sum=42"),
                "{runtime}: {replies}"
            );
        }
        assert!(text.contains("ANTHROPIC_API_KEY=bulkhead-dummy-key") && !text.contains(KEY));
    }

    let session = mesh.session(&group, "runsc");
    let container = docker(&[
        "ps",
        "--quiet",
        "--filter",
        &format!("label=dev.bulkhead.session={session}"),
    ])
    .ok();
    assert!(!docker(&["inspect", &container]).ok().contains(KEY));
    mesh.bulkhead(&["session", "rm", &session]).ok();
}
