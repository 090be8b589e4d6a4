//! The policies of a run, and whether the rest of its options fit them.

use crate::attestation::evidence;
use crate::config::{hashes, policy_file};
use crate::image::image_file::ImageFile;
use crate::image::known_runtime;
use crate::keys::signing;
use crate::util::failure::Failure;
use clap::Args;
use ratel_abi::config::Config;
use ratel_host::policy::PolicyOptions;
use ratel_policy::{Action, Bundle, Policy};
use std::path::PathBuf;

#[derive(Args)]
pub struct PolicyArgs {
    /// Limit the program by this file, or by the built-in `strangers`. Each one more can only narrow
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// The Unix socket that hears of a policy's `notify` and answers its `trap`
    #[arg(long, value_name = "SOCKET")]
    handler: Option<PathBuf>,
    /// A new file for the audit log that a policy asks for
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// A new file for the receipts that a policy asks for
    #[arg(long, value_name = "FILE")]
    receipts: Option<PathBuf>,
    /// The customer's word for this one run, which the evidence then carries
    #[arg(long, value_name = "TEXT", value_parser = evidence::nonce)]
    nonce: Option<String>,
    /// Take evidence from the image with this MRENCLAVE, though another build of Ratel has signed it
    #[arg(long, value_name = "HEX", value_parser = hashes::hash)]
    trust_runtime: Option<[u8; 32]>,
    #[arg(long, hide = true, requires = "watch")]
    pub learn: bool,
}

impl PolicyArgs {
    pub fn policy_options(
        &self,
        config: &Config,
        image: Option<&ImageFile>,
    ) -> Result<PolicyOptions, Failure> {
        let mut given: Vec<_> = self
            .policy
            .iter()
            .map(|path| policy_file::read_for_host(path))
            .collect::<Result<_, _>>()?;
        given.extend(self.learn.then(Bundle::default));
        let policy_options = PolicyOptions {
            measured: image.and_then(|image| image.enclave.policy()),
            given,
            handler: self.handler.clone(),
            audit_log: self.audit.clone(),
            receipts: self.receipts.clone(),
            nonce: self.nonce.clone().unwrap_or_default().into(),
            learns: self.learn,
        };
        policy_options
            .policies()
            .try_for_each(|policy| evidence::check_enclave(policy, config, image.is_some()))?;
        if let Some(image) =
            image.filter(|_| policy_options.policies().any(Policy::asks_for_evidence))
        {
            self.check_image(image, &policy_options)?;
        }
        self.check_files(&policy_options).map(|()| policy_options)
    }

    fn check_image(
        &self,
        image: &ImageFile,
        policy_options: &PolicyOptions,
    ) -> Result<(), Failure> {
        let agreed = policy_options.measured.as_ref().and_then(|bundle| bundle.policy.receipts);
        let goes_further = |Bundle { policy, .. }: &Bundle| {
            policy.audit_key.is_some() || policy.receipts.is_some() && policy.receipts != agreed
        };
        if !signing::is_debug(&image.sigstruct) && policy_options.given.iter().any(goes_further) {
            Err(Failure::new(
                "a release image gives only the evidence that its own policy promises, since more could show its secrets",
                "have its owner put this policy in the manifest; then leave [audit] out of --policy",
            ))
        } else if self.trust_runtime != Some(image.sigstruct.enclavehash)
            && !known_runtime::has_known_runtime(image)
        {
            Err(Failure::new(
                "the policy asks for evidence, but the image's runtime is not this release's own, so it could lie",
                "have it signed by this Ratel; or check it with `ratel measure` of the build that signed it, and add --trust-runtime MRENCLAVE",
            ))
        } else {
            Ok(())
        }
    }

    fn check_files(&self, policy_options: &PolicyOptions) -> Result<(), Failure> {
        let any = |is_so: &dyn Fn(&Policy) -> bool| policy_options.policies().any(is_so);
        let has = |wanted| any(&|policy| policy.actions().any(|action| action == wanted));
        let (audits, counts) =
            (any(&|it| it.audit_key.is_some()), any(&|it| it.receipts.is_some()));
        for (option, is_given, what, is_needed, has_use) in [
            (
                "--handler SOCKET",
                self.handler.is_some(),
                "a handler",
                has(Action::Trap),
                has(Action::Notify),
            ),
            ("--audit FILE", self.audit.is_some(), "an audit log", audits, false),
            ("--receipts FILE", self.receipts.is_some(), "receipts", counts, false),
            ("--nonce TEXT", self.nonce.is_some(), "evidence", false, audits || counts),
        ] {
            if is_needed && !is_given {
                return Err(Failure::new(
                    format_args!("the policy asks for {what}"),
                    format_args!("add {option}"),
                ));
            } else if is_given && !is_needed && !has_use {
                return Err(Failure::new(
                    format_args!("there is {option}, but no policy asks for {what}"),
                    "leave it out, or see docs/reference/evidence.md",
                ));
            }
        }
        let mut keys = policy_options.policies().filter_map(|policy| policy.audit_key.as_ref());
        if keys.next().is_some_and(|first| keys.any(|other| other != first)) {
            return Err(Failure::new(
                "the policies name two keys for the audit log",
                "keep one [audit]",
            ));
        } else if self.audit.is_some() && self.audit == self.receipts {
            return Err(Failure::new("--audit and --receipts name one file", "give each its own"));
        }
        Ok(())
    }
}
