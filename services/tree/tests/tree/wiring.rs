//! What is kept out for where it would land, whatever it is called.

use bulkhead_tree::apply::{Choices, Plan};
use bulkhead_tree::*;

use crate::rig::*;

const HOME_INSIDE: &str = "mkdir deployment; ln -s deployment way; ln -s folder/way ../home";

/// What an apply holds back, when the user runs one script before the copy and one after.
fn held(before: &str, after: &str, work: &str) -> String {
    let rig = Rig::new(before);
    sh(&rig.folder, after);
    let changes = rig.work(&format!("touch fine; {work}"));
    let plan = rig.plan(&changes);
    assert!(names(plan.chosen.clone()).contains(&"fine".into()));
    names(plan.held.iter().map(|(change, _)| *change)).join(" ")
}

/// Copies a path of the workspace to the same path in the folder, and lists what was skipped.
fn copy_out(rig: &Rig, path: &str) -> String {
    let (root, path) = (
        Dir::open(&rig.workspace).unwrap(),
        TreePath::parse(path).unwrap(),
    );
    let (_, batches) = gather(|out| send_tree(&root, &path, out).unwrap());
    let home = rig.top.path().join("home");
    let written = write_to_host(&rig.folder, path, &home, &mut receiver(batches)).unwrap();
    let skipped: Vec<_> = written
        .skipped
        .iter()
        .map(|(path, _)| path.to_string())
        .collect();
    skipped.join(" ")
}

#[test]
fn nothing_is_applied_in_the_home_even_when_named() {
    let mut rig = Rig::new(HOME_INSIDE);
    let changes = rig.work(
        "mkdir -p deployment/workspaces/id DEPLOYMENT; ln -sfn forged way
        touch deployment/{address,workspaces/id/journal} DEPLOYMENT/key fine",
    );
    let all: Vec<_> = changes
        .list
        .iter()
        .map(|change| change.path.clone())
        .collect();
    let choices = Choices {
        allow: all.clone(),
        overwrite: all,
        skip: Vec::new(),
    };
    let plan = Plan::new(&rig.record, &changes, &choices).unwrap();
    assert_eq!(names(plan.chosen.clone()), ["fine"]);
    plan.carry_out(&mut rig.record).unwrap();
    assert_eq!(
        held("", "", "mkdir .bulkhead; touch .bulkhead/address"),
        ".bulkhead/address"
    );
}

#[test]
fn a_hook_is_held_however_and_whenever_it_was_wired() {
    let cases = [
        (
            "git config core.hooksPath $PWD/hooks",
            "mkdir hooks; touch hooks/x",
            "hooks/x",
        ),
        (
            "ln -s $PWD/check .git/hooks/pre-commit",
            "touch check",
            "check",
        ),
        (
            "git config core.hooksPath hooks; mkdir hooks; ln -s ../check hooks/pre-commit; ln -s last check",
            "touch last",
            "last",
        ),
        (
            "git config core.hooksPath tools/hooks",
            "mkdir -p x/hooks; touch x/hooks/pre-push x/other; ln -s x tools",
            "tools x/hooks/pre-push",
        ),
        (
            "git config core.hooksPath tools/hooks",
            "touch tools",
            "tools",
        ),
        (
            "git config core.hooksPath hooks",
            "mkdir Hooks; touch Hooks/x",
            "Hooks/x",
        ),
    ];
    for (wire, work, expected) in cases {
        assert_eq!(
            held(&format!("git init -q; {wire}"), "", work),
            expected,
            "{wire}"
        );
        assert_eq!(held("git init -q", wire, work), expected, "later: {wire}");
    }
}

#[test]
fn a_git_folder_of_another_name_is_held() {
    assert_eq!(
        held(
            "git init -q --separate-git-dir=.bare; git init -q --bare mirror",
            "",
            "echo | tee -a .bare/config mirror/hooks/update; mkdir -p new/objects
            touch new/{Head,config,objects/x}"
        ),
        ".bare/config mirror/hooks/update new/Head new/config new/objects/x"
    );
    assert_eq!(held("", "", "touch head"), "head");
}

#[test]
fn two_new_links_do_not_lead_out_together() {
    let (mine, work) = (
        "ln -s ../canary mine",
        "ln -s . self; ln -s self/mine/file onward; ln -s self alias",
    );
    assert_eq!(held(mine, "", work), "onward");
    let rig = Rig::new(mine);
    sh(&rig.workspace, &format!("rm mine; {work}"));
    assert_eq!(copy_out(&rig, ""), "onward");
    assert_eq!(sh(&rig.folder, "ls | xargs"), "alias mine self");
}

#[test]
fn copying_a_folder_out_skips_what_would_run_unless_it_is_named() {
    let rig = Rig::new("git init -q; git config core.hooksPath hooks");
    sh(
        &rig.workspace,
        "rm -r .git; mkdir -p .git/hooks hooks; echo evil | tee .git/{config,hooks/x} .envrc hooks/x fine",
    );
    assert_eq!(
        copy_out(&rig, ""),
        ".envrc .git/config .git/hooks/x hooks/x"
    );
    assert_eq!(copy_out(&rig, ".git"), "config hooks/x");
    assert_eq!(copy_out(&rig, ".envrc"), "");
    assert_eq!(
        sh(&rig.folder, "grep -rl evil | sort | xargs"),
        ".envrc fine"
    );
}

#[test]
fn nothing_is_copied_into_the_home() {
    let rig = Rig::new(HOME_INSIDE);
    sh(
        &rig.workspace,
        "mkdir deployment; echo evil | tee deployment/address fine",
    );
    assert_eq!(copy_out(&rig, ""), "deployment deployment/address way");
    assert_eq!(copy_out(&rig, "deployment/address"), ".");
    assert_eq!(sh(&rig.folder, "grep -rl evil"), "fine");
}
