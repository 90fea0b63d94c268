//! Counting verdicts and tokens.

use bulkhead_grants::Posture;
use bulkhead_proto::gateway::v1::GetActivityRequest;
use bulkhead_proto::gateway::v1::telemetry_service_client::TelemetryServiceClient;

use crate::world::World;

/// 100,000 records, a second apart and going back from now, then one that is damaged and one from
/// the future.
const RECORDS: &str = r#"
    WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < 99999)
    INSERT INTO audit_records SELECT
        1000 + n, '{"details": {"input_tokens": "5", "output_tokens": "7"}}', x'',
        (unixepoch() - n) * 1000000,
        CASE n % 5 WHEN 0 THEN 'model.usage' WHEN 1 THEN 'request.blocked'
            WHEN 2 THEN 'request.failed' ELSE 'request.allowed' END,
        iif(n < 1000, 'few', 'many'), iif(n < 10, '00000000000000aa', '')
    FROM numbers;
    INSERT INTO audit_records VALUES
        (200000, '{', x'', unixepoch() * 1000000, 'model.usage', 'few', ''),
        (200001, '{}', x'', (unixepoch() + 86400) * 1000000, 'request.allowed', 'few', '')
"#;

#[tokio::test]
async fn activity_counts_a_large_log_in_equal_steps() {
    let world = World::start(Posture::Demo).await;
    world.sql(RECORDS).await;
    let mut client = TelemetryServiceClient::new(world.alice().0);
    for (group, session, fives) in [
        ("", "", 20_000),
        ("few", "", 200),
        ("", "00000000000000aa", 2),
    ] {
        let request = GetActivityRequest {
            step: Some(prost_types::Duration {
                seconds: 3600,
                nanos: 0,
            }),
            steps: 48,
            group: group.into(),
            session_id: session.into(),
        };
        let activity = client
            .get_activity(request)
            .await
            .unwrap()
            .into_inner()
            .activity;

        let counts = activity.iter().map(|step| {
            [
                step.allowed_requests,
                step.blocked_requests,
                step.input_tokens,
                step.output_tokens,
            ]
        });
        let counts: Vec<_> = counts.collect();
        let totals = [0, 1, 2, 3].map(|index| counts.iter().map(|step| step[index]).sum::<u64>());
        assert_eq!(totals, [2, 1, 5, 7].map(|each| each * fives));
        assert_eq!((counts.len(), counts[0]), (48, [0; 4]));
        if fives == 20_000 {
            assert_eq!(counts[40], [2, 1, 5, 7].map(|each| each * 720));
        }
        let starts = activity.iter().map(|step| step.start_time.unwrap().seconds);
        let first = activity[0].start_time.unwrap().seconds / 3600;
        assert!(starts.eq((first..first + 48).map(|hour| hour * 3600)));
    }
}
