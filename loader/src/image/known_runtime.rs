//! Tells whether an image holds this release's own runtime, and what it measures besides.

use crate::config::profiler_flags::ProfilerFlags;
use crate::image::clients::Clients;
use crate::image::enclave::Enclave;
use crate::image::image_file::ImageFile;
use crate::image::settings::Settings;
use ratel_abi::config::{Span, tcs_slot};
use ratel_abi::{manifest::Manifest, messages};
use ratel_driver::SgxVersion;
use ratel_policy::Bundle;
use zerocopy::IntoBytes;

impl Enclave {
    fn bytes_at(&self, span: Span) -> &[u8] {
        let segment =
            self.segments.iter().find(|segment| segment.offset == span.start && span.size() > 0);
        segment.and_then(|segment| segment.contents.as_deref()).unwrap_or_default()
    }

    pub fn manifest(&self) -> Option<Manifest> {
        // An older image's has fewer fields.
        messages::decode(&[self.bytes_at(self.config.manifest), &[0; 64]].concat())
    }

    /// An older runtime would start the program instead.
    pub fn can_check_keys(&self) -> bool {
        self.manifest().is_some_and(|manifest| manifest.time_of_files != 0)
    }

    pub fn policy(&self) -> Option<Bundle> {
        Bundle::parse(self.bytes_at(self.config.policy))
    }
}

/// Only the manifest, the policy and the choices that a manifest has are taken from the image. A client
/// runs with all the runtime's rights, so an image with one never counts as known.
pub fn has_known_runtime(image: &ImageFile) -> bool {
    let (enclave, config) = (&image.enclave, image.enclave.config);
    let Ok(profiler) = ProfilerFlags::of(&image.hints.translator_flags) else { return false };
    let Ok(tcs_count) = (config.tcs_slots.end.wrapping_sub(config.tcs_slots.start)
        / tcs_slot::size(config.flags))
    .try_into() else {
        return false;
    };
    let rebuilt = Enclave::assemble(&Settings {
        version: if config.sgx_version == 1 { SgxVersion::One } else { SgxVersion::Two },
        size: config.enclave_size,
        tcs_count,
        flags: config.flags,
        disabled_defences: 0,
        profiler: &profiler,
        log_directory: profiler.log_directory(),
        clients: &Clients::default(),
        manifest: enclave.bytes_at(config.manifest),
        policy: enclave.bytes_at(config.policy),
    });
    rebuilt.is_ok_and(|it| {
        it.config.as_bytes() == config.as_bytes() && it.measure() == image.sigstruct.enclavehash
    })
}
