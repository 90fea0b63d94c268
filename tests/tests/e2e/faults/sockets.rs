//! A sandbox that writes nonsense to its own two sockets.

use bulkhead_tests::{BUSYBOX, DEBIAN, demo, docker, eventually};

use super::{Shell, Upstream};

const NONSENSE: &str = include_str!("nonsense.py");

#[test]
fn random_bytes_huge_frames_and_silence_on_either_socket_cost_only_that_session() {
    let (mesh, upstream) = (demo(), Upstream::start());
    let [noisy, quiet] = [DEBIAN, BUSYBOX].map(|image| mesh.group(&format!("image = '{image}'")));
    for group in [&noisy, &quiet] {
        upstream.grant(mesh, group, "open", "");
    }
    let services = ["gateway", "egress-proxy"].map(|service| mesh.container(service));
    let started = || {
        let inspect = ["inspect", "--format={{.State.StartedAt}}"];
        docker(&inspect).args(&[&services[0], &services[1]]).ok()
    };
    let (before, sibling) = (started(), mesh.session(&quiet, "runc"));
    let mut shell = Shell::open(mesh, &sibling);

    let run = ["run", "--detach", "--group", &noisy, "--"];
    let script = ["python3", "-c", NONSENSE, &upstream.host];
    let noisy = mesh.id_from(&[&run[..], &script].concat());
    eventually("all is sent, and both sockets are crowded", || {
        assert_eq!(shell.get(&upstream, "open/meanwhile"), "ok");
        (upstream.count("/open/crowded") == 1).then_some(())
    });

    assert_eq!(shell.get(&upstream, "open/afterwards"), "ok");
    let newcomer = format!("wget -qO- http://{}/open/newcomer", upstream.host);
    assert_eq!(mesh.shell(&quiet, "runsc", &newcomer).ok(), "ok");
    assert_eq!(mesh.json(&["session", "show", &noisy])["state"], "running");
    for session in [&noisy, &sibling] {
        mesh.bulkhead(&["session", "rm", session]).ok();
    }
    assert_eq!(started(), before);
    assert_eq!(upstream.count("/open/nonsense"), 0);
}
