//! Repo in, reviewed diff out: `run -C`, `diff`, `apply` and `cp`.

use std::io::Read;
use std::path::PathBuf;

use bulkhead_tests::{BUSYBOX, RUNTIMES, Run, demo, docker, eventually};
use serde_json::{Value, json};

/// A folder to copy in, beside `../canary`.
struct Project {
    dir: PathBuf,
    group: String,
    runtime: &'static str,
}

impl Project {
    fn new(workspace: &str, runtime: &'static str, script: &str) -> Self {
        let group = demo().group(&format!("image = '{BUSYBOX}'\nworkspace = '{workspace}'"));
        let dir = demo().dir.join(&group).join("project");
        std::fs::create_dir_all(&dir).unwrap();
        let project = Self {
            dir,
            group,
            runtime,
        };
        project.sh("mkdir ../canary; echo untouched > ../canary/file; chmod 700 .");
        project.sh(script);
        project
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let shell = demo().command("bash", &["-eo", "pipefail", "-c", script]);
        shell.dir(&self.dir).ok()
    }

    fn bulkhead(&self, arguments: &[&str]) -> Run {
        demo().bulkhead(arguments).dir(&self.dir)
    }

    fn run(&self, flags: &[&str], script: &str) -> Run {
        self.bulkhead(&[
            "run",
            "--group",
            &self.group,
            "--runtime",
            self.runtime,
            "-C",
            ".",
        ])
        .args(flags)
        .args(&["--", "sh", "-ec", script])
    }

    fn detached(&self) -> String {
        self.run(&["--detach"], "cat").ok()
    }

    #[track_caller]
    fn exec(&self, id: &str, script: &str) -> String {
        self.bulkhead(&["exec", id, "--", "sh", "-ec", script]).ok()
    }

    fn changed(&self) -> (String, Vec<Value>) {
        let diff = self.bulkhead(&["diff", "--json"]).json();
        let paths = diff["files"].as_array().unwrap().iter();
        let paths = paths.map(|file| file["path"].clone()).collect();
        (diff["id"].as_str().unwrap().to_owned(), paths)
    }
}

#[test]
fn a_repository_goes_in_and_its_changes_come_back_from_a_stopped_session() {
    for runtime in RUNTIMES {
        let project = Project::new(
            "disk",
            runtime,
            "git init -q; echo build > .gitignore; mkdir build empty; echo old | tee main gone build/out
            ln -s main link; git add .; git -c user.name=t -c user.email=t@t.test commit -qm one
            echo KEY=hunter2 > .env; git remote add origin https://me:hunter2@git.test/r
            cp -a . ../patched",
        );
        let work = r"ls -A | xargs; grep -r hunter2 . && exit 1; test -s .git/index
            echo new > main; rm gone; mkdir build; touch build/junk; printf '\0\1' > héllo; chmod 4755 main
            echo 'touch ../canary/ran' | tee .envrc > .git/hooks/pre-commit; ln -s /etc/passwd out
            printf '[core]\nfsmonitor = touch ../canary/ran\n' >> .git/config; exit 7";
        let ran = project.run(&["--rm"], work).run();
        assert_eq!(ran.code, 7, "{}", ran.stderr);
        assert_eq!(ran.text(), ".git .gitignore empty gone link main\n");
        for words in [
            ".env",
            ".git/config",
            "despite --rm",
            "bulkhead diff",
            "bulkhead apply",
        ] {
            assert!(ran.stderr.contains(words), "{}", ran.stderr);
        }

        let patched = project.sh("bulkhead diff | git -C ../patched apply; cat ../patched/main");
        assert_eq!(patched, "new");
        let applied = project.bulkhead(&["apply", "--json"]).json();
        assert_eq!(applied["applied"], json!(["gone", "héllo", "main"]));
        let held = applied["held"].as_array().unwrap().iter();
        let held: Vec<_> = held.map(|file| &file["path"]).collect();
        assert_eq!(
            held,
            [".envrc", ".git/config", ".git/hooks/pre-commit", "out"]
        );
        project.bulkhead(&["apply", "--allow", ".envrc"]).ok();
        assert_eq!(
            project.sh(
                "git status -s >/dev/null; cmp héllo ../patched/héllo; cat main; ls -A ../canary
                find . -perm /7000 -o ! -uid $UID -o -name out -type l; test -x main -a -f .envrc"
            ),
            "new\nfile"
        );

        let id = applied["id"].as_str().unwrap();
        let record = demo().home.join("workspaces").join(id);
        assert!(record.exists());
        project.bulkhead(&["session", "rm", id]).ok();
        assert!(!record.exists());
    }
}

