//! Every reason why a pod does or does not get what it asks for.

use serde::{Deserialize, Serialize};

use super::report::Diagnosis;

/// The `code` of an explanation, and the `action` of an Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    // It is served.
    Served,
    RenewalFailing,
    Exempt,
    NoRole,
    NoRoleByChoice,
    RoleOnAccount,
    FellBack,
    PathBlocked,
    // No call has come.
    NeverCalled,
    StaticKeys,
    Irsa,
    PodIdentity,
    MetadataDisabled,
    HttpProxy,
    NotStarted,

    // It began to call, and stopped.
    TokenUnused,

    // Its calls do not reach the agent.
    Standby,
    Audit,
    NodeNotReady,
    NoAgent,
    Uninstalled,
    WireOff,
    AgentSilent,
    NoWire,
    PortTaken,
    // The policy says no.
    BadAnnotation,
    MisspeltAnnotation,
    FeatureOff,
    NamespaceAllowsNothing,
    NamespaceUnknown,
    RoleNotAllowed,
    DeniedByRule,
    RuleFails,
    TwoPolicies,
    StaticPod,
    TooManySessions,
    RefusedByServer,
    ContainersOnWire,
    ExemptOnWire,
    FromOutside,
    // The call itself is at fault.
    TokenRequired,
    BadToken,
    BadRequest,
    OtherRole,
    RateLimited,
    // Something else has failed.
    StsDenied,
    NoSession,
    MetadataDown,
    PodUnknown,
    ContainerUnknown,
    RulesUnread,
    /// There is no evidence.
    #[serde(other)]
    NotKnown,
}

impl Cause {
    /// The kind of cause that it is.
    pub fn verdict(self) -> Diagnosis {
        use Cause::*;
        match self {
            Served | RenewalFailing => Diagnosis::Fine,
            Exempt => Diagnosis::Exempt,
            NoRole | NoRoleByChoice | RoleOnAccount | FellBack => Diagnosis::NoRole,
            PathBlocked => Diagnosis::Blocked,
            NeverCalled | StaticKeys | Irsa | PodIdentity | MetadataDisabled | HttpProxy => {
                Diagnosis::NeverCalled
            }
            TokenUnused => Diagnosis::GaveUp,
            NotStarted | NotKnown => Diagnosis::NotKnown,
            Standby | Audit | NodeNotReady | NoAgent | WireOff => Diagnosis::NotIntercepted,
            Uninstalled | AgentSilent | NoWire | PortTaken | NoSession | MetadataDown
            | PodUnknown | ContainerUnknown | RulesUnread => Diagnosis::Unavailable,
            BadAnnotation
            | MisspeltAnnotation
            | FeatureOff
            | NamespaceAllowsNothing
            | NamespaceUnknown
            | RoleNotAllowed
            | DeniedByRule
            | RuleFails
            | TwoPolicies
            | StaticPod
            | TooManySessions
            | RefusedByServer
            | ContainersOnWire
            | ExemptOnWire
            | FromOutside
            | TokenRequired
            | BadToken
            | BadRequest
            | OtherRole
            | RateLimited => Diagnosis::Refused,
            StsDenied => Diagnosis::StsRefused,
        }
    }

    /// Whether it lies in one call, so that nothing about the pod foretells it.
    pub fn lies_in_call(self) -> bool {
        use Cause::*;
        matches!(
            self,
            ContainersOnWire
                | ExemptOnWire
                | FromOutside
                | TokenRequired
                | BadToken
                | BadRequest
                | OtherRole
                | RateLimited
                | MetadataDown
                | ContainerUnknown
        )
    }

