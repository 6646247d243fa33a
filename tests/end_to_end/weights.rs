use safetensors::SafeTensors;

use crate::sandbox::{Sandbox, get_number};

/// Copies the checkpoint's tensors, except `excluded_tensor`, to the file `name` without metadata.
fn write_without_metadata(sandbox: &Sandbox, name: &str, excluded_tensor: &str) {
    let bytes = sandbox.read("run/best.safetensors");
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let tensors = file.iter().filter(|(name, _)| *name != excluded_tensor);
    sandbox.write(name, safetensors::serialize(tensors, None).unwrap());
}

#[test]
fn state_dict_without_metadata_matches_checkpoint_metrics() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 2 --normalize none --out run");
    write_without_metadata(&sandbox, "bare", "");
    let run_eval = |weights| sandbox.run(&format!("eval --data data --weights {weights} --json"));
    let [metrics, stderr] = run_eval("bare");
    assert_eq!(metrics, run_eval("run")[0]);
    assert!(stderr.contains("resize to 8 with no crop"), "{stderr}");

    write_without_metadata(&sandbox, "incomplete", "features.4.bias");
    for command in ["train --data data", "eval --data data", "summary"] {
        sandbox.assert_rejected(
            &format!("{command} --weights incomplete"),
            1,
            "features.4.bias is missing",
        );
    }
    sandbox.assert_rejected(
        "summary --weights bare --hidden 9",
        1,
        "classifier.0.weight has shape",
    );
}

#[test]
fn training_loads_initial_weights_and_replaces_only_output_layer_for_new_classes() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --out run");
    sandbox.write_split("four/train", 40, 4);
    sandbox.run("train --weights run --data data --lr 0 --epochs 1 --out same");
    sandbox.run("train --weights run --data four --lr 0 --epochs 1 --out other");
    let read_tensor = |run: &str, name: &str| {
        let bytes = sandbox.read(&format!("{run}/best.safetensors"));
        SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap().data().to_vec()
    };
    assert_eq!(
        read_tensor("same", "classifier.3.weight"),
        read_tensor("run", "classifier.3.weight")
    );
    assert_eq!(
        read_tensor("other", "classifier.0.weight"),
        read_tensor("run", "classifier.0.weight")
    );
    assert_eq!(read_tensor("other", "classifier.3.bias"), [0; 4 * 4]);
    sandbox.assert_rejected("eval --weights run --data four", 2, "the data has 4 classes");
}

#[test]
fn weights_load_at_another_input_size() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny_model("--epochs 1 --out run");
    let run_summary =
        |size| sandbox.run(&format!("summary --weights run --size {size}"))[0].clone();
    assert!(run_summary(20).contains("avgpool") && !run_summary(8).contains("avgpool"));
    assert!(
        get_number(&sandbox.run_json("eval --weights run --data data --size 20")[0], "loss") > 0.0
    );
}
