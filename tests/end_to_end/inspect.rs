use serde_json::json;

use crate::sandbox::{Sandbox, TINY_MODEL, get_number};

#[test]
fn summary_matches_published_sizes() {
    let sandbox = Sandbox::new();
    let vgg16 = &sandbox.run_json("summary --model vgg16")[0];
    assert_eq!(vgg16["parameters"], 138_357_544);
    let conv5_3 = &vgg16["layers"][28];
    assert_eq!(conv5_3["name"], "features.28");
    assert_eq!(conv5_3["output"], json!([512, 14, 14]));
    assert_eq!(conv5_3["receptive_field"], 196);
    assert!(sandbox.run("summary --model slim")[0].contains("43,104,890"));
}

#[test]
fn layer_list_has_no_batch_norm_by_default() {
    let sandbox = Sandbox::new();
    let flags = "summary --layers 4,M --hidden 5 --channels 1 --size 4 --classes 2";
    let parameter_count = (9 + 1) * 4 + (16 + 1) * 5 + (5 + 1) * 2;
    assert_eq!(sandbox.run_json(flags)[0]["parameters"], parameter_count);
    assert_eq!(
        sandbox.run_json(&format!("{flags} --batch-norm"))[0]["parameters"],
        parameter_count + 8
    );
}

#[test]
fn bench_reports_throughput_and_memory_in_every_mode() {
    let sandbox = Sandbox::new();
    let flags =
        format!("bench {TINY_MODEL} --channels 1 --size 8 --classes 3 --device cpu --seconds 0");
    for mode in ["train", "infer"] {
        for precision in ["f32", "mixed"] {
            let line =
                &sandbox.run_json(&format!("{flags} --mode {mode} --precision {precision}"))[0];
            assert!(get_number(line, "images_per_second") > 0.0);
            assert!(cfg!(not(unix)) || get_number(line, "peak_rss_mb") > 1.0);
        }
    }
    let profile = &sandbox.run_json(&format!("{flags} --profile"))[0];
    let names: Vec<_> =
        profile["blocks"].as_array().unwrap().iter().map(|block| &block["name"]).collect();
    assert_eq!(names, ["features.0", "features.4", "classifier.0", "classifier.2", "classifier.3"]);
}
