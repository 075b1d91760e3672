//! A quiet pod, alone and then beside tenants that do all that they can to be expensive.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use interceptor_tests::{
    client::Dial,
    order::{Order, Tally},
};
use serde_json::json;

use super::{
    arena::{self, STS_DELAY},
    report::{
        Contender::{self, Floor, Interceptor},
        percentile, record, record_ours,
    },
};
use crate::{
    process::mebibytes,
    world::{
        agent::{self, METRICS_PORT, launch},
        api::Api,
        pod::{Pod, Spec, annotation, pod},
        rig::Rig,
    },
};

/// Long enough for slow connections to reach their time limit.
const ROUND: Duration = Duration::from_secs(8);
const ROUNDS: usize = 3;
/// The API server and the tenants share the machine's cores with the agent, so edits are paced.
const BETWEEN_EDITS: Duration = Duration::from_millis(500);

/// One step of a tenant's mischief, given the number of the step.
type Mischief<'a> = Box<dyn Fn(usize) -> Result<()> + Sync + 'a>;

/// Everything that a tenant can do to the agent, at once.
pub fn tenants() -> Result<()> {
    let rig = Rig::start()?;
    rig.sts.controls.lock().delay = STS_DELAY;
    let agent = launch("--log-level=error --container-roles").start()?;
    let quiet = rig.run(pod("shop/quiet").role("quiet"))?;
    quiet.gets("quiet")?;

    let crowd: Vec<_> = (0..3)
        .map(|index| rig.run(pod(&format!("shop/slow{index}"))))
        .collect::<Result<_>>()?;
    let on_host = rig.run(pod("shop/on-host").on_host_network())?;
    let failed_checks = parking_lot::Mutex::new(0);
    let mut mischief = expensive_objects(&rig.api)?;
    mischief.extend(
        crowd
            .iter()
            .map(|pod| slow_connections(pod, Dial::default(), 1024)),
    );
    mischief.push(slow_connections(
        &on_host,
        Dial::to(([127, 0, 0, 1], METRICS_PORT).into()),
        300,
    ));
    mischief.push(Box::new(|_| {
        *failed_checks.lock() += u32::from(agent::page(METRICS_PORT, "/readyz").is_err());
        thread::sleep(BETWEEN_EDITS);
        Ok(())
    }));

    // It shows what the tenants cost any server here, by taking the machine's cores.
    let beside = rig.run(pod("shop/beside").role("quiet"))?;
    let _floor = arena::floor(&beside, &arena::replies(&beside)?)?;
    let callers = [(&*quiet, Interceptor), (&*beside, Floor)];
    let mut alone = BTreeMap::<_, Vec<Tally>>::new();
    let mut crowded = BTreeMap::<_, Vec<Tally>>::new();
    for _ in 0..ROUNDS {
        for (tallies, mischief) in [(&mut alone, &[][..]), (&mut crowded, &mischief)] {
            for (who, tally) in fetch_beside(callers, mischief)? {
                tallies.entry(who).or_default().push(tally);
            }
        }
    }
    let p99 = |tallies: &[Tally]| {
        percentile(
            &tallies
                .iter()
                .flat_map(|tally| tally.micros.clone())
                .collect::<Vec<_>>(),
            99,
        )
    };
    let failed: usize = crowded[&Interceptor].iter().map(Tally::failed).sum();
    let each =
        |figure: &dyn Fn(Contender) -> f64| [Interceptor, Floor].map(|who| (who, figure(who)));
    record(
        "Tenants: a quiet pod's p99, alone",
        "ms",
        each(&|who| p99(&alone[&who])),
    )?;
    record(
        "Tenants: a quiet pod's p99, beside them",
        "ms",
        each(&|who| p99(&crowded[&who])),
    )?;
    record(
        "Tenants: a quiet pod's p99, beside them over alone",
        "ratio",
        each(&|who| p99(&crowded[&who]) / p99(&alone[&who])),
    )?;
    record_ours(
        "Tenants: a quiet pod's failed fetches",
        "count",
        failed as f64,
    )?;
    record_ours(
        "Tenants: failed readiness checks",
        "count",
        (*failed_checks.lock()).into(),
    )?;
    let peak = mebibytes(&format!("/proc/{}/status", agent.id()), "VmHWM")?;
    record_ours("Tenants: the agent's peak memory", "MiB", peak)
}

