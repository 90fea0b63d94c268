//! The README's commands for a real agent, as written. `tests/demo.sh` runs those of the demo.

use std::fs;

use bulkhead_tests::{DEBIAN, Online, Run, Site, repository};
use serde_json::json;

/// Answers the prompts, and puts a scripted server in the provider's place. A command that is not
/// listed here fails, so that none can reach the provider.
const STAND_INS: &str = r#"
make() { command make --directory "$REPOSITORY" --dry-run "$@" >/dev/null; }
bulkhead() {
    case $1 in
        up | apply) command bulkhead "$@" ;;
        secret) command bulkhead "${@/api.anthropic.com/$MODEL}" <<<"$KEY" ;;
        preset) command bulkhead "$@" --yes --base-image "$BASE" --wheels "$WHEELS" \
            --base-url "$MODEL" --address 127.0.0.1 ;;
        run) command bulkhead "$@" --print "$PROMPT" ;;
        *) return 1 ;;
    esac
}
"#;

#[test]
fn the_readme_takes_a_hardened_deployment_from_nothing_to_an_applied_change() {
    let readme = fs::read_to_string(repository().join("README.md")).unwrap();
    let (_, section) = readme.split_once("## Run your own agent").unwrap();
    let (_, block) = section.split_once("```sh\n").unwrap();
    let (commands, _) = block.split_once("```").unwrap();

    let Online { mesh, site } = Online::unstarted();
    let folder = mesh.dir.join("project");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("notes"), "mine\n").unwrap();
    let wheels = Run::new(repository().join("scripts/test-wheels.sh"), &["claude"]).ok();
    let call = json!({ "command": "echo theirs >>notes" });

    let script = format!("{STAND_INS}{commands}");
    let said = (mesh.command("bash", &["-euo", "pipefail", "-c", &script]))
        .dir(&folder)
        .env("REPOSITORY", repository())
        .env("MODEL", site.model_url())
        .env("KEY", Site::MODEL_KEY)
        .env("BASE", DEBIAN)
        .env("WHEELS", wheels)
        .env("PROMPT", format!("call Bash {call}"))
        .ok();
    let notes = fs::read_to_string(folder.join("notes")).unwrap();
    assert_eq!(notes, "mine\ntheirs\n", "{said}");
}
