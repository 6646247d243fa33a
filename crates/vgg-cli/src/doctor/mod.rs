//! `doctor`: reports hardware and libraries, and tests a device.

mod checks;
mod child;
mod conformance;

use serde::Serialize;
use vgg_cpu::{Cpu, Isa};
use vgg_cuda::{CudaInfo, Search};
use vgg_train::{Device, MachineSettings};

use self::checks::CheckRunner;
use crate::backend::SelectedBackend;
use crate::output::{Output, format_count, print_message};
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// With --device cpu or cuda: run only the checks whose names contain this (repeatable)
    #[arg(long = "only", value_name = "TEXT", requires = "device")]
    name_filters: Vec<String>,
    /// Run as the conformance worker, starting at this check index
    #[arg(long = "conform-from", hide = true)]
    conformance_start_index: Option<usize>,
    #[command(flatten, next_help_heading = "Machine")]
    machine: MachineSettings,
}

#[derive(Serialize)]
struct SystemReport {
    version: &'static str,
    cpu: CpuReport,
    cuda: CudaInfo,
}

#[derive(Serialize)]
struct CpuReport {
    architecture: &'static str,
    threads: usize,
    /// The instruction sets that have kernels and that this CPU supports, fastest first.
    instruction_sets: Vec<String>,
}

impl DoctorArgs {
    pub fn run(self, output: Output) -> Result<()> {
        if let Some(start_index) = self.conformance_start_index {
            return conformance::run_worker(&self, start_index);
        }
        let cpu = CpuReport {
            architecture: std::env::consts::ARCH,
            threads: Cpu::new(self.machine.threads.map(Into::into))?.thread_count(),
            instruction_sets: Isa::detect_supported().iter().map(Isa::to_string).collect(),
        };
        let cuda = CudaInfo::query(&Search::from_environment());
        let report = SystemReport { version: env!("CARGO_PKG_VERSION"), cpu, cuda };
        output.write_result(&report, &report.format_lines())?;

        print_message(SelectedBackend::new(&self.machine)?.describe_selection());
        match self.machine.device.unwrap_or_default() {
            Device::Auto => Ok(()),
            _ => match CheckRunner::run(&self, output)? {
                (0, _) => {
                    Err(Error::Usage(format!("--only {:?} matches no check", self.name_filters)))
                }
                (_, 0) => Ok(()),
                (check_count, failed_count) => {
                    Err(Error::ChecksFailed { failed_count, check_count })
                }
            },
        }
    }

    fn is_selected(&self, check: &str) -> bool {
        self.name_filters.is_empty()
            || self.name_filters.iter().any(|filter| check.contains(filter))
    }
}

impl SystemReport {
    fn format_lines(&self) -> Vec<String> {
        let (CpuReport { architecture, threads, instruction_sets }, cuda) = (&self.cpu, &self.cuda);
        let mut lines = vec![
            format!("vgg-cli {}", self.version),
            format!("CPU: {architecture}, {threads} threads, {}", instruction_sets.join(", ")),
        ];
        lines.extend(cuda.devices.iter().enumerate().map(|(gpu_index, gpu)| {
            let memory_mb = format_count(gpu.memory_mb as u64);
            format!("cuda:{gpu_index}: {}, sm_{}, {memory_mb} MB", gpu.name, gpu.architecture)
        }));
        lines.extend(cuda.libraries.iter().map(|library| {
            format!("{} {}: {}", library.name, library.version, library.path.display())
        }));
        lines.extend(cuda.errors.iter().map(|error| format!("For CUDA: {error}")));
        lines
    }
}
