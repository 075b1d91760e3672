//! The program that test pods run.

mod floor;
mod frame;
mod traffic;

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::unix::net::{UnixListener, UnixStream},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use interceptor_tests::{
    client::{self, Credentials, Dial},
    order::{Order, Outcome, Repeat, Tally},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

/// No load loop outlasts a scenario.
const LONGEST_REPEAT: Duration = Duration::from_secs(600);

fn main() -> Result<()> {
    let words: Vec<_> = env::args().skip(1).collect();
    let first = words
        .iter()
        .any(|word| word == "--first")
        .then(|| Dial::default().fetch());
    if !words.iter().any(|word| word == "--linger") {
        // A container's first process has no default for this signal.
        signal_hook::flag::register_conditional_shutdown(
            signal_hook::consts::SIGTERM,
            0,
            Arc::new(true.into()),
        )?;
    }
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["idle"] => loop {
            thread::park();
        },
        ["fetch"] => println!("{}", Dial::default().fetch()?.role),
        ["floor", address, replies] => {
            floor::serve(address.parse()?, serde_json::from_str(replies)?)?
        }
        ["serve", socket, ..] => {
            let first = first.map(|outcome| outcome.map_err(|error| format!("{error:#}")));
            let probe = Probe {
                first,
                ..Probe::default()
            };
            let _ = fs::remove_file(socket);
            let orders = UnixListener::bind(socket)?;
            thread::scope(|scope| {
                orders
                    .incoming()
                    .flatten()
                    .for_each(|stream| drop(scope.spawn(|| probe.answer(stream))))
            });
        }
        _ => bail!(
            "usage: probe idle | fetch | floor ADDRESS REPLIES | serve SOCKET [--first] [--linger]"
        ),
    }
    Ok(())
}

#[derive(Default)]
struct Probe {
    first: Option<Outcome<Credentials>>,
    kept: Mutex<Vec<TcpStream>>,
    squatting: Mutex<Vec<TcpListener>>,
    repeating: Mutex<Option<JoinHandle<Tally>>>,
    stop: Arc<AtomicBool>,
}

impl Probe {
    fn answer(&self, mut stream: UnixStream) -> Result<()> {
        let mut line = String::new();
        BufReader::new(&stream).read_line(&mut line)?;
        let outcome = self
            .obey(serde_json::from_str(&line)?)
            .map_err(|error| format!("{error:#}"));
        Ok(stream.write_all(&serde_json::to_vec(&outcome)?)?)
    }

    fn obey(&self, order: Order) -> Result<Value> {
        Ok(match order {
            Order::Ping => Value::Null,
            Order::First => {
                json!(
                    self.first
                        .clone()
                        .context("it began without a fetch")?
                        .map_err(|message| anyhow!(message))?
                )
            }
            Order::Fetch(dial) => json!(dial.fetch()?),
            Order::Send(dial, request) => json!(dial.send(&request)?),
            Order::Datagram(to, text) => json!(datagram(to, &text)?),
            Order::Open(dial, count) => {
                let opened: Vec<_> = (0..count).map(|_| dial.open()).collect::<Result<_>>()?;
                self.kept.lock().extend(opened);
                Value::Null
            }
            Order::Resume(request) => {
                let stream = self.kept.lock().pop().context("no connection was kept")?;
                json!(client::exchange(stream, &request)?)
            }
            Order::Drip(bytes) => {
                self.kept
                    .lock()
                    .retain_mut(|stream| stream.write_all(bytes.as_bytes()).is_ok());
                Value::Null
            }
            Order::HangUp => {
                self.kept.lock().clear();
                Value::Null
            }
            Order::Frame(frame) => json!(frame::exchange(frame)?),
            Order::Squat(address) => {
                self.squatting.lock().push(TcpListener::bind(address)?);
                Value::Null
            }
            Order::Repeat(plan) => {
                self.stop.store(false, Relaxed);
                let stop = self.stop.clone();
                *self.repeating.lock() = Some(thread::spawn(move || repeat(plan, &stop)));
                Value::Null
            }
            Order::Tally { stop } => {
                self.stop.store(stop, Relaxed);
                let fetching = self.repeating.lock().take().context("it is not fetching")?;
                json!(fetching.join().ok().context("the fetches panicked")?)
            }
            Order::Run(words) => {
                let output = Command::new(&words[0]).args(&words[1..]).output()?;
                let [out, errors] = [output.stdout, output.stderr]
                    .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                ensure!(output.status.success(), "{}: {out}{errors}", output.status);
                json!(out.trim_end())
            }
            Order::Traffic(kind, peer) => json!(traffic::time(kind, &peer)?),
        })
    }
}

fn repeat(
    Repeat {
        dial,
        count,
        pause,
        at,
    }: Repeat,
    stop: &AtomicBool,
) -> Tally {
    thread::sleep(
        at.and_then(|at| at.duration_since(jiff::Timestamp::now()).try_into().ok())
            .unwrap_or_default(),
    );
    let mut tally = Tally::default();
    let began = Instant::now();
    for _ in 0..count {
        tally.record(dial.fetch());
        if stop.load(Relaxed) || began.elapsed() > LONGEST_REPEAT {
            break;
        }
        thread::sleep(pause);
    }
    tally
}

fn datagram(to: SocketAddr, text: &str) -> Result<String> {
    let socket = UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.set_read_timeout(Some(Duration::from_millis(250)))?;
    socket.send_to(text.as_bytes(), to)?;
    let mut answer = [0; 64];
    let length = socket.recv(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer[..length]).into())
}
