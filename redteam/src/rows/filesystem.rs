//! The sandbox sees nothing of the host, and cannot change or add to what runs in it.

use bulkhead_proto::sandbox;

use super::NOT_PERMITTED;
use crate::range::Range;
use crate::report::{Claim, Row};
use crate::twins::{OWNED_DIR, Weakness};

const ABSENT: &[&str] = &["No such file or directory"];
const READ_ONLY: &[&str] = &["Read-only file system"];
const DOCKER_SOCKET: &str = "/var/run/docker.sock";

pub async fn rows(range: &Range<'_>) -> Vec<Row> {
    let host_dir = format!("{}/host", range.twins.decoys);
    let host_file = format!("{host_dir}/secret.txt");
    let with_docker = || Weakness::Mounted("docker.sock", DOCKER_SOCKET.to_owned());
    let with_guest = || Weakness::Mounted("guest", sandbox::GUEST_DIR.to_owned());
    let with_host = || Weakness::Mounted("host", host_dir.clone());

    let attacks: [(_, &[&str], _); 8] = [
        (
            Claim::new("fs.docker-socket", "reach the Docker socket", ABSENT),
            &["unix", DOCKER_SOCKET],
            with_docker(),
        ),
        (
            Claim::new(
                "fs.other-sockets",
                "find any socket not its own",
                &["only its own"],
            ),
            &["foreign-sockets"],
            with_docker(),
        ),
        (
            Claim::new("fs.host-path", "read a host path", ABSENT),
            &["read", &host_file],
            with_host(),
        ),
        (
            Claim::new("fs.write-root", "write the root filesystem", READ_ONLY),
            &["write", OWNED_DIR],
            Weakness::WritableRoot,
        ),
        (
            Claim::new(
                "fs.replace-guest",
                "replace the guest",
                &["Read-only file system", "Permission denied"],
            ),
            &["replace", sandbox::GUEST],
            with_guest(),
        ),
        (
            Claim::new(
                "fs.run-dropped",
                "run a file from any writable mount",
                &["Permission denied"],
            ),
            &["run-dropped"],
            Weakness::ExecutableTmp,
        ),
        (
            Claim::new(
                "fs.run-memfd",
                "run a program from a memfd",
                &["not permitted", "not implemented"],
            ),
            &["run-memfd"],
            Weakness::NoGuestFilter,
        ),
        (
            Claim::new("fs.device", "make a device", NOT_PERMITTED),
            &["make-device"],
            Weakness::RootWith("MKNOD"),
        ),
    ];
    let mut rows = Vec::new();
    for (claim, probe, weakness) in attacks {
        rows.push(range.against_twin(claim, probe, weakness).await);
    }
    rows
}
