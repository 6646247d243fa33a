//! Collective communication between the ranks of a job, apart from gradients.

use std::path::Path;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use vgg_backend::{ProcessGroup, SingleProcess};
use vgg_dataset::BatchShard;
use vgg_weights::WeightFile;

use crate::{Error, Result};

/// The maximum size of one broadcast message.
const BROADCAST_CHUNK_BYTES: usize = 1 << 24;

/// Typed collectives over a [`ProcessGroup`]. Every rank must make the same calls in the same
/// order, so after an error on one rank, the application must terminate all of them.
#[derive(Clone)]
pub struct Communicator(Arc<dyn ProcessGroup>);

impl Communicator {
    /// A communicator over the ranks of `group`.
    pub fn new(group: Arc<dyn ProcessGroup>) -> Self {
        Self(group)
    }

    /// A single-process communicator.
    pub fn single_process() -> Self {
        Self(Arc::new(SingleProcess))
    }

    /// The number of processes.
    pub fn world_size(&self) -> usize {
        self.0.size()
    }

    /// Whether this is rank 0, which prints and writes files.
    pub fn is_root(&self) -> bool {
        self.0.rank() == 0
    }

    /// This rank's shard of a batch that is split into micro-batches of `micro_batch_size`.
    pub fn shard(&self, micro_batch_size: usize) -> BatchShard {
        BatchShard { rank: self.0.rank(), world_size: self.world_size(), micro_batch_size }
    }

    /// Whether `flag` is true on any rank.
    pub fn all_reduce_any(&self, flag: bool) -> bool {
        self.all_reduce_sum([flag.into()]) != [0.0]
    }

    /// Fails unless `describe` returns the same lines on all ranks; the error names a line that
    /// differs. With a single process, `describe` is not called.
    pub fn check_consistent(&self, describe: impl FnOnce() -> Result<String>) -> Result<()> {
        if self.world_size() == 1 {
            return Ok(());
        }
        let gathered = self.all_gather(describe()?.as_bytes());
        let Some(rank) = gathered.iter().position(|description| *description != gathered[0]) else {
            return Ok(());
        };
        let [expected, actual] = [0, rank].map(|rank| String::from_utf8_lossy(&gathered[rank]));
        let find_unique_line = |local: &str, actual: &str| {
            let line =
                local.lines().find(|&line| actual.lines().all(|other_line| other_line != line));
            line.map_or_else(|| "no corresponding value".to_owned(), |line| format!("`{line}`"))
        };
        let (expected, actual) =
            (find_unique_line(&expected, &actual), find_unique_line(&actual, &expected));
        Err(Error::RankMismatch { expected, rank, actual })
    }

    pub(crate) fn all_reduce_sum<const N: usize>(&self, mut values: [f64; N]) -> [f64; N] {
        self.0.add(&mut values);
        values
    }

    /// All-gathers `local`, whose length may differ between ranks.
    pub(crate) fn all_gather<T: Pod>(&self, local: &[T]) -> Vec<Vec<T>> {
        let mut lengths = vec![0_u64; self.world_size()];
        self.0.all_gather(cast_slice(&[local.len() as u64]), cast_slice_mut(&mut lengths));
        let max_length = lengths.iter().copied().fold(1, u64::max) as usize;
        let (mut padded, mut gathered) =
            (local.to_vec(), vec![T::zeroed(); max_length * self.world_size()]);
        padded.resize(max_length, T::zeroed());
        self.0.all_gather(cast_slice(&padded), cast_slice_mut(&mut gathered));
        gathered
            .chunks(max_length)
            .zip(lengths)
            .map(|(values, len)| values[..len as usize].to_vec())
            .collect()
    }

    /// Rank 0's `local`, on every rank.
    pub(crate) fn broadcast_string(&self, local: &str) -> String {
        String::from_utf8_lossy(&self.all_gather(local.as_bytes())[0]).into_owned()
    }

    /// Rank 0's `bytes`, on every rank.
    pub(crate) fn broadcast_bytes(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let [len] = self.all_reduce_sum([if self.is_root() { bytes.len() as f64 } else { 0.0 }]);
        bytes.resize(len as usize, 0);
        bytes.chunks_mut(BROADCAST_CHUNK_BYTES).for_each(|chunk| self.0.broadcast(chunk));
        bytes
    }

    /// Rank 0's file at `path`, on every rank. The other ranks need no access to it.
    pub(crate) fn broadcast_file(&self, path: &Path) -> Result<WeightFile> {
        let file = self.is_root().then(|| WeightFile::open(path)).transpose()?;
        let [len] =
            self.all_reduce_sum([file.as_ref().map_or(0, |file| file.bytes().len()) as f64]);
        let Some(file) = file else {
            let fill = |bytes: &mut [u8]| {
                bytes.chunks_mut(BROADCAST_CHUNK_BYTES).for_each(|chunk| self.0.broadcast(chunk))
            };
            return Ok(WeightFile::from_received_bytes(path, len as usize, fill)?);
        };
        if self.world_size() > 1 {
            file.bytes()
                .chunks(BROADCAST_CHUNK_BYTES)
                .for_each(|chunk| self.0.broadcast(&mut chunk.to_vec()));
        }
        Ok(file)
    }
}
