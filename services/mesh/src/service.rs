//! The members of the mesh.

use std::fmt;

/// A service, as its certificate names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    Gateway,
    Isolator,
    Keyvault,
    EgressProxy,
    Collector,
}

impl Service {
    /// The four that hold authority, and state.
    pub const ALL: [Self; 4] = [
        Self::Gateway,
        Self::Isolator,
        Self::Keyvault,
        Self::EgressProxy,
    ];

    /// Everything that has a certificate and a socket.
    pub const MEMBERS: [Self; 5] = [
        Self::Gateway,
        Self::Isolator,
        Self::Keyvault,
        Self::EgressProxy,
        Self::Collector,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Isolator => "isolator",
            Self::Keyvault => "keyvault",
            Self::EgressProxy => "egress-proxy",
            Self::Collector => "collector",
        }
    }

    /// The uid and gid that the compose file gives it.
    pub fn uid(self) -> u32 {
        match self {
            Self::Gateway => 10001,
            Self::Isolator => 10002,
            Self::Keyvault => 10003,
            Self::EgressProxy => 10004,
            Self::Collector => 10006,
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
