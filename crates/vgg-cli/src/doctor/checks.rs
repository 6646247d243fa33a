//! The checks of `doctor --device`: conformance, a real training run, then the benchmarks.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;
use vgg_train::{Device, MachineSettings};

use super::child::ChildProcess;
use super::{DoctorArgs, conformance};
use crate::Result;
use crate::output::{Output, format_count, format_percent};

/// Time from the start of the first check until the deadline of the conformance checks.
const CONFORMANCE_TIMEOUT: Duration = Duration::from_secs(300);
/// Time from the start of the first check until the deadline of all checks.
const TOTAL_TIMEOUT: Duration = Duration::from_secs(570);
/// The timeout of one conformance check or one child command.
const CHECK_TIMEOUT: Duration = Duration::from_secs(120);

const TRAINING_CHECK_NAME: &str = "training on the embedded sample";
const TRAIN_COMMAND: &str = "train --epochs 2 --limit 3000 --batch 32 --augment flip,crop=1";
const MIN_ACCURACY: f64 = 0.7;
/// The maximum difference between a checkpoint's accuracy on the CPU and on the device.
const ACCURACY_TOLERANCE: f64 = 0.005;

/// The workloads of `cargo xtask bench`.
const BENCHMARKS: [(&str, &str); 7] = [
    ("vgg16-b128", "--model vgg16 --batch 128"),
    ("vgg16-224", "--model vgg16 --channels 1 --classes 10 --batch 16"),
    ("slim-224", "--model slim --batch 128"),
    ("vgg16bn-32", "--model vgg16_bn --hidden 512,512 --size 32 --classes 10 --batch 128"),
    ("small-28", "--model small --batch 128"),
    ("vgg16-b1 inference", "--model vgg16 --batch 1 --mode infer"),
    ("vgg16-b16 inference", "--model vgg16 --batch 16 --mode infer"),
];

/// The detail text of a check that passed (`Ok`) or failed (`Err`).
type CheckResult = std::result::Result<String, String>;

#[derive(Serialize)]
struct CheckRecord<'a> {
    check: &'a str,
    passed: bool,
    seconds: f64,
    detail: &'a str,
}

pub struct CheckRunner<'a> {
    doctor: &'a DoctorArgs,
    output: Output,
    start_time: Instant,
    last_check_end: Instant,
    check_count: usize,
    failed_count: usize,
}

impl<'a> CheckRunner<'a> {
    /// Runs the selected checks and returns `(check_count, failed_count)`.
    pub fn run(doctor: &'a DoctorArgs, output: Output) -> Result<(usize, usize)> {
        let now = Instant::now();
        let mut runner = Self {
            doctor,
            output,
            start_time: now,
            last_check_end: now,
            check_count: 0,
            failed_count: 0,
        };
        runner.run_conformance_checks()?;
        if doctor.is_selected(TRAINING_CHECK_NAME) {
            runner.report_result(TRAINING_CHECK_NAME, runner.run_training_check())?;
        }
        // The first benchmark takes minutes on a CPU, so it is skipped there.
        let is_cpu = doctor.machine.device == Some(Device::Cpu);
        for (name, flags) in BENCHMARKS.into_iter().skip(is_cpu.into()) {
            let name = format!("benchmark {name}");
            if doctor.is_selected(&name) {
                runner.report_result(&name, runner.run_benchmark(flags))?;
            }
        }
        Ok((runner.check_count, runner.failed_count))
    }

    fn report_result(&mut self, check: &str, result: CheckResult) -> Result<()> {
        let seconds =
            std::mem::replace(&mut self.last_check_end, Instant::now()).elapsed().as_secs_f64();
        let (passed, Ok(detail) | Err(detail)) = (result.is_ok(), &result);
        (self.check_count, self.failed_count) =
            (self.check_count + 1, self.failed_count + usize::from(!passed));
        let status = if passed { "ok  " } else { "FAIL" };
        let text = format!("{status} {check}{}{detail}", if detail.is_empty() { "" } else { ": " });
        self.output.write_result(&CheckRecord { check, passed, seconds, detail }, &[text])
    }

