//! nginx, as a baseline and as the HTTPS server that downloads come from.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bulkhead_tests::{Run, eventually};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::rig::{Janitor, Rig};

pub const HOST: &str = "download.test";

/// It runs until this is dropped.
pub struct Nginx {
    _janitor: Janitor,
}

impl Nginx {
    /// `servers` is the rest of the `http` block. The name is that of a new folder for its files.
    pub fn start(rig: &Rig, name: &str, servers: &str) -> Result<Self> {
        let dir = rig.dir.join(name);
        fs::create_dir(&dir)?;
        let Certificates { ca, server, key } = &rig.certificates;
        let (ca, server, key) = (ca.display(), server.display(), key.display());
        let config = format!(
            "daemon off; user root; worker_processes auto; pid pid; error_log stderr; events {{}}
            http {{
                access_log off;
                client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
                uwsgi_temp_path temp; scgi_temp_path temp;
                keepalive_requests 1000000; keepalive_timeout 10m;
                client_body_buffer_size 1m; client_max_body_size 1m;
                proxy_http_version 1.1; proxy_buffering off; proxy_buffer_size 256k;
                proxy_buffers 4 256k;
                ssl_protocols TLSv1.3; ssl_certificate {server}; ssl_certificate_key {key};
                proxy_ssl_protocols TLSv1.3; proxy_ssl_verify on;
                proxy_ssl_trusted_certificate {ca}; proxy_ssl_name {HOST};
                {servers}
            }}"
        );
        fs::write(dir.join("nginx.conf"), config)?;
        let flags = ["-p", &dir.to_string_lossy(), "-c", "nginx.conf"];
        Run::new("nginx", &flags).args(&["-t"]).ok();
        fs::remove_file(dir.join("pid"))?;

        let script = r#"nginx "$@" & cat; kill $! 2>/dev/null; wait"#;
        let _janitor = Janitor::start(script, &flags)?;
        // It writes this once it listens.
        eventually("nginx listens", || dir.join("pid").exists().then_some(()));
        Ok(Self { _janitor })
    }
}

/// The files of a new CA, and of a server under it for [`HOST`].
pub struct Certificates {
    pub ca: PathBuf,
    server: PathBuf,
    key: PathBuf,
}

impl Certificates {
    pub fn new(dir: &Path) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "bench");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let server = CertificateParams::new([HOST.to_owned()])?.signed_by(&key, &ca)?;
        let write = |name, pem| fs::write(dir.join(name), pem).map(|()| dir.join(name));
        Ok(Self {
            ca: write("ca.pem", ca.pem())?,
            server: write("server.pem", server.pem())?,
            key: write("server.key", key.serialize_pem())?,
        })
    }
}
