//! Calls every mesh RPC on every service, under every identity, and prints a line for each:
//! `SERVER RPC IDENTITY RESULT`. It runs in a container that mounts a deployment's volumes.

use anyhow::Result;
use bulkhead_mesh::pki::{Authority, Identity, provider};
use bulkhead_mesh::{Layout, Service, connect_as};
use rustls::ClientConfig;
use tonic::client::Grpc;
use tonic::{Code, Request};

const PACKAGES: [&str; 7] = [
    "collector",
    "egress",
    "enforcer",
    "gateway",
    "guest",
    "isolator",
    "keyvault",
];

#[derive(Clone, Copy, Debug)]
enum Caller {
    Member(Service),
    /// Has this service's name, from another CA.
    Foreign(Service),
    NoCertificate,
}

#[tokio::main]
async fn main() -> Result<()> {
    let rpcs: Vec<_> = PACKAGES
        .iter()
        .flat_map(|name| bulkhead_proto::rpc_paths(&format!("bulkhead.{name}.v1")))
        .collect();
    let callers = Service::MEMBERS
        .into_iter()
        .flat_map(|name| [Caller::Member(name), Caller::Foreign(name)]);
    for caller in callers.chain([Caller::NoCertificate]) {
        let name = match caller {
            Caller::Member(service) => service.to_string(),
            Caller::Foreign(service) => format!("foreign-{service}"),
            Caller::NoCertificate => "anonymous".to_owned(),
        };
        let tls = tls(caller)?;
        for server in Service::MEMBERS {
            let tls = tls.clone();
            let mut client = Grpc::new(connect_as(
                move || Ok(tls.clone()),
                server,
                Layout::from_env().socket_file(server),
            ));
            for rpc in &rpcs {
                client.ready().await?;
                // An empty message is a valid request of every type, and harmless in each.
                let codec = tonic_prost::ProstCodec::<(), ()>::default();
                let result = match client
                    .server_streaming(
                        Request::new(()),
                        rpc.parse::<http::uri::PathAndQuery>()?,
                        codec,
                    )
                    .await
                {
                    Err(status) if std::error::Error::source(&status).is_some() => "cut-off",
                    Err(status)
                        if status.code() == Code::PermissionDenied
                            && status.message().contains("may not make") =>
                    {
                        "denied"
                    }
                    _ => "served",
                };
                println!("{server} {rpc} {name} {result}");
            }
        }
    }
    Ok(())
}

/// Every caller trusts the real CA, so that only the server can be what refuses.
fn tls(caller: Caller) -> Result<ClientConfig> {
    let real = |service| Identity::load(&Layout::from_env().identity_file(service));
    match caller {
        Caller::Member(service) => real(service)?.client_config(),
        Caller::Foreign(service) => {
            let foreign =
                Identity::from_pem(Authority::generate()?.issue(service.name())?.as_bytes())?;
            Identity {
                roots: real(service)?.roots,
                ..foreign
            }
            .client_config()
        }
        Caller::NoCertificate => {
            let builder = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?;
            Ok(builder
                .with_root_certificates(real(Service::Gateway)?.roots)
                .with_no_client_auth())
        }
    }
}
