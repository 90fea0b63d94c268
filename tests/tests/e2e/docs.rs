//! The docs point at things that exist.

use std::fs;

use bulkhead_tests::{Run, repository};

fn tracked(pattern: &str) -> Vec<String> {
    Run::new("git", &["ls-files", pattern])
        .dir(repository())
        .ok()
        .lines()
        .map(str::to_owned)
        .collect()
}

fn read(file: &str) -> String {
    fs::read_to_string(repository().join(file)).unwrap()
}

#[test]
fn the_threat_model_cites_real_proofs_and_every_probe() {
    let sources = |pattern| {
        tracked(pattern)
            .iter()
            .map(|file| read(file))
            .collect::<String>()
    };
    let (code, rows, page) = (
        sources("*.rs"),
        sources("redteam/src/rows/*.rs"),
        read("docs/threat-model.md"),
    );
    let claims = page.lines().filter(|line| {
        line.as_bytes()
            .get(..5)
            .is_some_and(|start| matches!(start, [b'|', b' ', _, b' ', b'|']))
    });
    let cited: Vec<_> = claims
        .flat_map(|line| {
            line.rsplit('|')
                .nth(1)
                .unwrap()
                .split('`')
                .skip(1)
                .step_by(2)
        })
        .collect();
    let probes: Vec<_> = rows
        .split("Claim::new(")
        .skip(1)
        .map(|call| call.split('"').nth(1).unwrap())
        .collect();

    assert!(probes.len() >= 40);
    for probe in &probes {
        assert!(
            cited.contains(probe),
            "the threat model does not cite {probe}"
        );
    }
    for proof in cited {
        assert!(
            probes.contains(&proof) || code.contains(&format!("fn {proof}(")),
            "{proof} does not exist"
        );
    }
}

#[test]
fn every_relative_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for page in tracked("*.md") {
        let text = read(&page);
        let links = text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let own = repository().join(&page);
            let target = if file.is_empty() {
                own
            } else {
                own.parent().unwrap().join(file)
            };
            assert!(target.exists(), "{page} links to {link}");
            let has_heading = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == fragment)
            };
            assert!(
                fragment.is_empty() || has_heading(),
                "{page} links to {link}"
            );
        }
    }
}
