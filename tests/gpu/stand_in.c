/* The entry points of libnccl and libcuda that hvdp uses, with the prototypes of nccl.h and
   cuda.h. Each hands its arguments to Python, where stand_in.py does the work. */

#include <stddef.h>
#include <stdint.h>

int (*hook)(const char *name, int count, const uint64_t *arguments);

#define U(value) ((uint64_t)(value))
#define FORWARD(...)                      \
    {                                     \
        uint64_t all[] = {0, __VA_ARGS__}; \
        return hook(__func__, sizeof all / sizeof *all - 1, all + 1); \
    }

#ifdef NCCL
typedef struct { char internal[128]; } Id;
typedef void *Comm, *Stream;

const char *ncclGetErrorString(int result) {
    return result == 6 ? "remote process exited or there was a network error" : "invalid usage";
}
const char *ncclGetLastError(Comm comm) { return "(the stand-in's last error)"; }
int ncclGetVersion(int *version) FORWARD(U(version))
int ncclGetUniqueId(Id *id) FORWARD(U(id))
int ncclCommInitRankConfig(Comm *comm, int size, Id id, int rank, void *config)
    FORWARD(U(comm), size, U(&id), rank, U(config))
int ncclCommGetAsyncError(Comm comm, int *state) FORWARD(U(comm), U(state))
int ncclCommFinalize(Comm comm) FORWARD(U(comm))
int ncclCommDestroy(Comm comm) FORWARD(U(comm))
int ncclCommAbort(Comm comm) FORWARD(U(comm))
int ncclGroupStart(void) FORWARD()
int ncclGroupEnd(void) FORWARD()
int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, Comm comm, Stream s)
    FORWARD(U(comm), U(s), U(in), U(out), count, type, op)
int ncclReduceScatter(const void *in, void *out, size_t each, int type, int op, Comm comm, Stream s)
    FORWARD(U(comm), U(s), U(in), U(out), each, type, op)
int ncclReduce(const void *in, void *out, size_t count, int type, int op, int root, Comm comm,
               Stream s) FORWARD(U(comm), U(s), U(in), U(out), count, type, op, root)
int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, Comm comm, Stream s)
    FORWARD(U(comm), U(s), U(in), U(out), count, type, root)
int ncclAllGather(const void *in, void *out, size_t each, int type, Comm comm, Stream s)
    FORWARD(U(comm), U(s), U(in), U(out), each, type)
int ncclSend(const void *in, size_t count, int type, int peer, Comm comm, Stream s)
    FORWARD(U(comm), U(s), U(in), count, type, peer)
int ncclRecv(void *out, size_t count, int type, int peer, Comm comm, Stream s)
    FORWARD(U(comm), U(s), U(out), count, type, peer)
#else
typedef unsigned long long Address;

int cuGetErrorString(int error, const char **text) {
    *text = error == 2 ? "out of memory" : "invalid device ordinal";
    return 0;
}
int cuInit(unsigned flags) FORWARD(flags)
int cuDeviceGetCount(int *count) FORWARD(U(count))
int cuDeviceGet(int *device, int ordinal) FORWARD(U(device), ordinal)
int cuDeviceGetName(char *name, int length, int device) FORWARD(U(name), length, device)
int cuDeviceGetUuid_v2(void *uuid, int device) FORWARD(U(uuid), device)
int cuPointerGetAttribute(void *value, int attribute, Address address)
    FORWARD(U(value), attribute, address)
int cuDevicePrimaryCtxRetain(void **context, int device) FORWARD(U(context), device)
int cuCtxPushCurrent_v2(void *context) FORWARD(U(context))
int cuCtxPopCurrent_v2(void **context) FORWARD(U(context))
int cuThreadExchangeStreamCaptureMode(int *mode) FORWARD(U(mode))
int cuMemAlloc_v2(Address *address, size_t bytes) FORWARD(U(address), bytes)
int cuStreamCreate(void **stream, unsigned flags) FORWARD(U(stream), flags)
int cuStreamSynchronize(void *stream) FORWARD(U(stream))
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) FORWARD(U(stream), U(event), flags)
int cuEventCreate(void **event, unsigned flags) FORWARD(U(event), flags)
int cuEventRecord(void *event, void *stream) FORWARD(U(event), U(stream))
int cuEventQuery(void *event) FORWARD(U(event))
int cuEventSynchronize(void *event) FORWARD(U(event))
int cuMemcpyAsync(Address to, Address from, size_t bytes, void *stream)
    FORWARD(to, from, bytes, U(stream))
int cuMemsetD8Async(Address to, unsigned char value, size_t bytes, void *stream)
    FORWARD(to, value, bytes, U(stream))
#endif
