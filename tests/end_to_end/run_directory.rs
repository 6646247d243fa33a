//! A run overwrites no user file and masks no data, and its report describes its best checkpoint.

use std::fs;

use crate::sandbox::{Sandbox, TINY_MODEL, get_number};

#[test]
fn every_file_that_a_run_writes_is_protected_in_the_output_directory() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --lr 0 --out reference");
    let entries = fs::read_dir(sandbox.path("reference")).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| name != ".lock");
    assert!(names.iter().any(|name| name == "mistakes.png"));
    let temporary_names = ["best-3.waiting", "last.safetensors.partial", ".loss.svg.partial"];
    names.extend(temporary_names.map(String::from));
    for name in names {
        sandbox.write(&format!("mine/{name}"), "the user's");
        let train = format!("train --data data {TINY_MODEL} --out mine");
        sandbox.assert_rejected(&train, 1, &format!("mine contains {name}"));
        fs::remove_file(sandbox.path(&format!("mine/{name}"))).unwrap();
    }
    sandbox.write("mine/train.log", "the user's");
    sandbox.train_tiny_model("--epochs 1 --out mine");
    assert_eq!(sandbox.read_text("mine/train.log"), "the user's");
}

#[test]
fn output_directory_inside_the_data_changes_no_class() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee"], 10);
    let train = format!("--data photos {TINY_MODEL} --epochs 1 --out");
    for out in ["photos", "photos/ant", "./photos/bee/../ant/"] {
        sandbox.assert_rejected(&format!("train {train} {out}"), 1, "contains images of the data");
    }
    for out in ["photos/run", "photos/ant/run", "photos/runs/first", "elsewhere"] {
        let summary = sandbox.run_training(&format!("{train} {out}"));
        assert_eq!(summary["classes"], serde_json::json!(["ant", "bee"]), "{out}");
        assert_eq!(summary["train_count"], 18, "{out}");
    }
    sandbox.run("train --resume photos/ant/run");
}

#[cfg(unix)]
#[test]
fn rejects_symlinked_class_directory_as_output() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee"], 4);
    sandbox.rename("photos/bee", "bees");
    std::os::unix::fs::symlink(sandbox.path("bees"), sandbox.path("photos/bee")).unwrap();
    for out in ["bees", "photos/bee"] {
        let train = format!("train --data photos {TINY_MODEL} --out {out}");
        sandbox.assert_rejected(&train, 1, "contains images of the data");
    }
}

#[test]
fn recipe_on_other_data_has_the_classes_of_that_data() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --out run");
    for (directory, classes) in [("two", &["a", "b"][..]), ("four", &["a", "b", "c", "d"])] {
        sandbox.write_image_classes(directory, classes, 5);
        let summary = sandbox.run_training(&format!("--recipe run/recipe.toml --data {directory}"));
        assert_eq!(summary["classes"], serde_json::json!(classes));
    }
}

#[test]
fn report_describes_best_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["ant", "bee", "cat"], 20);
    let flags = "--precision f32 --val-fraction 0.5 --schedule constant --best-metric accuracy";
    let train = format!("train --data photos {TINY_MODEL} {flags} --batch-norm=false");
    sandbox.run(&format!("{train} --lr 0 --epochs 2 --out untrained"));
    sandbox.run(&format!("{train} --lr 0.02 --epochs 30 --out early"));

    let check_report = |run: &str| {
        let metrics = &sandbox.run_json(&format!("eval --weights {run} --predictions rows.csv"))[0];
        let recalls = sandbox.read_column(&format!("{run}/classes.csv"), "recall");
        for (recall, class) in recalls.iter().zip(metrics["classes"].as_array().unwrap()) {
            assert_eq!(recall.parse::<f64>().unwrap(), get_number(class, "recall"), "{run}");
        }
        let [paths, labels, predictions] =
            ["path", "label", "predicted"].map(|column| sandbox.read_column("rows.csv", column));
        let misclassified_rows = (0..paths.len()).filter(|&row| labels[row] != predictions[row]);
        let mut expected: Vec<_> = misclassified_rows.map(|row| paths[row].clone()).collect();
        let mut actual = sandbox.read_column(&format!("{run}/mistakes.csv"), "path");
        expected.sort();
        actual.sort();
        assert_eq!(actual, expected, "{run}");
        let page = sandbox.read_text(&format!("{run}/report.html"));
        assert!(actual.iter().all(|path| page.contains(path)));
        (actual.len(), page)
    };
    assert!(check_report("untrained").0 > 0);
    let pages = [check_report("early").1, {
        fs::remove_file(sandbox.path("early/report.html")).unwrap();
        sandbox.run("train --resume early");
        check_report("early").1
    }];
    let best_epoch = get_number(&sandbox.run_training("--resume early"), "best_epoch");
    assert!(best_epoch < 30.0);
    for page in pages {
        assert!(page.contains(&format!("with the weights of epoch {best_epoch}:")));
        assert!(page.contains(&format!("Validation accuracy, epoch {best_epoch}<")));
    }
}

#[test]
fn loss_plot_explains_a_smoothed_training_loss() {
    let sandbox = Sandbox::new();
    for (smoothing, has_caption) in [("0.1", true), ("0", false)] {
        sandbox.train_tiny_model(&format!(
            "--epochs 1 --label-smoothing {smoothing} --out {smoothing}"
        ));
        let plot = sandbox.read_text(&format!("{smoothing}/loss.svg"));
        assert_eq!(plot.contains("with label smoothing"), has_caption);
    }
}

#[cfg(unix)]
#[test]
fn csv_files_contain_no_control_characters_or_formulas() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["=ant", "b\x1b[2J"], 10);
    sandbox.run(&format!("train --data photos {TINY_MODEL} --epochs 1 --lr 0 --out run"));
    sandbox.run("eval --weights run --predictions run/predictions.csv");
    sandbox.run("train --resume run");
    for name in ["classes", "confusion", "mistakes", "samples", "validation", "predictions"] {
        let contents = sandbox.read_text(&format!("run/{name}.csv"));
        assert!(!contents.contains('\x1b') && !contents.contains("\"=ant"), "{name}: {contents}");
        assert!(
            contents.contains("\"'=ant\"") && contents.contains("b\\u{1b}[2J"),
            "{name}: {contents}"
        );
    }
}
