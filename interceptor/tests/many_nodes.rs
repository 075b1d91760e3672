//! `status` and `inventory` on 1,000 nodes. The API server is simulated, with each agent's answers.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tungstenite::{
    Message,
    handshake::server::{Request, Response},
};

const NODES: usize = 1000;
/// Its kubelet cannot be reached.
const UNREACHABLE: usize = 500;
/// Its agent never answers.
const FROZEN: usize = 3;
const UNREADY: usize = 998;
const WARNING: usize = 700;
/// Each answer takes this long, so that the whole takes long enough to report on.
const ANSWER_DELAY: Duration = Duration::from_millis(200);

/// So many are asked at once, at least.
const MANY: usize = 10;
const PATIENT_DELAYS: usize = 25;

/// Counts the commands that run in agents' pods.
#[derive(Default)]
struct Execs {
    running: AtomicUsize,
    most_at_once: AtomicUsize,
}

fn node(index: usize) -> String {
    format!("node{index:04}")
}

fn listed(path: &str) -> Value {
    let agent = |index| {
        let container =
            json!({"name": "agent", "ready": true, "image": "", "imageID": "", "restartCount": 0});
        json!({
            "metadata": {"name": format!("agent-{index}"), "namespace": "kube-system"},
            "spec": {"nodeName": node(index), "hostPID": true, "containers": []},
            "status": {"containerStatuses": [container]},
        })
    };
    let items: Vec<_> = match path {
        _ if path.contains("component%3Dagent") => (0..NODES).map(agent).collect(),
        _ if path.starts_with("/api/v1/nodes") => (0..NODES)
            .map(|index| json!({"metadata": {"name": node(index)}}))
            .collect(),
        _ => Vec::new(),
    };
    json!({"metadata": {}, "items": items})
}

fn answer(index: usize, path: &str) -> Value {
    if path.contains("inventory") {
        return json!({"Ok": {"workloads": [{"namespace": "shop", "workload": format!("Pod/on-{}", node(index))}]}});
    }
    let mut status = json!({"node": node(index), "version": "0.2.0", "mode": "active", "hooks": true, "ready": index != UNREADY});
    match index {
        UNREADY => status["waitingFor"] = json!({"pods": "the API server is down"}),
        WARNING => status["warnings"] = json!(["look here"]),
        _ => {}
    }
    json!({"Ok": status})
}

fn serve(mut stream: TcpStream, execs: &Execs) -> Result<()> {
    let mut start = [0; 512];
    let length = stream.peek(&mut start)?;
    let path = String::from_utf8_lossy(&start[..length])
        .split(' ')
        .nth(1)
        .context("no path")?
        .to_owned();
    let exec = path
        .split_once("/pods/agent-")
        .and_then(|(_, rest)| rest.split_once("/exec")?.0.parse().ok());
    if let Some(index) = exec.filter(|&index| index != UNREACHABLE) {
        return run_in_pod(stream, index, &path, execs);
    }
    BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .find(String::is_empty);
    let status = if exec.is_some() {
        "500 Internal Server Error"
    } else {
        "200 OK"
    };
    let body = listed(&path).to_string();
    let length = body.len();
    Ok(write!(
        stream,
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
    )?)
}

fn run_in_pod(stream: TcpStream, index: usize, path: &str, execs: &Execs) -> Result<()> {
    const STDOUT: u8 = 1;
    let agree = |_: &Request, mut response: Response| {
        let protocol = "v4.channel.k8s.io".parse().expect("it is a header's value");
        response
            .headers_mut()
            .insert("Sec-WebSocket-Protocol", protocol);
        Ok(response)
    };
    let mut socket = tungstenite::accept_hdr(stream, agree)
        .ok()
        .context("no handshake")?;
    execs
        .most_at_once
        .fetch_max(execs.running.fetch_add(1, SeqCst) + 1, SeqCst);
    // The first answers wait for company, so that a slow machine too gets to ask many at once.
    for _ in 0..PATIENT_DELAYS {
        thread::sleep(ANSWER_DELAY);
        if execs.most_at_once.load(SeqCst) >= MANY {
            break;
        }
    }
    execs.running.fetch_sub(1, SeqCst);
    if index != FROZEN {
        let line = format!("{}\n", answer(index, path));
        socket.send(Message::binary([&[STDOUT], line.as_bytes()].concat()))?;
    }
    while socket.read().is_ok() {}
    Ok(())
}

/// The exit status, the output and the errors.
fn interceptor(command: &str) -> Result<(i32, String, String)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("kubeconfig");
    fs::write(&file, kubeconfig.to_string())?;
    let execs = Arc::new(Execs::default());
    let counted = execs.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let execs = counted.clone();
            thread::spawn(move || serve(stream, &execs));
        }
    });
    let ran = Command::new(env!("CARGO_BIN_EXE_interceptor"))
        .env_clear()
        .env("KUBECONFIG", file)
        .arg(command)
        .output()?;
    let at_once = execs.most_at_once.load(SeqCst);
    assert!(
        (MANY..=64).contains(&at_once),
        "{at_once} were asked at once: {ran:?}"
    );
    Ok((
        ran.status.code().unwrap_or(-1),
        String::from_utf8(ran.stdout)?,
        String::from_utf8(ran.stderr)?,
    ))
}

#[test]
fn status_has_the_troubled_nodes_first_and_names_the_silent() -> Result<()> {
    let (status, text, errors) = interceptor("status")?;
    let first: Vec<_> = text
        .lines()
        .skip(1)
        .take(5)
        .filter_map(|row| row.split(' ').next())
        .collect();
    assert_eq!(first, [FROZEN, UNREACHABLE, UNREADY, WARNING, 0].map(node));
    let summary = "1000 nodes: 2 did not answer, 1 not ready, 1 with warnings, 996 well\nNo answer from node0003, node0500\n";
    assert!(
        text.ends_with(summary) && text.lines().count() < 50,
        "{text}"
    );
    assert!(errors.contains(" of 1000\n"), "{errors}");
    assert_eq!(status, 1);
    Ok(())
}

#[test]
fn the_inventory_has_every_node_that_answers_and_names_the_rest() -> Result<()> {
    let (status, text, errors) = interceptor("inventory")?;
    assert_eq!(text.matches("Pod/on-node").count(), NODES - 2);
    assert!(errors.contains(" of 1000\n"), "{errors}");
    assert!(
        errors.ends_with("2 of 1000 nodes did not answer: node0003, node0500\n"),
        "{errors}"
    );
    assert_eq!(status, 1);
    Ok(())
}
