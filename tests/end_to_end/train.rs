use std::fs;

use crate::sandbox::{Sandbox, TINY_MODEL, get_number};

#[test]
fn training_reduces_loss_and_eval_matches_test_accuracy() {
    let sandbox = Sandbox::new();
    let lines = sandbox.train_tiny_model("--epochs 8 --lr 0.02");
    let (summary, epochs) = lines.split_last().unwrap();
    assert_eq!(epochs.len(), 8);
    for key in ["epoch", "train_accuracy", "val_loss", "val_accuracy", "lr", "images_per_second"] {
        assert!(get_number(&epochs[7], key) > 0.0, "{key}");
    }
    assert!(get_number(&epochs[7], "train_loss") < 0.6 * get_number(&epochs[0], "train_loss"));
    assert!(get_number(summary, "test_accuracy") > 0.6, "{summary}");
    assert_eq!(sandbox.read_text("runs/run-1/history.csv").lines().count(), 9);

    let weights = summary["out"].as_str().unwrap();
    let metrics = &sandbox.run_json(&format!("eval --data data --weights {weights}"))[0];
    assert_eq!(metrics["accuracy"], summary["test_accuracy"]);
    assert_eq!((get_number(metrics, "count"), get_number(metrics, "top5_accuracy")), (30.0, 1.0));
}

#[test]
fn best_checkpoint_matches_best_epoch() {
    let sandbox = Sandbox::new();
    let settings = "--schedule constant --lr 0.02 --best-metric accuracy";
    let lines = sandbox.train_tiny_model(&format!("{settings} --epochs 10 --out long"));
    let accuracies: Vec<_> =
        lines[..10].iter().map(|line| get_number(line, "val_accuracy")).collect();
    let max_accuracy = accuracies.iter().copied().fold(0.0, f64::max);
    let best_epoch = 1 + accuracies.iter().position(|&accuracy| accuracy == max_accuracy).unwrap();
    assert!(best_epoch < 10 && lines[10]["best_epoch"] == best_epoch, "{accuracies:?}");
    sandbox.train_tiny_model(&format!("{settings} --epochs {best_epoch} --out short"));
    assert!(sandbox.read("long/best.safetensors") == sandbox.read("short/last.safetensors"));
}

#[test]
fn stored_recipe_reproduces_run_and_flags_override_it() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 2 --seed 5 --augment flip --threads 1 --out first");
    sandbox.run("train --recipe first/recipe.toml --threads 2 --out second");
    sandbox.run("train --recipe first/recipe.toml --seed 6 --out third");
    let read_weights = |run: &str| sandbox.read(&format!("{run}/last.safetensors"));
    assert!(read_weights("first") == read_weights("second"));
    assert!(read_weights("first") != read_weights("third"));
}

#[test]
fn step_schedule_decays_by_epochs() {
    let flags = "--optimizer sgd --lr 0.5e-1 --schedule step --step-size 2 --gamma 0.5 --epochs 5";
    let lines = Sandbox::new().train_tiny_model(flags);
    let learning_rates: Vec<_> = lines[..5].iter().map(|line| get_number(line, "lr")).collect();
    assert_eq!(learning_rates, [0.05, 0.05, 0.025, 0.025, 0.0125]);
}

#[test]
fn missing_splits_have_null_metrics() {
    let sandbox = Sandbox::new();
    for name in ["data/t10k-images-idx3-ubyte", "data/t10k-labels-idx1-ubyte"] {
        fs::remove_file(sandbox.path(name)).unwrap();
    }
    let lines = sandbox.train_tiny_model("--epochs 2 --val-fraction 0 --out run");
    assert!(lines[0]["val_accuracy"].is_null() && lines[2]["test_accuracy"].is_null());
    assert_eq!(lines[2]["best_epoch"], 2);
    assert_eq!(sandbox.run_json("eval --data data --weights run")[0]["count"], 120);
}

#[test]
fn last_batch_of_one_image_trains_with_batch_norm() {
    let sandbox = Sandbox::new();
    // The second network's last feature map is 1×1, so a batch of one has zero variance.
    for (layers, step_count) in [("4,M", 2), ("4,M,M,M,4", 1)] {
        sandbox.train_tiny_model(&format!(
            "--layers {layers} --limit 17 --epochs 1 --out {step_count}"
        ));
        assert!(
            sandbox.path(&format!("{step_count}/optimizer-{step_count}.safetensors")).is_file()
        );
    }
}

#[test]
fn every_head_and_layer_kind_trains() {
    let sandbox = Sandbox::new();
    for flags in ["--head gap --hidden none", "--head conv", "--layers 4,L,M,4k1,M"] {
        let lines = sandbox.train_tiny_model(&format!("{flags} --epochs 4 --lr 0.02"));
        assert!(
            get_number(&lines[3], "train_loss") < get_number(&lines[0], "train_loss"),
            "{flags}"
        );
    }
}

#[test]
fn defaults_to_embedded_sample_and_reports_it() {
    let flags = format!("train {TINY_MODEL} --size 8 --limit 32 --epochs 1");
    let [stdout, stderr] = Sandbox::new().run(&flags);
    assert!(stderr.contains("embedded sample") && !stderr.contains('\x1b'), "{stderr}");
    assert!(stdout.contains("Test accuracy: ") && stdout.contains("run-1"), "{stdout}");
}