/// Each quiet pod fetches every 5 ms for one round, while each mischief goes on.
fn fetch_beside(
    callers: [(&Pod, Contender); 2],
    mischief: &[Mischief],
) -> Result<Vec<(Contender, Tally)>> {
    for (pod, who) in callers {
        pod.keep_fetching(arena::dial(who).impatient(), 5)?;
    }
    let began = Instant::now();
    let repeat = |step: &Mischief| {
        (0..1000)
            .take_while(|_| began.elapsed() < ROUND)
            .try_for_each(step)
    };
    thread::scope(|scope| {
        let running: Vec<_> = mischief
            .iter()
            .map(|step| scope.spawn(move || repeat(step)))
            .collect();
        thread::sleep(ROUND);
        running
            .into_iter()
            .try_for_each(|tenant| tenant.join().ok().context("it panicked")?)
    })?;
    callers
        .into_iter()
        .map(|(pod, who)| Ok((who, pod.tally()?)))
        .collect()
}

/// Opens `count` connections, and sends 15 KB of headers on each over four seconds.
fn slow_connections(pod: &Pod, dial: Dial, count: usize) -> Mischief<'_> {
    Box::new(move |_| {
        pod.order::<()>(Order::Open(dial, count))?;
        pod.order::<()>(Order::Drip("GET / HTTP/1.1\r\nX-Padding: ".into()))?;
        for _ in 0..5 {
            pod.order::<()>(Order::Drip("x".repeat(3000)))?;
            thread::sleep(Duration::from_millis(800));
        }
        pod.order(Order::HangUp)
    })
}

/// Makes a pod with 8,000 keys, one with 100 container roles, and a namespace with a costly rule and
/// 30 pods. Each step edits the next of them.
fn expensive_objects(api: &Api) -> Result<Vec<Mischief<'_>>> {
    let keys: BTreeMap<_, _> = (0..8000)
        .map(|index| (annotation(&format!("r{index:04}")), ""))
        .collect();
    let many_keys = pod("shop/many-keys")
        .with("metadata.annotations", keys)
        .role("app")
        .create(api)?;

    let names: Vec<_> = (0..100).map(|index| format!("container{index}")).collect();
    let roles: String = names
        .iter()
        .map(|name| format!("{name}: {}/app\n", "path".repeat(30)))
        .collect();
    let with_roles = pod("shop/many-containers").annotate("container-roles", &roles);
    let many_containers = names
        .iter()
        .map(String::as_str)
        .fold(with_roles, Spec::container)
        .create(api)?;

    api.namespace("costly", &[])?;
    for index in 0..30 {
        pod(&format!("costly/app{index}"))
            .role(&format!("app{index}"))
            .create(api)?;
    }
    let edit = move |step: usize| {
        match step % 3 {
            0 => many_keys.annotate(api, "external-id", &format!("id{}", fastrand::u8(..8)))?,
            1 => {
                many_containers.annotate(api, "external-id", &format!("id{}", fastrand::u8(..8)))?
            }
            _ => {
                let rule =
                    json!({annotation("permitted"): format!("(.?){{1200}}x{}", fastrand::u32(..))});
                api.patch(
                    "/api/v1/namespaces/costly",
                    json!({"metadata": {"annotations": rule}}),
                )?;
            }
        }
        thread::sleep(BETWEEN_EDITS);
        Ok(())
    };
    Ok(vec![Box::new(edit)])
}
