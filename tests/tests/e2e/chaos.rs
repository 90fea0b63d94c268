//! Services are killed at random under load, and nothing that was acknowledged may be lost.
//!
//! `load` does the work and writes down in `ledger` what it was told, `upstream` judges each request
//! that gets out, and `check` holds the deployment to the ledger afterwards. `KILLS` and `SEED`
//! make a longer or another run. The seed fixes the choices, but not the timing.

mod api;
mod check;
mod dice;
mod ledger;
mod load;
mod upstream;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::Instant;

use bulkhead_tests::{BUSYBOX, Deployment, RUNTIMES, demo, docker, eventually};

use self::api::Api;
use self::dice::Dice;
use self::ledger::Shared;

const SERVICES: [&str; 4] = ["gateway", "isolator", "keyvault", "egress-proxy"];
/// The longest that all four are left alone.
const CALM_MILLISECONDS: usize = 900;
/// On a slow machine the kills go on, at most this many more, until the load has done its least.
const EXTRA_KILLS: usize = 60;

struct World {
    mesh: Deployment,
    api: Api,
    ledger: Arc<Shared>,
    /// The upstream's address.
    host: String,
    /// The group whose grants come and go.
    group: String,
    /// Its sessions, which send requests from start to end.
    residents: [String; 2],
    /// A scratch group and a disk group, whose sessions come and go.
    transient: [String; 2],
    calm: AtomicBool,
}

#[test]
fn services_killed_at_random_under_load_lose_nothing_and_allow_nothing_more() {
    let (kills, seed) = (setting("KILLS").unwrap_or(12), setting("SEED").unwrap_or(1));
    println!("chaos: KILLS={kills} SEED={seed}");
    let mut dice = Dice::new(seed as u64);
    let world = World::start(dice.fork());
    let neighbour = neighbour();
    let bystanders = [&neighbour, &world.residents[0], &world.residents[1]];
    let before = bystanders.map(|session| check::incarnation(session));

    let began = Instant::now();
    thread::scope(|scope| {
        let world = &world;
        let workers = load::WORKERS.map(|work| {
            let mut dice = dice.fork();
            scope.spawn(move || work(world, &mut dice))
        });
        let _calm = Calm(world);
        world.kill_at_random(kills, &mut dice, &workers);
    });
    let counts = world.ledger.open().counts.clone();
    println!("chaos: in {:.0?}, {counts:#?}", began.elapsed());
    assert!(
        world.ledger.open().has_done_enough(kills),
        "too little load"
    );

    world.until_ready();
    check::everything(&world);
    let faults = world.ledger.open().faults.clone();
    assert!(faults.is_empty(), "SEED={seed}: {faults:#?}");
    assert_eq!(bystanders.map(|it| check::incarnation(it)), before);
    demo().bulkhead(&["session", "rm", &neighbour]).ok();
}

/// A session of another deployment, which outlasts the longest run.
fn neighbour() -> String {
    let policy = format!("image = '{BUSYBOX}'\n[limits]\nlifetime = '1d'\nidle = '1d'");
    let group = demo().group(&policy);
    demo().id_from(&["run", "--detach", "--group", &group, "--", "sleep", "86400"])
}

fn setting(name: &str) -> Option<usize> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().expect("KILLS and SEED are whole numbers"))
}

impl World {
    fn start(dice: Dice) -> Self {
        let (mesh, ledger) = (Deployment::up(&["--demo"]), Arc::<Shared>::default());
        let host = upstream::start(ledger.clone(), dice).to_string();
        let group = mesh.group(&format!(
            "image = '{BUSYBOX}'\n[limits]\nlifetime = '1d'\n\
             [[egress]]\nhost = '{host}'\npaths = ['/next/**']\n\
             [[egress]]\nhost = '{host}'\npaths = ['/secret/**']\nsecret = 'token'"
        ));
        let residents = RUNTIMES.map(|runtime| {
            let run = ["run", "--detach", "--group", &group, "--runtime", runtime];
            let client = ["--", "sh", "-c", upstream::CLIENT, &host];
            mesh.id_from(&[&run[..], &client].concat())
        });
        Self {
            transient: ["scratch", "disk"]
                .map(|kind| mesh.group(&format!("image = '{BUSYBOX}'\nworkspace = '{kind}'"))),
            api: Api::new(&mesh),
            calm: AtomicBool::new(false),
            mesh,
            ledger,
            host,
            group,
            residents,
        }
    }

    /// Each four kills take each service once. Some come in pairs, and some during a recovery.
    fn kill_at_random(&self, kills: usize, dice: &mut Dice, workers: &[ScopedJoinHandle<()>]) {
        let containers = SERVICES.map(|service| (service, self.mesh.container(service)));
        let (mut turns, mut killed) = (Vec::new(), 0);
        while killed < kills || !self.ledger.open().has_done_enough(kills) {
            if killed >= kills + EXTRA_KILLS || workers.iter().any(|it| it.is_finished()) {
                return;
            }
            if turns.is_empty() {
                turns.extend(&containers);
            }
            let mut victims = Vec::new();
            while victims.is_empty() || (!turns.is_empty() && dice.one_in(5)) {
                let (service, container) = turns.swap_remove(dice.below(turns.len()));
                self.ledger.open().count(&format!("kills of the {service}"));
                victims.push(container.as_str());
            }
            dice.pause(CALM_MILLISECONDS);
            docker(&["kill", "--signal=KILL"]).args(&victims).ok();
            docker(&["wait"]).args(&victims).ok();
            docker(&["start"]).args(&victims).ok();
            killed += victims.len();
            if !dice.one_in(4) {
                self.until_ready();
            }
        }
    }

    fn until_ready(&self) {
        eventually("every service is ready", || {
            self.api.is_ready().then_some(())
        });
    }

    fn is_calm(&self) -> bool {
        self.calm.load(Ordering::Relaxed)
    }
}

/// Ends the load, however the kills end.
struct Calm<'a>(&'a World);

impl Drop for Calm<'_> {
    fn drop(&mut self) {
        self.0.calm.store(true, Ordering::Relaxed);
    }
}

impl Drop for World {
    fn drop(&mut self) {
        for service in SERVICES.into_iter().filter(|_| thread::panicking()) {
            let log = docker(&["logs", "--tail=40", &self.mesh.container(service)]).run();
            println!("The {service}'s last words:\n{}", log.stderr);
        }
    }
}
