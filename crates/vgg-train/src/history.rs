//! Stores a run's history at a cost per commit that does not grow with its length.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use vgg_weights::replace_file;

use crate::{EpochRecord, Error, Result};

/// The maximum number of records in the optimizer file's header. Older ones move to the archive.
const MAX_INLINE_RECORD_COUNT: usize = 100;
const CSV_HEADER: &str =
    "epoch,train_loss,train_accuracy,val_loss,val_accuracy,lr,images_per_second\n";

/// The committed prefix of the archive, an append-only file with a JSON record per line.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Archive {
    pub record_count: usize,
    byte_count: usize,
    checksum: u32,
}

impl Archive {
    /// Appends the rest of `history` if it is too long for a header, and syncs the file. Bytes
    /// that an uncommitted append left are overwritten.
    pub fn extend(self, path: &Path, history: &[EpochRecord]) -> io::Result<Self> {
        let records = &history[self.record_count..];
        if records.len() <= MAX_INLINE_RECORD_COUNT {
            return Ok(self);
        }
        let mut bytes = Vec::new();
        for record in records {
            serde_json::to_writer(&mut bytes, record)?;
            bytes.push(b'\n');
        }
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.set_len(self.byte_count as u64)?;
        file.seek(SeekFrom::End(0))?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(&bytes);
        let byte_count = self.byte_count + bytes.len();
        Ok(Self { record_count: history.len(), byte_count, checksum: hasher.finalize() })
    }

    /// The committed records of the file's `bytes`, or `None` if they fail the checksum.
    pub fn parse(self, bytes: &[u8]) -> Option<Vec<EpochRecord>> {
        let bytes = bytes.get(..self.byte_count).filter(|b| crc32fast::hash(b) == self.checksum)?;
        let records = serde_json::Deserializer::from_slice(bytes).into_iter();
        let records: Vec<_> = records.collect::<Result<_, _>>().ok()?;
        (records.len() == self.record_count).then_some(records)
    }
}

/// Updates the CSV file. If it has `written_count` rows already, the rest are appended.
pub(crate) fn update_csv(
    path: &Path,
    history: &[EpochRecord],
    written_count: Option<usize>,
) -> Result<()> {
    if let Some(written_count) = written_count.filter(|_| path.is_file()) {
        let file = File::options().append(true).open(path);
        let appended = file.and_then(|mut file| write_rows(&mut file, &history[written_count..]));
        return appended.map_err(Error::io(path));
    }
    Ok(replace_file(path, |file| {
        file.write_all(CSV_HEADER.as_bytes())?;
        Ok(write_rows(file, history)?)
    })?)
}

fn write_rows(file: &mut File, records: &[EpochRecord]) -> io::Result<()> {
    let mut table = csv::WriterBuilder::new().has_headers(false).from_writer(file);
    records.iter().try_for_each(|record| table.serialize(record))?;
    table.flush()
}
