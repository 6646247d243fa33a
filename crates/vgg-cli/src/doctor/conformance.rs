//! The child-process side of the conformance suite.

use serde_json::json;
use vgg_backend::conformance::{Check, build_checks};
use vgg_backend::{Backend, Precision};
use vgg_cuda::Search;
use vgg_train::Device;

use super::DoctorArgs;
use crate::Result;
use crate::backend::{SelectedBackend, open_gpu};
use crate::output::Output;

/// Lists the checks that `--only` selects, each with its full name and precision.
pub fn list_checks(doctor: &DoctorArgs) -> Vec<(String, Check, Precision)> {
    let list_for_precision = |(precision, precision_name)| {
        let add_name = move |check: Check| {
            (format!("conformance in {precision_name}: {}", check.name()), check, precision)
        };
        build_checks().into_iter().map(add_name)
    };
    let all_checks = [(Precision::F32, "f32"), (Precision::Mixed, "mixed")]
        .into_iter()
        .flat_map(list_for_precision);
    all_checks.filter(|check| doctor.is_selected(&check.0)).collect()
}

/// Writes a JSON line for each check from `start_index` on. Stops early if the device context is
/// lost.
pub fn run_worker(doctor: &DoctorArgs, start_index: usize) -> Result<()> {
    match doctor.machine.device {
        Some(Device::Cuda(gpu_index)) => run_checks(
            &open_gpu(gpu_index, &Search::from_environment())?.without_self_checks(),
            doctor,
            start_index,
        ),
        _ => run_checks(&*SelectedBackend::new(&doctor.machine)?, doctor, start_index),
    }
}

fn run_checks(backend: &dyn Backend, doctor: &DoctorArgs, start_index: usize) -> Result<()> {
    for (_, check, precision) in list_checks(doctor).into_iter().skip(start_index) {
        let failure = check.run(backend, precision).err();
        let failure =
            failure.map(|failure| format!("{}, in {}", failure.reason, failure.test_case));
        let context_lost = backend.free_memory_bytes().is_err();
        Output { json: true }
            .write_result(&json!({ "failure": failure, "context_lost": context_lost }), &[])?;
        if context_lost {
            break;
        }
    }
    Ok(())
}
