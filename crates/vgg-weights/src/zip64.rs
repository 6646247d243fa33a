//! Works around a bug in the `zip` crate (9.10.1) with some of `torch.save`'s archives.
//!
//! PyTorch always writes 76 bytes of ZIP64 records between the central directory and the end
//! record. `zip` ignores them unless the end record has a ZIP64 sentinel, and then first looks for
//! the directory 76 bytes after its start. If the first entry is that long, as it is in a file that
//! was saved under a 21-byte stem, it finds the second entry there and rejects the archive.

use std::io::{self, Write};

use tempfile::NamedTempFile;

const ZIP64_RECORD_BYTES: usize = 76;
const END_RECORD_BYTES: usize = 22;
/// The range of the end record that contains its two entry counts.
const ENTRY_COUNTS: std::ops::Range<usize> = 8..12;
const DIRECTORY_OFFSET_START: usize = 16;

/// A temporary copy of `archive` with ZIP64 sentinels, if `zip` would misread the original.
pub(crate) fn copy_if_misread(archive: &[u8]) -> io::Result<Option<NamedTempFile>> {
    let Some((body, end_record)) = archive.split_last_chunk::<END_RECORD_BYTES>() else {
        return Ok(None);
    };
    let has_signature = |offset: Option<usize>, signature: &[u8]| {
        offset.and_then(|offset| body.get(offset..)).is_some_and(|rest| rest.starts_with(signature))
    };
    let directory_offset = end_record[DIRECTORY_OFFSET_START..].first_chunk();
    let directory_offset = directory_offset.map(|bytes| u32::from_le_bytes(*bytes) as usize);
    let misread_offset = directory_offset.and_then(|start| start.checked_add(ZIP64_RECORD_BYTES));
    if !(end_record.starts_with(b"PK\x05\x06")
        && has_signature(body.len().checked_sub(ZIP64_RECORD_BYTES), b"PK\x06\x06")
        && has_signature(misread_offset, b"PK\x01\x02"))
    {
        return Ok(None);
    }
    let mut end_record = *end_record;
    end_record[ENTRY_COUNTS].fill(0xff);
    let mut copy = NamedTempFile::new()?;
    copy.write_all(body)?;
    copy.write_all(&end_record)?;
    Ok(Some(copy))
}
