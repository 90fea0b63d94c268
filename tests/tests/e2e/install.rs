//! The tarball. `make test-install` does the same for `cargo install`, which compiles for too long.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use bulkhead_tests::{Deployment, Engine, Run, bin_dir, repository};

#[test]
fn the_tarball_works_through_a_link_for_a_user_who_is_not_root() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    let folders = [bin_dir(), folder.path().into()];
    let folders = folders.each_ref().map(|path| path.to_str().unwrap());
    let tarball = Run::new(repository().join("scripts/dist.sh"), &folders)
        .env("GZIP_LEVEL", "1")
        .ok();
    let unpack = r#"sha256sum --check "$0.sha256" && tar -xf "$0""#;
    Run::new("sh", &["-c", unpack, &tarball]).dir(&folder).ok();

    let unpacked = tarball.strip_suffix(".tar.gz").unwrap();
    assert!(unpacked.contains(env!("CARGO_PKG_VERSION")), "{unpacked}");
    let said = Run::new(repository().join("tests/install/use.sh"), &[])
        .args(&[&format!("{unpacked}/bulkhead")])
        // The shortest run, and one whose status cannot be a default.
        .args(&["--attach", "--gate", "--runtime", "runc"])
        .ok();
    for expected in ["the red team exited 1", " breach", "nothing is left"] {
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn a_command_that_was_moved_from_its_services_says_so_and_reports_no_breach() {
    let mesh = Deployment::unstarted();
    let alone = mesh.dir.join("bulkhead");
    let (from, alone) = (bin_dir().join("bulkhead"), alone.to_str().unwrap());
    Run::new("cp", &[from.to_str().unwrap(), alone]).ok();

    mesh.command(alone, &["up", "--demo"])
        .fails(&["is not in", "link"]);
    assert!(!mesh.home.exists());
    let ran = mesh.command(alone, &["redteam"]).run();
    assert!(ran.code == 2 && ran.stderr.contains("is not in"), "{ran:?}");
}

#[test]
fn purging_the_last_deployment_takes_the_shared_images_and_no_others() {
    let engine = Engine::start();
    let import = |arguments: &[&str]| {
        let import = engine.docker(&["import"]).args(arguments);
        import.stdin([0; 1024]).ok()
    };
    import(&["-", "bulkhead-preset-python:1"]);
    import(&["--change", "LABEL dev.bulkhead.builder=true", "-"]);
    import(&["-", "yours"]);
    let label = "com.docker.compose.volume=master-key";
    let volume = ["volume", "create", "--label", label, "other"];
    engine.docker(&volume).ok();

    let mesh = Deployment::unstarted();
    let images_after_a_purge = || {
        fs::create_dir(&mesh.home).unwrap();
        fs::write(mesh.home.join("project"), "bulkhead-test").unwrap();
        mesh.bulkhead(&["down", "--purge"])
            .env("DOCKER_HOST", format!("unix://{}", engine.socket))
            .ok();
        engine.docker(&["images", "--format={{.Repository}}"]).ok()
    };
    assert_eq!(images_after_a_purge().lines().count(), 3);
    engine.docker(&["volume", "rm", "other"]).ok();
    assert_eq!(images_after_a_purge(), "yours");
}
