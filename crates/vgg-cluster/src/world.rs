//! Implements `ProcessGroup` with MPI collectives. MPI's default error handler aborts the job if
//! one fails.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use vgg_backend::ProcessGroup;

use crate::{Cluster, Error, LauncherInfo, affinity};

/// MPI's element counts are `i32`.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// An all-reduce is split into chunks of this size, so that receiving one overlaps sending the
/// next.
const CHUNK_ELEMENTS: usize = 1 << 17;
/// A blocking MPI call busy-waits on a core that the backward pass needs, so the all-reduce is
/// polled at this interval instead.
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// Each `MPI_Test` advances the transfer by only a few fragments.
const POLLS_PER_SLEEP: usize = 16;

/// A communicator that serializes its calls, and is `None` after `MPI_Finalize`.
///
/// `MPI_Finalize` frees the communicator, and freeing it afterwards would be an error.
struct LockedCommunicator(Mutex<Option<ManuallyDrop<SimpleCommunicator>>>);

#[allow(unsafe_code)]
// SAFETY: a communicator is a handle, which any thread may use under `MPI_THREAD_MULTIPLE`.
unsafe impl Send for LockedCommunicator {}
#[allow(unsafe_code)]
// SAFETY: as for `Send`, and the mutex prevents concurrent collectives on the communicator.
unsafe impl Sync for LockedCommunicator {}

impl LockedCommunicator {
    fn new(communicator: SimpleCommunicator) -> Self {
        Self(Mutex::new(Some(ManuallyDrop::new(communicator))))
    }

    fn with_lock(&self, call: impl FnOnce(&SimpleCommunicator)) {
        let guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        call(guard.as_ref().expect("collective called after MPI_Finalize"));
    }
}

pub struct World {
    control: LockedCommunicator,
    bulk: LockedCommunicator,
    rank: usize,
    size: usize,
}

impl World {
    /// Invalidates the communicators, so that every later collective panics.
    pub fn close(&self) {
        for communicator in [&self.control, &self.bulk] {
            *communicator.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
    }
}

pub fn join(launch: LauncherInfo) -> Result<Cluster, Error> {
    let initialized = mpi::initialize_with_threading(Threading::Multiple);
    let Some((universe, Threading::Multiple)) = initialized else {
        return Err(Error::ThreadLevelUnsupported);
    };
    let control = universe.world();
    let (rank, size) = (control.rank() as usize, control.size() as usize);
    if size != launch.world_size {
        return Err(Error::WorldSizeMismatch { launch, mpi_world_size: size });
    }
    let node = control.split_shared(control.rank());
    let bulk = LockedCommunicator::new(control.duplicate());
    let world = Arc::new(World { control: LockedCommunicator::new(control), bulk, rank, size });
    Ok(Cluster {
        group: world.clone(),
        local_rank: node.rank() as usize,
        threads: Some(affinity::compute_thread_count(&node)),
        universe: Some((ManuallyDrop::new(universe), world)),
    })
}

impl ProcessGroup for World {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, local: &[u8], gathered: &mut [u8]) {
        assert_eq!(local.len() * self.size, gathered.len());
        self.control.with_lock(|control| control.all_gather_into(local, gathered));
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        for chunk in bytes.chunks_mut(MAX_MESSAGE_BYTES) {
            self.control.with_lock(|control| control.process_at_rank(0).broadcast_into(chunk));
        }
    }

    fn add(&self, values: &mut [f64]) {
        let local = values.to_owned();
        self.control.with_lock(|control| {
            control.all_reduce_into(&local[..], values, SystemOperation::sum())
        });
    }

    fn all_reduce_f32(&self, local: &[f32], total: &mut [f32]) {
        assert_eq!(local.len(), total.len());
        self.bulk.with_lock(|bulk| all_reduce_chunked(bulk, local, total));
    }
}

fn all_reduce_chunked(bulk: &SimpleCommunicator, local: &[f32], total: &mut [f32]) {
    mpi::request::scope(|scope| {
        let start = |(local, total)| {
            bulk.immediate_all_reduce_into(scope, local, total, SystemOperation::sum())
        };
        let chunks = local.chunks(CHUNK_ELEMENTS).zip(total.chunks_mut(CHUNK_ELEMENTS));
        for mut request in chunks.map(start).collect::<Vec<_>>() {
            let mut poll_count = 0_usize;
            while let Err(pending) = request.test() {
                (request, poll_count) = (pending, poll_count + 1);
                if poll_count.is_multiple_of(POLLS_PER_SLEEP) {
                    thread::sleep(POLL_INTERVAL);
                }
            }
        }
    });
}
