/* A libcuda with two GPUs. It copies memory, runs no kernel, and notes what orders streams.
   While `capturing` is 1, or 2 for a blocking stream, it notes the calls that would spoil that. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char notes[4096];
int capturing, freed;
static int mode;
static long gpu, recorded;
#define NOTE(...) (snprintf(notes + strlen(notes), sizeof notes - strlen(notes), __VA_ARGS__), 0)

static int succeed(void) { return 0; }
static int fail(void) { return 1; }
static int driver(void) { return getenv("DRIVER") ? atoi(getenv("DRIVER")) : 13000; }
int cuDriverGetVersion(int *version) { *version = driver(); return 0; }
static int exchange(int *other) { int old = mode; mode = *other; *other = old; return 0; }
static int unsafe(void) { return capturing && mode != 2 ? NOTE("spoiled; ") : 0; }
static int is_capturing(long stream, int *status) { *status = 0; return capturing == 2 ? 906 : 0; }
static int release(void) { freed++; return unsafe(); }
static int elapsed(float *milliseconds) { *milliseconds = 1.5; return 0; }
static int two(int *count) { *count = 2; return 0; }
static int get(int *device, int index) { *device = index; return 0; }
static int attribute(int *value, int which, int device) {
    *value = which == 75 ? 9 : which == 76 ? 0 : which == 16 ? 132 : 232448;
    if (which == 100) *value = device; /* GPU 1 shares the host's page tables. */
    return 0;
}
static int name(char *text) { strcpy(text, "Stand-in"); return 0; }
static int retain(long *context, int device) { *context = device + 1; return 0; }
static int push(long context) { gpu = context - 1; return 0; }
static int stream(long *handle) { *handle = 100 + gpu; return 0; }
static int allocate(long **address, size_t size) {
    *address = (long *)calloc(1, size + 16) + 2;
    (*address)[-1] = gpu;
    return unsafe();
}
static int locate(int *device, int which, long *address) { *device = address[-1]; return which != 9; }
static int mapped(void **address, void *host) { *address = host; return 0; }
static int copy(void *target, void *source, size_t size) { memmove(target, source, size); return 0; }
static int linked(void *state, char **code, size_t *size) { *code = "code"; *size = 5; return 0; }
static int record(void *event, long stream) {
    recorded = stream;
    return capturing == 2 && stream == 1 ? NOTE("spoiled; ") : 0;
}
static int launch(void *f, int x, int y, int z, int i, int j, int k, int n, long s, long ***words) {
    int *record = (int *)(*words)[1], report[] = {7, 0, 2, 1}; /* Index 7 of 2, for 13 lanes. */
    if ((long)(*words)[0] == 13) memcpy(record, report, sizeof report);
    return 0;
}
static int await(long stream) { return NOTE("%ld after %ld; ", stream, recorded); }
static int drain(long stream) { return unsafe() + NOTE("host after %ld; ", stream); }
static int drain_all(void) { return NOTE("host after all; "); }

static const struct { const char *name; void *function; } FUNCTIONS[] = {
    {"cuDriverGetVersion", cuDriverGetVersion}, {"cuDeviceGetCount", two}, {"cuDeviceGet", get},
    {"cuDeviceGetAttribute", attribute}, {"cuDeviceGetName", name}, {"cuStreamCreate", stream},
    {"cuDevicePrimaryCtxRetain", retain}, {"cuCtxPushCurrent", push}, {"cuMemAlloc", allocate},
    {"cuMemHostAlloc", allocate}, {"cuMemHostGetDevicePointer", mapped}, {"cuMemHostGetFlags", fail},
    {"cuPointerGetAttribute", locate}, {"cuMemcpyHtoDAsync", copy}, {"cuMemcpyDtoHAsync", copy},
    {"cuMemcpyDtoDAsync", copy}, {"cuLinkComplete", linked}, {"cuEventRecord", record},
    {"cuOccupancyMaxActiveBlocksPerMultiprocessor", two}, {"cuStreamWaitEvent", await},
    {"cuStreamSynchronize", drain}, {"cuCtxSynchronize", drain_all}, {"cuMemFree", release},
    {"cuThreadExchangeStreamCaptureMode", exchange}, {"cuStreamIsCapturing", is_capturing},
    {"cuEventElapsedTime", elapsed}, {"cuEventSynchronize", unsafe}, {"cuModuleUnload", unsafe},
    {"cuModuleLoadData", unsafe}, {"cuLaunchKernel", launch},
};

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    if (status) *status = 0;
    *function = strcmp(name, "cuGetProcAddress") ? (void *)succeed : cuGetProcAddress_v2;
    if (version > driver()) { *function = 0; return 1; }
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++)
        if (!strcmp(name, FUNCTIONS[i].name)) *function = FUNCTIONS[i].function;
    return 0;
}
