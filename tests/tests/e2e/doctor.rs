//! `bulkhead doctor`: it passes what is sound, and each of its checks can fail.

use std::fs;
use std::net::TcpListener;
use std::time::{Duration, SystemTime};

use bulkhead_tests::{Deployment, Engine, Run, bin_dir, docker, eventually};
use serde_json::{Value, json};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// What one run found.
#[derive(Debug)]
pub struct Findings(Vec<Value>);

impl Findings {
    #[track_caller]
    pub fn of(mesh: &Deployment) -> Self {
        Self::from(mesh.bulkhead(&["doctor"]))
    }

    /// The exit status must agree with the findings, and each that is amiss must have a fix.
    #[track_caller]
    pub fn from(doctor: Run) -> Self {
        let ran = doctor.args(&["--json"]).run();
        let all = serde_json::from_slice(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
        let findings = Self(all);
        assert_eq!(ran.code, i32::from(!findings.with("failed").is_empty()));
        for finding in &findings.0 {
            let amiss = finding["result"] == "failed" || finding["result"] == "warning";
            assert_eq!(finding["fix"].is_string(), amiss, "{finding}");
        }
        findings
    }

    /// The checks that had this result.
    pub fn with(&self, result: &str) -> Vec<&str> {
        let found = self.0.iter().filter(|it| it["result"] == result);
        found.map(|it| it["check"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn assert(&self, check: &str, result: &str, saying: &str) -> &Self {
        let finding = self.0.iter().find(|it| it["check"] == check);
        let is_so = |it: &Value| it["result"] == result && it.to_string().contains(saying);
        assert!(finding.is_some_and(is_so), "{check}: {self:#?}");
        self
    }

    #[track_caller]
    pub fn assert_sound(&self) -> &Self {
        let amiss = [self.with("failed"), self.with("skipped")].concat();
        assert!(amiss.is_empty(), "{self:#?}");
        self.assert("sandbox", "ok", "reached its model socket")
    }

    /// Runs the command that a fix quotes.
    #[track_caller]
    fn follow_fix(&self, mesh: &Deployment, check: &str) {
        let finding = self.0.iter().find(|it| it["check"] == check).unwrap();
        let command = finding["fix"].as_str().unwrap().split('`').nth(1).unwrap();
        mesh.command("sh", &["-ec", command]).ok();
    }
}

fn certificate_until(expiry: SystemTime) -> String {
    let mut params = rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap();
    params.not_after = expiry.into();
    let key = rcgen::KeyPair::generate().unwrap();
    params.self_signed(&key).unwrap().pem()
}

#[test]
fn doctor_passes_a_sound_deployment_and_names_each_fault_with_its_fix() {
    let mesh = &Deployment::up(&[]);
    let shell = |script: &str| mesh.command("sh", &["-ec", script]).dir(&mesh.home).ok();
    (Findings::of(mesh).assert_sound())
        .assert("sandbox", "ok", "gVisor")
        .assert("approvers", "ok", "any 1 of alice");
    assert_left_nothing(mesh);

    // Faults that do not hide one another are made together.
    let approvers = mesh.read("trust/approvers");
    shell("chmod g+r operators/alice/key; : >trust/approvers");
    let expired = certificate_until(SystemTime::now() - DAY);
    let replace = mesh.with_volumes("cat >/bulkhead/identity/collector/mesh.pem");
    replace.stdin(expired).ok();
    docker(&["stop", &mesh.container("keyvault")]).ok();
    docker(&["pause", &mesh.container("dashboard")]).ok();
    let found = Findings::of(mesh);
    found.follow_fix(mesh, "dashboard");
    found
        .assert("approvers", "failed", "operator add")
        .assert("permissions", "failed", "alice/key is open")
        .assert("certificates", "failed", "collector's certificate expired")
        .assert("keyvault", "failed", "stopped")
        .assert("dashboard", "warning", "paused")
        .assert("isolator", "ok", "ready")
        .assert("sandbox", "skipped", "");

    fs::write(mesh.home.join("trust/approvers"), approvers + "\n").unwrap();
    found.follow_fix(mesh, "permissions");
    found.follow_fix(mesh, "certificates");
    Findings::of(mesh).assert_sound();

    let expiring = certificate_until(SystemTime::now() + 10 * DAY);
    fs::write(mesh.home.join("config/gateway/tls.crt"), expiring).unwrap();
    shell("echo 'not toml' >config/egress-proxy/proxy.toml; chmod o+w trust/approvers");
    docker(&["restart", &mesh.container("egress-proxy")]).ok();
    let found = eventually("the proxy has given up", || {
        Some(Findings::of(mesh)).filter(|found| format!("{found:?}").contains("cannot start"))
    });
    found
        .assert("certificates", "warning", "API's certificate expires")
        .assert("permissions", "failed", "chmod go-w")
        .assert("egress-proxy", "failed", "proxy.toml");

    shell("chmod o-rw trust/approvers; bulkhead down");
    Findings::of(mesh)
        .assert("permissions", "failed", "cannot be read by the services")
        .assert("gateway", "failed", "bulkhead up");
    shell("mv trust/deployment.toml trust/aside");
    Findings::of(mesh).assert("deployment", "failed", "deployment.toml");
    (mesh.bulkhead(&["down", "--purge"])).fails(&["mend trust/deployment.toml"]);
    shell("mv trust/aside trust/deployment.toml");
}

fn assert_left_nothing(mesh: &Deployment) {
    for listing in [
        ["session", "list"],
        ["group", "list"],
        ["change", "history"],
    ] {
        assert_eq!(mesh.json(&listing), json!([]), "{listing:?}");
    }
    let id = &mesh.json(&["status"])["deployment_id"];
    let label = format!("label=dev.bulkhead.deployment={}", id.as_str().unwrap());
    eventually("the sandbox is gone", || {
        let left = docker(&["ps", "--all", "--quiet", "--filter", &label]).ok();
        left.is_empty().then_some(())
    });
}

#[test]
fn before_any_start_doctor_checks_the_host_and_makes_nothing() {
    let mesh = Deployment::unstarted();
    let doctor = || mesh.bulkhead(&["doctor"]);
    let printed = doctor().ok();
    assert!(printed.contains("fix: run `bulkhead up`"), "{printed}");
    assert!(!mesh.home.exists());

    let absent = format!("unix://{}/absent.sock", mesh.dir.display());
    Findings::from(doctor().env("DOCKER_HOST", absent))
        .assert("engine", "failed", "start Docker")
        .assert("gvisor", "skipped", "");
    let poor = doctor().env("BULKHEAD_COMPOSE", "false");
    Findings::from(poor.env("BULKHEAD_MIN_FREE_MIB", "1000000000000"))
        .assert("compose", "failed", "install")
        .assert("free-disk", "failed", "session rm")
        .assert("gvisor", "ok", "runsc version")
        .assert("user-namespace", "warning", "--sandbox-engine");
}

#[test]
fn doctor_finds_gvisor_missing_or_without_its_flag() {
    let (mesh, mut engine) = (Deployment::unstarted(), Engine::start());
    let socket = engine.socket.clone();
    let examine = || Findings::from(mesh.bulkhead(&["doctor", "--sandbox-engine", &socket]));
    engine.register_gvisor(Some(&["--network=none"]));
    examine()
        .assert("sandbox-engine", "ok", "API")
        .assert("user-namespace", "ok", "remapped")
        .assert("gvisor", "failed", "--host-uds=open");
    engine.register_gvisor(None);
    examine().assert("gvisor", "failed", "no `runsc` runtime");
    engine.stop("TERM");
    examine().assert("sandbox-engine", "failed", "start it");
}

/// The control for the sandbox's check: with no wall, the same program does reach a canary.
#[test]
fn the_guests_check_reaches_a_canary_from_outside_a_sandbox() {
    let canary = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = canary.local_addr().unwrap().port().to_string();
    let seen = Run::new(bin_dir().join("bulkhead-guest"), &["check", &port]).json();
    assert_eq!(seen["canary_reached"], true);
    assert!(seen["interfaces"].as_array().unwrap().len() > 1, "{seen}");
    assert!(!seen["proxy"].as_str().unwrap().starts_with("HTTP"));
}
