//! A process group implemented with threads, for tests.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;

use bytemuck::Pod;

use crate::ProcessGroup;

/// One rank's channels to and from every rank. A rank that exits disconnects its channels, so the
/// other ranks panic instead of blocking.
#[derive(Default)]
struct Channels {
    senders: Vec<Sender<Vec<u8>>>,
    receivers: Mutex<Vec<Receiver<Vec<u8>>>>,
}

impl Channels {
    fn connect_all(size: usize) -> Vec<Self> {
        let mut channels: Vec<Self> = (0..size).map(|_| Self::default()).collect();
        for (source, destination) in (0..size * size).map(|pair| (pair / size, pair % size)) {
            let (sender, receiver) = channel();
            channels[source].senders.push(sender);
            channels[destination].receivers.lock().unwrap().push(receiver);
        }
        channels
    }

    fn all_gather<T: Pod>(&self, local: &[T]) -> Vec<Vec<T>> {
        let disconnected = "another rank disconnected";
        self.senders.iter().for_each(|sender| {
            sender.send(bytemuck::cast_slice(local).to_vec()).expect(disconnected)
        });
        let receivers = self.receivers.lock().unwrap();
        let receive = |receiver: &Receiver<_>| {
            let bytes: Vec<u8> = receiver.recv().expect(disconnected);
            assert_eq!(bytes.len(), size_of_val(local), "message lengths differ between ranks");
            bytemuck::pod_collect_to_vec(&bytes)
        };
        receivers.iter().map(receive).collect()
    }

    fn all_reduce<T: Pod + std::iter::Sum>(&self, local: &[T]) -> Vec<T> {
        let gathered = self.all_gather(local);
        (0..local.len()).map(|index| gathered.iter().map(|values| values[index]).sum()).collect()
    }
}

struct ThreadGroup {
    rank: usize,
    control_channels: Channels,
    bulk_channels: Channels,
}

impl ProcessGroup for ThreadGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.control_channels.senders.len()
    }

    fn all_gather(&self, local: &[u8], gathered: &mut [u8]) {
        gathered.copy_from_slice(&self.control_channels.all_gather(local).concat());
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.control_channels.all_gather(bytes)[0]);
    }

    fn add(&self, values: &mut [f64]) {
        values.copy_from_slice(&self.control_channels.all_reduce(values));
    }

    fn all_reduce_f32(&self, local: &[f32], reduced: &mut [f32]) {
        reduced.copy_from_slice(&self.bulk_channels.all_reduce(local));
    }
}

/// Runs `worker` on each rank of a group of `size` threads, and returns the results in rank order.
///
/// # Panics
/// If `worker` panics, or returns on one rank while another is blocked in a collective.
pub fn run_in_thread_group<T: Send>(
    size: usize,
    worker: impl Fn(Arc<dyn ProcessGroup>) -> T + Sync,
) -> Vec<T> {
    let channels = Channels::connect_all(size).into_iter().zip(Channels::connect_all(size));
    thread::scope(|scope| {
        let spawn_rank = |(rank, (control_channels, bulk_channels))| {
            let worker = &worker;
            scope.spawn(move || {
                worker(Arc::new(ThreadGroup { rank, control_channels, bulk_channels }))
            })
        };
        let handles: Vec<_> = channels.enumerate().map(spawn_rank).collect();
        handles.into_iter().map(|handle| handle.join().expect("a rank panicked")).collect()
    })
}
