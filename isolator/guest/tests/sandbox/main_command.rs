use bulkhead_proto::gateway::v1::process_input::Event;
use bulkhead_proto::guest::v1::run_request::Frame;
use bulkhead_proto::guest::v1::{StartMainRequest, WaitMainRequest};
use tonic::Code;

use crate::call::{noise, shell};
use crate::harness::Sandbox;

in_a_sandbox!(the_main_command_outlives_its_clients("disk"): detach_and_attach);
in_a_sandbox!(the_first_client_of_the_main_command_misses_nothing("disk"): a_slow_first_client);
in_a_sandbox!(a_flooded_main_command_can_be_signalled("disk"): through_a_second_client);

async fn detach_and_attach(sandbox: &mut Sandbox) {
    let refusal = sandbox.open(Frame::AttachMain(true)).await.err().unwrap();
    assert_eq!(refusal.code(), Code::FailedPrecondition);

    let script = "seq 300000; touch printed; while read line; do echo got-$line; done; exit 3";
    let start = StartMainRequest {
        command: Some(shell(script)),
    };
    sandbox.client.start_main(start).await.unwrap();
    let second = sandbox.open(Frame::StartMain(shell("touch second"))).await;
    assert_eq!(second.err().unwrap().code(), Code::AlreadyExists);
    sandbox.wait_until("[ -e printed ]").await;

    let mut first = sandbox.open(Frame::AttachMain(true)).await.unwrap();
    first.write("one\n");
    let recent = first.expect("got-one").await;
    assert!(recent.contains("\n299999\n300000\n") && recent.len() < 1 << 20);
    drop(first);
    sandbox.reconnect().await;

    let again = sandbox.open(Frame::AttachMain(true)).await.unwrap();
    again.write("two\n");
    again.send(Event::CloseStdin(true));
    let finished = again.finish().await;
    assert!(finished.text().ends_with("got-one\ngot-two\n"));
    let waited = sandbox.client.wait_main(WaitMainRequest {}).await.unwrap();
    assert_eq!(waited.into_inner().exit.unwrap().code, 3);

    let late = sandbox.open(Frame::AttachMain(true)).await.unwrap();
    assert_eq!(late.finish().await.exit.code, 3);
    assert_eq!(sandbox.sh("ls").await, "printed\n");
}

async fn a_slow_first_client(sandbox: &mut Sandbox) {
    let bytes = noise(8 << 20);
    let main = shell("cat > all; touch stored; cat all");
    let call = sandbox.open(Frame::StartMain(main)).await.unwrap();
    call.write(&bytes);
    call.send(Event::CloseStdin(true));
    let mut client = sandbox.client.clone();
    let waiting = tokio::spawn(async move { client.wait_main(WaitMainRequest {}).await });

    // While nothing is read from the main command, another prints as much as it has to.
    sandbox.wait_until("[ -e stored ]").await;
    assert!(sandbox.run(shell("cat all")).await.stdout == bytes);
    assert!(!waiting.is_finished());

    assert!(call.finish().await.stdout == bytes);
    assert_eq!(
        waiting
            .await
            .unwrap()
            .unwrap()
            .into_inner()
            .exit
            .unwrap()
            .code,
        0
    );
}

async fn through_a_second_client(sandbox: &mut Sandbox) {
    let main = Frame::StartMain(shell("head -c 1; exec sleep 1000"));
    let mut first = sandbox.open(main).await.unwrap();
    first.write(vec![b'y'; 12 << 20]);
    first.expect("y").await;

    let second = sandbox.open(Frame::AttachMain(true)).await.unwrap();
    second.send(Event::Signal(2));
    assert_eq!(second.finish().await.exit.signal, 2);
    assert_eq!(first.finish().await.exit.signal, 2);
}
