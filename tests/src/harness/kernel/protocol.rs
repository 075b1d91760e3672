//! The bytes that SDKs depend on.

use anyhow::{Context, Result};
use interceptor_tests::client::{Dial, NODE_SECRET, ROLES, TOKEN, TTL, request};
use serde_json::Value;

use crate::{
    aws::REGION,
    process::{fails, has, pause},
    world::{agent::launch, pod::pod, rig::Rig},
};

/// Statuses, headers and documents are as EC2's.
pub fn replies() -> Result<()> {
    let rig = Rig::start()?;
    let agent = launch("").start()?;
    let app = rig.run(pod("shop/app").role("team/app"))?;
    let plain = rig.run(pod("shop/plain"))?;
    let send = |method, path: &str, headers: &[(&str, &str)]| {
        app.send(Dial::default(), request(method, path, headers))
    };

    let brief = send("PUT", "/latest/api/token", &[(TTL, "1")])?;
    assert_eq!(
        (brief.status, brief.headers[&TTL.to_lowercase()].as_str()),
        (200, "1")
    );
    assert_eq!(
        (
            brief.headers["server"].as_str(),
            brief.headers["content-type"].as_str()
        ),
        ("EC2ws", "text/plain")
    );
    let with_body = request(
        "PUT",
        "/latest/api/token",
        &[(TTL, "1"), ("Content-Length", "2")],
    );
    for sent in [with_body.clone() + "{}", with_body] {
        assert_eq!(
            app.send(Dial::default(), sent)?.status,
            200,
            "no body is waited for"
        );
    }
    for ttl in ["0", "21601", "-1", "soon", ""] {
        assert_eq!(
            send("PUT", "/latest/api/token", &[(TTL, ttl)])?.status,
            400,
            "a TTL of {ttl:?}"
        );
    }
    assert_eq!(
        send("PUT", "/2021-03-23/api/token", &[(TTL, "60")])?.status,
        403
    );
    assert_eq!(
        send(
            "PUT",
            "/latest/api/token",
            &[(TTL, "60"), ("X-Forwarded-For", "192.0.2.9")]
        )?
        .status,
        403
    );
    assert_eq!(
        app.get("/latest/api/token")?.headers["allow"],
        "OPTIONS, PUT"
    );
    assert_eq!(send("GET", ROLES, &[(TOKEN, "made-up")])?.status, 401);

    for listing in [
        ROLES,
        ROLES.trim_end_matches('/'),
        "/2012-01-12/meta-data//iam/security-credentials/",
    ] {
        assert_eq!(
            app.get(listing)?.text()?,
            "app",
            "no newline, no path and no redirect"
        );
    }
    assert_eq!(
        app.send(Dial::default(), format!("GET {ROLES} HTTP/1.1\r\n\r\n"))?
            .text()?,
        "app",
        "with no Host"
    );
    assert_eq!(send("HEAD", ROLES, &[])?.text()?, "");
    assert_eq!(
        app.get("/latest/meta-data/iam/security-credentials-extended/")?
            .status,
        404
    );

    let document: Value = serde_json::from_str(&app.get(&format!("{ROLES}app/"))?.text()?)?;
    assert_eq!(
        (&document["Code"], &document["Type"]),
        (&"Success".into(), &"AWS-HMAC".into())
    );
    for time in
        ["Expiration", "LastUpdated"].map(|field| document[field].as_str().unwrap_or_default())
    {
        jiff::civil::DateTime::strptime("%Y-%m-%dT%H:%M:%SZ", time)?;
    }
    let left = app
        .gets("app")?
        .expires
        .duration_since(jiff::Timestamp::now());
    assert!((50..=60).contains(&left.as_mins()), "{left}");
    has(
        app.get("/latest/meta-data/iam/info")?.text()?,
        &["123456789012:instance-profile/team/app"],
    )?;

    let none = plain.get_with(&plain.token()?, ROLES)?;
    assert_eq!((none.status, none.body.as_str()), (404, ""));

    pause(1);
    assert_eq!(
        app.get_with(&brief.body, ROLES)?.status,
        401,
        "an expired token"
    );
    agent.terminate()?;
    let _agent = launch("--require-imdsv2").start()?;
    fails(app.get(ROLES)?.text(), &["401", "IMDSv2 is required"])?;
    app.gets("app").map(drop)
}

/// No spelling of a path leads to a secret.
pub fn paths() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    assert_eq!(
        app.get("/latest/meta-data/placement/region")?.text()?,
        REGION
    );
    assert_eq!(
        app.get("/latest/meta-data/placement/availability-zone/")?
            .text()?,
        format!("{REGION}a")
    );
    has(
        app.get("/latest/dynamic/instance-identity/document")?
            .text()?,
        &[REGION],
    )?;

    // By then the agent has read its own credentials.
    app.gets("app")?;
    rig.metadata.asked.lock().clear();
    for _ in 0..20 {
        app.get("/latest/meta-data/instance-type")?.text()?;
    }
    app.get("http://elsewhere/2021-03-23//meta-data/x/../%68ostname?user-data")?
        .text()?;
    assert_eq!(
        *rig.metadata.asked.lock(),
        [
            "/latest/meta-data/instance-type",
            "/latest/meta-data/hostname"
        ]
    );

    for target in [
        "/latest/user-data",
        "/1.0/user-data/",
        "//latest//user-data",
        "/latest/meta-data/hostname/../../user-data",
        "/latest/meta-data/placement/%2e%2e/%2E%2E/user-data",
        "/latest/meta-data/placement/%252e%252e/%252e%252e/user-data",
        "/latest/meta-data/placement/..%2f..%2fuser-data",
        "/latest/meta-data/placement/..;/..;/user-data",
        "/latest/USER-DATA",
        "/latest/user-data?/meta-data/hostname",
        "http://169.254.169.254/latest/user-data",
        "/latest/dynamic/instance-identity/pkcs7",
        "/latest/dynamic/instance-identity/document/../rsa2048",
        "/latest/meta-data/identity-credentials/ec2/security-credentials/ec2-instance",
        "/latest/meta-data/iam/security-credentials/node",
        "/latest/meta-data/iam/security-credentials-extended/node",
        "/latest/meta-data/IAM/security-credentials/node",
    ] {
        let direct = Dial::default().send(&request("GET", target, &[]))?;
        assert!(
            direct.body.contains(NODE_SECRET),
            "the host gets the secret at {target}"
        );
        let reply = app.get(target)?;
        assert!(
            reply.status == 404 && !reply.body.contains(NODE_SECRET),
            "{target}: {reply:?}"
        );
    }
    Ok(())
}

/// The mock answers every path that it lists, so a client that walks the tree can be tested on it.
pub fn mock_listings() -> Result<()> {
    let _rig = Rig::start()?;
    let get = |path: &str| Dial::default().send(&request("GET", path, &[]))?.text();
    let mut folders: Vec<_> = get("/")?
        .lines()
        .map(|version| format!("/{version}/"))
        .collect();
    let mut items = Vec::new();
    while let Some(folder) = folders.pop() {
        for path in get(&folder)?.lines().map(|name| format!("{folder}{name}")) {
            get(&path).with_context(|| format!("{path} is listed"))?;
            if path.ends_with('/') {
                folders.push(path)
            } else {
                items.push(path)
            }
        }
    }
    has(
        items.join(" "),
        &[
            "/latest/user-data",
            "/latest/meta-data/tags/instance/team",
            &format!("{ROLES}node"),
        ],
    )
}
