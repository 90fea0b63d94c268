//! Generated code for the `bulkhead.*.v1` protos, and the few names that both ends of a socket
//! must agree on.
//!
//! [`gateway`] is the public API. The other packages are private to a deployment.

use prost::Message;

pub mod sandbox;
pub mod time;

macro_rules! packages {
    ($($name:ident: $package:literal,)*) => {$(
        #[doc = concat!("The `", $package, "` package.")]
        pub mod $name {
            #[allow(clippy::large_enum_variant)]
            pub mod v1 {
                tonic::include_proto!($package);
            }
        }
    )*};
}

packages! {
    collector: "bulkhead.collector.v1",
    egress: "bulkhead.egress.v1",
    enforcer: "bulkhead.enforcer.v1",
    gateway: "bulkhead.gateway.v1",
    guest: "bulkhead.guest.v1",
    isolator: "bulkhead.isolator.v1",
    keyvault: "bulkhead.keyvault.v1",
}

/// The descriptors of the public API, for reflection.
pub const PUBLIC_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

const ALL_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/all.bin"));

/// The path of every RPC in a package, such as `/bulkhead.isolator.v1.IsolatorService/GetEngine`.
/// Tests hold each access table against this.
pub fn rpc_paths(package: &str) -> Vec<String> {
    let descriptors = prost_types::FileDescriptorSet::decode(ALL_DESCRIPTORS)
        .expect("the build script wrote these descriptors");
    let mut paths = Vec::new();
    for file in descriptors
        .file
        .iter()
        .filter(|file| file.package() == package)
    {
        for service in &file.service {
            let methods = service.method.iter();
            paths
                .extend(methods.map(|rpc| format!("/{package}.{}/{}", service.name(), rpc.name())));
        }
    }
    paths
}

macro_rules! redact_debug {
    ($($message:ty),*) => {$(
        impl std::fmt::Debug for $message {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

redact_debug!(
    guest::v1::ConfigureRequest,
    keyvault::v1::CreateSessionKeyResponse,
    keyvault::v1::GetSessionKeyResponse,
    keyvault::v1::LeaseSecretResponse
);
