//! The keyvault as its callers and its host see it: over the mesh, and as a process.

#![allow(clippy::unwrap_used)]

mod audit_head;
mod harness;
mod master_key;
mod passphrase;
mod recalls;
mod secrets;
mod session_keys;

use bulkhead_keyvault::ACCESS;
use bulkhead_mesh::Service;

#[test]
fn every_rpc_has_a_row_and_only_the_proxy_may_lease() {
    let packages = ["bulkhead.enforcer.v1", "bulkhead.keyvault.v1"];
    bulkhead_testkit::assert_table_covers(ACCESS, &packages);
    for (caller, rpc) in ACCESS {
        let leases = rpc.ends_with("/LeaseSecret") || rpc.ends_with("/WatchRecalls");
        let expected = if leases {
            Service::EgressProxy
        } else {
            Service::Gateway
        };
        assert_eq!(*caller, expected, "{rpc}");
    }
}
