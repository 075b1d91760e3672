//! Why a pod's SDK may never ask us, and what to do about it.

use crate::model::Bypass;

/// The cause, and the fix.
pub fn describe(bypass: &Bypass) -> (String, &'static str) {
    let (cause, fix) = match bypass {
        Bypass::StaticKeys => (
            "AWS_ACCESS_KEY_ID is set, and static keys come first",
            "remove the keys from its environment",
        ),
        Bypass::WebIdentity => (
            "it uses IRSA, which comes first",
            "look at its service account's role instead",
        ),
        Bypass::ContainerCredentials => (
            "it uses EKS Pod Identity, which comes first",
            "look at its association instead",
        ),
        Bypass::MetadataDisabled => ("AWS_EC2_METADATA_DISABLED is set", "remove that variable"),
        Bypass::HttpProxy => (
            "HTTP_PROXY sends its calls to a proxy",
            "add 169.254.169.254 to NO_PROXY",
        ),
        Bypass::Sandbox(class) => {
            return (
                format!("only the wire can serve the runtime class {class}, and it is off"),
                "upgrade with wire=true",
            );
        }
    };
    (cause.into(), fix)
}
