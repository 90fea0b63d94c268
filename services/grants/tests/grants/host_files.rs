//! The trust folder's files, as people save them.

use std::fs;

use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::{Approvers, SigningKey};
use secrecy::ExposeSecret;

#[test]
fn no_line_ending_hides_an_approver() {
    let key = SigningKey::generate().public_key();
    let read = |end: &str| format!("# Who may approve{end}alice {key}{end}").parse::<Approvers>();
    assert_eq!(read("\r\n").unwrap().names().len(), 1);
    assert!(read("\r").unwrap_err().to_string().contains("line ends"));
}

#[test]
fn a_tokens_hash_is_read_in_either_case_and_nothing_else_passes_for_one() {
    let mut operators = Operators::default();
    let token = operators.issue("bob".parse().unwrap(), Role::Viewer);
    let (token, text) = (token.expose_secret(), operators.to_toml());
    let hash = text.rsplit('"').nth(1).unwrap();
    let dir = tempfile::tempdir().unwrap();
    let read = |value: &str| {
        fs::write(dir.path().join(Operators::FILE), text.replace(hash, value)).unwrap();
        Operators::load(dir.path())
    };

    assert!(
        read(&hash.to_uppercase())
            .unwrap()
            .authenticate(token)
            .is_some()
    );
    for value in ["", &hash[1..], token] {
        let error = read(value).unwrap_err().to_string();
        assert!(
            error.contains("line 3: token_sha256") && !error.contains(token),
            "{error}"
        );
    }
}
