use std::fs::{self, File};

use crate::sandbox::{Sandbox, TINY_MODEL};

fn assert_same_weights(sandbox: &Sandbox, first: &str, second: &str) {
    for name in ["last", "best"] {
        let read_checkpoint = |run| sandbox.read(&format!("{run}/{name}.safetensors"));
        assert!(read_checkpoint(first) == read_checkpoint(second), "{name} of {second}");
    }
}

/// Reconstructs the run directory that a kill leaves after each write of the second commit.
#[test]
fn resumes_after_each_write_of_checkpoint_commit() {
    let sandbox = Sandbox::new();
    let flags = "--schedule constant --val-fraction 0";
    sandbox.train_tiny_model(&format!("{flags} --epochs 1 --out one"));
    sandbox.train_tiny_model(&format!("{flags} --epochs 2 --out two"));
    let writes = [
        "two/recipe.toml",
        "one/optimizer-8.safetensors",
        "one/last.safetensors",
        "one/best.safetensors",
        "one/history.csv",
        "two/optimizer-16.safetensors",
        "two/last.safetensors",
        "two/best.safetensors",
    ];
    for write_count in 1..=writes.len() {
        let out = format!("interrupted-{write_count}");
        for source in &writes[..write_count] {
            sandbox.write(&format!("{out}/{}", &source[4..]), sandbox.read(source));
        }
        sandbox.run(&format!("train --resume {out}"));
        assert_same_weights(&sandbox, "two", &out);
        assert_eq!(sandbox.read_text(&format!("{out}/history.csv")).lines().count(), 3);
        assert!(!sandbox.path(&format!("{out}/optimizer-8.safetensors")).exists());
    }
}

#[test]
fn rejects_existing_locked_or_modified_run() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --out run");
    sandbox.assert_rejected(
        &format!("train --data data {TINY_MODEL} --out run"),
        1,
        "already contains a run",
    );
    sandbox.assert_rejected("train --resume run --lr 0.1", 2, "keeps the run's settings");
    sandbox.assert_rejected("train --resume data", 1, "is not a run directory");

    let lock = File::open(sandbox.path("run/.lock")).unwrap();
    lock.lock().unwrap();
    sandbox.assert_rejected("train --resume run", 1, "in use by another run");
    lock.unlock().unwrap();

    sandbox.write_split("data/train", 90, 3);
    sandbox.assert_rejected("train --resume run", 1, "images, but the");
    fs::remove_file(sandbox.path("run/last.safetensors")).unwrap();
    sandbox.assert_rejected("train --resume run", 1, "but no last.safetensors");
}

/// Creates a sandbox with a finished run in `run`, trained on `photos` with `flags`.
fn create_trained_sandbox(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee"], 10);
    sandbox.run(&format!("train --data photos {TINY_MODEL} --epochs 2 --out run {flags}"));
    sandbox
}

