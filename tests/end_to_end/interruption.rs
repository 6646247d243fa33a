use crate::sandbox::{Sandbox, TINY_MODEL};

#[cfg(unix)]
#[test]
fn resume_after_mid_epoch_signals_is_bit_identical() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let sandbox = Sandbox::new();
    sandbox.write_split("data/train", 1500, 3);
    let flags = "--epochs 8 --batch 2 --accumulate 2 --nesterov --lr 0.01 --ema 0.9 --patience 0 \
                 --augment flip,crop=1,mixup";
    sandbox.train_tiny_model(&format!("{flags} --out expected"));
    let start = format!("train --data data {TINY_MODEL} {flags} --out interrupted");
    let resume = "train --resume interrupted";
    for (arguments, signal, expected_status) in
        [(&*start, "-INT", Some(130)), (resume, "-TERM", Some(130)), (resume, "-KILL", None)]
    {
        let mut train = sandbox.build_command(arguments);
        let mut child = train.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        lines.next().unwrap().unwrap();
        let kill = format!("kill {signal} {}", child.id());
        Command::new("sh").args(["-c", &kill]).status().unwrap();
        assert_eq!(child.wait().unwrap().code(), expected_status, "{signal}");
    }
    sandbox.run(resume);
    for name in ["last.safetensors", "best.safetensors"] {
        assert!(
            sandbox.read(&format!("interrupted/{name}"))
                == sandbox.read(&format!("expected/{name}"))
        );
    }
    let read_history_without_throughput = |run: &str| -> Vec<String> {
        let history = sandbox.read_text(&format!("{run}/history.csv"));
        history.lines().map(|line| line.rsplit_once(',').unwrap().0.to_owned()).collect()
    };
    assert_eq!(
        read_history_without_throughput("interrupted"),
        read_history_without_throughput("expected")
    );
}

#[cfg(target_os = "linux")]
#[test]
fn sighup_saves_despite_closed_output_unless_it_is_ignored() {
    use std::io::{BufRead, BufReader, Read};
    use std::process::{Command, Stdio};

    let sandbox = Sandbox::new();
    sandbox.write_split("data/train", 1500, 3);
    let send_hangup = |disposition: &str, out: &str, closes_output: bool| {
        let train = format!("train --data data {TINY_MODEL} --epochs 8 --batch 2 --out {out}");
        let train = sandbox.build_command(&train);
        let mut command = Command::new("env");
        command.arg(disposition).arg(train.get_program()).args(train.get_args());
        command.current_dir(sandbox.path("")).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap());
        stdout.read_line(&mut String::new()).unwrap();
        drop(child.stderr.take());
        let stdout = (!closes_output).then_some(stdout);
        Command::new("sh").args(["-c", &format!("kill -HUP {}", child.id())]).status().unwrap();
        if let Some(mut stdout) = stdout {
            stdout.read_to_end(&mut Vec::new()).unwrap();
        }
        child.wait().unwrap().code()
    };
    assert_eq!(send_hangup("--ignore-signal=HUP", "expected", false), Some(0));
    assert_eq!(send_hangup("--default-signal=HUP", "interrupted", true), Some(130));
    sandbox.run("train --resume interrupted");
    assert!(
        sandbox.read("interrupted/last.safetensors") == sandbox.read("expected/last.safetensors")
    );
}

#[test]
fn mid_epoch_checkpoints_do_not_affect_weights() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 2 --ema 0.5 --out plain");
    sandbox.train_tiny_model("--epochs 2 --ema 0.5 --checkpoint-seconds 0 --out often");
    assert!(sandbox.read("often/best.safetensors") == sandbox.read("plain/best.safetensors"));
}

#[test]
fn divergence_preserves_last_valid_checkpoint() {
    let sandbox = Sandbox::new();
    let flags = "--batch-norm=false --lr 1e-3 --step-size 1 --val-fraction 0 --weight-decay 0";
    sandbox.train_tiny_model(&format!("{flags} --epochs 1 --out good"));
    for gamma in ["1e8", "1e30"] {
        let train = format!(
            "train --data data {TINY_MODEL} {flags} --gamma {gamma} --epochs 2 --out {gamma}"
        );
        let stderr = sandbox.run_failing(&train);
        assert!(stderr.contains("at step"), "{stderr}");
        for name in ["last.safetensors", "best.safetensors"] {
            assert!(
                sandbox.read(&format!("{gamma}/{name}")) == sandbox.read(&format!("good/{name}"))
            );
        }
    }
}

#[test]
fn stall_warning_appears_only_at_chance_accuracy() {
    let sandbox = Sandbox::new();
    let get_stderr = |lr| {
        sandbox.run(&format!("train --data data {TINY_MODEL} --epochs 8 --lr {lr}"))[1].clone()
    };
    assert!(get_stderr(0.0).contains("no better than chance"));
    assert!(!get_stderr(0.02).contains("chance"));
}
