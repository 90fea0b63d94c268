//! Each service's state disk fills up, and its database is damaged.

use std::fs;

use bulkhead_tests::{BUSYBOX, Deployment, Run, docker, eventually};

use super::{Shell, Upstream};

const SERVICES: [&str; 4] = ["gateway", "isolator", "keyvault", "egress-proxy"];
const NO_ROOM: &[&str] = &["disk space"];

/// A deployment whose four state volumes are small, and a session in it.
struct Cramped {
    mesh: Deployment,
    /// Keeps each tmpfs mounted, at `/SERVICE`, while its service is down.
    holder: String,
    upstream: Upstream,
    group: String,
    session: String,
}

#[test]
fn a_full_disk_or_a_damaged_database_fails_closed_and_loses_nothing() {
    let world = Cramped::start();
    let mut shell = Shell::open(&world.mesh, &world.session);
    world.gateway_is_full(&mut shell);
    world.proxy_is_full(&mut shell);
    world.keyvault_is_full(&mut shell);
    world.isolator_is_full();
    drop(shell);
    world.damage_stops_each_service();
    world.a_start_on_a_full_disk_says_so();

    let (mesh, upstream) = (&world.mesh, &world.upstream);
    let mut shell = Shell::open(mesh, &world.session);
    assert_eq!(shell.get(upstream, "secret/at-last"), "ok");
    for revoked in ["by-gateway/at-last", "by-proxy/at-last"] {
        assert!(shell.get(upstream, revoked).contains("403"), "{revoked}");
    }
    let records = mesh.json(&["audit", "list", "--kind", "request.allowed"]);
    let recorded = records.as_array().unwrap().iter();
    let recorded: Vec<_> = recorded
        .map(|record| record["details"]["path"].clone())
        .collect();
    assert_eq!(recorded, *upstream.seen.lock().unwrap());
    mesh.bulkhead(&["audit", "verify"]).ok();
}

impl Cramped {
    fn start() -> Self {
        let (mesh, upstream) = (Deployment::unstarted(), Upstream::start());
        let project = format!("bulkhead-cramped-{}", mesh.port);
        fs::create_dir(&mesh.home).unwrap();
        fs::write(mesh.home.join("project"), &project).unwrap();
        // With the project's label, a purge takes these too.
        let label = format!("--label=com.docker.compose.project={project}");
        let mut holder = docker(&["run", "--detach", "--init", "--network=none", &label]);
        for service in SERVICES {
            let volume = format!("{project}_{service}-state");
            let key = format!("--label=com.docker.compose.volume={service}-state");
            let tmpfs = ["--opt=type=tmpfs", "--opt=device=tmpfs", "--opt=o=size=32m"];
            let create = docker(&["volume", "create", &label, &key, &volume]);
            create.args(&tmpfs).ok();
            holder = holder.args(&[&format!("--volume={volume}:/{service}")]);
        }
        let holder = holder.args(&[BUSYBOX, "sleep", "3600"]).ok();

        up(&mesh).ok();
        let group = mesh.group(&format!("image = '{BUSYBOX}'"));
        upstream.grant(&mesh, &group, "open", "");
        upstream.grant(&mesh, &group, "secret", ", secret = 'token'");
        let world = Self {
            session: mesh.session(&group, "runc"),
            mesh,
            holder,
            upstream,
            group,
        };
        world.set_secret().ok();
        world
    }

    fn gateway_is_full(&self, shell: &mut Shell) {
        let (mesh, upstream) = (&self.mesh, &self.upstream);
        let pending = upstream.propose(mesh, &self.group, "pending", "");
        let grant = upstream.grant(mesh, &self.group, "by-gateway", "");
        let approve = || mesh.bulkhead(&["change", "approve", &pending]);
        let revoke = || mesh.bulkhead(&["grant", "revoke", &grant]);

        self.fill("gateway");
        approve().fails(NO_ROOM);
        assert!(shell.get(upstream, "pending/1").contains("403"));
        revoke().fails(&["holds at every enforcer", "disk space"]);
        assert!(shell.get(upstream, "by-gateway/1").contains("403"));
        self.run().fails(NO_ROOM);
        // Its record waits in the proxy's outbox.
        assert_eq!(shell.get(upstream, "open/1"), "ok");

        self.free("gateway");
        revoke().ok();
        approve().ok();
        assert_eq!(shell.get(upstream, "pending/2"), "ok");
    }

