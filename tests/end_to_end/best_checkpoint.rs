//! Selection of the epoch that is saved as `best.safetensors`.

use serde_json::Value;

use crate::sandbox::{Sandbox, TINY_MODEL, get_number};

/// The first epoch that minimizes `get_cost`.
fn find_first_minimum(epochs: &[Value], get_cost: impl Fn(&Value) -> f64) -> f64 {
    let best = epochs.iter().min_by(|a, b| get_cost(a).total_cmp(&get_cost(b)));
    get_number(best.unwrap(), "epoch")
}

#[test]
fn auto_metric_selects_last_epoch_on_tiny_validation_split() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee"], 10);
    for seed in 0..6 {
        let arguments =
            format!("--data photos {TINY_MODEL} --epochs 12 --seed {seed} --out {seed}");
        assert_eq!(sandbox.run_training(&arguments)["best_epoch"], 12);
        let read_checkpoint = |name| sandbox.read(&format!("{seed}/{name}.safetensors"));
        assert!(read_checkpoint("best") == read_checkpoint("last"));
    }
    assert!(sandbox.read_text("0/recipe.toml").contains("best-metric = \"auto\""));
}

#[test]
fn auto_metric_selects_earlier_epoch_after_accuracy_collapse() {
    let sandbox = Sandbox::new();
    // From epoch 7 on, the weight decay drives the weights to zero.
    let flags = "--batch-norm=false --optimizer adamw --lr 0.01 --weight-decay 1 --step-size 6 \
                 --gamma 90 --epochs 8 --val-fraction 0.3 --augment none";
    let lines = sandbox.train_tiny_model(&format!("{flags} --out run"));
    assert!(get_number(&lines[7], "val_accuracy") < 0.5, "{}", lines[7]);
    assert!(
        lines[8]["best_epoch"] == 6 && get_number(&lines[8], "test_accuracy") > 0.9,
        "{}",
        lines[8]
    );
}

#[test]
fn each_metric_selects_its_epoch() {
    let sandbox = Sandbox::new();
    let select_epoch = |metric| {
        let flags = format!("--schedule constant --lr 0.05 --epochs 10 --best-metric {metric}");
        let mut lines = sandbox.train_tiny_model(&flags);
        (get_number(&lines.pop().unwrap(), "best_epoch"), lines)
    };
    let (accuracy_epoch, epochs) = select_epoch("accuracy");
    assert_eq!(
        accuracy_epoch,
        find_first_minimum(&epochs, |epoch| -get_number(epoch, "val_accuracy"))
    );
    assert_eq!(select_epoch("balanced-accuracy").0, accuracy_epoch);
    assert_eq!(
        select_epoch("loss").0,
        find_first_minimum(&epochs, |epoch| get_number(epoch, "val_loss"))
    );
    assert!(accuracy_epoch < 10.0 && select_epoch("last").0 == 10.0);
}

#[test]
fn early_stopping_counts_from_the_highest_accuracy_under_any_metric() {
    let sandbox = Sandbox::new();
    for metric in ["auto", "last", "loss"] {
        let flags = "--schedule constant --lr 0.05 --epochs 30 --early-stop 2 --best-metric";
        let mut epochs = sandbox.train_tiny_model(&format!("{flags} {metric}"));
        epochs.pop();
        let peak_epoch = find_first_minimum(&epochs, |epoch| -get_number(epoch, "val_accuracy"));
        assert_eq!(epochs.len() as f64, peak_epoch + 2.0, "{metric}");
    }
}

#[test]
fn recipe_without_best_metric_resumes_with_accuracy() {
    let sandbox = Sandbox::new();
    let flags = "--schedule constant --lr 0.05 --epochs 10 --best-metric accuracy --out expected";
    assert!(get_number(&sandbox.train_tiny_model(flags)[10], "best_epoch") < 10.0);
    sandbox.write("stored/recipe.toml", sandbox.read("expected/recipe.toml"));
    sandbox.replace_text("stored/recipe.toml", "best-metric = \"accuracy\"", "");
    sandbox.run("train --resume stored");
    assert!(sandbox.read("stored/best.safetensors") == sandbox.read("expected/best.safetensors"));
}
