use std::process::ExitCode;

use bulkhead_keyvault::host::Command;
use bulkhead_mesh::Service;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

fn main() -> ExitCode {
    // A crash must not write the master key to a core file.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).expect("any process may give up dumps");
    match Command::from_arguments() {
        Some(command) => command.run(),
        None => bulkhead_mesh::run(Service::Keyvault, bulkhead_keyvault::serve),
    }
}
