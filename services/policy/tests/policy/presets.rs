//! Presets, held against the URLs that their tools ask for. Nothing is dialled.

use std::fs;

use bulkhead_grants::{Origin, RequestPath, Rule};
use bulkhead_policy::Policy;

use crate::support::{approved, dev, file, plan};

fn allows(preset: &str, request: &str) -> bool {
    let (method, url) = request.split_once(' ').unwrap_or(("GET", request));
    let (host, path) = url.split_at(url.find('/').unwrap());
    let (origin, path): (Origin, RequestPath) = (host.parse().unwrap(), path.parse().unwrap());
    let held = approved(&Policy::preset(preset, dev()).unwrap());
    held.iter().any(|held| match &held.grant.rule {
        Rule::Egress(rule) => {
            rule.host.matches(&origin)
                && rule.methods.contains(&method.parse().unwrap())
                && rule.paths.iter().any(|pattern| pattern.matches(&path))
        }
        other => panic!("{preset} holds {other:?}"),
    })
}

fn check(preset: &str, allowed: &[&str], refused: &[&str]) {
    for request in allowed {
        assert!(allows(preset, request), "{preset} refuses {request}");
    }
    for request in refused {
        assert!(!allows(preset, request), "{preset} allows {request}");
    }
}

#[test]
fn registries_allow_installing_and_refuse_publishing() {
    check(
        "pypi",
        &[
            "pypi.org/simple/requests/",
            "files.pythonhosted.org/packages/7c/e4/a-1.whl.metadata",
        ],
        &[
            "POST upload.pypi.org/legacy/",
            "POST pypi.org/pypi",
            "pypi.org/account/login/",
        ],
    );
    check(
        "npm",
        &[
            "registry.npmjs.org/@types%2fnode",
            "registry.yarnpkg.com/ms/-/ms-2.1.3.tgz",
        ],
        &[
            "PUT registry.npmjs.org/ms",
            "POST registry.npmjs.org/-/npm/v1/security/advisories/bulk",
        ],
    );
    check(
        "crates-io",
        &[
            "index.crates.io/se/rd/serde",
            "static.crates.io/crates/serde/1.0.0/download",
        ],
        &[
            "PUT crates.io/api/v1/crates/new",
            "static.crates.io/db-dump.tar.gz",
        ],
    );
    check(
        "debian",
        &[
            "deb.debian.org/debian/dists/bookworm/InRelease",
            "deb.debian.org/debian/pool/main/g/gcc-12/g%2b%2b-12_12.2.0-14_amd64.deb",
            "security.debian.org/debian-security/dists/bookworm-security/InRelease",
        ],
        &[
            "PUT deb.debian.org/debian/a.deb",
            "deb.debian.org/debian-ports/",
        ],
    );
    check(
        "go",
        &[
            "proxy.golang.org/github.com/!burnt!sushi/toml/@v/v1.3.2.zip",
            "sum.golang.org/lookup/golang.org/x/text@v0.14.0",
            "storage.googleapis.com/proxy-golang-org-prod/a.zip",
        ],
        &[
            "storage.googleapis.com/other-bucket/a",
            "POST proxy.golang.org/a",
        ],
    );
}

#[test]
fn github_read_allows_fetch_and_refuses_push() {
    check(
        "github-read",
        &[
            "github.com/acme/app.git/info/refs",
            "POST github.com/acme/app.git/git-upload-pack",
            "POST github.com/acme/app/git-upload-pack",
            "api.github.com/repos/acme/app/issues",
            "codeload.github.com/acme/app/tar.gz/main",
            "raw.githubusercontent.com/acme/app/main/README.md",
        ],
        &[
            "POST github.com/acme/app.git/git-receive-pack",
            "POST github.com/acme/app.git%2Fgit-receive-pack%3F/git-upload-pack",
            "POST github.com/acme/app.git/info/lfs/objects/batch",
            "POST api.github.com/gists",
            "POST api.github.com/graphql",
            "uploads.github.com/a",
        ],
    );
}

#[test]
fn every_file_in_the_folder_is_built_in() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../compose/presets");
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let files = entries.filter(|entry| entry.path().is_file());
    assert_eq!(files.count(), Policy::PRESETS.len());
    for name in Policy::PRESETS {
        let plain = Policy::parse(&fs::read(format!("{folder}/{name}.toml")).unwrap()).unwrap();
        let built_in = Policy::preset(name, plain.group().clone()).unwrap();
        assert_eq!(plan(&built_in, &[]), plan(&plain, &[]));
    }
    let error = Policy::preset("github", dev()).unwrap_err().to_string();
    assert!(error.contains("did you mean `github-read`?"), "{error}");
}

#[test]
fn a_preset_removes_nothing_and_skips_what_is_in_force() {
    let npm = Policy::preset("npm", dev()).unwrap();
    let held = approved(&file("persona='x'\negress=['a.test','registry.npmjs.org']"));
    let proposal = plan(&npm, &held).unwrap();
    assert_eq!(proposal.group, dev());
    assert_eq!((proposal.grants.len(), proposal.removes.len()), (1, 0));
    assert_eq!(plan(&npm, &approved(&npm)), None);
}