    /// In words that name nothing, and so are safe to tell anyone.
    pub fn summary(self) -> &'static str {
        use Cause::*;
        match self {
            Served => "it is served valid credentials",
            RenewalFailing => "its credentials are valid, and cannot be renewed",
            Exempt => "it uses the node's role",
            NoRole => "it asks for no role",
            NoRoleByChoice => {
                "it has no role: iam.amazonaws.com/container-roles gives this container none"
            }
            RoleOnAccount => "its role is on its service account, where it does not count",
            FellBack => "its SDK passed over IRSA or Pod Identity, and asked the metadata address",
            Uninstalled => "Interceptor was uninstalled, and its hooks stay",
            PathBlocked => "it asked for metadata that it may not read",
            NeverCalled => "it has not asked for credentials",
            StaticKeys => "AWS_ACCESS_KEY_ID is set, and static keys come first",
            Irsa => "it uses IRSA, which comes first",
            PodIdentity => "it uses EKS Pod Identity, which comes first",
            MetadataDisabled => "AWS_EC2_METADATA_DISABLED is set",
            HttpProxy => "HTTP_PROXY sends its calls to a proxy",
            NotStarted => "it has not started",
            TokenUnused => "it takes IMDSv2 tokens, and uses none",
            Standby => "the node is in standby",
            Audit => "the agent only audits",
            NodeNotReady => "the node's calls are not redirected",
            NoAgent => "no agent runs on its node",
            WireOff => {
                "only the wire can serve its sandbox or its nested containers, and it is off"
            }
            AgentSilent => "its node's agent does not answer",
            NoWire => "its wire cannot be laid",
            PortTaken => "the agent cannot listen in the pod's network",
            BadAnnotation => "one of its annotations is not valid",
            MisspeltAnnotation => "one of its annotations is misspelt",
            FeatureOff => "it uses an annotation that is not enabled",
            NamespaceAllowsNothing => "its namespace allows no roles",
            NamespaceUnknown => "the agent has not heard of its namespace",
            RoleNotAllowed => "neither its namespace nor a rule allows its role",
            DeniedByRule => "an access rule denies it",
            RuleFails => "an access rule cannot be applied to it",
            TwoPolicies => "it would have two session policies",
            StaticPod => "the server gives no role to a static pod",
            TooManySessions => "it has changed its session too often",
            RefusedByServer => "the server's policy refuses it",
            ContainersOnWire => "the containers of a sandbox cannot have roles of their own",
            ExemptOnWire => "a sandbox or a nested container is never given the node's role",
            FromOutside => "the call may have come from outside the pod",
            TokenRequired => "it calls without an IMDSv2 token",
            BadToken => "its IMDSv2 token has expired, or is not this pod's",
            BadRequest => "the real service would refuse its request too",
            OtherRole => "it asks for a role by a name that is not its own",
            RateLimited => "it calls too often",
            StsDenied => "STS refuses its role",
            NoSession => "STS or the server gives no session",
            MetadataDown => "the real metadata service does not answer",
            PodUnknown => "the agent has not heard of it from the API server",
            ContainerUnknown => "its container's name is not known",
            RulesUnread => "the access rules have not been read",
            NotKnown => "there is no record of its calls",
        }
    }

    /// Where that is the same for every pod.
    pub fn usual_fix(self) -> Option<&'static str> {
        use Cause::*;
        Some(match self {
            RenewalFailing => "restore what the cause names before they expire",
            NeverCalled => {
                "look for keys in envFrom, ~/.aws or the code; an SDK asks only when it first needs credentials"
            }
            RoleOnAccount => "move the annotation to the pod template",
            FellBack => {
                "its SDK should have used IRSA or Pod Identity: update it, and check that it can read the token's file and that the role trusts it"
            }
            StaticKeys => "remove the keys from its environment",
            Irsa => "look at its service account's role instead",
            PodIdentity => "look at its association instead",
            MetadataDisabled => "remove that variable",
            HttpProxy => "add 169.254.169.254 to NO_PROXY",
            NotStarted => "see `kubectl describe pod`",
            TokenUnused => {
                "its client rejects the token, or does not wait for it: read the client's debug log"
            }
            Audit => "read `interceptor inventory`, and then upgrade with --set audit=false",
            NodeNotReady => "run `interceptor preflight` in the agent's pod",
            NoAgent => "see the DaemonSet's nodeSelector and tolerations",
            WireOff => "upgrade with --set wire=true",
            AgentSilent => "see the log of the agent's pod",
            NoWire => "remove what the cause names; it is tried again every 2 s",
            PortTaken => "free that port, or upgrade with another listenerPort",
            StaticPod => "let it use its node's role, with an `exempt` entry",
            TooManySessions => "stop changing its annotations, and wait ten minutes or replace it",
            RefusedByServer => "correct what the cause names",
            ContainersOnWire => {
                "give the pod one role, and remove iam.amazonaws.com/container-roles"
            }
            ExemptOnWire => "give the pod a role of its own in place of its exemption",
            FromOutside => {
                "give the peer credentials of its own, or keep tunnels off the bridge of nested containers"
            }
            TokenRequired => "update its SDK, or upgrade with --set requireImdsv2=false",
            BadToken => "have it ask for a new token, and share none between pods",
            BadRequest => "correct its request, and keep proxies out of the way",
            OtherRole => "have it list its role first, or restart it if its role has changed",
            RateLimited => {
                "have it keep its credentials and its SDK client, instead of asking for each use"
            }
            StsDenied => {
                "correct what STS names, which an administrator's `interceptor explain` shows"
            }
            NoSession => "it is retried; restore what the cause names",
            MetadataDown => "restore it, and have the pod try again",
            ContainerUnknown => "set --runtime-socket, if `interceptor status` warns of it",
            PodUnknown | NamespaceUnknown | RulesUnread => "mend what `interceptor status` names",
            _ => return None,
        })
    }
}