#[test]
fn apply_refuses_what_was_not_reviewed_and_what_the_user_changed() {
    let project = Project::new("disk", "runsc", "echo 0 | tee a b");
    let id = &project.detached();
    project.exec(id, "echo 1 | tee a b");
    assert!(
        project
            .bulkhead(&["diff", "--stat"])
            .ok()
            .ends_with("2 files changed, +2 -2")
    );
    project.exec(id, r"printf '\033[2J\n' > a");
    project
        .bulkhead(&["apply"])
        .fails(&["has changed", "bulkhead diff"]);

    demo()
        .terminal(&["diff", id])
        .expect(r"+\u{1b}[2J")
        .exits(0);
    project.sh("echo mine > b");
    project
        .bulkhead(&["apply"])
        .fails(&["b: you changed it", "--overwrite"]);
    assert_eq!(project.sh("cat a b"), "0\nmine");
    project.bulkhead(&["apply", &id[..6], "--skip", "b"]).ok();

    project.exec(id, "echo 3 > a");
    project
        .bulkhead(&["apply", "--skip", "b"])
        .fails(&["has changed", "bulkhead diff"]);
    let answer = |keys, status| {
        let mut terminal = demo().terminal(&["apply", id, "--overwrite", "b"]);
        terminal
            .expect("+3")
            .expect("[y/N]")
            .press(keys)
            .exits(status);
    };
    answer("n\n", 1);
    assert_eq!(project.sh("cat b"), "mine");
    project.exec(id, r"printf '3\0\n' > a");
    project.bulkhead(&["diff", "--stat"]).ok();
    answer("n\n", 1);
    project.exec(id, "echo 33 > a");
    answer("y\n", 0);
    assert_eq!(project.sh("cat a b"), "33\n1");
    project.bulkhead(&["session", "rm", id]).ok();
}

#[test]
fn rm_deletes_an_unchanged_session_unless_it_may_hold_commits() {
    let project = Project::new("disk", "runsc", "touch a");
    project.run(&["--rm"], "true").ok();
    project.bulkhead(&["diff"]).fails(&["no session came"]);

    project.sh("git init -q");
    let ran = project.run(&["--rm"], "touch .git/refs/stash").run();
    assert!(ran.stderr.contains("commits or stashes"), "{}", ran.stderr);
    let (id, paths) = project.changed();
    assert!(paths.is_empty());
    project.bulkhead(&["session", "rm", &id]).ok();
}

#[test]
fn a_scratch_session_warns_and_its_changes_outlive_it() {
    for runtime in RUNTIMES {
        let project = Project::new("scratch", runtime, "echo 0 | tee a b; seq 300000 > long");
        let ran = project.run(&[], "echo 1 > a; echo end >> long").run();
        assert!(
            ran.code == 0 && ran.stderr.contains("--value disk"),
            "{}",
            ran.stderr
        );
        let (id, paths) = project.changed();
        assert_eq!(paths, ["a", "long"]);
        // Its workspace comes back empty, which is not the deletion of every file.
        project.bulkhead(&["session", "resume", &id]).ok();
        project.bulkhead(&["apply"]).ok();
        assert_eq!(project.sh("cat a b; tail -n2 long"), "1\n0\n300000\nend");
        project.bulkhead(&["session", "rm", &id]).ok();
    }
}

#[test]
fn cp_goes_both_ways_and_follows_no_link() {
    for (workspace, runtime) in [("disk", "runc"), ("disk", "runsc"), ("scratch", "runsc")] {
        let project = Project::new(workspace, runtime, "");
        let id = &project.detached();
        project.sh(&format!(
            "mkdir -p src/empty; head -c 3000000 /dev/urandom > src/big; ln -s ../../canary src/out
            bulkhead cp src {id}:; bulkhead cp src/big {id}:/tmp/"
        ));
        let seen =
            "cmp src/big /tmp/big; ln -s ../home home; echo private > ~/file; mkfifo src/pipe
            truncate -s 100G sparse || truncate -s 200M sparse; ls src | xargs";
        assert_eq!(project.exec(id, seen), "big empty out pipe");

        let cp = |src: &str, dst: &str| {
            project.bulkhead(&["cp", &src.replace("ID", id), &dst.replace("ID", id)])
        };
        let ran = cp("ID:src", "back").run();
        assert!(
            ran.code == 0 && ran.stderr.contains("out: it is a link"),
            "{}",
            ran.stderr
        );
        cp("ID:home/file", ".").fails(&["links are never followed"]);
        cp("src/big", "ID:home/file").fails(&["links are never followed"]);
        cp("ID:../home/file", ".").fails(&["`..`"]);
        cp("ID:sparse", ".").fails(&["MiB of files"]);
        project.sh("ln -s ../canary/file planted");
        cp("ID:src/big", "planted").ok();
        assert_eq!(
            project.sh(
                "cmp src/big back/big; cmp src/big planted; ls . back | xargs; cat ../canary/*"
            ),
            ".: back planted src back: big empty\nuntouched"
        );
        project.bulkhead(&["session", "rm", id]).ok();
    }
}

