/// Whether an allocation of `bytes` would currently succeed. No page is accessed, so this detects
/// address-space limits, such as `ulimit -v`, but not a shortage of physical memory.
pub fn can_allocate(bytes: u64) -> bool {
    let mut buffer = Vec::<u8>::new();
    let is_reserved =
        usize::try_from(bytes).is_ok_and(|bytes| buffer.try_reserve_exact(bytes).is_ok());
    // An allocation that is never used may be optimised away.
    std::hint::black_box(buffer);
    is_reserved
}
