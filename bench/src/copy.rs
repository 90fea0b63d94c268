//! Copying a large tree in and diffing it, beside `tar | tar`.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bulkhead_tests::BUSYBOX;

use crate::Bench;
use crate::measure::{block_on, median, millis_since, program, timed};
use crate::report::{Row, Target};
use crate::rig::Rig;
use crate::usage::Process;

const FOLDERS: usize = 500;
const FILES_IN_A_FOLDER: usize = 100;
const FILE_BYTES: usize = 20_000;
const ROUNDS: usize = 2;
/// The copier runs under runc, whatever the session's runtime.
const RUNTIME: &str = "runsc";

pub fn rows(bench: &mut Bench) -> Result<Vec<Row>> {
    let folders = bench.scaled(FOLDERS, 1);
    let rig = bench.shared();
    let policy = format!("image = \"{BUSYBOX}\"\nworkspace = \"disk\"\n[limits]\ndisk = \"20GiB\"");
    let group = rig.group(&policy);
    let (tree, copy) = (rig.dir.join("tree"), rig.dir.join("copy"));
    make_tree(&tree, folders)?;
    let (tree, copy) = (&*tree.to_string_lossy(), &*copy.to_string_lossy());
    let gateway = Process::of(&rig.container("gateway"))?;
    gateway.reset_peak()?;

    let (mut ours, mut baseline, mut cli_peak) = (Vec::new(), Vec::new(), 0.0);
    for _ in 0..ROUNDS {
        fs::create_dir(copy)?;
        quiet(rig);
        let script = r#"tar -cC "$0" . | tar -xC "$1""#;
        let (tar, _) = timed(program(
            "bash",
            &["-o", "pipefail", "-c", script, tree, copy],
        ))?;
        fs::remove_dir_all(copy)?;

        let run = ["run", "--group", &group, "--runtime", RUNTIME, "--detach"];
        let run = [&run[..], &["-C", tree, "--", "sleep", "3600"]].concat();
        let (copying, id) = watched(rig, &run, &mut cli_peak)?;
        let session = rig.adopt(id.trim().to_owned());
        let edit = "for folder in *; do echo changed >> $folder/0.txt; done";
        session.exec(&["sh", "-ec", edit]).ok();
        let (diffing, patch) = watched(rig, &["diff", &session.id], &mut cli_peak)?;
        let changed = patch.matches("\n+changed\n").count();
        ensure!(
            changed == folders,
            "the diff has {changed} changes of {folders}"
        );
        session.remove();

        eprintln!("  tar {tar:.0} ms, run -C {copying:.0} ms, diff {diffing:.0} ms");
        ours.push((copying + diffing) / 1e3);
        baseline.push(tar / 1e3);
    }
    fs::remove_dir_all(tree)?;
    let gateway_peak = gateway.megabytes("VmHWM")?;
    Ok(vec![
        Row::new(
            ("copy", RUNTIME),
            "s",
            [ours, baseline].map(median),
            Target::MaxRatio(3.0),
        ),
        Row::at_most(("copy-cli-memory", RUNTIME), "MB", cli_peak, 64.0),
        Row::at_most(("copy-gateway-memory", RUNTIME), "MB", gateway_peak, 64.0),
    ])
}

/// Text, so that the changed files are really diffed.
fn make_tree(tree: &Path, folders: usize) -> Result<()> {
    const LINE_BYTES: usize = 80;
    let mut noise = DefaultHasher::new();
    for folder in 0..folders {
        let folder = tree.join(folder.to_string());
        fs::create_dir_all(&folder)?;
        for file in 0..FILES_IN_A_FOLDER {
            let line = |number| {
                noise.write_usize(number);
                format!("{:01$b}\n", noise.finish(), LINE_BYTES - 1)
            };
            let text: String = (0..FILE_BYTES / LINE_BYTES).map(line).collect();
            fs::write(folder.join(format!("{file}.txt")), text)?;
        }
    }
    Ok(())
}

/// Flushes earlier writes, so that no step pays for another.
fn quiet(rig: &Rig) {
    rig.settle();
    rustix::fs::sync();
}

/// The CLI's milliseconds and stdout. It raises `peak` to the CLI's peak memory.
fn watched(rig: &Rig, arguments: &[&str], peak: &mut f64) -> Result<(f64, String)> {
    quiet(rig);
    let mut command = rig.cli(arguments);
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    command.stderr(Stdio::piped()).kill_on_drop(true);
    block_on(async {
        let (began, child) = (Instant::now(), command.spawn()?);
        let process = Process(child.id().context("it has no pid")?.into());
        let mut ending = std::pin::pin!(child.wait_with_output());
        let output = loop {
            tokio::select! {
                output = &mut ending => break output?,
                () = tokio::time::sleep(Duration::from_millis(10)) => {
                    // A process that has just ended has no figure.
                    *peak = peak.max(process.megabytes("VmHWM").unwrap_or(0.0));
                }
            }
        };
        let (millis, stderr) = (millis_since(began), String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success(), "{arguments:?} failed: {stderr}");
        Ok((millis, String::from_utf8(output.stdout)?))
    })
}
