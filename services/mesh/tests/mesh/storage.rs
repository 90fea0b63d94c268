//! State is never silently replaced.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use bulkhead_mesh::Database;
use bulkhead_mesh::database::{FILE, FIRST_RUN_MARKER};
use bulkhead_mesh::layout::write_atomically;
use sqlx::migrate::Migrator;
use tempfile::TempDir;

/// A new database, whose one table holds the row `canary`.
async fn first_run() -> (TempDir, Database) {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join(FIRST_RUN_MARKER), "").unwrap();
    let database = Database::open(dir.path()).await.unwrap();
    database.migrate("none", migrations(0).await).await.unwrap();
    let fill = sqlx::raw_sql("CREATE TABLE notes (text); INSERT INTO notes VALUES ('canary')");
    fill.execute(database.durable()).await.unwrap();
    (dir, database)
}

async fn closed() -> TempDir {
    let (dir, database) = first_run().await;
    database.scrub().await.unwrap();
    database.durable().close().await;
    dir
}

async fn assert_refused(dir: &Path) {
    let before = fs::read(dir.join(FILE)).ok();
    let error = format!("{:#}", Database::open(dir).await.unwrap_err());
    assert!(error.contains("bulkhead restore"), "{error}");
    assert_eq!(fs::read(dir.join(FILE)).ok(), before);
}

async fn migrations(count: usize) -> Migrator {
    let dir = TempDir::new().unwrap();
    for n in 1..=count {
        let file = dir.path().join(format!("{n}_table.sql"));
        fs::write(file, format!("CREATE TABLE t{n} (x)")).unwrap();
    }
    Migrator::new(dir.path()).await.unwrap()
}

#[tokio::test]
async fn state_survives_reopening_and_readers_cannot_write() {
    let dir = closed().await;
    let database = Database::open(dir.path()).await.unwrap();
    let read = sqlx::query_scalar("SELECT text FROM notes").fetch_one(database.readers());
    let text: String = read.await.unwrap();
    assert_eq!(text, "canary");
    let write = sqlx::query("DELETE FROM notes").execute(database.readers());
    assert!(write.await.is_err());
}

#[tokio::test]
async fn a_missing_or_empty_database_is_refused_after_the_first_run() {
    let dir = closed().await;
    fs::write(dir.path().join(FILE), "").unwrap();
    assert_refused(dir.path()).await;
    fs::remove_file(dir.path().join(FILE)).unwrap();
    assert_refused(dir.path()).await;
}

#[tokio::test]
async fn a_corrupt_database_is_refused_and_left_as_it_is() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        |file| file[..16].fill(b'x'),
        |file| file[4096..].fill(0xff),
        |file| file.truncate(4096),
        |file| file.truncate(1),
    ];
    for damage in damages {
        let dir = closed().await;
        let mut file = fs::read(dir.path().join(FILE)).unwrap();
        damage(&mut file);
        fs::write(dir.path().join(FILE), file).unwrap();
        assert_refused(dir.path()).await;
    }
}

#[tokio::test]
async fn a_database_whose_log_is_lost_or_garbled_does_not_start_empty() {
    // It is still open, as after a kill, so all that it holds is in the log.
    let (live, _database) = first_run().await;
    let (copy, log) = (TempDir::new().unwrap(), format!("{FILE}-wal"));
    fs::copy(live.path().join(FILE), copy.path().join(FILE)).unwrap();
    assert_refused(copy.path()).await;

    let (old, mut garbled) = (closed().await, fs::read(live.path().join(&log)).unwrap());
    garbled[..8].fill(b'x');
    fs::write(old.path().join(&log), garbled).unwrap();
    assert_refused(old.path()).await;
}

#[tokio::test]
async fn a_first_run_that_is_killed_before_it_makes_a_table_can_be_repeated() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join(FIRST_RUN_MARKER), "").unwrap();
    for _ in 0..2 {
        let database = Database::open(dir.path()).await.unwrap();
        database.durable().close().await;
    }
}

#[tokio::test]
async fn state_is_upgraded_but_state_from_a_newer_build_is_refused() {
    let (_dir, database) = first_run().await;
    let migrate = async |component, count| {
        let migrator = migrations(count).await;
        database.migrate(component, migrator).await
    };
    migrate("test", 1).await.unwrap();
    migrate("test", 2).await.unwrap();
    migrate("other", 0).await.unwrap();
    let error = migrate("test", 1).await.unwrap_err();
    assert!(error.to_string().contains("newer Bulkhead"), "{error}");
}

#[tokio::test]
async fn a_deleted_row_is_in_no_file_after_a_scrub() {
    let (dir, database) = first_run().await;
    let is_on_disk = || {
        let files = fs::read_dir(dir.path()).unwrap();
        let mut files = files.map(|file| fs::read(file.unwrap().path()).unwrap());
        files.any(|bytes| bytes.windows(6).any(|window| window == b"canary"))
    };
    let delete = sqlx::query("DELETE FROM notes WHERE text <> ''").execute(database.quick());
    delete.await.unwrap();
    assert!(is_on_disk());
    database.scrub().await.unwrap();
    assert!(!is_on_disk());
}

#[test]
fn an_atomic_write_sets_its_mode_and_follows_no_link() {
    let dir = TempDir::new().unwrap();
    let (target, canary) = (dir.path().join("key"), dir.path().join("canary"));
    fs::write(&canary, "untouched").unwrap();
    symlink(&canary, &target).unwrap();
    symlink(&canary, dir.path().join("key.new")).unwrap();

    write_atomically(&target, b"new", 0o640, None).unwrap();
    assert_eq!(fs::read(&target).unwrap(), b"new");
    let mode = target.metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o640);
    assert_eq!(fs::read(&canary).unwrap(), b"untouched");
}
