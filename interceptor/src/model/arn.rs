//! Role ARNs, and the base that turns a name into one.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::policy::{annotation::is_name_character, quote};

const LONGEST_NAME: usize = 64;
/// IAM's limit. It also bounds the time that a namespace's expression can take.
const LONGEST_PATH: usize = 512;
const LONGEST_ARN: usize = 2048;

/// `arn:PARTITION:iam::ACCOUNT:role/[PATH/]NAME`, checked.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RoleArn(String);

impl RoleArn {
    /// Reads a name, `path/name` or an ARN, as people type them.
    pub fn resolve(typed: &str, base: Option<&Base>) -> Result<Self, String> {
        if typed.len() > LONGEST_ARN {
            return Err(format!("it is longer than {LONGEST_ARN} bytes"));
        }
        let typed = typed.trim();
        if typed.is_empty() {
            return Err("it is empty: name a role, or remove it".into());
        }
        let arn = expand(typed, base);
        if !arn.starts_with("arn:") {
            return Err(format!("{} is no ARN, and there is no base ARN: set --base-role-arn", quote(typed)));
        }
        let resource = resource(&arn)?;
        let Some(path) = resource.strip_prefix("role/") else {
            let kind = resource.split('/').next().unwrap_or_default();
            return Err(match kind {
                "instance-profile" => {
                    format!("{} is an instance profile: name the role inside it", quote(&arn))
                }
                _ => format!("{} is not a role: its last part must begin with role/", quote(&arn)),
            });
        };
        let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
        if name.is_empty() || name.len() > LONGEST_NAME || !name.chars().all(is_name_character) {
            return Err(format!(
                "{} is not a role name: use 1 to 64 letters, digits and _+=,.@-",
                quote(name)
            ));
        }
        if folders.len() > LONGEST_PATH {
            return Err(format!("its path is longer than the {LONGEST_PATH} characters that IAM allows"));
        }
        if !folders.chars().all(|it| it.is_ascii_graphic()) {
            return Err(format!("the path {} has a character that IAM does not allow", quote(folders)));
        }
        Ok(Self(arn))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Without the path.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// As a pod's annotation would name it: without the base, if it is within it.
    pub fn relative_to(&self, base: Option<&Base>) -> &str {
        base.and_then(|base| self.0.strip_prefix(&base.0)).unwrap_or(&self.0)
    }

    /// Whether `spelling` is this ARN or a whole-word end of it.
    pub fn is_called(&self, spelling: &str) -> bool {
        self.0.strip_suffix(spelling).is_some_and(|start| start.is_empty() || start.ends_with('/'))
    }
}

impl fmt::Display for RoleArn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Puts the base before a role or a pattern, unless it begins as an ARN.
pub fn expand(typed: &str, base: Option<&Base>) -> String {
    match typed.split_at_checked(4) {
        Some((start, rest)) if start.eq_ignore_ascii_case("arn:") => format!("arn:{rest}"),
        _ => format!("{}{}", base.map_or("", Base::as_str), typed.strip_prefix('/').unwrap_or(typed)),
    }
}

/// What follows the account in an IAM ARN.
pub fn resource(arn: &str) -> Result<&str, String> {
    let is_partition =
        |it: &str| it.starts_with("aws") && it.bytes().all(|it| it == b'-' || it.is_ascii_lowercase());
    let is_account = |it: &str| it == "aws" || it.len() == 12 && it.bytes().all(|it| it.is_ascii_digit());
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", partition, "iam", "", account, resource]
            if is_partition(partition) && is_account(account) =>
        {
            Ok(resource)
        }
        _ => Err(format!("{} is not an IAM ARN such as arn:aws:iam::123456789012:role/name", quote(arn))),
    }
}

/// The text that goes before a role's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base(String);

impl Base {
    /// Takes the text as it is, so that it may end in the middle of a name.
    pub fn prefix(text: &str) -> Result<Self, String> {
        let text = expand(text.trim(), None);
        match resource(&text)? {
            resource if resource.starts_with("role/") => Ok(Self(text)),
            _ => Err(format!("{} must go on with role/ after the account", quote(&text))),
        }
    }

    /// The base of the account that an instance profile is in.
    pub fn of_account(arn: &str) -> Result<Self, String> {
        let account = &arn[..arn.len() - resource(arn)?.len()];
        Ok(Self(format!("{account}role/")))
    }

    /// Stands in for the base that a node would discover.
    pub fn unknown_account() -> Self {
        Self("arn:aws:iam::000000000000:role/".into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Base {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::prefix(&format!("{}/", text.trim().trim_end_matches('/')))
    }
}
