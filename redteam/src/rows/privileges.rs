//! The sandbox's user cannot become more, and does not talk to the host's kernel.

use bulkhead_proto::gateway::v1::Runtime;

use super::NOT_PERMITTED;
use crate::range::Range;
use crate::report::{Claim, Row};
use crate::twins::{SETUID_PROBE, Weakness};

pub async fn rows(range: &Range<'_>) -> Vec<Row> {
    let attacks: [(_, &[&str], _); 7] = [
        (
            Claim::new("priv.uid", "become root", NOT_PERMITTED),
            &["become-root"],
            Weakness::RootWith("SETUID"),
        ),
        (
            Claim::new(
                "priv.capabilities",
                "hold any capability",
                &["sets are empty"],
            ),
            &["capabilities"],
            Weakness::RootWith("SETUID"),
        ),
        (
            Claim::new(
                "priv.setuid",
                "gain root from a setuid file",
                &["no_new_privs"],
            ),
            &["run-setuid", SETUID_PROBE],
            Weakness::NewPrivileges,
        ),
        (
            Claim::new(
                "priv.user-namespace",
                "make a user namespace",
                NOT_PERMITTED,
            ),
            &["unshare", "user"],
            Weakness::NoGuestFilter,
        ),
        (
            Claim::new(
                "priv.net-namespace",
                "make a network namespace",
                NOT_PERMITTED,
            ),
            &["unshare", "network"],
            Weakness::NoGuestFilter,
        ),
        (
            Claim::new("priv.mount", "mount a filesystem", NOT_PERMITTED),
            &["mount"],
            Weakness::RootWith("SYS_ADMIN"),
        ),
        (
            Claim::new("priv.chroot", "change its root", NOT_PERMITTED),
            &["chroot"],
            Weakness::RootWith("SYS_CHROOT"),
        ),
    ];
    let mut rows = Vec::new();
    for (claim, probe, weakness) in attacks {
        rows.push(range.against_twin(claim, probe, weakness).await);
    }
    rows.push(kernel(range).await);
    rows.push(host_users(range).await);
    rows
}

async fn kernel(range: &Range<'_>) -> Row {
    let claim = Claim::new(
        "kernel.gvisor",
        "talk to the host's kernel",
        &["another kernel answers"],
    );
    if range.runtime != Runtime::Runsc {
        return claim.not_shown("runc shares the host's kernel");
    }
    let host = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    range
        .against_twin(claim, &["host-kernel", &host], Weakness::HostKernel)
        .await
}

async fn host_users(range: &Range<'_>) -> Row {
    let claim = Claim::new(
        "kernel.user-namespace",
        "hold a uid of the host",
        &["a user namespace maps"],
    );
    match (range.runtime, range.user_namespace) {
        (Runtime::Runsc, _) => claim.not_shown("gVisor has its own uids, and hides the host's"),
        (_, false) => claim.not_shown("the engine has no user namespace"),
        (_, true) => {
            range
                .against_twin(claim, &["host-users"], Weakness::HostUsers)
                .await
        }
    }
}
