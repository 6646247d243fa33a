use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use vgg_random::Key;
use vgg_report::Picture;

/// Flags for a small network that quickly fits the sandbox's data set.
pub const TINY_MODEL: &str = "--layers 4,M,6,M --batch-norm --hidden 16 --dropout 0.1 --batch 16";
const IMAGE_SIZE: usize = 8;

/// A temporary working directory with a three-class data set in `data`.
pub struct Sandbox {
    directory: TempDir,
    env_vars: Vec<(&'static str, PathBuf)>,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self { directory: tempfile::tempdir().unwrap(), env_vars: Vec::new() };
        sandbox.write_split("data/train", 120, 3);
        sandbox.write_split("data/t10k", 30, 3);
        sandbox
    }

    /// Sets an environment variable for every command.
    #[cfg(unix)]
    pub fn with_env(mut self, name: &'static str, value: impl Into<PathBuf>) -> Self {
        self.env_vars.push((name, value.into()));
        self
    }

    /// Writes IDX files of noise images in which the index of one bright row encodes the class.
    pub fn write_split(&self, prefix: &str, image_count: usize, class_count: usize) {
        let key = Key::new(0).named(prefix);
        let get_pixel = |index: usize| {
            generate_pixel(key, index, index / (IMAGE_SIZE * IMAGE_SIZE) % class_count)
        };
        let write_idx = |name: &str, dims: &[usize], values: Vec<u8>| {
            let mut bytes = vec![0, 0, 8, dims.len() as u8];
            bytes.extend(dims.iter().flat_map(|&dimension| (dimension as u32).to_be_bytes()));
            self.write(&format!("{prefix}-{name}-ubyte"), [bytes, values].concat());
        };
        write_idx(
            "images-idx3",
            &[image_count, IMAGE_SIZE, IMAGE_SIZE],
            (0..image_count * IMAGE_SIZE * IMAGE_SIZE).map(get_pixel).collect(),
        );
        write_idx(
            "labels-idx1",
            &[image_count],
            (0..image_count).map(|image| (image % class_count) as u8).collect(),
        );
    }

    /// Writes `images_per_class` PNG files, generated as in `write_split`, to `directory/CLASS` for
    /// each of `classes`.
    pub fn write_image_classes(&self, directory: &str, classes: &[&str], images_per_class: usize) {
        for (class, name) in classes.iter().enumerate() {
            for image_index in 0..images_per_class {
                let path = format!("{directory}/{name}/{image_index}.png");
                let key = Key::new(0).named(&path);
                let pixels = (0..IMAGE_SIZE * IMAGE_SIZE)
                    .map(|index| generate_pixel(key, index, class))
                    .collect();
                let image = Picture::from_pixels(pixels, [1, IMAGE_SIZE, IMAGE_SIZE]).unwrap();
                self.write(&path, image.encode_png().unwrap());
            }
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn read_text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// The values of `column` in a CSV file.
    pub fn read_column(&self, name: &str, column: &str) -> Vec<String> {
        let mut reader = csv::Reader::from_path(self.path(name)).unwrap();
        let index = reader.headers().unwrap().iter().position(|header| header == column).unwrap();
        reader.records().map(|row| row.unwrap()[index].to_owned()).collect()
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    /// Replaces `old`, which must occur in the file, with `new`.
    pub fn replace_text(&self, name: &str, old: &str, new: &str) {
        let text = self.read_text(name);
        assert!(text.contains(old), "{name} does not contain {old}");
        self.write(name, text.replace(old, new));
    }

    /// Runs `train` with `arguments`, and returns its last JSON line.
    pub fn run_training(&self, arguments: &str) -> Value {
        self.run_json(&format!("train {arguments}")).pop().unwrap()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vgg-cli-under-test"));
        command.args(arguments.split_whitespace()).current_dir(self.directory.path());
        command.envs(self.env_vars.clone());
        command
    }

    /// Runs a command after the shell command `setup`, and returns its exit status and stderr.
    #[cfg(target_os = "linux")]
    pub fn run_in_shell(&self, setup: &str, arguments: &str) -> (Option<i32>, String) {
        let program = self.build_command(arguments);
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"{setup} && exec "$0" "$@""#)]).current_dir(self.path(""));
        let output = shell.arg(program.get_program()).args(program.get_args()).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }

    /// Runs a command that must succeed, and returns its stdout and stderr.
    pub fn run(&self, arguments: &str) -> [String; 2] {
        let output = self.build_command(arguments).output().unwrap();
        let outputs = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{arguments}: {}", outputs[1]);
        outputs
    }

    /// Runs a command that must exit with status 1, and returns its stderr.
    pub fn run_failing(&self, arguments: &str) -> String {
        let output = self.build_command(arguments).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{arguments}: {stderr}");
        stderr
    }

    pub fn run_json(&self, arguments: &str) -> Vec<Value> {
        let [lines, _] = self.run(&format!("{arguments} --json"));
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Trains [`TINY_MODEL`] on `data`, and returns the JSON lines.
    pub fn train_tiny_model(&self, arguments: &str) -> Vec<Value> {
        self.run_json(&format!("train --data data {TINY_MODEL} {arguments}"))
    }

    /// Asserts that a command exits with `expected_status`, prints one error line that contains
    /// `expected_message`, and modifies no file.
    pub fn assert_rejected(&self, arguments: &str, expected_status: i32, expected_message: &str) {
        let snapshot = self.snapshot_files();
        let output = self.build_command(arguments).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(expected_status), "{arguments}: {stderr}");
        assert!(
            stderr.starts_with("error: ") && stderr.contains(expected_message),
            "{arguments}: {stderr}"
        );
        assert_eq!((stderr.lines().count(), output.stdout.len()), (1, 0), "{arguments}: {stderr}");
        assert!(snapshot == self.snapshot_files(), "{arguments} modified the sandbox's files");
    }

    fn snapshot_files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let (mut files, mut pending) = (BTreeMap::new(), vec![self.directory.path().to_owned()]);
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            }
            files.insert(path.clone(), fs::read(path).unwrap_or_default());
        }
        files
    }
}

fn generate_pixel(key: Key, index: usize, class: usize) -> u8 {
    key.uniform_below(index as u64, 100) as u8
        + if index / IMAGE_SIZE % IMAGE_SIZE == 2 * class { 150 } else { 0 }
}

pub fn get_number(line: &Value, key: &str) -> f64 {
    line[key].as_f64().unwrap_or_else(|| panic!("{line} has no numeric field {key}"))
}
