//! Scenarios on a real node, with the chart installed.

pub mod audit;
mod chart;
pub mod clients;
mod commands;
mod containers;
mod diagnosis;
mod fresh_node;
mod gate;
mod habits;
mod hop_limit;
mod impostors;
mod incident;
mod irsa;
mod kiam;
mod leaving;
mod manual;
mod migration;
mod off_ec2;
mod other_interface;
mod outages;
mod plan_values;
mod pods;
mod released;
mod restarts;
mod rules;
mod runtimes;
pub mod sandboxes;
mod server;
mod server_faults;
mod sessions;
mod signals;
mod terraform;
mod two_nodes;

use crate::{
    runner::{Scenario, When::*, scenario},
    world::old_agent::KUBE2IAM,
};

/// The longest come first, so that the last to end is a short one.
pub const SCENARIOS: &[Scenario] = &[
    scenario("first-call", pods::first_call, Alone),
    scenario("upgrade", restarts::upgrade, Alone),
    scenario("container-roles", containers::first_calls, Alone),
    scenario("first-instruction", sandboxes::first_instruction, Alone),
    scenario("virtual-machine", sandboxes::virtual_machine, Full),
    scenario("sdks", clients::other_sdks, Full),
    scenario("released-agents", released::agents, Full),
    scenario("released-defaults", released::stricter_defaults, Full),
    scenario("released-servers", released::servers, Full),
    scenario("server-default-role", server::default_role, Full),
    scenario("containerd-2", runtimes::containerd_2, Full),
    scenario("gvisor-shim", runtimes::gvisor_shim, Full),
    scenario("beside-irsa", irsa::beside, Full),
    scenario("move-out", irsa::move_out, Full),
    scenario("manual", manual::install_rules_operate, Full),
    scenario("manual-migration", manual::migrate, Full),
    scenario("helm-3", gate::with_helm_3, Full),
    scenario("export-terraform", terraform::takes_exports, Full),
    scenario("diagnosis", diagnosis::every_cause, Always),
    scenario("incident", incident::in_agents, Always),
    scenario("incident-with-server", incident::with_server, Always),
    scenario("off-ec2", off_ec2::off_ec2, Always),
    scenario("two-nodes", two_nodes::two_nodes, Always),
    scenario("stuck-servers", gate::stuck_servers, Always),
    scenario("gvisor", sandboxes::gvisor, Always),
    scenario("nested", sandboxes::nested, Always),
    scenario("audit", audit::audit, Always),
    scenario("hop-limit", hop_limit::audit_then_enforce, Always),
    scenario("fresh-node", fresh_node::fresh_node, Always),
    scenario("stuck-agents", gate::stuck_agents, Always),
    scenario("rules", rules::in_agents, Always),
    scenario("rules-with-server", rules::in_server, Always),
    scenario("hung-servers", server_faults::hung_servers, Always),
    scenario(
        "rotation-in-outage",
        server_faults::rotation_in_outage,
        Always,
    ),
    scenario("on-uninstall", leaving::on_uninstall, Always),
    scenario("sts-outage", outages::sts_outage, Always),
    scenario("api-denied", outages::api_denied, Always),
    scenario("silent-watch", outages::silent_watch, Always),
    scenario("server", server::server, Always),
    scenario("taken-node", impostors::taken_node, Always),
    scenario("second-release", leaving::second_release, Always),
    scenario("static-pods", impostors::static_pods, Always),
    scenario("churn", pods::churn, Always),
    scenario("control-plane-roll", outages::control_plane_roll, Always),
    scenario("certificates", server::certificates, Always),
    scenario("sessions", sessions::both_modes, Always),
    scenario("uninstall", leaving::uninstall, Always),
    scenario("reboot", restarts::reboot, Always),
    scenario("crash", restarts::crash, Always),
    scenario("clients", clients::first_sdks, Always),
    scenario("takeover", migration::takeover, Always),
    scenario("failed-takeover", migration::failed_takeover, Always),
    scenario("broken-install", leaving::broken_install, Always),
    scenario("profiles", migration::profiles, Always),
    scenario("web-identity", server::web_identity, Always),
    scenario("owner", diagnosis::owner::without_privilege, Always),
    scenario("commands", commands::commands, Always),
    scenario("habits", habits::habits, Always),
    scenario("plan-values", plan_values::as_helm_reads_them, Always),
    scenario("signals", signals::signals, Always),
    scenario("neighbours", pods::neighbours, Always),
    scenario("tampered", restarts::tampered, Always),
    scenario("other-interface", other_interface::other_interface, Always),
    scenario("subchart", chart::subchart, Always),
    scenario("chart-values", chart::values, Always),
    scenario("chart-exemptions", chart::empty_exemptions, Always),
    scenario("moto", clients::moto, Full),
    scenario("kube2iam", migration::same_as_kube2iam, Given(KUBE2IAM)),
    scenario("kiam", kiam::from_kiam, Given(kiam::KIAM)),
    scenario("systemd", pods::systemd, WholeVm),
];