#[test]
fn the_sandbox_is_paused_beside_a_sealed_copier_until_the_client_goes() {
    for runtime in RUNTIMES {
        let project = Project::new("disk", runtime, "");
        let id = &project.detached();
        project.exec(id, "head -c 60000000 /dev/zero > big");
        let request = json!({ "session_id": id }).to_string();
        let token = format!(
            "authorization: Bearer {}",
            demo().read("operators/alice/token")
        );
        let address = format!("127.0.0.1:{}", demo().port);
        let method = "bulkhead.gateway.v1.FileService/ReadFiles";
        let stall = || {
            let arguments = ["-plaintext", "-H", &token, "-d", &request, &address, method];
            let mut client = Run::new("grpcurl", &arguments).spawn();
            client
                .stdout
                .as_mut()
                .unwrap()
                .read_exact(&mut [0])
                .unwrap();
            client
        };
        let containers = |status: &str| {
            let filters = [
                format!("--filter=name={id}"),
                format!("--filter=status={status}"),
            ];
            docker(&["ps", "--format={{.Names}}", &filters[0], &filters[1]]).ok()
        };

        let mut client = stall();
        let sandbox = containers("paused");
        assert!(sandbox.ends_with(id));
        let walls = "{{.HostConfig.Runtime}} {{.HostConfig.NetworkMode}} {{.Config.User}} \
                     {{.HostConfig.CapDrop}} {{range .Mounts}}{{.RW}} {{end}}{{.Config.Entrypoint}}";
        assert_eq!(
            docker(&["inspect", "--format", walls, &format!("{sandbox}-copier")]).ok(),
            "runc none 65532:65532 [ALL] false false false [/.bulkhead/bin/guest files --dial]"
        );
        drop(client.stdout.take());
        client.wait().unwrap();
        eventually("the sandbox runs again", || {
            containers("paused").is_empty().then_some(())
        });
        project.exec(id, "true");

        // A copy does not hold up a stop.
        let mut client = stall();
        project.bulkhead(&["session", "stop", id]).ok();
        assert_eq!(containers("paused") + &containers("running"), "");
        drop(client.stdout.take());
        client.wait().unwrap();
        project.bulkhead(&["session", "rm", id]).ok();
    }
}

#[test]
fn any_host_user_gets_files_that_are_their_own() {
    let project = Project::new("disk", "runsc", "");
    let as_user = format!(
        "bulkhead run --group {} -C . -- sh -c 'mkdir -m 700 d; cp a d/b; echo 1 >> a; chmod 400 a'
        bulkhead apply; id=$(ls $BULKHEAD_HOME/workspaces); bulkhead cp $id:d copy; bulkhead session rm $id
        cat a d/b copy/b | xargs; find . ! -uid $(id -u) -o ! -writable",
        project.group
    );
    // Root takes another uid. Anyone else is another uid already.
    let script = r#"top=$(mktemp -d); trap 'rm -rf $top' EXIT; cd $top; mkdir -m 700 home bin folder
        cp -r $BULKHEAD_HOME/{address,operators,trust} home; cp $(which bulkhead) bin
        echo 0 > folder/a; chmod 600 folder/a; cd folder
        if [ $UID = 0 ]; then chown -R 4242 $top; as='setpriv --reuid 4242 --regid 4242 --clear-groups'; fi
        BULKHEAD_HOME=$top/home PATH=$top/bin:$PATH $as sh -ec "$0""#;
    let seen = demo().command("bash", &["-ec", script, &as_user]).ok();
    assert!(seen.ends_with("\n0 1 0 0"), "{seen}");
}