#[test]
fn resume_error_identifies_changed_data() {
    let sandbox = create_trained_sandbox("");
    let swap = |first: &str, second: &str| {
        sandbox.rename(first, "temporary");
        sandbox.rename(second, first);
        sandbox.rename("temporary", second);
    };
    for (first, second, message) in [
        ("photos/ant", "photos/bee", r#"ant/0.png is in the class "ant", but was in "bee""#),
        ("photos/ant/1.png", "photos/ant/2.png", "another order"),
    ] {
        swap(first, second);
        sandbox.assert_rejected("train --resume run", 1, message);
        swap(first, second);
    }
    sandbox.rename("photos/bee/3.png", "removed.png");
    sandbox.assert_rejected("train --resume run", 1, "bee/3.png is missing");
    sandbox.write_image_classes("other", &["bee"], 1);
    sandbox.rename("other/bee/0.png", "photos/bee/3.png");
    sandbox.assert_rejected("train --resume run", 1, "bee/3.png is modified");
    fs::remove_file(sandbox.path("run/samples.csv")).unwrap();
    sandbox.assert_rejected("train --resume run", 1, "do not match the checkpoint's checksum");
    sandbox.rename("removed.png", "photos/bee/3.png");
    sandbox.run("train --resume run");
    assert_eq!(sandbox.read_column("run/samples.csv", "path").len(), 20);
}

#[test]
fn resume_error_identifies_edited_settings() {
    let sandbox = create_trained_sandbox("--ema 0.5 --optimizer adamw --schedule cosine");
    let recipe = sandbox.read_text("run/recipe.toml");
    for (old, new, message) in [
        ("seed = 0", "seed = 1", "seed is 1, but was 0"),
        ("batch = 16", "batch = 17", "batch is 17, but was 16"),
        ("size = 8", "size = 12", "size is 12, but was 8"),
        ("\"adamw\"", "\"adam\"", "optimizer is \"adam\", but was \"adamw\""),
        ("epochs = 2", "epochs = 3", "epochs is 3, but was 2"),
        ("ema = 0.5", "clip = 1.0", "ema is unset, but was 0.5; clip is 1.0, but was unset"),
    ] {
        sandbox.replace_text("run/recipe.toml", old, new);
        sandbox.assert_rejected("train --resume run", 1, message);
        sandbox.write("run/recipe.toml", &recipe);
    }
    sandbox.write("run/recipe.toml", format!("# A comment\nthreads = 1\nno_test = true\n{recipe}"));
    assert_eq!(sandbox.run_training("--resume run")["best_epoch"], 2);
}

#[test]
fn resumes_with_relocated_data() {
    let sandbox = create_trained_sandbox("--schedule constant");
    sandbox.run("train --recipe run/recipe.toml --epochs 4 --out expected");
    sandbox.replace_text("run/recipe.toml", "epochs = 2", "epochs = 4");
    sandbox.rename("photos", "moved");
    sandbox.write_image_classes("other", &["ant", "bee"], 10);
    sandbox.assert_rejected("train --resume run", 1, "give its new location with --data");
    sandbox.assert_rejected("train --resume run --data other", 1, "the data has changed");
    sandbox.run("train --resume run --data moved");
    assert_same_weights(&sandbox, "expected", "run");
    assert_eq!(sandbox.run_json("eval --weights run")[0]["split"], "val");
    let paths = sandbox.read_column("run/validation.csv", "path");
    assert!(paths.len() == 2 && paths.iter().all(|path| fs::exists(path).unwrap()));
}

#[test]
fn missing_best_checkpoint_is_restored_or_reported() {
    let sandbox = create_trained_sandbox("--best-metric last");
    fs::remove_file(sandbox.path("run/best.safetensors")).unwrap();
    sandbox.run("train --resume run");
    assert!(sandbox.read("run/best.safetensors") == sandbox.read("run/last.safetensors"));

    let sandbox = create_trained_sandbox("--best-metric accuracy --lr 0 --batch-norm=false");
    sandbox.write("run/best.safetensors", sandbox.read("run/last.safetensors"));
    sandbox.assert_rejected("train --resume run", 1, "is not the checkpoint of epoch 1");
    fs::remove_file(sandbox.path("run/best.safetensors")).unwrap();
    sandbox.assert_rejected("train --resume run", 1, "best.safetensors is missing");
}

#[test]
fn long_history_resumes_without_growing_the_optimizer_file() {
    let sandbox = create_trained_sandbox("--schedule constant --epochs 110");
    let initial_size = sandbox.read("run/optimizer-220.safetensors").len();
    sandbox.replace_text("run/recipe.toml", "epochs = 110", "epochs = 210");
    let history = sandbox.read_text("run/history.csv");
    fs::remove_file(sandbox.path("run/history.csv")).unwrap();
    sandbox.run("train --resume run");
    assert!(sandbox.read_text("run/history.csv").starts_with(&history));
    let expected_epochs: Vec<_> = (1..=210).map(|epoch| epoch.to_string()).collect();
    assert_eq!(sandbox.read_column("run/history.csv", "epoch"), expected_epochs);
    assert!(sandbox.read("run/optimizer-420.safetensors").len() < initial_size + 1000);

    sandbox.run("train --resume run");
    sandbox.replace_text("run/history-archive.jsonl", "\"epoch\":7,", "\"epoch\":8,");
    sandbox.assert_rejected("train --resume run", 1, "history-archive.jsonl is corrupt");
}
