use safetensors::SafeTensors;

use crate::sandbox::{Sandbox, TINY_MODEL, get_number};

const SGD_FLAGS: &str = "--optimizer sgd --schedule constant --lr 0.05 --precision f32";

fn read_output_weights(sandbox: &Sandbox, run: &str) -> Vec<f32> {
    let bytes = sandbox.read(&format!("{run}/last.safetensors"));
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor("classifier.3.weight").unwrap();
    tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn assert_close(actual: &[f32], expected: &[f32]) {
    let max_abs_difference =
        actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(max_abs_difference < 1e-5, "{max_abs_difference}");
}

#[test]
fn accumulation_equals_the_larger_batch() {
    let sandbox = Sandbox::new();
    let flags = "--batch-norm=false --epochs 2 --clip 0.1 --class-weights 1,2.5,3 --augment mixup";
    sandbox.train_tiny_model(&format!("{SGD_FLAGS} {flags} --batch 20 --out expected"));
    sandbox.train_tiny_model(&format!(
        "{SGD_FLAGS} {flags} --batch 5 --accumulate 4 --out accumulated"
    ));
    assert_close(
        &read_output_weights(&sandbox, "accumulated"),
        &read_output_weights(&sandbox, "expected"),
    );
}

#[test]
fn checkpoint_stores_ema_weights() {
    let sandbox = Sandbox::new();
    for flags in ["--epochs 1 --out one", "--epochs 2 --out two", "--epochs 2 --ema 0.75 --out ema"]
    {
        sandbox.train_tiny_model(&format!("{SGD_FLAGS} --batch 200 {flags}"));
    }
    let weight_pairs =
        read_output_weights(&sandbox, "one").into_iter().zip(read_output_weights(&sandbox, "two"));
    let average: Vec<_> =
        weight_pairs.map(|(first, second)| 0.75 * first + 0.25 * second).collect();
    assert_close(&read_output_weights(&sandbox, "ema"), &average);
}

#[test]
fn warm_up_plateau_and_early_stopping_apply_per_epoch() {
    let sandbox = Sandbox::new();
    let get_learning_rates = |flags: &str| -> Vec<f64> {
        sandbox.train_tiny_model(flags).iter().filter_map(|line| line["lr"].as_f64()).collect()
    };
    assert_eq!(
        get_learning_rates(&format!("{SGD_FLAGS} --warm-up 2 --epochs 3")),
        [0.025, 0.05, 0.05]
    );
    let stalled_flags = "--batch-norm=false --lr 1e-20 --epochs 9 --patience 1 --gamma 0.5";
    assert_eq!(
        get_learning_rates(&format!("{stalled_flags} --early-stop 3")),
        [1e-20, 1e-20, 1e-20, 0.5e-20]
    );
}

#[test]
fn test_split_can_be_flipped_or_skipped() {
    let sandbox = Sandbox::new();
    assert!(sandbox.train_tiny_model("--epochs 1 --no-test")[1]["test_accuracy"].is_null());
    let summary =
        &sandbox.train_tiny_model("--epochs 2 --test-flip --class-weights balanced --out run")[2];
    let run_eval =
        |flag| sandbox.run_json(&format!("eval --data data --weights run {flag}")).remove(0);
    assert_eq!(run_eval("--test-flip")["accuracy"], summary["test_accuracy"]);
    assert_ne!(run_eval("--test-flip")["loss"], run_eval("")["loss"]);
}

#[test]
fn every_listed_recipe_trains() {
    let sandbox = Sandbox::new();
    let recipes = sandbox.run_json("recipes");
    assert_eq!(recipes.len(), 9);
    for name in recipes.iter().map(|recipe| recipe["name"].as_str().unwrap()) {
        let lines = sandbox.train_tiny_model(&format!("--recipe {name} --size 8 --epochs 1"));
        assert!(get_number(&lines[0], "train_loss") > 0.0, "{name}");
    }
    assert!(sandbox.run("recipes paper")[0].contains("schedule = \"plateau\""));
    sandbox.assert_rejected("train --recipe fashion", 2, "the recipes are fashion-fast");
}

#[test]
fn report_is_written_and_write_failure_is_not_fatal() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 2 --out run");
    assert!(sandbox.read_text("run/report.html").contains("label-smoothing"));
    assert_eq!(sandbox.read_text("run/confusion.csv").lines().count(), 4);
    sandbox.write("blocked/report.html/file", "");
    let [_, stderr] =
        sandbox.run(&format!("train --data data {TINY_MODEL} --epochs 2 --out blocked"));
    assert!(stderr.contains("report was not written"), "{stderr}");
    assert!(sandbox.read("blocked/last.safetensors") == sandbox.read("run/last.safetensors"));
}

#[test]
fn rejects_job_exceeding_memory() {
    let sandbox = Sandbox::new();
    sandbox.assert_rejected(
        "bench --hidden 200000,200000,200000,200000,200000,200000,200000",
        1,
        "MB of memory",
    );
    let get_memory_mb = |batch_size| {
        get_number(
            &sandbox.run_json(&format!("summary --batch {batch_size}"))[0],
            "training_memory_mb",
        )
    };
    assert!(get_memory_mb(256) > get_memory_mb(16));
}
