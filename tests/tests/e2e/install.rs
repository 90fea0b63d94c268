//! The tarball. `make test-install` does the same for `cargo install`, which compiles for too long.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use bulkhead_tests::{Deployment, Run, bin_dir, repository};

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
