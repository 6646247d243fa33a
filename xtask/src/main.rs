//! The workspace's automation: `cargo xtask train` and `cargo xtask bench`.

use std::env::{self, consts::EXE_SUFFIX};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const USAGE: &str = "usage: cargo xtask train|bench [ARGS]

train  builds vgg-cli in release mode and runs `vgg-cli train ARGS`
bench  times that build against PyTorch and other peers, and prints the tables of
       docs/performance.md. It installs the peers under target/ (several GB), unless
       VGG_PEERS_PYTHON is a Python interpreter that has them.

`--help` after either lists its arguments.";

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let command = match arguments.next().as_ref().and_then(|task| task.to_str()) {
        Some("train") => Ok(build_train_command()),
        Some("bench") => prepare_bench_command(),
        Some("help" | "--help" | "-h") => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    command.and_then(|mut command| exec_command(command.args(arguments))).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn get_workspace_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Builds the command `cargo {subcommand}` for `vgg-cli` in release mode.
fn build_cargo_command(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .args([subcommand, "--release", "--package", "vgg-cli", "--manifest-path"])
        .arg(get_workspace_path("Cargo.toml"));
    cargo
}

fn build_train_command() -> Command {
    let mut cargo = build_cargo_command("run");
    cargo.args(["--", "train"]);
    cargo
}

fn prepare_bench_command() -> io::Result<Command> {
    let target_directory =
        env::var_os("CARGO_TARGET_DIR").map_or_else(|| get_workspace_path("target"), PathBuf::from);
    run_command(build_cargo_command("build").arg("--target-dir").arg(&target_directory))?;
    let python = env::var_os("VGG_PEERS_PYTHON")
        .map_or_else(|| install_peers(&target_directory.join("peers")), Ok)?;
    let mut table = Command::new(python);
    table
        .arg(get_workspace_path("xtask/peers/table.py"))
        .arg("--ours")
        .arg(target_directory.join(format!("release/vgg-cli{EXE_SUFFIX}")));
    Ok(table)
}

/// Creates a virtual environment in `venv_directory`, installs the peer libraries in it, and
/// returns the path of its interpreter.
fn install_peers(venv_directory: &Path) -> io::Result<OsString> {
    let (system_python, venv_python) =
        if cfg!(windows) { ("python", "Scripts/python.exe") } else { ("python3", "bin/python") };
    let python = venv_directory.join(venv_python);
    run_command(Command::new(system_python).args(["-m", "venv"]).arg(venv_directory))?;
    let requirements = get_workspace_path("xtask/peers/requirements.txt");
    run_command(
        Command::new(&python).args(["-m", "pip", "install", "--quiet", "-r"]).arg(requirements),
    )?;
    Ok(python.into())
}

fn run_command(command: &mut Command) -> io::Result<()> {
    let status = command.status().map_err(|error| spawn_error(command, &error))?;
    if status.success() {
        Ok(())
    } else {
        Err(io::Error::other(format!("{command:?} failed with {status}")))
    }
}

fn spawn_error(command: &Command, error: &io::Error) -> io::Error {
    io::Error::other(format!("cannot run {}: {error}", command.get_program().display()))
}

/// Replaces this process with `command`, so that it receives signals directly and determines the
/// exit status.
#[cfg(unix)]
fn exec_command(command: &mut Command) -> io::Result<ExitCode> {
    let error = std::os::unix::process::CommandExt::exec(command);
    Err(spawn_error(command, &error))
}

#[cfg(not(unix))]
fn exec_command(command: &mut Command) -> io::Result<ExitCode> {
    let code = command.status().map_err(|error| spawn_error(command, &error))?.code();
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}
