//! A service's life, from `main` to its exit code.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::{Layout, Service, telemetry};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);

/// One service's place in the mesh.
#[derive(Clone, Debug)]
pub struct Mesh {
    pub service: Service,
    pub layout: Layout,
    /// Cancelled when the service should finish its calls and stop.
    pub shutdown: CancellationToken,
}

impl Mesh {
    pub fn new(service: Service, layout: Layout) -> Self {
        Self {
            service,
            layout,
            shutdown: CancellationToken::new(),
        }
    }

    pub async fn check_health(&self, server: Service) -> Result<()> {
        let mut client = HealthClient::new(self.connect(server));
        let check =
            tokio::time::timeout(HEALTH_TIMEOUT, client.check(HealthCheckRequest::default()));
        check
            .await
            .with_context(|| format!("the {server} does not answer"))??;
        Ok(())
    }
}

/// Runs `serve` until it returns, asking it to on SIGTERM or SIGINT. Given the one argument
/// `health`, checks the running service instead.
pub fn run(service: Service, serve: impl AsyncFnOnce(Mesh) -> Result<()>) -> ExitCode {
    let exporter = telemetry::init();
    let mesh = Mesh::new(service, Layout::from_env());
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let main = async {
        match arguments.as_slice() {
            [] => {}
            [argument] if argument == "health" => return mesh.check_health(service).await,
            _ => bail!("the only argument is `health`; settings come from the compose file"),
        }
        cancel_on_signal(mesh.shutdown.clone())?;
        if service != Service::Collector {
            exporter.start(&mesh);
        }
        tracing::info!(
            service = service.name(),
            version = env!("CARGO_PKG_VERSION"),
            "starting"
        );
        serve(mesh).await?;
        tracing::info!("stopped");
        Ok(())
    };
    let result = tokio::runtime::Runtime::new()
        .map_err(Into::into)
        .and_then(|runtime| {
            let result = runtime.block_on(main);
            runtime.shutdown_timeout(Duration::from_secs(1));
            result
        });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn cancel_on_signal(shutdown: CancellationToken) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        shutdown.cancel();
    });
    Ok(())
}
