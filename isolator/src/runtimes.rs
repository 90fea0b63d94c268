//! Which runtimes the engine has and the posture allows.

use bulkhead_grants::Posture;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Runtime {
    Runc,
    Runsc,
}

impl Runtime {
    /// Its name on the engine.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Runc => "runc",
            Self::Runsc => "runsc",
        }
    }
}

/// What the engine says of its `runsc` runtime.
#[derive(Clone, Debug)]
pub(crate) enum Gvisor {
    Absent,
    /// It is behind a shim or a wrapper, whose arguments the engine does not report.
    Opaque,
    Arguments(Vec<String>),
}

pub(crate) struct Runtimes {
    posture: Posture,
    gvisor: Gvisor,
}

impl Runtimes {
    /// Fails if the posture leaves nothing to run sandboxes under.
    pub(crate) fn new(posture: Posture, gvisor: Gvisor) -> Result<Self> {
        let runtimes = Self { posture, gvisor };
        match (runtimes.check(Runtime::Runsc), posture) {
            (Ok(()), _) => {}
            (Err(why), Posture::Hardened) => return Err(why),
            (Err(why), Posture::Demo) => tracing::warn!(%why, "sandboxes will run under runc"),
        }
        Ok(runtimes)
    }

    pub(crate) fn check(&self, runtime: Runtime) -> Result<()> {
        match (runtime, &self.gvisor) {
            (Runtime::Runc, _) if self.posture != Posture::Demo => Err(Error::RuncForbidden),
            (Runtime::Runsc, Gvisor::Absent) => Err(Error::NoGvisor),
            (Runtime::Runsc, Gvisor::Arguments(arguments)) if !opens_host_sockets(arguments) => {
                Err(Error::NoHostSockets)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn preferred(&self) -> Runtime {
        self.usable().next().unwrap_or(Runtime::Runsc)
    }

    /// Safest first.
    pub(crate) fn usable(&self) -> impl Iterator<Item = Runtime> {
        let all = [Runtime::Runsc, Runtime::Runc].into_iter();
        all.filter(|runtime| self.check(*runtime).is_ok())
    }
}

/// runsc takes one dash or two, and `=` or a space. The last value counts.
fn opens_host_sockets(arguments: &[String]) -> bool {
    let words: Vec<_> = arguments.iter().flat_map(|word| word.split('=')).collect();
    let flag = words
        .windows(2)
        .rfind(|pair| matches!(pair[0], "--host-uds" | "-host-uds"));
    flag.is_some_and(|pair| matches!(pair[1], "open" | "all"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn registered(arguments: &str) -> Gvisor {
        Gvisor::Arguments(arguments.split_whitespace().map(Into::into).collect())
    }

    #[test]
    fn the_hardened_posture_needs_gvisor_with_host_sockets() {
        let hardened = |gvisor| Runtimes::new(Posture::Hardened, gvisor).err();
        assert!(matches!(hardened(Gvisor::Absent), Some(Error::NoGvisor)));
        for closed in ["", "--host-uds=create", "--host-uds=open --host-uds=none"] {
            let refusal = hardened(registered(closed));
            assert!(matches!(refusal, Some(Error::NoHostSockets)), "{closed}");
        }
        for open in ["--host-uds=open --network=none", "-host-uds all"] {
            assert!(hardened(registered(open)).is_none(), "{open}");
        }
        assert!(hardened(Gvisor::Opaque).is_none());
    }

    #[test]
    fn the_demo_posture_prefers_gvisor_and_falls_back_to_runc() {
        let demo = |gvisor| Runtimes::new(Posture::Demo, gvisor).unwrap();
        let working = demo(registered("--host-uds=open"));
        assert_eq!(working.preferred(), Runtime::Runsc);
        for unusable in [demo(Gvisor::Absent), demo(registered(""))] {
            assert_eq!(unusable.preferred(), Runtime::Runc);
            assert!(unusable.check(Runtime::Runsc).is_err());
        }
    }
}
