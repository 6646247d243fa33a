//! Sets `cfg(cxx)` if there is a C++ compiler. Only the tests' mock GPU needs one.

use std::process::Command;

fn main() {
    println!("cargo::rerun-if-env-changed=CXX");
    println!("cargo::rustc-check-cfg=cfg(cxx)");
    let compiler = std::env::var("CXX").unwrap_or_else(|_| "c++".to_owned());
    if Command::new(compiler).arg("--version").output().is_ok_and(|output| output.status.success())
    {
        println!("cargo::rustc-cfg=cxx");
    }
}
