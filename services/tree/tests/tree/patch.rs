//! What a diff shows, judged by real `git apply`.

use std::fs;

use bulkhead_tree::patch::Patch;

use crate::rig::*;

pub const BEFORE: &str = r#"mkdir folder-to-file; seq 100 > long; printf 'no newline' > bare; : > empty
    for name in gone run file-to-link file-to-folder folder-to-file/x 'with space' $'odd\xff\n"\\'; do
        echo "$name" > "$name"; done
    head -c 3000 /dev/urandom | tee blob > old-blob; printf '\0' | tee -a blob >> old-blob
    printf 'a\r\nb\r\n' > crlf; ln -s long link; ln -s long link-to-file"#;

pub const WORK: &str = r#"sed -i '1d;20s/.*/x/;24d;60a new' long; echo end >> long; printf '\nnow' >> bare
    rm -r gone empty old-blob file-to-* folder-to-file link-to-file; chmod +x run; : > new-empty
    ln -s run file-to-link; ln -sfn bare link; echo text | tee link-to-file folder-to-file
    mkdir -p file-to-folder/deep; echo 世界 > file-to-folder/deep/世界; printf 'a\r\nc\r\n' > crlf
    echo more | tee -a 'with space' odd*; head -c 600000 /dev/urandom >> blob; printf '\0\1' > new-blob"#;

fn git_apply(rig: &Rig, script: &str) {
    fs::write(rig.top.path().join("patch"), rig.patch(&rig.work(script))).unwrap();
    sh(&rig.folder, "git apply ../patch");
    assert_eq!(listing(&rig.folder), listing(&rig.workspace), "{script}");
}

#[test]
fn git_applies_every_kind_of_change() {
    git_apply(&Rig::new(BEFORE), WORK);
}

#[test]
fn git_applies_scattered_edits_to_repetitive_text() {
    let write = |seed: u32| {
        format!(
            "RANDOM={seed}; for file in {{1..150}}; do for line in $(seq $((RANDOM % 60))); do
                echo $((RANDOM % 9 ? line % 4 : RANDOM % 6)); done > $file; done"
        )
    };
    git_apply(&Rig::new(&write(1)), &write(2));
}

#[test]
fn what_cannot_be_carried_is_named_and_never_read_as_deleted() {
    let rig = Rig::new("touch piped kept");
    let changes = rig.work(
        "rm piped; mkfifo piped; truncate -s 1T sparse; ln -s ../canary out; ln -s /dev/zero zero
        mkdir -p $(printf 'd/%.0s' {1..300})",
    );
    assert_eq!(names(&changes.list), ["out", "zero"]);
    let skipped: Vec<_> = changes
        .skipped()
        .iter()
        .map(|(path, _)| path.name())
        .collect();
    assert_eq!(skipped, [&b"d"[..], b"piped", b"sparse"]);
    assert!(
        !String::from_utf8(rig.patch(&changes))
            .unwrap()
            .contains("untouched")
    );
}

#[test]
fn a_change_that_keeps_size_and_time_is_seen_and_so_is_one_that_is_newly_ignored() {
    let rig = Rig::new("echo 1 > a; mkdir d; echo 1 > d/b");
    let changes = rig.work("echo 2 | tee a d/b; touch -r ../folder/a a; echo '*' > .gitignore");
    assert_eq!(names(&changes.list), ["a", "d/b"]);
}

#[test]
fn a_nul_does_not_hide_an_edit_to_a_text_file_from_a_person() {
    let rig = Rig::new("echo fine > script");
    let changes = rig.work(r"printf 'evil\n#\0\n' | tee -a script > blob");
    let (mut patch, mut text) = (Patch::new(&rig.record, &changes), Vec::new());
    patch.binary = false;
    let stats = changes
        .list
        .iter()
        .map(|change| patch.write(change, &mut text).unwrap().binary);
    assert_eq!(stats.collect::<Vec<_>>(), [true, false]);
    assert!(text.ends_with(b" fine\n+evil\n+#\0\n"));
    git_apply(&rig, "");
}
