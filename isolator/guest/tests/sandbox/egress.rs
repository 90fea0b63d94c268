use bulkhead_proto::gateway::v1::process_input::Event;
use bulkhead_proto::sandbox::EGRESS_PORT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::call::{Call, noise, shell};
use crate::harness::Sandbox;

in_a_sandbox!(loopback_leads_to_the_proxy("disk"):
    bytes_and_a_half_close_pass_both_ways,
    an_answer_survives_an_upload_that_is_cut_short,
);

async fn connect(sandbox: &Sandbox) -> Call {
    sandbox
        .spawn(shell(&format!("nc 127.0.0.1 {EGRESS_PORT}")))
        .await
}

async fn bytes_and_a_half_close_pass_both_ways(sandbox: &mut Sandbox) {
    let bytes = noise(4 << 20);
    let call = connect(sandbox).await;
    call.write(&bytes);
    call.send(Event::CloseStdin(true));

    // The proxy starts late, and answers only once the request has ended.
    let (mut stream, _) = sandbox.listen_as_proxy().accept().await.unwrap();
    let answer = async move {
        let mut request = Vec::new();
        stream.read_to_end(&mut request).await.unwrap();
        stream.write_all(&request).await.unwrap();
    };
    let ((), finished) = tokio::join!(answer, call.finish());
    assert!(
        finished.stdout == bytes,
        "{} bytes came back",
        finished.stdout.len()
    );
}

async fn an_answer_survives_an_upload_that_is_cut_short(sandbox: &mut Sandbox) {
    let proxy = sandbox.listen_as_proxy();
    let call = connect(sandbox).await;
    call.write(noise(4 << 20));
    let (mut stream, _) = proxy.accept().await.unwrap();
    stream.read_u8().await.unwrap();
    stream.write_all(b"too large").await.unwrap();
    drop(stream);
    assert_eq!(call.finish().await.text(), "too large");
}
