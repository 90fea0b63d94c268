//! What goes into a sandbox.

use bulkhead_tree::Omission;

use crate::rig::*;

#[test]
fn modes_links_empty_folders_and_odd_names_survive() {
    let rig = Rig::new(
        r#"mkdir -p empty a/b; chmod 700 a; echo x > a/b/run; chmod 751 a/b/run; chmod 700 .
        for name in 'héllo 世界' $'bad\xff' $'new\nline' '-rf' 'a\b"' a.b; do echo "$name" > "./$name"; done
        head -c 700000 /dev/urandom > big; : > nothing; chmod 400 big
        ln -s a/b inside; ln -s ../canary outside; ln -s nowhere dangling"#,
    );
    assert_eq!(listing(&rig.workspace), listing(&rig.folder));
    assert_eq!(rig.omissions, []);
    assert_eq!(rig.work("").list, []);
}

#[test]
fn ignored_files_stay_behind_unless_git_tracks_them() {
    for setup in ["git init -q", "git init -q --object-format=sha256"] {
        for index in ["--index-version 2", "--index-version 4", "--split-index"] {
            let rig = Rig::including(
                &format!(
                    r"{setup}; printf '*.log\n/build/\n' > .gitignore; echo local >> .git/info/exclude
                    mkdir -p build/deep sub/build; echo '!keep.log' > sub/.gitignore
                    touch a.log wanted.log local build/{{out,kept,deep/kept}} sub/{{keep.log,b.log,build/x}}
                    git add -f build/deep/kept; git commit -qm one; git add -fN build/kept
                    git update-index {index}"
                ),
                &["wanted.log"],
            );
            assert_eq!(
                sh(
                    &rig.workspace,
                    "find * -type f | sort | xargs; git log --format=%s"
                ),
                "build/deep/kept build/kept sub/.gitignore sub/build/x sub/keep.log wanted.log\none",
                "{setup} {index}"
            );
            let changes = rig.work("echo 1 | tee build/kept build/new c.log; git commit -qam two");
            assert_eq!(names(&changes.list), ["build/kept"]);
        }
    }
}

#[test]
fn likely_secrets_are_left_out_and_named() {
    let rig = Rig::including(
        r"git init -q; mkdir .aws deployment; echo .env > .gitignore
        echo SECRET | tee .env .env.production .aws/credentials id_ed25519 deployment/key
        printf -- '-----BEGIN OPENSSH PRIVATE KEY-----\nSECRET\n-----END OPENSSH PRIVATE KEY-----\n' > deploy
        echo '//npm.test/:_authToken=SECRET' > .npmrc
        touch .env.example .env.test tracked.env; git add tracked.env; mkfifo pipe
        git remote add origin https://me:SECRET@git.test/r; git remote add ssh ssh://git@git.test/r
        git config http.extraHeader 'Authorization: SECRET'; git config url.https://SECRET@git.test/.insteadOf x:
        mkdir .git/logs; echo 'pull https://SECRET@git.test/r: Fast-forward' > .git/logs/HEAD",
        &[".env.test"],
    );
    assert_eq!(
        sh(
            &rig.workspace,
            "ls -A | xargs; grep -r SECRET . ../home || git config remote.origin.url; git config remote.ssh.url"
        ),
        ".env.example .env.test .git .gitignore\nhttps://git.test/r\nssh://git@git.test/r"
    );
    let named = |why: Omission| {
        let matching = rig
            .omissions
            .iter()
            .filter(|(_, omission)| *omission == why);
        matching
            .map(|(path, _)| path.to_string())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        named(Omission::Secret),
        ".aws .env .env.production .npmrc deploy id_ed25519"
    );
    assert_eq!(named(Omission::TrackedSecret), "tracked.env");
    assert_eq!(named(Omission::Scrubbed), ".git/config .git/logs/HEAD");
    assert_eq!(rig.work("").list, []);
}

#[test]
fn a_worktree_becomes_a_repository_of_its_own() {
    let rig = Rig::new(
        "git init -q ../main; cd ../main; echo '*.log' > .gitignore; touch a.log; git add -f .
        git commit -qm one; git worktree add -qb side ../folder",
    );
    let seen = "rm -r ../main; git status -sb; git log --format=%s; ls";
    assert_eq!(sh(&rig.workspace, seen), "## side\none\na.log");
    assert_eq!(rig.work("").list, []);
}

#[test]
fn a_submodule_keeps_its_history_and_a_stray_git_file_is_named() {
    let rig = Rig::new(
        "git init -q ../lib; git -C ../lib commit -q --allow-empty -m inner; git init -q
        git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm outer
        mkdir stray; echo 'gitdir: ../../lib/.git' > stray/.git",
    );
    let seen = "git status -s; git -C lib log --format=%s; ls -A stray";
    assert_eq!(sh(&rig.workspace, seen), "inner");
    assert_eq!(rig.omissions[0].0.to_string(), "stray/.git");
}

#[test]
fn a_git_folder_of_another_name_goes_in_without_its_logins() {
    let rig = Rig::new(
        "git init -q --separate-git-dir=.bare; git remote add origin https://me:SECRET@git.test/r",
    );
    let seen = "grep -r SECRET . || git config -f .bare/config remote.origin.url";
    assert_eq!(sh(&rig.workspace, seen), "https://git.test/r");
}

#[test]
fn the_record_knows_whether_history_went_in() {
    for (script, expected) in [
        ("touch a", false),
        ("git init -q", true),
        ("git init -q sub", true),
    ] {
        assert_eq!(Rig::new(script).record.has_history(), expected, "{script}");
    }
}
