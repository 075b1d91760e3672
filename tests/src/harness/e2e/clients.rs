//! Clients that we did not write, each in a pod, with its default settings.

use std::{collections::BTreeSet, thread};

use anyhow::{Context, Result, ensure};

use crate::{
    aws::{self, REGION},
    process::{eventually, has, sh},
    stage,
    world::{
        NODE_IP,
        cluster::Cluster,
        daemon,
        pod::{Pod, pod},
    },
};

/// These clients do not look for a region.
const WITHOUT_REGION: [&str; 6] = [
    "minio-go",
    "c-runtime",
    "cpp",
    "object-store",
    "javascript-v2",
    "php",
];

/// Runs a program of this machine inside a pod that has its files.
pub fn on_host(pod: &Pod, line: &str) -> Result<String> {
    let aws = std::path::PathBuf::from(std::env::var("INTERCEPTOR_AWS_CLI")?).with_file_name("");
    let path = format!("{}:{}", aws.display(), std::env::var("PATH")?);
    pod.sh(&format!(
        "chroot /host /usr/bin/env -i HOME=/nonexistent PATH='{path}' {line}"
    ))
}

/// Runs `aws WORDS` in a pod that has this machine's files.
pub fn aws_cli(pod: &Pod, sts: &str, words: &str) -> Result<String> {
    on_host(pod, &format!("aws --endpoint-url {sts} {words}"))
}

/// Each client prints its region and each new access key, and ends after the second.
pub fn get_and_renew(cluster: &Cluster, clients: &[(&str, String)]) -> Result<()> {
    cluster.sts.controls.lock().lifetime = Some(20);
    let check = |(name, line): &(&str, String)| {
        let printed = on_host(
            &cluster.run(pod(&format!("shop/{name}")).role(name).with_host_files())?,
            line,
        )?;
        let pairs: BTreeSet<_> = printed
            .lines()
            .filter_map(|line| line.split_once(' '))
            .collect();
        let right = |(region, key): &(&str, &str)| {
            (*region == REGION || WITHOUT_REGION.contains(name))
                && cluster.sts.role_of(key).as_deref() == Some(name)
        };
        ensure!(
            pairs.len() == 2 && pairs.iter().all(right),
            "{name} printed {printed}"
        );
        Ok(())
    };
    thread::scope(|scope| {
        let running: Vec<_> = clients
            .iter()
            .map(|client| scope.spawn(move || check(client)))
            .collect();
        let outcomes = running
            .into_iter()
            .map(|client| client.join().ok().context("it panicked")?);
        let failures: Vec<_> = outcomes
            .filter_map(Result::err)
            .map(|error| format!("{error:#}"))
            .collect();
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    })
}

fn quoted(path: std::path::PathBuf) -> String {
    format!("'{}'", path.display())
}

/// Each gets credentials and the region, and then renews.
pub fn first_sdks() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let cli = cluster.run(pod("shop/identity").role("identity").with_host_files())?;
    let arn = "arn:aws:sts::123456789012:assumed-role/identity/shop@default";
    has(aws_cli(&cli, aws::STS, "sts get-caller-identity")?, &[arn])?;
    has(
        on_host(
            &cli,
            &format!(
                "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE=IPv6 aws --endpoint-url {} sts get-caller-identity",
                aws::STS
            ),
        )?,
        &[arn],
    )?;

    get_and_renew(&cluster, &quick_sdks())
}

/// Those that renew within seconds.
pub fn quick_sdks() -> [(&'static str, String); 3] {
    let once = "echo $(aws configure list | grep -o eu-west-1) $(aws configure export-credentials | grep AccessKeyId | grep -o \"ASIA[A-Z]*\")";
    [
        ("aws-cli", format!("sh -c '{once}; sleep 12; {once}'")),
        ("rust", quoted(stage::built("rust-sdk"))),
        (
            "c-runtime",
            format!(
                "{} {}",
                quoted(stage::built("clients/crt/bin/python")),
                quoted(stage::checkout("tests/clients/python/crt.py"))
            ),
        ),
    ]
}

/// botocore can wait ten minutes before it asks again.
pub fn other_sdks() -> Result<()> {
    let built = |name: &str| quoted(stage::built(&format!("clients/{name}")));
    let java = |class| {
        format!(
            "java -cp {}:{} {class}",
            built("java/classes"),
            built("java/lib/*")
        )
    };
    let source = |file: &str| quoted(stage::checkout(&format!("tests/clients/{file}")));
    let python = |file: &str, words: &str| {
        format!("{} {} {words}", built("python/bin/python"), source(file))
    };
    let clients = [
        ("boto3", python("python/client.py", "")),
        ("cpp", python("python/s3.py", "cpp")),
        ("object-store", python("python/s3.py", "object-store")),
        ("php", format!("php {}", source("php/client.php"))),
        (
            "javascript-v2",
            format!("node {}", built("javascript/v2.mjs")),
        ),
        ("go-v1", format!("{} v1", built("go-client"))),
        ("go-v2", format!("{} v2", built("go-client"))),
        ("minio-go", format!("{} minio", built("go-client"))),
        ("ruby", format!("ruby {}", source("ruby/client.rb"))),
        ("java-v1", java("Client v1")),
        ("java-v2", java("Client v2")),
        (
            "javascript-v3",
            format!("node {}", built("javascript/client.mjs")),
        ),
    ];
    get_and_renew(&Cluster::start(&[])?, &clients)
}

/// An STS that we did not write either.
pub fn moto() -> Result<()> {
    let cluster = Cluster::bare()?;
    let sts = format!("http://{NODE_IP}:5000");
    let mut server = std::process::Command::new(stage::built("clients/python/bin/moto_server"));
    let _moto = daemon("moto", server.args(["--host", NODE_IP, "--port", "5000"]))?;
    eventually(60, || sh(&format!("curl --fail {sts}/moto-api/")))?;
    cluster.upgrade(&[&format!("sts.endpoint={sts}")])?;
    let app = cluster.run(pod("shop/app").role("app").with_host_files())?;
    has(
        aws_cli(&app, &sts, "sts get-caller-identity")?,
        &["assumed-role/app/shop@default"],
    )?;
    assert_eq!(cluster.sts.calls("").len(), 0);
    Ok(())
}
