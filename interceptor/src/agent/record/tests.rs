//! The file of keys, and what releases have stored.

use std::{fs, io::Write};

use tempfile::TempDir;

use super::*;
use crate::formats::record::{GivenKey, KEYS_FILE};

const KEPT: u64 = 20_000;

fn file() -> (TempDir, KeyFile) {
    let node = tempfile::tempdir().unwrap();
    let folder = Folder(node.path().join("record"));
    (
        node,
        KeyFile {
            folder,
            kept_bytes: KEPT,
        },
    )
}

fn key(namespace: &str, id: impl ToString, time: Timestamp) -> Line {
    Line::Key(Box::new(GivenKey {
        time,
        access_key_id: id.to_string(),
        namespace: namespace.into(),
        ..GivenKey::default()
    }))
}

fn ids(file: &KeyFile, query: KeyQuery) -> Vec<String> {
    let keys = file.find(&query).unwrap().keys.into_iter();
    keys.map(|key| key.access_key_id).collect()
}

fn of(namespace: &str) -> KeyQuery {
    KeyQuery {
        namespace: Some(namespace.into()),
        ..KeyQuery::default()
    }
}

#[tokio::test(start_paused = true)]
async fn it_is_bounded_and_a_noisy_namespace_loses_only_its_own_keys() {
    let (_node, file) = file();
    let too_old = clock::now() - 2 * MEMORY;
    file.append(&[
        key("quiet", "old", too_old),
        key("quiet", "kept", clock::now()),
    ])
    .unwrap();
    for batch in 0..20 {
        sleep(Duration::from_secs(1)).await;
        let keys = (0..50).map(|number| key("noisy", batch * 50 + number, clock::now()));
        file.append(&Vec::from_iter(keys)).unwrap();
        assert!(fs::metadata(file.folder.0.join(KEYS_FILE)).unwrap().len() <= 2 * KEPT);
    }
    assert_eq!(ids(&file, of("quiet")), ["kept"]);
    let noisy = file.find(&of("noisy")).unwrap();
    assert!(noisy.keys.len() > 50 && noisy.keys.last().unwrap().access_key_id == "999");

    let Coverage {
        since, namespaces, ..
    } = noisy.coverage;
    assert!(
        since > Some(too_old),
        "it must not vouch for what it has dropped"
    );
    assert_eq!(Vec::from_iter(namespaces.keys()), ["noisy"]);
    assert!(namespaces["noisy"] <= noisy.keys[0].time);
}

#[tokio::test(start_paused = true)]
async fn a_torn_line_costs_no_other() {
    let (_node, file) = file();
    file.append(&[key("shop", "before", clock::now())]).unwrap();
    let raw = fs::File::options()
        .append(true)
        .open(file.folder.0.join(KEYS_FILE));
    raw.unwrap().write_all(b"\n{\"key\":{\"ti\0\0\xff").unwrap();
    file.append(&[key("shop", "after", clock::now())]).unwrap();
    assert_eq!(ids(&file, of("shop")), ["before", "after"]);
}

#[test]
fn version_1_opens_whole() {
    const KEYS: &str = include_str!("../../../fixtures/record/keys-v1.jsonl");
    const INVENTORY: &str = include_str!("../../../fixtures/record/inventory-v1.json");
    let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    for line in KEYS.trim().lines() {
        assert_eq!(
            serde_json::json!(serde_json::from_str::<Line>(line).unwrap()),
            json(line)
        );
    }
    let inventory: StoredInventory = serde_json::from_str(INVENTORY).unwrap();
    assert_eq!(serde_json::json!(inventory), json(INVENTORY));

    let (_node, file) = file();
    file.folder.lock().unwrap();
    fs::write(file.folder.0.join(KEYS_FILE), KEYS).unwrap();
    for (role, count) in [
        ("Cart", 1),
        ("arn:aws:iam::123456789012:role/cart", 1),
        ("art", 0),
        ("arn:aws:iam::210987654321:role/cart", 0),
    ] {
        let query = KeyQuery {
            role: Some(role.into()),
            ..KeyQuery::default()
        };
        assert_eq!(ids(&file, query).len(), count, "{role}");
    }
}
