//! What reaches the user's folder.

use std::fs;
use std::process::Command;

use bulkhead_tree::apply::{Choices, Plan, recover};
use bulkhead_tree::{Change, Record};

use crate::patch::{BEFORE, WORK};
use crate::rig::*;

fn named(changes: &[(&Change, &str)]) -> String {
    names(changes.iter().map(|(change, _)| *change)).join(" ")
}

#[test]
fn every_kind_of_change_is_applied_and_more_can_follow() {
    let mut rig = Rig::new(BEFORE);
    for script in [
        WORK,
        "rm -r file-to-folder; echo again >> long; chmod -x run",
    ] {
        let changes = rig.work(script);
        rig.plan(&changes).carry_out(&mut rig.record).unwrap();
        assert_eq!(listing(&rig.folder), listing(&rig.workspace));
        assert_eq!(rig.work("").list, []);
    }
}

#[test]
fn a_file_keeps_its_permissions_and_gains_no_special_ones() {
    let mut rig = Rig::new("touch private; chmod 600 private");
    let changes = rig.work("echo 1 | tee private new; chmod 777 private; chmod 6700 new");
    rig.plan(&changes).carry_out(&mut rig.record).unwrap();
    assert_eq!(
        sh(&rig.folder, "stat -c %a private; find . -perm /7000"),
        "700"
    );
}

#[test]
fn the_users_own_changes_are_conflicts_until_each_is_named() {
    let mut rig = Rig::new("echo 0 | tee edited removed same untouched deleted");
    let changes = rig.work("echo 1 | tee edited removed same untouched added; rm deleted");
    sh(
        &rig.folder,
        "echo 2 | tee edited added deleted; rm removed; echo 1 > same",
    );
    let before = listing(&rig.folder);
    let plan = rig.plan(&changes);
    assert_eq!(named(&plan.conflicts), "added deleted edited removed");
    plan.carry_out(&mut rig.record).unwrap_err();
    assert_eq!(listing(&rig.folder), before);

    let choices = Choices {
        overwrite: paths(&["edited", "removed"]),
        skip: paths(&["added", "deleted"]),
        ..Default::default()
    };
    let plan = Plan::new(&rig.record, &changes, &choices).unwrap();
    plan.carry_out(&mut rig.record).unwrap();
    assert_eq!(sh(&rig.folder, "cat * | xargs"), "2 2 1 1 1 1");
    assert_eq!(names(&rig.work("").list), ["added", "deleted"]);
}

#[test]
fn an_edit_made_after_the_plan_undoes_the_whole_apply() {
    for edit in [
        "echo mine > 'with space'",
        "echo mine > new-empty",
        "touch folder-to-file/mine",
    ] {
        let mut rig = Rig::new(BEFORE);
        let changes = rig.work(WORK);
        let plan = rig.plan(&changes);
        sh(&rig.folder, edit);
        let before = listing(&rig.folder);
        plan.carry_out(&mut rig.record).unwrap_err();
        assert_eq!(listing(&rig.folder), before, "{edit}");
    }
}

#[test]
fn no_link_in_the_folder_is_followed() {
    let mut rig = Rig::new("mkdir dir; echo untouched | tee dir/file file");
    let changes = rig.work("echo 1 | tee dir/file dir/new file");
    let early = rig.plan(&changes);
    sh(
        &rig.folder,
        "rm -r dir file; ln -s ../canary dir; ln -s ../canary/file file",
    );
    early.carry_out(&mut rig.record).unwrap_err();
    assert_eq!(
        named(&rig.plan(&changes).conflicts),
        "dir/file dir/new file"
    );

    let choices = Choices {
        overwrite: paths(&["file"]),
        skip: paths(&["dir"]),
        ..Default::default()
    };
    let plan = Plan::new(&rig.record, &changes, &choices).unwrap();
    plan.carry_out(&mut rig.record).unwrap();
    rig.assert_canary_lives();
}

#[test]
fn what_would_run_on_the_host_or_lead_out_is_held_until_named() {
    let mut rig = Rig::new("git init -q; touch readme; ln -s ../canary mine");
    let changes = rig.work(
        "mkdir -p .github/workflows sub/.VSCode bare .GIT nested/.git
        echo 1 | tee -a .git/{config,hooks/pre-commit} .github/workflows/ci sub/.VSCode/tasks.json
        touch .envrc .GIT/config bare/HEAD nested/.git/config README fine
        ln -s /etc absolute; ln -s ../.. sub/up; ln -s . self; ln -s self/.. twisted
        ln -s mine/file onward; ln -s ../fine sub/inside",
    );
    let plan = rig.plan(&changes);
    assert_eq!(names(plan.chosen.clone()), ["fine", "self", "sub/inside"]);
    assert_eq!(
        named(&plan.held),
        ".GIT/config .envrc .git/config .git/hooks/pre-commit .github/workflows/ci README absolute \
         bare/HEAD onward sub/.VSCode/tasks.json sub/up twisted"
    );
    let allow = paths(&[".envrc", ".github"]);
    let plan = Plan::new(
        &rig.record,
        &changes,
        &Choices {
            allow,
            ..Default::default()
        },
    );
    plan.unwrap().carry_out(&mut rig.record).unwrap();
    assert_eq!(
        sh(&rig.folder, "ls -A | xargs"),
        ".envrc .git fine mine readme self sub"
    );
}

