use std::fs;

use bulkhead_proto::gateway::v1 as pb;
use secrecy::ExposeSecret;

use crate::gateway::Seen;
use crate::host::Host;

const SET: &str = "secret set github --host API.example.test --host http://10.0.0.5:8000";

fn keyvault(host: &Host) -> Seen<pb::SetSecretRequest> {
    host.gateway.on("SetSecret", |_| {
        let secret = Some(pb::Secret::default());
        Ok(pb::SetSecretResponse { secret })
    })
}

/// What the keyvault would find in the one request.
fn opened(host: &Host, sent: &Seen<pb::SetSecretRequest>) -> String {
    let pb::SetSecretRequest {
        document,
        signature,
    } = sent.only();
    assert!(!String::from_utf8_lossy(&document).contains("canary"));
    let (secret, _) = host.trust().verify_secret(&document, &signature).unwrap();
    let origins = Vec::from_iter(secret.origins().iter().map(ToString::to_string));
    assert_eq!(
        origins,
        ["http://10.0.0.5:8000", "https://api.example.test:443"]
    );
    let master_key = fs::read_to_string(host.fixture.layout.master_key_file()).unwrap();
    let value = secret.open(&master_key.parse().unwrap()).unwrap();
    value.expose_secret().to_owned()
}

#[test]
fn a_pasted_secret_is_trimmed_sealed_and_signed() {
    let host = Host::new();
    let sent = keyvault(&host);
    host.pipe(SET, "\u{feff} sk-canary\r\n".as_bytes())
        .succeeds();
    assert_eq!(opened(&host, &sent), "sk-canary");
}

#[test]
fn a_bad_value_is_refused_without_being_quoted() {
    let host = Host::new();
    let sent = keyvault(&host);
    for (value, why) in [
        (&b"\n"[..], "empty"),
        (b"canary\ncanary", "one line"),
        (b"\xff\xfecanary", "UTF-8"),
        (&b"canary".repeat(100_000), "at most"),
    ] {
        assert!(
            !host
                .pipe(SET, value)
                .fails(1, why)
                .stderr
                .contains("canary")
        );
    }
    assert!(sent.all().is_empty());
}

#[test]
fn the_prompt_hides_the_value_and_never_stores_a_cut_one() {
    let host = Host::new();
    let sent = keyvault(&host);
    host.terminal(SET)
        .expect("(hidden): ")
        .press("\x03")
        .exits(130);
    let too_long = "x".repeat(5000) + "\n";
    host.terminal(SET)
        .expect("(hidden): ")
        .press(&too_long)
        .expect("too long")
        .exits(1);

    let mut pty = host.terminal(SET);
    pty.expect("(hidden): ")
        .press("sk-canary\n")
        .expect("Set the secret")
        .exits(0);
    assert!(!pty.screen().contains("canary"));
    assert_eq!(opened(&host, &sent), "sk-canary");
}
