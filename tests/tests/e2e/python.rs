//! The Python example, on stubs generated from the protos.

use bulkhead_tests::{BUSYBOX, Run, demo, repository};
use serde_json::json;

#[test]
fn the_example_runs_a_command_reads_its_file_and_cleans_up() {
    let (mesh, venv) = (demo(), repository().join(".tools/venv/bin"));
    let dir = tempfile::tempdir().unwrap();
    let source = repository().join("examples/python");
    let path = format!("{}:{}", venv.display(), std::env::var("PATH").unwrap());
    Run::new(source.join("generate.sh"), &[dir.path().to_str().unwrap()])
        .env("PATH", &path)
        .ok();
    // A copy, so that stubs left beside the original play no part.
    std::fs::copy(source.join("sandbox.py"), dir.path().join("sandbox.py")).unwrap();
    let example = |group: &str| {
        let run = mesh.command("python", &["sandbox.py", group]);
        run.env("PATH", &path).dir(&dir)
    };

    let group = mesh.group(&format!("image = \"{BUSYBOX}\""));
    assert_eq!(
        example(&group).ok(),
        "Result(code=0, stdout=b'65532\\n', stderr=b'')\nb'42\\n'"
    );
    assert_eq!(
        mesh.json(&["session", "list", "--group", &group]),
        json!([])
    );
    example("no-such-group").fails(&["error: ", "no-such-group", "change submit"]);
}
