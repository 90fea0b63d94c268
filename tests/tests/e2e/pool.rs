//! The warm pool, on a deployment of its own, so that no other test's groups crowd it.

use bulkhead_tests::{BUSYBOX, Deployment, docker, eventually};

/// Waits for the group's pool to fill, and returns the id and container of each sandbox in it.
fn filled(mesh: &Deployment, group: &str, runtime: &str) -> Vec<(String, String)> {
    eventually("the pool is full", || {
        let pool = mesh.json(&["status"])["pool"].take();
        let mut groups = pool["groups"].as_array()?.iter();
        let entry = groups.find(|it| it["group"] == group && it["runtime"] == runtime)?;
        let sessions = mesh.bulkhead(&["session", "list"]).ok();
        let mut pooled = sandboxes(&label(mesh));
        pooled.retain(|(id, name)| {
            let format = "--format={{.HostConfig.Runtime}}";
            !sessions.contains(id)
                && docker(&["inspect", format, name]).run().text().trim() == runtime
        });
        (entry["ready"] == 2 && pooled.len() == 2).then_some(pooled)
    })
}

fn sandboxes(label: &str) -> Vec<(String, String)> {
    let format = r#"--format={{.Label "dev.bulkhead.session"}} {{.Names}}"#;
    let listing = docker(&[
        "ps",
        "--all",
        label,
        "--filter=label=dev.bulkhead.session",
        format,
    ])
    .ok();
    let pairs = listing.lines().filter_map(|line| line.split_once(' '));
    pairs.map(|(id, name)| (id.into(), name.into())).collect()
}

fn label(mesh: &Deployment) -> String {
    let id = mesh.json(&["status"])["deployment_id"].take();
    format!(
        "--filter=label=dev.bulkhead.deployment={}",
        id.as_str().unwrap()
    )
}

/// The keyvault and the proxy, if this id is anywhere in their state.
fn told_of(mesh: &Deployment, id: &str) -> String {
    let script = format!(
        "cd /bulkhead/state; for s in keyvault egress-proxy; do ! grep -rq {id} $s || echo $s; done"
    );
    mesh.with_volumes(&script).ok()
}

#[test]
fn a_pooled_sandbox_has_nothing_until_it_is_claimed_and_goes_at_down() {
    const HOLDINGS: &str = "ls /.bulkhead/egress/* /.bulkhead/run/*key* 2>/dev/null | wc -l";
    let mesh = &Deployment::up(&["--demo"]);
    let mut kept = Vec::new();
    for (runtime, workspace) in [("runc", "disk"), ("runsc", "scratch")] {
        let group = mesh.group(&format!("image = '{BUSYBOX}'\nworkspace = '{workspace}'"));
        kept.push(mesh.session(&group, runtime));
        let pooled = filled(mesh, &group, runtime);
        for (id, container) in &pooled {
            assert_eq!(docker(&["exec", container, "sh", "-c", HOLDINGS]).ok(), "0");
            assert_eq!(told_of(mesh, id), "");
            mesh.bulkhead(&["exec", id, "--", "true"])
                .fails(&["no session"]);
        }

        docker(&["restart", "--time=0", &mesh.container("gateway")]).ok();
        eventually("the gateway is back", || {
            (mesh.bulkhead(&["status"]).run().code == 0).then_some(())
        });
        assert_eq!(filled(mesh, &group, runtime), pooled);

        let id = mesh.session(&group, runtime);
        assert!(pooled.iter().any(|(pooled, _)| *pooled == id), "{runtime}");
        assert_eq!(
            mesh.bulkhead(&["exec", &id, "--", "sh", "-c", HOLDINGS])
                .ok(),
            "2"
        );
        assert_eq!(told_of(mesh, &id), "keyvault\negress-proxy");
        mesh.bulkhead(&["session", "rm", &id]).ok();

        let spoiled = filled(mesh, &group, runtime);
        for (_, container) in &spoiled {
            docker(&["pause", container]).ok();
        }
        let ran = mesh.shell(&group, runtime, "echo $BULKHEAD_SESSION").run();
        assert_eq!((ran.code, &*ran.stderr), (0, ""));
        let cold = ran.text().trim().to_owned();
        assert!(cold != id && spoiled.iter().all(|(id, _)| *id != cold));
        if workspace == "disk" {
            mesh.bulkhead(&["session", "rm", &cold]).ok();
        }
    }

    let label = label(mesh);
    mesh.bulkhead(&["down"]).ok();
    assert_eq!(sandboxes(&label), []);
    // A slow engine can leave a pooled volume for the next start to remove.
    mesh.bulkhead(&["up", "--demo"]).ok();
    let volumes = docker(&["volume", "ls", "--quiet", &label]).ok();
    assert!(
        volumes.lines().count() == 1 && volumes.ends_with(&kept[0]),
        "{volumes}"
    );
}
