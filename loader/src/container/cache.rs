//! Manifests, configurations and uncompressed layers, each under its digest. That is checked again at
//! each use, so nothing here needs to be trusted or kept.

use super::{check_size, invalid};
use crate::keys::user_keys::xdg_directory;
use crate::util::digest::{Digest, Hashing};
use crate::util::whole_files;
use std::fs::{DirBuilder, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

/// Of a manifest or a configuration, and of the long names and attributes of an entry.
pub const LARGEST_TEXT: u64 = 4 << 20;
const BUFFER: usize = 256 << 10;

/// Writes a copy of what is read.
struct Copying<R, W>(R, W);

impl<R: Read, W: Write> Read for Copying<R, W> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(into)?;
        self.1.write_all(&into[..count]).map(|()| count)
    }
}

/// A stream may have several frames, and some that only readers of another kind need.
struct Zstd<R>(R, ruzstd::decoding::FrameDecoder, bool);

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        use ruzstd::decoding::BlockDecodingStrategy::UptoBytes;
        use ruzstd::decoding::errors::{
            FrameDecoderError::ReadFrameHeaderError as Header, ReadFrameHeaderError::SkipFrame,
        };
        let Self(source, decoder, has_frame) = self;
        while !*has_frame || decoder.can_collect() == 0 {
            if *has_frame && !decoder.is_finished() {
                decoder.decode_blocks(&mut *source, UptoBytes(BUFFER)).map_err(invalid)?;
            } else if source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                *has_frame = match decoder.reset(&mut *source) {
                    Err(Header(SkipFrame { length, .. })) => {
                        io::copy(&mut source.take(length.into()), &mut io::sink()).map(|_| false)?
                    }
                    outcome => outcome.map(|()| true).map_err(invalid)?,
                };
            }
        }
        decoder.read(into)
    }
}

/// `docker save` gives no media types, so the first bytes tell. Says whether it was compressed, too.
pub fn uncompressed<'a>(mut source: impl BufRead + 'a) -> io::Result<(Box<dyn Read + 'a>, bool)> {
    let mut start = Vec::new();
    (&mut source).take(4).read_to_end(&mut start)?;
    let whole = io::Cursor::new(start.clone()).chain(source);
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(whole)), true),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            (Box::new(Zstd(whole, Default::default(), false)), true)
        }
        _ => (Box::new(whole), false),
    })
}

/// Goes by the headers, so that an archive that is too large is refused before it has been written.
pub fn copy_archive(source: impl Read, to: &File) -> io::Result<Digest> {
    let mut copy = Hashing::new(BufWriter::with_capacity(BUFFER, to));
    // `umoci insert` ends an archive with its last file's last byte. A digest shows one that is cut short.
    let padded = Copying(source, &mut copy).chain(io::repeat(0).take(1024));
    let (mut archive, mut total) = (tar::Archive::new(padded), 0u64);
    let damaged = |error: io::Error| {
        if error.kind() == io::ErrorKind::Other {
            invalid(format!("it is no tar archive, or is damaged: {error}"))
        } else {
            error
        }
    };
    for entry in archive.entries()?.raw(true) {
        let header = entry.map_err(damaged)?.header().clone();
        let (kind, size) = (header.entry_type(), header.size().map_err(damaged)?);
        total = total.saturating_add(size).saturating_add(512);
        check_size(total)?;
        if size > LARGEST_TEXT && !kind.is_file() && !kind.is_gnu_sparse() {
            return Err(invalid("an entry has a name or attributes of more than 4 MiB"));
        }
    }
    io::copy(&mut archive.into_inner().take(LARGEST_TEXT), &mut io::sink())?;
    copy.flush().map(|()| copy.digest())
}

pub struct Cache(pub PathBuf);

impl Cache {
    pub fn open() -> io::Result<Self> {
        let top = xdg_directory("XDG_CACHE_HOME", ".cache")
            .ok_or(io::Error::other("set XDG_CACHE_HOME or HOME, for its layers"))?;
        let folder = top.join("ratel/containers");
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot make {}: {error}", folder.display()))
        })?;
        Ok(Self(folder))
    }

    pub fn find(&self, digest: &Digest) -> Option<PathBuf> {
        let path = self.0.join(digest.hex());
        let mut file = BufReader::with_capacity(BUFFER, Hashing::new(File::open(&path).ok()?));
        io::copy(&mut file, &mut io::sink()).ok()?;
        (file.get_ref().digest() == *digest).then_some(path)
    }

    pub fn keep(&self, digest: &Digest, bytes: &[u8]) -> io::Result<()> {
        digest.check(&Digest::of(bytes))?;
        whole_files::replace(&self.0.join(digest.hex()), bytes)
    }

    /// `packed` is the digest of the layer as it comes, and `digest` that of its tar archive.
    pub fn keep_layer(
        &self,
        source: impl Read,
        packed: Option<&Digest>,
        digest: &Digest,
    ) -> io::Result<PathBuf> {
        let (new, path) = (tempfile::NamedTempFile::new_in(&self.0)?, self.0.join(digest.hex()));
        let mut source = BufReader::with_capacity(BUFFER, Hashing::new(source));
        let found = uncompressed(&mut source).and_then(|(it, _)| copy_archive(it, new.as_file()));
        let found = found.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput
            | io::ErrorKind::InvalidData
            | io::ErrorKind::UnexpectedEof => invalid(format!(
                "the layer with the digest {} is damaged: {error}",
                packed.unwrap_or(digest)
            )),
            _ => error,
        })?;
        io::copy(&mut source, &mut io::sink())?;
        packed.map_or(Ok(()), |packed| packed.check(&source.get_ref().digest()))?;
        digest.check(&found)?;
        new.persist(&path)?;
        Ok(path)
    }
}
