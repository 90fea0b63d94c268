use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use bulkhead_grants::{Approvers, Change, DeploymentId, Namespace, SigningKey, VerifyError};
use jiff::{SignedDuration, Timestamp};
use sha2::{Digest, Sha256};
use ssh_key::private::Ed25519Keypair;
use ssh_key::public::{KeyData, SkEd25519};
use ssh_key::{Algorithm, HashAlg, LineEnding, PublicKey, Signature, SshSig};
use tempfile::TempDir;

use crate::support::{approval, change, line, proposal, trust};

fn too_few(found: usize, needed: usize) -> Option<VerifyError> {
    Some(VerifyError::TooFewSignatures { found, needed })
}

/// Runs `ssh-keygen` in `dir`, with the file `change` as its input.
fn ssh_keygen(dir: &Path, arguments: &str) -> Option<String> {
    let output = Command::new("ssh-keygen")
        .args(arguments.split(' ').map(|word| word.trim_matches('\'')))
        .current_dir(dir)
        .env_remove("SSH_AUTH_SOCK")
        .stdin(File::open(dir.join("change")).unwrap())
        .output()
        .expect("ssh-keygen is installed");
    let text = String::from_utf8(output.stdout).unwrap();
    output.status.success().then_some(text)
}

#[test]
fn signatures_pass_between_bulkhead_and_ssh_keygen() {
    for kind in ["ed25519", "ecdsa -b 256", "ecdsa -b 384", "rsa -b 2048"] {
        let dir = TempDir::new().unwrap();
        let run = |arguments: &str| ssh_keygen(dir.path(), arguments);
        let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
        let write = |name, bytes: &[u8]| fs::write(dir.path().join(name), bytes).unwrap();
        write("change", b"");
        run(&format!("-q -N '' -C test -f key -t {kind}")).unwrap();
        let approvers = format!("alice namespaces=\"bulkhead-*\" {}", read("key.pub"));
        let trust = trust(1, &approvers);
        let change = change(&trust);
        write("approvers", approvers.as_bytes());
        write("change", change.bytes());

        let verify = |signature: &str| trust.verify_change(change.bytes(), &[signature]).err();
        let theirs = run("-Y sign -f key -n bulkhead-change").unwrap();
        assert_eq!(verify(&theirs), None, "{kind}");
        assert_eq!(verify(&theirs.replace('\n', "\r\n")), None, "{kind}");
        assert_eq!(
            verify(&run("-Y sign -f key -n git").unwrap()),
            too_few(0, 1)
        );

        let key = SigningKey::from_openssh(&read("key")).unwrap();
        write("ours", approval(&key, &change).as_bytes());
        let check = "-Y verify -f approvers -I alice -n bulkhead-change -s ours";
        assert!(run(check).is_some(), "{kind}");
        write("change", b"other bytes");
        assert!(run(check).is_none(), "{kind}");
    }
}

#[test]
fn a_security_key_counts_only_when_it_was_touched() {
    fn raw_signature(key: &impl ssh_key::SigningKey, message: &[u8]) -> Vec<u8> {
        key.try_sign(message).unwrap().as_bytes().to_vec()
    }
    let pair = Ed25519Keypair::from_seed(&[7; 32]);
    let key = KeyData::SkEd25519(SkEd25519::new(pair.public, "ssh:"));
    let token = ssh_key::PrivateKey::from(pair);
    let public = PublicKey::from(key.clone()).to_openssh().unwrap();
    let trust = trust(1, &format!("alice {public}"));
    let change = change(&trust);

    let verify_with = |flags: u8| {
        let (namespace, hash) = (Namespace::Change.as_str(), HashAlg::Sha512);
        let data = SshSig::signed_data(namespace, hash, change.bytes()).unwrap();
        let trailer = [flags, 0, 0, 0, 1];
        let signed = [&Sha256::digest("ssh:")[..], &trailer, &Sha256::digest(data)].concat();
        let signature = [&raw_signature(&token, &signed)[..], &trailer].concat();
        let signature = Signature::new(Algorithm::SkEd25519, signature).unwrap();
        let signature = SshSig::new(key.clone(), namespace, hash, signature).unwrap();
        let signature = signature.to_pem(LineEnding::LF).unwrap();
        trust.verify_change(change.bytes(), &[signature]).err()
    };
    assert_eq!(verify_with(1), None);
    assert_eq!(verify_with(0), too_few(0, 1));
}

