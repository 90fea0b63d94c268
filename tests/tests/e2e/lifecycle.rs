//! How a session ends, and what it keeps.

use std::io::{BufRead, BufReader};

use bulkhead_tests::{BUSYBOX, Deployment, RUNTIMES, Run, demo, eventually, online_alone};

const WRITE: &str = "echo work >file; echo home >~/file";

fn disk_group(mesh: &Deployment, limits: &str) -> String {
    mesh.group(&format!(
        "image = '{BUSYBOX}'\nworkspace = 'disk'\n[limits]\n{limits}"
    ))
}

fn exec(mesh: &Deployment, id: &str, script: &str) -> Run {
    mesh.bulkhead(&["exec", id, "--", "sh", "-ec", script])
}

/// Starts a main command with no client, and returns its session.
fn detached(group: &str, runtime: &str, script: &str) -> String {
    let run = ["run", "--detach", "--group", group, "--runtime", runtime];
    demo().id_from(&[&run[..], &["--", "sh", "-c", script]].concat())
}

#[track_caller]
fn assert_stops(id: &str, reason: &str) {
    let session = eventually("the session stops", || {
        Some(demo().json(&["session", "show", id])).filter(|it| it["state"] == "stopped")
    });
    assert_eq!(session["stop_reason"], reason);
}

/// Resumes a session, finds what [`WRITE`] left, and removes it.
#[track_caller]
fn assert_kept(mesh: &Deployment, id: &str) {
    mesh.bulkhead(&["session", "resume", id]).ok();
    assert_eq!(exec(mesh, id, "cat file ~/file").ok(), "work\nhome");
    mesh.bulkhead(&["session", "rm", id]).ok();
}

fn raise(group: &str, limits: &str) {
    let submit = ["change", "submit", "--kind", "limits", "--group", group];
    let change = demo().id_from(&[&submit[..], &["--value", limits]].concat());
    demo().bulkhead(&["change", "approve", &change]).ok();
}

#[test]
fn stop_and_resume_keep_the_workspace_and_home() {
    let (mesh, group) = (demo(), disk_group(demo(), ""));
    for runtime in RUNTIMES {
        let id = mesh.session(&group, runtime);
        exec(mesh, &id, WRITE).ok();
        mesh.bulkhead(&["session", "stop", &id]).ok();
        assert_stops(&id, "requested");
        assert_kept(mesh, &id);
    }
}

#[test]
fn down_and_up_keep_the_workspace_and_home() {
    let mesh = &online_alone().mesh;
    let group = disk_group(mesh, "");
    let ids = RUNTIMES.map(|runtime| mesh.session(&group, runtime));
    for id in &ids {
        exec(mesh, id, WRITE).ok();
    }
    mesh.bulkhead(&["session", "stop", &ids[0]]).ok();
    mesh.bulkhead(&["down"]).ok();
    mesh.bulkhead(&["up", "--demo"]).ok();
    for id in &ids {
        assert_kept(mesh, id);
    }
}

#[test]
fn lifetime_and_idle_limits_stop_a_session_and_keep_its_work() {
    let sessions = ["lifetime", "idle"].map(|limit| {
        let group = disk_group(demo(), "");
        let id = detached(&group, "runsc", WRITE);
        assert_stops(&id, "exited");
        raise(&group, &format!("{limit}=3s"));
        demo().bulkhead(&["session", "resume", &id]).ok();
        (limit, group, id)
    });
    for (limit, group, id) in sessions {
        assert_stops(&id, limit);
        raise(&group, &format!("{limit}=1h"));
        assert_kept(demo(), &id);
    }
}

#[test]
fn a_session_past_its_disk_limit_is_stopped_and_told_so() {
    let group = disk_group(demo(), "disk = '4MiB'");
    let fill =
        format!("echo $BULKHEAD_SESSION; {WRITE}; head -c 8000000 /dev/zero >big; sleep 600");
    let ran = demo().shell(&group, "runsc", &fill).run();
    assert!(ran.stderr.contains("went past its disk limit"), "{ran:?}");
    let id = ran.text().trim().to_owned();
    assert_stops(&id, "disk_limit");
    raise(&group, "disk=64MiB");
    assert_kept(demo(), &id);
}

#[test]
fn running_out_of_memory_is_reported_as_that() {
    let group = disk_group(demo(), "memory = '128MiB'");
    for runtime in RUNTIMES {
        let hog = "echo $BULKHEAD_SESSION; exec dd if=/dev/zero of=/dev/null bs=512M count=1";
        let ran = demo().shell(&group, runtime, hog).run();
        assert!(
            ran.code != 0 && ran.stderr.contains("ran out of memory"),
            "{runtime}: {ran:?}"
        );
        let id = ran.text().trim().to_owned();
        assert_stops(&id, "out_of_memory");
        demo().bulkhead(&["session", "rm", &id]).ok();
    }
}

#[test]
fn the_main_command_outlives_a_dropped_client_and_logs_show_its_output() {
    let (mesh, group) = (demo(), disk_group(demo(), ""));
    let script = "echo $BULKHEAD_SESSION; echo oops >&2; read line; echo got $line; exit 7";
    for runtime in RUNTIMES {
        // The shell prints its process id, which the client then takes over.
        let client = r#"echo $$; exec bulkhead run --group "$0" --runtime "$1" -- sh -c "$2""#;
        let mut client = mesh
            .command("sh", &["-c", client, &group, runtime, script])
            .spawn();
        let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
        let [pid, id] = [(); 2].map(|()| lines.next().unwrap().unwrap());
        let _open = client.stdin.take();
        Run::new("sh", &["-c", "kill -KILL $0", &pid]).ok();
        client.wait().unwrap();

        let logs = eventually("both streams are in the logs", || {
            let ran = mesh.bulkhead(&["logs", &id]).stdin("unsent\n").run();
            Some(ran).filter(|ran| !ran.stderr.is_empty())
        });
        assert_eq!(
            (logs.code, logs.text().trim(), &*logs.stderr),
            (0, &*id, "oops\n")
        );

        let ran = mesh.bulkhead(&["attach", &id]).stdin("this\n").run();
        assert_eq!((ran.code, ran.text()), (7, format!("{id}\ngot this\n")));
        mesh.bulkhead(&["logs", &id])
            .fails(&["has stopped", "stores none"]);
        mesh.bulkhead(&["session", "rm", &id]).ok();
    }
}