    fn proxy_is_full(&self, shell: &mut Shell) {
        let (mesh, upstream) = (&self.mesh, &self.upstream);
        let grant = upstream.grant(mesh, &self.group, "by-proxy", "");
        self.fill("egress-proxy");
        // A few records may fit in what its files already have.
        let refused = eventually("a request is refused", || {
            Some(shell.get(upstream, "open/2")).filter(|reply| reply != "ok")
        });
        assert!(refused.contains("503"), "{refused}");
        let revoke = mesh.bulkhead(&["grant", "revoke", &grant]);
        revoke.fails(&["is recorded", "disk space"]);
        assert!(shell.get(upstream, "by-proxy/1").contains("403"));

        self.free("egress-proxy");
        assert_eq!(shell.get(upstream, "open/3"), "ok");
    }

    fn keyvault_is_full(&self, shell: &mut Shell) {
        let secrets = self.mesh.json(&["secret", "list"]);
        self.fill("keyvault");
        self.set_secret().fails(NO_ROOM);
        self.run().fails(NO_ROOM);

        self.free("keyvault");
        assert_eq!(self.mesh.json(&["secret", "list"]), secrets);
        assert_eq!(shell.get(&self.upstream, "secret/2"), "ok");
    }

    fn isolator_is_full(&self) {
        let doomed = self.mesh.session(&self.group, "runc");
        self.fill("isolator");
        self.run().fails(NO_ROOM);
        let stop = self.mesh.bulkhead(&["session", "stop", &doomed]);
        stop.fails(&["recorded as ended", "disk space"]);
        let sandbox = format!("--filter=name={doomed}");
        assert_eq!(docker(&["ps", "--quiet", &sandbox]).ok(), "");

        self.free("isolator");
        self.run().ok();
    }

    fn damage_stops_each_service(&self) {
        let containers = SERVICES.map(|service| self.mesh.container(service));
        let containers = containers.each_ref().map(String::as_str);
        docker(&["kill"]).args(&containers).ok();
        docker(&["wait"]).args(&containers).ok();
        let each = |script| {
            format!(
                "for it in {}; do cd /$it; {script}; done",
                SERVICES.join(" ")
            )
        };
        self.on_disks(&each("mkdir -p /saved/$it; cp -p state.db* /saved/$it"));
        self.on_disks(
            "rm /gateway/state.db-*; head -c 65536 /dev/urandom >/gateway/state.db
             rm /isolator/state.db*
             printf S >/keyvault/state.db
             printf garbage | dd of=/egress-proxy/state.db-wal conv=notrunc",
        );
        let files = || self.on_disks("md5sum /*/state.db /*/state.db-wal");
        let damaged = files();

        let advice = ["cannot use the database", "bulkhead restore"];
        up(&self.mesh).fails(&advice);
        for container in containers {
            eventually("it says why it stops", || {
                let log = docker(&["logs", "--tail=2", container]).run().stderr;
                advice.iter().all(|it| log.contains(it)).then_some(())
            });
        }
        docker(&["stop"]).args(&containers).ok();
        assert_eq!(files(), damaged);
        self.on_disks(&each("cp -p /saved/$it/* ."));
    }

    fn a_start_on_a_full_disk_says_so(&self) {
        self.on_disks("rm /keyvault/state.db-shm");
        self.fill("keyvault");
        let said = up(&self.mesh).fails(&["keyvault", "disk space"]);
        assert!(!said.contains("restore"), "{said}");
        self.free("keyvault");
        up(&self.mesh).ok();
    }

    fn run(&self) -> Run {
        self.mesh.shell(&self.group, "runc", "true")
    }

    fn set_secret(&self) -> Run {
        let origin = format!("http://{}", self.upstream.host);
        let set = ["secret", "set", "token", "--host", &origin];
        self.mesh.bulkhead(&set).stdin("value")
    }

    fn fill(&self, service: &str) {
        self.on_disks(&format!("! cat /dev/zero >/{service}/filler"));
    }

    fn free(&self, service: &str) {
        self.on_disks(&format!("rm /{service}/filler"));
    }

    fn on_disks(&self, script: &str) -> String {
        docker(&["exec", &self.holder, "sh", "-ec", script]).ok()
    }
}

/// Compose 1.29 refuses a volume that it did not configure.
fn up(mesh: &Deployment) -> Run {
    let up = mesh.bulkhead(&["up", "--demo"]);
    up.env("BULKHEAD_COMPOSE", "docker-compose-v2")
}
