//! What `train` prints before and after training.

use serde_json::json;

use crate::sandbox::{Sandbox, TINY_MODEL};

fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn classes_counts_augmentation_and_the_result_are_printed() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee"], 20);
    let train = format!("train --data photos {TINY_MODEL} --epochs 1 --augment flip --limit 18");
    let [stdout, stderr] = sandbox.run(&format!("{train} --out run"));
    for expected in [
        "training validation test class 9 1 0 ant 9 1 0 bee",
        "Excluded: 20 images (--limit 18)",
        "Augmentation: flip",
        "Initial weights: random",
        "--weights vgg16",
    ] {
        assert!(collapse_whitespace(&stderr).contains(expected), "{stderr}");
    }
    assert!(stdout.contains("Validation accuracy: ") && stdout.contains("report.html"), "{stdout}");
    let [stdout, stderr] = sandbox.run("train --weights run --epochs 1 --val-fraction 0");
    assert!(stdout.contains("Training accuracy: ") && !stderr.contains("random"), "{stderr}");
}

#[test]
fn last_json_line_has_the_classes_and_counts() {
    let summary = &Sandbox::new().train_tiny_model("--epochs 1")[1];
    let values = ["classes", "train_count", "val_count", "test_count"].map(|key| &summary[key]);
    assert_eq!(json!(values), json!([["0", "1", "2"], 108, 12, 30]));
}

#[test]
fn long_class_list_is_truncated() {
    let sandbox = Sandbox::new();
    sandbox.write_split("many/train", 601, 200);
    let [_, stderr] =
        sandbox.run(&format!("train --data many {TINY_MODEL} --epochs 1 --val-fraction 0"));
    assert!(stderr.contains("190 more classes") && stderr.lines().count() < 25, "{stderr}");
    assert!(collapse_whitespace(&stderr).contains("4 0 0 0 (the largest)"), "{stderr}");
}

#[test]
fn published_model_suggests_pretrained_weights() {
    let train = "train --data data --model vgg16 --layers 4,M --hidden 8 --size 8 --epochs 1";
    let [_, stderr] = Sandbox::new().run(train);
    assert!(stderr.contains("random. --model vgg16 is only the architecture; --weights vgg16"));
}