#[test]
fn only_an_approvers_signature_over_these_bytes_in_this_namespace_counts() {
    let alice = SigningKey::generate();
    let trust = trust(1, &line("alice", &alice));
    let (ours, other) = (change(&trust), change(&trust));
    let verify = |signatures: &[String]| trust.verify_change(ours.bytes(), signatures).err();
    assert_eq!(verify(&["junk".into(), approval(&alice, &ours)]), None);
    assert_eq!(verify(&[]), too_few(0, 1));
    for signature in [
        approval(&SigningKey::generate(), &ours),
        approval(&alice, &other),
        alice.sign(Namespace::Secret, ours.bytes()).unwrap(),
    ] {
        assert_eq!(verify(&[signature]), too_few(0, 1));
    }
}

#[test]
fn an_unsigned_document_is_never_parsed() {
    let refusal = trust(1, "").verify_change(b"not json", &[""]);
    assert_eq!(refusal.err(), too_few(0, 1));
}

#[test]
fn a_quorum_counts_people_and_not_keys_or_signatures() {
    let [laptop, desktop, bob] = [(); 3].map(|()| SigningKey::generate());
    let approvers = [
        line("alice", &laptop),
        line("alice", &desktop),
        line("alias", &laptop),
        line("bob", &bob),
    ];
    let trust = trust(2, &approvers.concat());
    let change = change(&trust);
    let verify = |keys: [&SigningKey; 2]| {
        let signatures = keys.map(|key| approval(key, &change));
        trust.verify_change(change.bytes(), &signatures).err()
    };
    assert_eq!(verify([&laptop, &laptop]), too_few(1, 2));
    assert_eq!(verify([&laptop, &desktop]), too_few(1, 2));
    assert_eq!(verify([&desktop, &bob]), None);
}

#[test]
fn a_key_counts_only_in_its_listed_namespaces() {
    let key = SigningKey::generate();
    let trust = trust(1, &line("alice namespaces=\"bulkhead-secret,git\"", &key));
    let change = change(&trust);
    let verified = trust.verify_change(change.bytes(), &[approval(&key, &change)]);
    assert_eq!(verified.err(), too_few(0, 1));
    assert!(trust.approvers.names().is_empty());
}

#[test]
fn an_option_that_would_be_ignored_is_refused_with_its_line() {
    let key = SigningKey::generate();
    for start in [
        "alice cert-authority",
        "alice valid-before=\"20200101\"",
        "alice namespaces=\"*\",valid-before=\"20200101\"",
        "alice namespaces=\"*,!bulkhead-change\"",
        "alice,bob",
        "*",
    ] {
        let file = format!("\u{feff}# Approvers\r\n{}", line(start, &key));
        let error = file.parse::<Approvers>().unwrap_err().to_string();
        assert!(error.starts_with("line 2: "), "{error}");
    }
}

#[test]
fn a_change_for_another_deployment_or_from_the_future_is_refused() {
    let alice = SigningKey::generate();
    let trust = trust(1, &line("alice", &alice));
    let verify = |change: Change| {
        let verified = trust.verify_change(change.bytes(), &[approval(&alice, &change)]);
        verified.err()
    };
    let foreign = Change::new(DeploymentId::generate(), proposal(vec![])).unwrap();
    assert_eq!(verify(foreign), Some(VerifyError::OtherDeployment));

    let now = change(&trust);
    let tomorrow = Timestamp::now() + SignedDuration::from_hours(24);
    let text = str::from_utf8(now.bytes()).unwrap();
    let text = text.replace(&now.created_at().to_string(), &tomorrow.to_string());
    let future = Change::parse(text.into_bytes()).unwrap();
    assert_eq!(verify(future), Some(VerifyError::FromTheFuture));
}