#[test]
fn a_script_that_the_user_wired_to_a_hook_is_held_too() {
    let rig = Rig::new(
        "git init -q; git config core.hooksPath ./tools/hooks; mkdir -p tools/hooks
        ln -s ../../tools/check .git/hooks/pre-commit",
    );
    let changes = rig.work("touch tools/{check,other,hooks/pre-push}");
    assert_eq!(
        named(&rig.plan(&changes).held),
        "tools/check tools/hooks/pre-push"
    );
}

#[test]
fn a_review_covers_only_what_was_shown() {
    let mut rig = Rig::new("");
    let changes = rig.work("echo 1 | tee a b .envrc");
    rig.record.mark_reviewed(&changes).unwrap();
    let changes = rig.work("echo 2 > a; rm b; touch c");
    assert_eq!(
        rig.record.unreviewed(&changes).unwrap(),
        paths(&["a", "b", "c"])
    );

    rig.record.mark_reviewed(&changes).unwrap();
    rig.plan(&changes).carry_out(&mut rig.record).unwrap();
    assert_eq!(rig.record.unreviewed(&rig.work("")).unwrap(), []);
    let changes = rig.work("echo 3 | tee a .envrc new");
    assert_eq!(
        rig.record.unreviewed(&changes).unwrap(),
        paths(&[".envrc", "a", "new"])
    );
}

#[test]
fn without_a_review_every_apply_may_go_ahead() {
    let mut rig = Rig::new("");
    let changes = rig.work("echo 1 | tee a .envrc");
    rig.plan(&changes).carry_out(&mut rig.record).unwrap();
    let changes = rig.work("echo 2 | tee a .envrc");
    assert_eq!(rig.record.unreviewed(&changes).unwrap(), []);
}

#[test]
fn a_list_of_changes_does_not_count_as_their_content() {
    let rig = Rig::new("");
    let changes = rig.work("echo 1 > a");
    rig.record.mark_reviewed(&changes).unwrap();
    assert!(!rig.record.is_shown(&changes).unwrap());
    rig.record.mark_shown(&changes).unwrap();
    assert!(rig.record.is_shown(&changes).unwrap());
    assert!(!rig.record.is_shown(&rig.work("echo 2 > a")).unwrap());
}

#[test]
fn a_journal_that_names_another_folder_as_its_stage_is_refused() {
    let rig = Rig::new("mkdir .bulkhead-apply-0");
    let canary = rig.top.path().join("canary");
    for stage in [
        canary.to_str().unwrap(),
        "../canary",
        ".bulkhead-apply-0/../../canary",
        "",
    ] {
        let journal = [&[0x0a, stage.len() as u8], stage.as_bytes()].concat();
        fs::write(rig.top.path().join(RECORD).join("journal"), journal).unwrap();
        let error = recover(&rig.record).unwrap_err().to_string();
        assert!(error.contains("no apply wrote"), "{error}");
        rig.assert_canary_lives();
    }
}

/// Runs itself under `strace`, which kills it or fills its disk at each system call in turn.
#[test]
fn an_apply_that_is_killed_or_runs_out_of_disk_leaves_all_or_nothing() {
    const NAME: &str = "apply::an_apply_that_is_killed_or_runs_out_of_disk_leaves_all_or_nothing";
    if let Some(record) = std::env::var_os("RECORD_TO_APPLY") {
        let mut record = Record::open(record.as_ref()).unwrap();
        let changes = record.latest().unwrap().unwrap();
        let plan = Plan::new(&record, &changes, &Choices::default()).unwrap();
        return plan.carry_out(&mut record).unwrap();
    }
    for fault in [
        "renameat2:signal=KILL",
        "renameat2:error=ENOSPC",
        "fsync:error=ENOSPC",
    ] {
        let mut undone = 0;
        for nth in 1.. {
            let rig = Rig::new("mkdir d; echo 0 | tee a b d/x");
            drop(rig.work("rm -r b d; mkdir -p b/c; echo 1 | tee a b/c/x d"));
            let (before, after) = (listing(&rig.folder), listing(&rig.workspace));
            let Rig {
                top,
                folder,
                record,
                ..
            } = rig;
            drop(record);
            let path = top.path().join(RECORD);
            let ran = Command::new("strace")
                .args([
                    "-fqq",
                    "-o/dev/null",
                    &format!("-einject={fault}:when={nth}"),
                ])
                .arg(std::env::current_exe().unwrap())
                .args(["--exact", NAME])
                .env("RECORD_TO_APPLY", &path)
                .output()
                .expect("this test needs strace");
            let record = Record::open(&path).unwrap();
            let was_cut_short = recover(&record).unwrap();
            assert!(was_cut_short || ran.status.code().is_some());
            if listing(&folder) == after {
                break;
            }
            assert_eq!(listing(&folder), before, "{fault} {nth}");
            assert!(!fs::exists(path.join("journal")).unwrap() && nth < 50);
            undone += 1;
        }
        assert!(undone >= 7, "{fault} struck only {undone} times");
    }
}
