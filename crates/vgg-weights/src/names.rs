//! The keys of a network's tensors in a checkpoint.

use vgg_backend::{Field, Role};
use vgg_model::NamedTensor;

/// The key under which `field` of `tensor` is stored in a checkpoint.
pub(crate) fn get_stored_name(tensor: &NamedTensor, field: Field) -> String {
    let suffix = match field {
        Field::Value => "",
        Field::Gradient => ".gradient",
        Field::FirstMoment => ".first_moment",
        Field::SecondMoment => ".second_moment",
        Field::Ema => ".average",
    };
    format!("{}{suffix}", tensor.name)
}

/// The key of the batch norm's `num_batches_tracked` counter, if `tensor` is a running variance.
pub fn get_batch_counter_name(tensor: &NamedTensor) -> Option<String> {
    (tensor.slot.role == Role::RunningVariance)
        .then(|| format!("{}.num_batches_tracked", tensor.layer_name()))
}
