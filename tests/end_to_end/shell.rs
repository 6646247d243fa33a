//! Shell completions, and behaviour that scripts depend on.

use crate::sandbox::Sandbox;

#[cfg(unix)]
#[test]
fn bash_completes_commands_flags_and_models() {
    let sandbox = Sandbox::new();
    let [script, _] = sandbox.run("completions bash");
    sandbox.write("completions", script);
    let complete = |line: &str| {
        let driver_script = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            function=$(complete -p vgg-cli | sed 's/.*-F \([^ ]*\).*/\1/')
            $function vgg-cli "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
            printf %s "${COMPREPLY[*]}""#;
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", driver_script]).arg(sandbox.path("completions")).args(line.split(' '));
        String::from_utf8(bash.output().unwrap().stdout).unwrap()
    };
    assert_eq!(complete("vgg-cli pre"), "predict");
    assert_eq!(complete("vgg-cli train --weight"), "--weights --weight-decay");
    assert_eq!(complete("vgg-cli summary --model vgg19"), "vgg19 vgg19_bn");
}

#[test]
fn generates_completions_for_every_shell() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let lines = sandbox.run_json(&format!("completions {shell}"));
        assert!(lines[0]["script"].as_str().unwrap().contains("label-smoothing"), "{shell}");
    }
    sandbox.assert_rejected("completions csh", 2, "bash, elvish, fish");
}

#[test]
fn machine_flags_are_global() {
    let sandbox = Sandbox::new();
    let flags = "--device cpu --threads 1 --precision f32";
    sandbox.train_tiny_model("--epochs 1 --out run");
    for command in ["export --weights run --out run.onnx", "data list", "recipes"] {
        assert_eq!(sandbox.run(&format!("{command} {flags}")), sandbox.run(command));
    }
    assert_eq!(sandbox.run_json("--threads 3 doctor")[0]["cpu"]["threads"], 3);
    sandbox.assert_rejected("recipes --device abacus", 2, "expected auto, cpu");
}

#[test]
fn creates_missing_output_directories() {
    let sandbox = Sandbox::new();
    sandbox.write_image_classes("photos", &["cat"], 1);
    sandbox.train_tiny_model("--epochs 1 --out run");
    for (command, file) in [
        ("features --out a/b/rows.npy photos", "a/b/rows.npy"),
        ("export --out c/d/model.onnx", "c/d/model.onnx"),
        ("explain --out e/f photos", "e/f/0/grad-cam.png"),
    ] {
        sandbox.run(&format!("{command} --weights run"));
        assert!(!sandbox.read(file).is_empty());
    }
}
