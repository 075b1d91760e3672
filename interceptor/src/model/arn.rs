//! Role ARNs, and the base that turns a name into one.

use std::{fmt, str::FromStr};

use super::{is_name_character, quote};

/// IAM's limits. The path's also bounds the time that a namespace's expression can take.
const LONGEST_NAME: usize = 64;
const LONGEST_PATH: usize = 512;
const LONGEST_ARN: usize = 2048;
const ACCOUNT_DIGITS: usize = 12;

/// What is wrong with a role or an ARN as it was typed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidArn {
    #[error("it is longer than {LONGEST_ARN} bytes")]
    TooLong,
    #[error("it is empty: name a role, or remove it")]
    Empty,
    #[error("{} is no ARN, and there is no base ARN: set --base-role-arn", quote(.0))]
    NoBase(String),
    #[error("{} is not an IAM ARN such as arn:aws:iam::123456789012:role/name", quote(.0))]
    NotOfIam(String),
    #[error("{} is an instance profile: name the role inside it", quote(.0))]
    InstanceProfile(String),
    #[error("{} is not a role: its last part must begin with role/", quote(.0))]
    NotRole(String),
    #[error("{} is not a role name: use 1 to 64 letters, digits and _+=,.@-", quote(.0))]
    BadName(String),
    #[error("its path is longer than the {LONGEST_PATH} characters that IAM allows")]
    PathTooLong,
    #[error("the path {} has a character that IAM does not allow", quote(.0))]
    BadPath(String),
    #[error("the path {} has a part `..`, which hides where the role lies", quote(.0))]
    PathGoesUp(String),
    #[error("{} must go on with role/ after the account", quote(.0))]
    NotBase(String),
}

/// `arn:PARTITION:iam::ACCOUNT:role/[PATH/]NAME`, checked.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RoleArn(String);

impl RoleArn {
    /// Reads a name, `path/name` or an ARN, as people type them.
    pub fn resolve(typed: &str, base: Option<&Base>) -> Result<Self, InvalidArn> {
        if typed.len() > LONGEST_ARN {
            return Err(InvalidArn::TooLong);
        }
        let typed = typed.trim();
        if typed.is_empty() {
            return Err(InvalidArn::Empty);
        }
        let arn = expand(typed, base);
        if !arn.starts_with("arn:") {
            return Err(InvalidArn::NoBase(typed.into()));
        }
        let resource = resource(&arn)?;
        let Some(path) = resource.strip_prefix("role/") else {
            return Err(match resource.split('/').next() {
                Some("instance-profile") => InvalidArn::InstanceProfile(arn),
                _ => InvalidArn::NotRole(arn),
            });
        };
        let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
        if name.is_empty() || name.len() > LONGEST_NAME || !name.chars().all(is_name_character) {
            return Err(InvalidArn::BadName(name.into()));
        }
        if folders.len() > LONGEST_PATH {
            return Err(InvalidArn::PathTooLong);
        }
        if !folders.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(InvalidArn::BadPath(folders.into()));
        }
        // Patterns allow roles by their paths, so `team/../admin` must not pass for one of `team/*`.
        if folders.split('/').any(|folder| folder == "..") {
            return Err(InvalidArn::PathGoesUp(folders.into()));
        }
        Ok(Self(arn))
    }

    /// An ARN that an agent or a server has resolved already, perhaps by an older release's rules.
    pub fn already_resolved(arn: String) -> Self {
        Self(arn)
    }

    /// The whole ARN.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The role's name, without its path.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// As a pod's annotation would name it: without the base, if it is within it.
    pub fn relative_to(&self, base: Option<&Base>) -> &str {
        base.and_then(|base| self.0.strip_prefix(&base.0))
            .unwrap_or(&self.0)
    }

    /// Whether `spelling` is this ARN or a whole-word end of it.
    pub fn is_called(&self, spelling: &str) -> bool {
        self.0
            .strip_suffix(spelling)
            .is_some_and(|start| start.is_empty() || start.ends_with('/'))
    }
}

impl fmt::Display for RoleArn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Puts the base before a role or a pattern, unless it begins as an ARN.
pub fn expand(typed: &str, base: Option<&Base>) -> String {
    match typed.split_at_checked("arn:".len()) {
        Some((start, rest)) if start.eq_ignore_ascii_case("arn:") => format!("arn:{rest}"),
        _ => format!(
            "{}{}",
            base.map_or("", Base::as_str),
            typed.strip_prefix('/').unwrap_or(typed)
        ),
    }
}

/// What follows the account in an IAM ARN.
pub fn resource(arn: &str) -> Result<&str, InvalidArn> {
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", partition, "iam", "", account, resource]
            if is_partition(partition) && is_account(account) =>
        {
            Ok(resource)
        }
        _ => Err(InvalidArn::NotOfIam(arn.into())),
    }
}

fn is_partition(text: &str) -> bool {
    text.starts_with("aws")
        && text
            .bytes()
            .all(|byte| byte == b'-' || byte.is_ascii_lowercase())
}

/// AWS's own managed policies are in the account `aws`.
fn is_account(text: &str) -> bool {
    text == "aws" || text.len() == ACCOUNT_DIGITS && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The text that goes before a role's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base(String);

impl Base {
    /// Takes the text as it is, so that it may end in the middle of a name.
    pub fn prefix(text: &str) -> Result<Self, InvalidArn> {
        let text = expand(text.trim(), None);
        if resource(&text)?.starts_with("role/") {
            Ok(Self(text))
        } else {
            Err(InvalidArn::NotBase(text))
        }
    }

    /// The base of the account that an instance profile is in.
    pub fn of_account(arn: &str) -> Result<Self, InvalidArn> {
        let account = &arn[..arn.len() - resource(arn)?.len()];
        Ok(Self(format!("{account}role/")))
    }

    /// Stands in for the base that a node would discover.
    pub fn unknown_account() -> Self {
        Self("arn:aws:iam::000000000000:role/".into())
    }

    /// Its account's twelve digits.
    pub fn account_id(&self) -> &str {
        self.0.split(':').nth(4).unwrap_or_default()
    }

    /// It ends in `role/`, or goes on from there.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Base {
    type Err = InvalidArn;

    fn from_str(text: &str) -> Result<Self, InvalidArn> {
        Self::prefix(&format!("{}/", text.trim().trim_end_matches('/')))
    }
}
