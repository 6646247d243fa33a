// Runs a block's threads as coroutines, for kernels whose threads synchronize.

#include <ucontext.h>

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
static unsigned blockDim;

struct Thread {
    ucontext_t context;
    bool finished;
    char stack[1 << 15];
};
struct NamedBarrier { unsigned arrived_count, generation; };

static Thread threads[512];
static ucontext_t scheduler;
static const Task* thread_body;
static std::map<unsigned, NamedBarrier> named_barriers;
// Counts the state changes that can unblock a thread, for deadlock detection.
static size_t progress_count;

template <typename Condition> static void wait_until(Condition predicate) {
    while (!predicate()) swapcontext(&threads[threadIdx.x].context, &scheduler);
    ++progress_count;
}

static void sync_barrier(unsigned barrier_id, unsigned thread_count) {
    NamedBarrier& barrier = named_barriers[barrier_id];
    const unsigned generation = barrier.generation;
    if (++barrier.arrived_count == thread_count) barrier = {0, generation + 1};
    wait_until([&] { return barrier.generation != generation; });
}

static void run_coroutines(unsigned thread_count, const Task& body) {
    REQUIRE(thread_count <= std::size(threads));
    thread_body = &body, named_barriers = {{0, {}}}, blockDim = thread_count;
    for (unsigned i = 0; i < thread_count; ++i) {
        ucontext_t& context = threads[i].context;
        getcontext(&context), threads[i].finished = false;
        context.uc_stack = {}, context.uc_link = &scheduler;
        context.uc_stack.ss_sp = threads[i].stack, context.uc_stack.ss_size = sizeof(Thread::stack);
        makecontext(&context, [] { (*thread_body)(), threads[threadIdx.x].finished = true, ++progress_count; }, 0);
    }
    while (!std::all_of(threads, threads + thread_count, [](const Thread& thread) { return thread.finished; })) {
        const size_t previous_progress = progress_count;
        for (threadIdx.x = 0; threadIdx.x < thread_count; ++threadIdx.x) {
            if (!threads[threadIdx.x].finished) swapcontext(&scheduler, &threads[threadIdx.x].context);
        }
        REQUIRE(progress_count != previous_progress);
    }
    thread_body = nullptr;
}

static void __syncthreads() {
    if (thread_body) sync_barrier(0, blockDim);
}

// Returns the `value` of each lane of the calling warp.
template <typename T> static std::array<T, 32> warp_all_gather(T value) {
    static std::array<T, 32> lane_values[std::size(threads) / 32];
    const unsigned warp = threadIdx.x / 32;
    lane_values[warp][threadIdx.x % 32] = value;
    sync_barrier(100 + warp, 32);
    const auto gathered = lane_values[warp];
    return sync_barrier(100 + warp, 32), gathered;
}

template <typename T> static T __shfl_xor_sync(unsigned, T value, unsigned mask) {
    return warp_all_gather(value)[threadIdx.x % 32 ^ mask];
}
