//! Streams that a sandbox made up.

use bulkhead_proto::gateway::v1::{FileEntry, FileKind, FilePart};
use bulkhead_tree::*;

use crate::rig::*;

fn part(path: &str, kind: FileKind, size: u64, data: &'static str) -> FilePart {
    let entry = FileEntry {
        path: path.into(),
        kind: kind.into(),
        mode: 0o7000,
        size,
        link_target: "../canary".into(),
        ..Default::default()
    };
    FilePart {
        entry: Some(entry),
        data: data.into(),
    }
}

fn file(path: &str) -> FilePart {
    part(path, FileKind::Regular, 1, "x")
}

fn link(path: &str) -> FilePart {
    part(path, FileKind::Link, 0, "")
}

fn write(rig: &Rig, mut from: Receiver) -> Result<Written> {
    let home = rig.top.path().join("home");
    write_to_host(&rig.folder, TreePath::ROOT, &home, &mut from)
}

#[test]
fn a_malformed_stream_is_refused_and_writes_nothing_outside() {
    let stray = FilePart {
        entry: None,
        data: "x".into(),
    };
    let cases = [
        (vec![file("../canary/file")], "has `..` in it"),
        (vec![file("a/../../canary/file")], "has `..` in it"),
        (vec![file("/absolute")], "not a plain relative path"),
        (vec![file("a//b")], "not a plain relative path"),
        (vec![file("a\0b")], "not a plain relative path"),
        (vec![file(&["d"; MAX_DEPTH + 1].join("/"))], "too deep"),
        (vec![file("a"), file("a")], "repeated"),
        (vec![link("a"), file("a.b"), file("a/file")], "out of order"),
        (vec![link("a"), file("a/file")], "goes through"),
        (
            vec![part("a", FileKind::Regular, 1 << 40, "")],
            "MiB of files",
        ),
        (vec![part("a", FileKind::Regular, 1, "xx")], "beyond"),
        (vec![file("a"), stray], "beyond"),
        (
            vec![part("a", FileKind::Regular, 2, "x"), file("b")],
            "less data",
        ),
        (
            vec![part("a", FileKind::Unspecified, 0, "")],
            "no known kind",
        ),
    ];
    for (parts, complaint) in cases {
        let rig = Rig::new("");
        let stored = rig.record.receive(&mut receiver(vec![parts.clone()]));
        for error in [stored.err(), write(&rig, receiver(vec![parts])).err()] {
            let error = error.expect(complaint).to_string();
            assert!(error.contains(complaint), "{error}");
        }
        rig.assert_canary_lives();
    }
}

#[test]
fn a_diff_may_name_nothing_else_in_git() {
    let rig = Rig::new("");
    for path in [
        "",
        ".git/objects/info/alternates",
        "sub/.git/config",
        "sub/.git",
    ] {
        let received = rig.record.receive(&mut receiver(vec![vec![file(path)]]));
        assert!(
            received
                .err()
                .unwrap()
                .to_string()
                .contains("not asked for")
        );
    }
}

#[test]
fn an_endless_stream_is_cut_off() {
    let mut count = 0;
    let mut from = Receiver::new(0, || {
        count += 1;
        Ok(Some(vec![part(
            &format!("{count:04000}"),
            FileKind::Absent,
            0,
            "",
        )]))
    });
    let mut entries = std::iter::repeat_with(|| from.entry()).take(MAX_NAME_BYTES / 4000 + 1);
    assert!(entries.any(|entry| matches!(entry, Err(Error::TooMuch(_)))));
}

#[test]
fn copying_out_follows_no_link_and_leaves_none_that_leads_out() {
    let rig = Rig::new("ln -s ../canary dir; ln -s ../canary/file file; echo old > kept");
    let through = write(&rig, receiver(vec![vec![file("dir/file")]]));
    assert!(matches!(through, Err(Error::NotAFolder(_))));
    write(
        &rig,
        receiver(vec![vec![part("kept", FileKind::Regular, 2, "x")]]),
    )
    .unwrap_err();

    let written = write(&rig, receiver(vec![vec![file("file"), link("out")]])).unwrap();
    assert_eq!(written.skipped[0].0.to_string(), "out");
    let seen = sh(&rig.folder, "ls -A | xargs; stat -c %a file; cat kept file");
    assert_eq!(seen, "dir file kept\n600\nold\nx");
    rig.assert_canary_lives();
}

#[test]
fn reading_follows_no_link() {
    let rig = Rig::new("ln -s ../canary dir");
    let root = Dir::open(&rig.workspace).unwrap();
    let read = |path| gather(|out| send_tree(&root, &TreePath::parse(path).unwrap(), out));
    assert!(matches!(read("dir/file").0, Err(Error::NotAFolder(_))));
    assert!(read("missing").0.unwrap_err().is_not_found());
    let kinds: Vec<_> = read("")
        .1
        .concat()
        .iter()
        .flat_map(|part| &part.entry)
        .map(FileEntry::kind)
        .collect();
    assert_eq!(kinds, [FileKind::Directory, FileKind::Link]);
}
