//! Fault injection: SIGKILL, write errors and corrupted files.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use vgg_random::Key;

use crate::sandbox::{Sandbox, TINY_MODEL};

/// Returns the last and best checkpoints of `run`, and the names of its safetensors files, which
/// include any stale temporary files.
fn read_run_state(sandbox: &Sandbox, run: &str) -> ([Vec<u8>; 2], Vec<String>) {
    let read_checkpoint = |name| sandbox.read(&format!("{run}/{name}.safetensors"));
    let entries = fs::read_dir(sandbox.path(run)).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    // Report files are excluded, because only an epoch regenerates them.
    let mut names: Vec<_> = names.filter(|name| name.contains(".safetensors")).collect();
    names.sort();
    (["last", "best"].map(read_checkpoint), names)
}

/// Creates two runs of two epochs: `interrupted` has completed one epoch, and `expected` both.
fn create_partial_run_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--schedule constant --epochs 1 --out interrupted");
    sandbox.train_tiny_model("--schedule constant --epochs 2 --out expected");
    sandbox.write("interrupted/recipe.toml", sandbox.read("expected/recipe.toml"));
    sandbox
}

/// Makes the next atomic write of the file `name` fail with `ENOSPC`.
#[cfg(target_os = "linux")]
fn inject_disk_full(sandbox: &Sandbox, name: &str) {
    std::os::unix::fs::symlink("/dev/full", sandbox.path(&format!("{name}.partial"))).unwrap();
}

#[test]
fn resume_after_random_kills_is_bit_identical() {
    let sandbox = Sandbox::new();
    // With a checkpoint after every step, most kills occur during a save.
    let flags = "--epochs 6 --batch 4 --ema 0.9 --augment flip,mixup";
    sandbox.train_tiny_model(&format!("{flags} --out expected"));
    let mut arguments =
        format!("train --data data {TINY_MODEL} {flags} --checkpoint-seconds 0 --out interrupted");
    for kill_index in 0..12 {
        let mut child = sandbox.build_command(&arguments);
        let mut child = child.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stderr_lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(stderr_lines.any(|line| line.unwrap().starts_with("Data: ")), "kill {kill_index}");
        thread::sleep(Duration::from_micros(Key::new(0).uniform_below(kill_index, 30_000) as u64));
        child.kill().unwrap();
        child.wait().unwrap();
        arguments = "train --resume interrupted".to_owned();
    }
    sandbox.run(&arguments);
    assert!(read_run_state(&sandbox, "interrupted") == read_run_state(&sandbox, "expected"));
}

#[cfg(target_os = "linux")]
#[test]
fn disk_full_is_reported_and_preserves_checkpoints() {
    for name in ["last.safetensors", "best.safetensors", "history.csv"] {
        let sandbox = create_partial_run_sandbox();
        let expected = read_run_state(&sandbox, "interrupted").0;
        inject_disk_full(&sandbox, &format!("interrupted/{name}"));
        let stderr = sandbox.run_failing("train --resume interrupted");
        assert!(stderr.contains(&format!("{name}: No space left")), "{stderr}");
        assert!(read_run_state(&sandbox, "interrupted").0 == expected, "{name}");
        sandbox.run("train --resume interrupted");
        assert!(
            read_run_state(&sandbox, "interrupted") == read_run_state(&sandbox, "expected"),
            "{name}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn write_error_preserves_existing_outputs() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --out run");
    sandbox.write_image_classes("photos", &["a"], 1);
    for (command, name) in [
        ("export --out a.onnx", "a.onnx"),
        ("export --out a.pth", "a.pth"),
        ("export --out a.safetensors", "a.safetensors"),
        ("features --out a.npy photos", "a.npy"),
        ("explain --out explained photos", "explained/filters.png"),
    ] {
        let arguments = format!("{command} --weights run");
        sandbox.run(&arguments);
        let earlier_output = sandbox.read(name);
        // With SIGXFSZ ignored, a write past the file size limit fails with `EFBIG`.
        let (status, stderr) = sandbox.run_in_shell("trap '' XFSZ && ulimit -f 0", &arguments);
        let error = stderr.lines().last().unwrap();
        assert!(
            error.starts_with(&format!("error: {name}: ")) && error.contains("too large"),
            "{stderr}"
        );
        assert_eq!((status, sandbox.read(name)), (Some(1), earlier_output));
    }
}

#[test]
fn rejects_unwritable_output_directory_before_training() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    sandbox.assert_rejected(
        &format!("train --data data {TINY_MODEL} --out file/run"),
        1,
        "file/run",
    );
}

#[test]
fn broken_pipe_is_reported_and_run_is_saved() {
    let sandbox = Sandbox::new();
    let create_closed_pipe = || io::pipe().unwrap().1;
    let train = |out| {
        sandbox.build_command(&format!("train --data data {TINY_MODEL} --epochs 2 --out {out}"))
    };
    let output = train("one").stdout(create_closed_pipe()).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1) && stderr.contains("the run is saved in one"),
        "{stderr}"
    );
    assert_eq!(
        train("both")
            .stdout(create_closed_pipe())
            .stderr(create_closed_pipe())
            .status()
            .unwrap()
            .code(),
        Some(1)
    );
    for run in ["one", "both"] {
        assert_eq!(sandbox.read_text(&format!("{run}/history.csv")).lines().count(), 3);
    }
}

#[test]
fn resume_rejects_flipped_bit() {
    let sandbox = create_partial_run_sandbox();
    for name in ["interrupted/last.safetensors", "interrupted/optimizer-7.safetensors"] {
        let original = sandbox.read(name);
        let mut flipped = original.clone();
        flipped[original.len() - 100] ^= 1;
        sandbox.write(name, flipped);
        sandbox.assert_rejected(
            "train --resume interrupted",
            1,
            &format!("{name}: the file is damaged"),
        );
        sandbox.write(name, original);
    }
}
