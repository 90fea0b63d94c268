//! The real guest as PID 1 of real containers, with the test as its gateway and its proxy.
#![allow(clippy::unwrap_used)]

/// Makes a test for each runtime, in which the cases take turns in one sandbox.
macro_rules! in_a_sandbox {
    ($name:ident($workspace:literal): $($case:ident),+ $(,)?) => {
        mod $name {
            async fn cases(runtime: &'static str) {
                let mut sandbox = crate::harness::Sandbox::start(runtime, $workspace).await;
                $(crate::harness::in_time(stringify!($case), super::$case(&mut sandbox)).await;)+
            }

            #[tokio::test]
            async fn under_runc() {
                cases("runc").await;
            }

            #[tokio::test]
            async fn under_runsc() {
                cases("runsc").await;
            }
        }
    };
}

mod agent;
mod call;
mod commands;
mod confinement;
mod egress;
mod harness;
mod main_command;
mod queues;
mod terminal;
