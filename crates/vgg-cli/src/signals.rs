//! Handling of SIGINT, SIGTERM and SIGHUP.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// The exit status after a signal.
pub const INTERRUPTED_EXIT_STATUS: u8 = 130;
/// Signals within this interval count as one, because `timeout` sends each signal twice.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(100);

/// Holds the flag that determines whether a signal terminates the process immediately.
pub struct SignalHandler(Arc<AtomicBool>);

impl SignalHandler {
    /// Installs SIGINT and SIGTERM handlers that exit with [`INTERRUPTED_EXIT_STATUS`].
    pub fn install() -> io::Result<Self> {
        let exit_immediately = Arc::new(AtomicBool::new(true));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(
                signal,
                INTERRUPTED_EXIT_STATUS.into(),
                Arc::clone(&exit_immediately),
            )?;
        }
        Ok(Self(exit_immediately))
    }

    /// Makes the next signal only set `stop_flag`. A later one terminates the process.
    pub fn enable_graceful_stop(self, stop_flag: Arc<AtomicBool>) -> io::Result<()> {
        for signal in [SIGINT, SIGTERM] {
            flag::register(signal, Arc::clone(&stop_flag))?;
        }
        // A closing terminal sends SIGHUP more than once, so SIGHUP never forces an exit.
        #[cfg(unix)]
        if !is_hangup_ignored() {
            flag::register(signal_hook::consts::SIGHUP, Arc::clone(&stop_flag))?;
        }
        self.0.store(false, Ordering::SeqCst);
        let wait_for_stop = move || {
            while !stop_flag.load(Ordering::Relaxed) {
                thread::sleep(DEBOUNCE_INTERVAL);
            }
            thread::sleep(DEBOUNCE_INTERVAL);
            self.0.store(true, Ordering::SeqCst);
            crate::output::print_message(
                "Stopping and saving. Press Ctrl-C again to exit immediately.",
            );
        };
        thread::Builder::new().spawn(wait_for_stop).map(drop)
    }
}

/// Whether the process was started with SIGHUP ignored, as by `nohup`.
#[cfg(target_os = "linux")]
fn is_hangup_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask & 1 << (signal_hook::consts::SIGHUP - 1) != 0)
}

/// Safe Rust cannot query the disposition here, but `nohup` redirects both streams from a terminal.
#[cfg(all(unix, not(target_os = "linux")))]
fn is_hangup_ignored() -> bool {
    use std::io::IsTerminal;
    !io::stdout().is_terminal() && !io::stderr().is_terminal()
}