    fn get_deadline(&self, timeout: Duration) -> Instant {
        (self.start_time + timeout).min(Instant::now() + CHECK_TIMEOUT)
    }

    /// One child process runs the checks in sequence. It is respawned after a crash or a lost
    /// device context.
    fn run_conformance_checks(&mut self) -> Result<()> {
        let mut child = None;
        for (index, (name, ..)) in conformance::list_checks(self.doctor).iter().enumerate() {
            let result = self.read_conformance_result(&mut child, index);
            self.report_result(name, result)?;
        }
        Ok(())
    }

    fn read_conformance_result(
        &self,
        running_child: &mut Option<ChildProcess>,
        index: usize,
    ) -> CheckResult {
        let child = running_child.take();
        if self.start_time.elapsed() > CONFORMANCE_TIMEOUT {
            return Err(format!(
                "not run: the conformance timeout of {CONFORMANCE_TIMEOUT:?} expired"
            ));
        }
        let spawn_child = || {
            let filter_flags =
                self.doctor.name_filters.iter().map(|filter| format!("--only={filter}"));
            let flags: Vec<_> = filter_flags.chain([format!("--conform-from={index}")]).collect();
            let arguments: Vec<_> =
                ["doctor"].into_iter().chain(flags.iter().map(String::as_str)).collect();
            ChildProcess::spawn(&self.doctor.machine, &arguments).map_err(|error| error.to_string())
        };
        let mut child = child.map_or_else(spawn_child, Ok)?;
        let line = child
            .read_result(self.get_deadline(CONFORMANCE_TIMEOUT))?
            .ok_or("the child process exited without a result")?;
        *running_child = (line["context_lost"] != true).then_some(child);
        line["failure"].as_str().map_or(Ok(String::new()), |failure| Err(failure.to_owned()))
    }

    fn run_training_check(&self) -> CheckResult {
        let directory = tempfile::tempdir().map_err(|error| error.to_string())?;
        let run_directory = directory.path().to_string_lossy();
        let arguments: Vec<_> = TRAIN_COMMAND.split(' ').chain(["--out", &run_directory]).collect();
        let accuracy = self.read_metric(&self.doctor.machine, &arguments, "test_accuracy")?;
        let cpu_settings =
            MachineSettings { device: Some(Device::Cpu), ..self.doctor.machine.clone() };
        let cpu_accuracy =
            self.read_metric(&cpu_settings, &["eval", "--weights", &run_directory], "accuracy")?;
        let detail = format!(
            "test accuracy {}, and {} when the CPU scores it",
            format_percent(accuracy),
            format_percent(cpu_accuracy)
        );
        let passed =
            accuracy >= MIN_ACCURACY && (accuracy - cpu_accuracy).abs() <= ACCURACY_TOLERANCE;
        if passed { Ok(detail) } else { Err(detail) }
    }

    fn run_benchmark(&self, flags: &str) -> CheckResult {
        let common_arguments = ["bench", "--seconds=2", "--precision=mixed"];
        let arguments: Vec<_> = common_arguments.into_iter().chain(flags.split(' ')).collect();
        let images_per_second =
            self.read_metric(&self.doctor.machine, &arguments, "images_per_second")?;
        Ok(format!("{} images a second", format_count(images_per_second.round() as u64)))
    }

    /// Runs a child with `arguments` on `machine`, and returns the number `key` of its last JSON
    /// line.
    fn read_metric(
        &self,
        machine: &MachineSettings,
        arguments: &[&str],
        key: &str,
    ) -> std::result::Result<f64, String> {
        let mut child =
            ChildProcess::spawn(machine, arguments).map_err(|error| error.to_string())?;
        let (deadline, mut last_line) = (self.get_deadline(TOTAL_TIMEOUT), Value::Null);
        while let Some(line) = child.read_result(deadline)? {
            last_line = line;
        }
        last_line[key]
            .as_f64()
            .ok_or_else(|| format!("the child process's last JSON line has no number `{key}`"))
    }
}
