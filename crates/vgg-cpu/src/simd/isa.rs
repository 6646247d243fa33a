use std::fmt;

/// The families of vector instructions that kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IsaFamily {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// An instruction set that this CPU supports. `Display` prints its name, such as `avx512-vnni`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    family: IsaFamily,
    vnni: bool,
}

impl Isa {
    /// Every instruction set that this CPU can run, fastest first.
    pub fn detect_supported() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let detected = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 =
                has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            [
                (avx512 && has!("avx512vnni"), IsaFamily::Avx512, true),
                (avx512, IsaFamily::Avx512, false),
                (avx2 && has!("avxvnni"), IsaFamily::Avx2, true),
                (avx2, IsaFamily::Avx2, false),
            ]
        };
        #[cfg(target_arch = "aarch64")]
        let detected = [(std::arch::is_aarch64_feature_detected!("neon"), IsaFamily::Neon, false)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let detected = [];
        let candidates = detected.into_iter().chain([(true, IsaFamily::Portable, false)]);
        candidates
            .filter_map(|(is_supported, family, vnni)| {
                is_supported.then_some(Self { family, vnni })
            })
            .collect()
    }

    /// Whether `i16` multiplication is faster than `f32` on this instruction set. If not, mixed
    /// precision runs in `f32`.
    pub fn has_fast_i16_multiply(self) -> bool {
        cfg!(target_arch = "x86_64") && self.family != IsaFamily::Portable
    }

    pub(crate) fn family(self) -> IsaFamily {
        self.family
    }

    pub(crate) fn has_vnni(self) -> bool {
        self.vnni
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = format!("{:?}", self.family).to_lowercase();
        write!(f, "{family}{}", if self.vnni { "-vnni" } else { "" })
    }
}
