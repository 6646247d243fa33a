
// Mock NCCL for threads or processes, which exchanges files in MOCK_DIRECTORY. A collective reads
// its input as soon as its stream allows, and writes its result only when the stream is
// synchronized.

#include <unistd.h>

struct UniqueId { char directory[128]; };
struct Communicator {
    std::string directory;
    int size, rank, device;
    size_t call_count = 0;
    std::string get_message_path(size_t call, int sender) const {
        return directory + "/" + std::to_string(call) + "-" + std::to_string(sender);
    }
};

// All-gathers `local`. Every rank must pass the same `call`.
static std::vector<std::string> exchange_messages(Communicator* comm, const std::string& call,
                                                  const std::string& local) {
    const std::string message = call + local, path = comm->get_message_path(comm->call_count, comm->rank),
                      temporary_path = path + "~";
    FILE* file = fopen(temporary_path.c_str(), "wb");
    REQUIRE(file && fwrite(message.data(), 1, message.size(), file) == message.size() && !fclose(file));
    REQUIRE(!rename(temporary_path.c_str(), path.c_str()));
    std::vector<std::string> gathered;
    for (int sender = 0; sender < comm->size; ++sender) {
        for (int attempts = 0; !(file = fopen(comm->get_message_path(comm->call_count, sender).c_str(), "rb"));
             ++attempts) {
            REQUIRE(attempts < 100000);
            usleep(1000);
        }
        std::string received(message.size() + 1, 0);
        received.resize(fread(received.data(), 1, received.size(), file)), fclose(file);
        REQUIRE(received.size() == message.size() && !received.compare(0, call.size(), call));
        gathered.push_back(received.substr(call.size()));
    }
    remove(comm->get_message_path(comm->call_count++ - 1, comm->rank).c_str());
    return gathered;
}

static std::string read_send_buffer(const void* src, size_t bytes, Communicator* comm, Stream* stream) {
    LOCK_AND_CHECK_CONTEXT;
    REQUIRE(device == comm->device && bytes > 0);
    stream->synchronize();
    require_on_device(src, bytes, 1);
    return std::string((const char*)src, bytes);
}

static int enqueue_result(void* dst, std::string result, Stream* stream) {
    LOCK_AND_CHECK_CONTEXT;
    stream->enqueue([=] { require_on_device(dst, result.size(), 1), memcpy(dst, result.data(), result.size()); });
    return 0;
}

template <typename T> static void accumulate(std::string& sums, const std::string& addend) {
    for (size_t i = 0; i < sums.size() / sizeof(T); ++i) ((T*)sums.data())[i] += ((const T*)addend.data())[i];
}

API ncclGetVersion(int* version) { return *version = 22800, 0; }
extern "C" const char* ncclGetErrorString(int) { return "mock error"; }
extern "C" const char* ncclGetLastError(Communicator*) { return ""; }

API ncclGetUniqueId(UniqueId* id) {
    std::string directory = MOCK_DIRECTORY "/nccl-XXXXXX";
    REQUIRE(mkdtemp(directory.data()));
    return strcpy(id->directory, strrchr(directory.c_str(), '/')), 0;
}

API ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
    REQUIRE(device >= 0 && 0 <= rank && rank < size);
    *comm = new Communicator{MOCK_DIRECTORY + std::string(id.directory), size, rank, device};
    std::string local(16, 0);
    cuDeviceGetUuid_v2(local.data(), device);
    const auto gathered = exchange_messages(*comm, "init", local);
    REQUIRE(std::count(gathered.begin(), gathered.end(), local) == 1);
    return 0;
}

API ncclAllReduce(const void* src, void* dst, size_t count, int type, int op, Communicator* comm, Stream* stream) {
    REQUIRE((type == 7 || type == 8) && op == 0);
    // This collective never completes, so any synchronization on it is a bug.
    if (device >= FIRST_OF_TWO_DISCONNECTED && comm->call_count > 1) {
        LOCK_AND_CHECK_CONTEXT;
        return stream->enqueue([] { REQUIRE(!"no synchronization on a failed collective"); }), 6;
    }
    auto gathered = exchange_messages(comm, "sum" + std::to_string(type),
                                      read_send_buffer(src, count * (type == 7 ? 4 : 8), comm, stream));
    for (int rank = 1; rank < comm->size; ++rank)
        (type == 7 ? accumulate<float> : accumulate<double>)(gathered[0], gathered[rank]);
    return enqueue_result(dst, gathered[0], stream);
}

API ncclAllGather(const void* src, void* dst, size_t count, int type, Communicator* comm, Stream* stream) {
    REQUIRE(type == 1);
    std::string concatenated;
    for (const auto& part : exchange_messages(comm, "gather", read_send_buffer(src, count, comm, stream)))
        concatenated += part;
    return enqueue_result(dst, concatenated, stream);
}
