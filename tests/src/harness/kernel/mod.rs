//! Tests of the agent on the real kernel, with the rig for a node.

mod boot_guard;
mod denials;
mod fresh_node;
mod gate;
mod guard;
mod hand_over;
mod identity;
mod like_ec2;
mod limits;
mod namespaces;
mod opening;
mod other_clouds;
mod platforms;
mod protocol;
mod record;
mod recovery;
mod redirect;
mod sessions;
mod start;
mod takeover;
mod uplinks;
mod wire;

use crate::runner::{Scenario, When::*, scenario};

/// Those that run alone come first, and then the longest.
pub const SCENARIOS: &[Scenario] = &[
    scenario("limits", limits::limits, Alone),
    scenario("crowds", limits::crowds, Alone),
    scenario("relay-limit", guard::relay_limit, Fast),
    scenario("fresh-node", fresh_node::closed_while_starting, Always),
    scenario("default-role", sessions::discovered_default_role, Always),
    scenario("guard", guard::every_route, Always),
    scenario("churn", identity::churn, Always),
    scenario("wire-upgrades", wire::upgrades, Always),
    scenario("wire", wire::by_default, Always),
    scenario("wire-hangs", wire::through_hangs, Always),
    scenario("wire-filters", wire::by_filter, Always),
    scenario("wire-refusals", wire::refusals, Always),
    scenario("wire-broken", wire::broken_by_pod, Always),
    scenario("bound-socket", wire::bound_socket, Always),
    scenario("tightening", gate::tightening, Always),
    scenario("takeover-proof", gate::takeover_proof, Always),
    scenario("add-ons", platforms::add_ons, Always),
    scenario("node-daemons", platforms::node_daemons, Always),
    scenario("standby-records", platforms::standby_records, Always),
    scenario("refused-roles", platforms::inventory_of_refused, Always),
    scenario("last-resort", platforms::last_resort, Always),
    scenario("opening", opening::only_for_a_cause, Always),
    scenario("other-settings", gate::other_settings, Always),
    scenario("instance-tokens", gate::following_the_instance, Always),
    scenario("denials", denials::never_lost, Always),
    scenario("broken-sources", denials::in_broken_sources, Always),
    scenario("late-metadata", fresh_node::late_metadata, Always),
    scenario("unguarded-pods", fresh_node::unguarded_pods, Always),
    scenario("first-install", fresh_node::first_install, Always),
    scenario("boot-guard", boot_guard::left_by_the_agent, Always),
    scenario("kops-boot-guard", boot_guard::of_kops, Always),
    scenario("record", record::outlives_a_reboot, Always),
    scenario("record-full-disk", record::on_a_full_disk, Always),
    scenario("supervisor", recovery::supervisor, Always),
    scenario("frozen-detach", recovery::frozen_detach, Always),
    scenario("listeners", recovery::listeners, Always),
    scenario("run-folder", recovery::run_folder, Always),
    scenario("port-change", hand_over::port_change, Always),
    scenario("newer-sessions", hand_over::newer_sessions, Always),
    scenario("exemptions", guard::exemptions, Always),
    scenario("without-rules", uplinks::without_rules, Always),
    scenario("uplinks", uplinks::by_default, Always),
    scenario("uplink-filters", uplinks::by_filter, Always),
    scenario("takeover-label", takeover::label, Always),
    scenario("port-taken-first", takeover::port_taken_first, Always),
    scenario("relay", guard::relay, Always),
    scenario("redirect", redirect::addresses, Always),
    scenario("pod-firewalls", redirect::pod_firewalls, Always),
    scenario("protocol", protocol::replies, Always),
    scenario("other-clients", like_ec2::other_clients, Always),
    scenario("alphabets", like_ec2::lengths_and_alphabets, Always),
    scenario("plan-of-cluster", like_ec2::plan_of_cluster, Always),
    scenario("aws-mock", like_ec2::aws_mock, Full),
    scenario("paths", protocol::paths, Always),
    scenario("layouts", identity::layouts, Always),
    scenario("host-network", identity::host_network, Always),
    scenario("impostors", identity::impostors, Always),
    scenario("policy-changes", identity::policy_changes, Always),
    scenario("own-namespaces", namespaces::only_its_own, Always),
    scenario("sharing", sessions::sharing, Always),
    scenario("long-sessions", sessions::too_long, Always),
    scenario("sts-endpoints", sessions::endpoints, Always),
    scenario("own-credentials", sessions::own_credentials, Always),
    scenario("other-clouds", other_clouds::leaves_them_alone, Always),
    scenario(
        "credentials-files",
        other_clouds::bad_credentials_files,
        Always,
    ),
    scenario("off-ec2-on-ec2", other_clouds::off_ec2_on_ec2, Always),
    scenario("former-account", other_clouds::former_account, Full),
    scenario("preflight", start::preflight, Always),
    scenario("taken-port", hand_over::taken_port, Always),
    scenario("worse-upgrade", hand_over::worse_upgrade, Always),
    scenario("give-back", hand_over::give_back, Always),
    scenario("host-cgroups", guard::host_cgroups, Always),
    scenario("mock-listings", protocol::mock_listings, Always),
    scenario("stale-successor", hand_over::stale_successor, Always),
    scenario("check-config", start::check_config, Always),
    scenario("pinned-v1", start::pinned_v1, Always),
    scenario("installed", start::installed, Full),
    scenario("before-reboot", boot_guard::before_reboot, WholeVm),
    scenario("after-reboot", boot_guard::after_reboot, WholeVm),
    scenario("missing-module", start::missing_module, WholeVm),
];
