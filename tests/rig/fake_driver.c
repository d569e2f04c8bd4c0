/* A preloaded stand-in for the amdxdna kernel driver, under the real pyxrt, XRT and XDNA plugin.
 *
 * The device has its own copy of every data buffer, which only SYNC_BO updates, so a missed sync gives wrong numbers.
 * Array images and instruction streams are those of the stand-in toolchain: a design, and a stream whose first
 * operation carries a design and a shape. A context runs its commands in order.
 *
 *   RIG_DEVICE=npu1|npu2      4 columns and 6 contexts, or 8 and 16
 *   RIG_CONTEXTS_TAKEN=N      contexts that other processes hold
 *   RIG_WAIT=syncobj|command  how XRT waits: on a sync object, as with real drivers (default), or by WAIT_CMD
 *   RIG_MEMLOCK_MB=N          the memlock limit; unlimited if unset
 *   RIG_FAULT=KIND:AFTER:N    after AFTER launches, the next N suffer KIND (see `fault_names`); without N, all do
 */
#define _GNU_SOURCE
#include <drm/amdxdna_accel.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, MAX_BUFFERS = 1 << 14, MAX_CONTEXTS = 16, HEAP_ADDRESS = 0x4000000 };
enum { COMPLETED = 4, ERROR = 5, TIMED_OUT = 8 }; /* ert_cmd_state */
enum { MAX_REPEAT = 64, MAX_STRIDE = 4 << 20, MAX_WAIT_MS = 50, SLOW_WAITS = 3, MAX_COMMANDS = 4 };

enum fault { NONE, FAILS, WATCHDOG, HANGS, SLOW, WRONG, INTERRUPT, NO_CONTEXTS, NO_MEMLOCK, REFUSED, FAULTS };
static const char *fault_names[FAULTS] = {"",      "error",     "timeout",  "hang",   "slow",
                                          "wrong", "interrupt", "contexts", "memlock", "refused"};

struct design { uint32_t core_rows, columns, m, k, n; };
struct stream { uint32_t header[3], bytes, operation[4]; struct design design; uint32_t rows, inputs, outputs; };
struct __attribute__((packed)) packet {
  uint32_t header, unit_mask;
  uint64_t opcode, stream;
  uint32_t stream_bytes;
  uint64_t activations, weights, sums;
};

static struct buffer {
  uint64_t size, offset, address; /* size 0: the slot is free */
  uint32_t type;
  bool locked, in_flight;
  char *host, *device;
} buffers[MAX_BUFFERS];

struct job {
  struct packet *packet;
  uint64_t number;
  int waits_left; /* negative: for ever */
  uint32_t outcome;
  bool interrupts;
};

static struct context {
  bool open;
  struct design design;
  struct job queue[MAX_COMMANDS]; /* the unfinished ones, oldest first */
  int queued;
} contexts[MAX_CONTEXTS + 1];

static int memory = -1; /* this process's buffers are ranges of one memfd */
static uint32_t buffers_end = 1;
static uint64_t memory_end, locked_bytes, sequence;
static struct buffer *heap;
static struct { char text[64]; enum fault kind; long after, times, launches; } plan;

static int fail(int error) { errno = error; return -1; }
static long number(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static bool is_npu1(void) { return getenv("RIG_DEVICE") && !strcmp(getenv("RIG_DEVICE"), "npu1"); }
static uint32_t columns(void) { return is_npu1() ? 4 : 8; }
static rlim_t memlock_limit(void) { return getenv("RIG_MEMLOCK_MB") ? (rlim_t)number("RIG_MEMLOCK_MB", 0) << 20 : RLIM_INFINITY; }

static void forbid(bool happened, const char *what) {
  if (!happened) return;
  fprintf(stderr, "rig: forbidden: %s\n", what);
  abort();
}

/* The fault that is due now. A test may change RIG_FAULT while it runs, which restarts the count. */
static enum fault due_fault(void) {
  const char *text = getenv("RIG_FAULT") ?: "";
  if (strcmp(text, plan.text)) {
    char name[16] = "";
    plan = (typeof(plan)){.times = -1};
    snprintf(plan.text, sizeof plan.text, "%s", text);
    sscanf(text, "%15[a-z]:%ld:%ld", name, &plan.after, &plan.times);
    while (plan.kind < FAULTS && strcmp(name, fault_names[plan.kind])) plan.kind++;
    forbid(plan.kind == FAULTS, "an unknown RIG_FAULT");
  }
  bool due = plan.launches >= plan.after && (plan.times < 0 || plan.launches < plan.after + plan.times);
  return due ? plan.kind : NONE;
}

static void announce(enum fault fault) { fprintf(stderr, "rig: injected %s\n", fault_names[fault]); }

static bool is_node(int fd) {
  struct stat opened, node;
  return !fstat(fd, &opened) && !stat("/dev/accel/accel0", &node) && opened.st_dev == node.st_dev &&
         opened.st_ino == node.st_ino;
}

static struct buffer *buffer_at(uint64_t address, uint64_t size) {
  for (struct buffer *each = buffers + 1; each < buffers + buffers_end; each++)
    if (each->size && each != heap && address >= each->address && address + size <= each->address + each->size)
      return each;
  return NULL;
}

static void *on_device(uint64_t address, uint64_t size) {
  struct buffer *buffer = buffer_at(address, size);
  forbid(buffer && buffer->in_flight, "a launch uses a buffer of an unfinished one");
  return buffer ? buffer->device + (address - buffer->address) : NULL;
}

static bool is_within_limits(const struct stream *stream) {
  const struct design *design = &stream->design;
  uint32_t across = design->n * design->columns * (4 / design->core_rows);
  return design->columns <= columns() && stream->rows % (design->m * design->core_rows) == 0 &&
         stream->inputs % design->k == 0 && stream->outputs % across == 0 && stream->outputs / across <= MAX_REPEAT &&
         (uint64_t)design->n * design->columns * stream->inputs <= MAX_STRIDE;
}

static uint32_t multiply(const struct context *context, const struct packet *packet, bool wrongly) {
  const struct stream *stream = on_device(packet->stream, sizeof *stream);
  if (packet->opcode != 3 || !stream || packet->stream_bytes != stream->bytes) return ERROR;
  if (memcmp(&stream->design, &context->design, sizeof context->design) || !is_within_limits(stream)) return ERROR;
  uint64_t rows = stream->rows, inputs = stream->inputs, outputs = stream->outputs;
  const int8_t *activations = on_device(packet->activations, rows * inputs);
  const int8_t *weights = on_device(packet->weights, outputs * inputs);
  int32_t *sums = on_device(packet->sums, rows * outputs * 4);
  if (!activations || !weights || !sums) return ERROR;
  for (uint64_t output = 0; output < outputs; output++) {
    const int8_t *channel = weights + output * inputs;
    int32_t channel_sum = 0;
    for (uint64_t input = 0; input < inputs; input++) channel_sum += channel[input];
    for (uint64_t row = 0; row < rows; row++) {
      int32_t sum = 0; /* unsigned times signed bytes is the form that compilers make fast */
      for (uint64_t input = 0; input < inputs; input++)
        sum += (uint8_t)(activations[row * inputs + input] ^ 0x80) * channel[input];
      sums[row * outputs + output] = sum - 128 * channel_sum;
    }
  }
  sums[7] += wrongly ? 1 << 20 : 0;
  return COMPLETED;
}

static void mark_in_flight(const struct packet *packet, bool in_flight) {
  uint64_t addresses[] = {packet->stream, packet->activations, packet->weights, packet->sums};
  for (int index = 0; index < 4; index++) {
    struct buffer *buffer = buffer_at(addresses[index], 1);
    if (buffer) buffer->in_flight = in_flight;
  }
}

static void finish_oldest(struct context *context) {
  struct job *job = context->queue;
  mark_in_flight(job->packet, false);
  job->packet->header = (job->packet->header & ~15u) | job->outcome;
  memmove(job, job + 1, --context->queued * sizeof *job);
}

static int execute(struct amdxdna_drm_exec_cmd *command) {
  struct context *context = contexts + command->hwctx;
  if (!context->open || command->cmd_count != 1) return fail(EINVAL);
  forbid(context->queued == MAX_COMMANDS, "more commands in flight than a context holds");
  enum fault fault = due_fault();
  plan.launches++;
  if (fault != NONE && fault != NO_MEMLOCK) announce(fault);
  if (fault == REFUSED) return fail(EIO);
  struct job job = {.packet = (struct packet *)buffers[command->cmd_handles].host, .number = sequence++};
  job.outcome = fault == FAILS || fault == NO_CONTEXTS ? ERROR
                : fault == WATCHDOG                    ? TIMED_OUT
                                                       : multiply(context, job.packet, fault == WRONG);
  job.interrupts = fault == INTERRUPT;
  /* Even a sound launch lasts until it is waited for, so that touching its buffers before then is noticed. */
  job.waits_left = fault == HANGS ? -1 : fault == WATCHDOG || fault == SLOW || fault == INTERRUPT ? SLOW_WAITS : 0;
  mark_in_flight(job.packet, true);
  context->queue[context->queued++] = job;
  command->seq = job.number;
  return 0;
}

/* A wait takes a hundredth of its time, so that a hang does not hold up the tests. */
static int wait_for(struct context *context, uint64_t number, int64_t timeout_ms) {
  forbid(timeout_ms > MAX_WAIT_MS, "a wait that could hold the GIL for over 50 ms");
  while (context->queued && context->queue->number <= number) {
    struct job *job = context->queue;
    if (job->interrupts) {
      job->interrupts = false;
      raise(SIGINT);
      return fail(EINTR);
    }
    if (job->waits_left) {
      usleep(timeout_ms > 0 ? timeout_ms * 10 : 0);
      if (job->waits_left < 0 || --job->waits_left > 0) return fail(ETIME);
    }
    finish_oldest(context);
  }
  return 0;
}

static int wait_by_command(struct amdxdna_drm_wait_cmd *wait) {
  return wait_for(contexts + wait->hwctx, wait->seq, wait->timeout ?: INT64_MAX);
}

/* A context's sync object has the context's own handle. The deadline is on the monotonic clock. */
static int wait_by_syncobj(struct drm_syncobj_timeline_wait *wait) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  int64_t left = wait->timeout_nsec - (now.tv_sec * 1000000000ll + now.tv_nsec);
  return wait_for(contexts + *(uint32_t *)wait->handles, *(uint64_t *)wait->points, left / 1000000);
}

static int create_context(struct amdxdna_drm_create_hwctx *request) {
  if (due_fault() == NO_CONTEXTS) return fail(EINVAL);
  for (long slot = 1; slot <= (is_npu1() ? 6 : MAX_CONTEXTS) - number("RIG_CONTEXTS_TAKEN", 0); slot++)
    if (!contexts[slot].open) {
      contexts[slot] = (struct context){.open = true};
      request->handle = slot;
      bool by_command = getenv("RIG_WAIT") && !strcmp(getenv("RIG_WAIT"), "command");
      request->syncobj_handle = by_command ? AMDXDNA_INVALID_FENCE_HANDLE : slot;
      return 0;
    }
  return fail(EINVAL);
}

static int load_design(struct amdxdna_drm_config_hwctx *request) {
  struct amdxdna_hwctx_param_config_cu *units = (void *)request->param_val;
  if (request->param_type != DRM_AMDXDNA_HWCTX_CONFIG_CU) return fail(EINVAL);
  memcpy(&contexts[request->handle].design, buffers[units->cu_configs[0].cu_bo].host, sizeof(struct design));
  return 0;
}

static int create_buffer(struct amdxdna_drm_create_bo *request) {
  uint32_t handle = 1;
  while (handle < MAX_BUFFERS && buffers[handle].size) handle++;
  if (handle == MAX_BUFFERS) return fail(ENOMEM);
  struct buffer buffer = {.size = (request->size + PAGE - 1) / PAGE * PAGE, .type = request->type};
  if (buffer.type == AMDXDNA_BO_DEV) { /* the first gap in the heap that holds it */
    buffer.address = HEAP_ADDRESS;
    for (uint32_t other = 1; other < buffers_end; other++) {
      struct buffer *taken = buffers + other;
      if (taken->size && taken->type == AMDXDNA_BO_DEV && taken->address < buffer.address + buffer.size &&
          buffer.address < taken->address + taken->size)
        buffer.address = taken->address + taken->size, other = 0;
    }
    if (!heap || buffer.address + buffer.size > HEAP_ADDRESS + heap->size) return fail(ENOSPC);
    buffer.offset = AMDXDNA_INVALID_ADDR;
    buffer.host = heap->host + (buffer.address - HEAP_ADDRESS);
  } else {
    if (memory < 0) memory = memfd_create("npu", MFD_CLOEXEC);
    buffer.offset = memory_end;
    memory_end += buffer.size + PAGE; /* a gap, so that an overrun belongs to no buffer */
    if (ftruncate(memory, memory_end)) return -1;
    buffer.host = mmap(NULL, buffer.size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, buffer.offset);
    buffer.address = buffer.type == AMDXDNA_BO_DEV_HEAP ? HEAP_ADDRESS : (1ull << 40) + buffer.offset;
    if (buffer.type == AMDXDNA_BO_DEV_HEAP) heap = buffers + handle;
  }
  buffer.device = calloc(1, buffer.size);
  buffers[request->handle = handle] = buffer;
  if (handle == buffers_end) buffers_end++;
  return 0;
}

static int close_buffer(struct buffer *buffer) {
  forbid(buffer->in_flight, "a buffer of an unfinished launch is freed");
  if (buffer->type != AMDXDNA_BO_DEV) {
    munmap(buffer->host, buffer->size);
    fallocate(memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, buffer->offset, buffer->size);
  }
  locked_bytes -= buffer->locked ? buffer->size : 0;
  heap = buffer == heap ? NULL : heap;
  free(buffer->device);
  *buffer = (struct buffer){0};
  return 0;
}

static int describe_buffer(struct amdxdna_drm_get_bo_info *info) {
  info->map_offset = buffers[info->handle].offset;
  info->vaddr = AMDXDNA_INVALID_ADDR;
  info->xdna_addr = buffers[info->handle].address;
  return 0;
}

static int sync_buffer(struct amdxdna_drm_sync_bo *sync) {
  struct buffer *buffer = buffers + sync->handle;
  if (sync->offset + sync->size > buffer->size) return fail(EINVAL);
  forbid(buffer->in_flight, "a buffer of an unfinished launch is synced");
  char *host = buffer->host + sync->offset, *device = buffer->device + sync->offset;
  if (sync->direction == SYNC_DIRECT_TO_DEVICE) memcpy(device, host, sync->size);
  else memcpy(host, device, sync->size);
  return 0;
}

static int describe_device(struct amdxdna_drm_get_info *info) {
  memset((void *)info->buffer, 0, info->buffer_size);
  if (info->param == DRM_AMDXDNA_QUERY_AIE_METADATA)
    *(struct amdxdna_drm_query_aie_metadata *)info->buffer =
        (struct amdxdna_drm_query_aie_metadata){.cols = columns(), .rows = 6, .core = {.row_count = 4, .row_start = 2}};
  return 0;
}

int ioctl(int fd, unsigned long request, ...) {
  va_list arguments;
  va_start(arguments, request);
  void *argument = va_arg(arguments, void *);
  va_end(arguments);
  if (_IOC_TYPE(request) != DRM_IOCTL_BASE || !is_node(fd)) return syscall(SYS_ioctl, fd, request, argument);
  if (request == DRM_IOCTL_GEM_CLOSE) return close_buffer(buffers + ((struct drm_gem_close *)argument)->handle);
  if (request == DRM_IOCTL_SYNCOBJ_TIMELINE_WAIT) return wait_by_syncobj(argument);
  if (request == DRM_IOCTL_SYNCOBJ_DESTROY) return 0;
  switch (_IOC_NR(request) - DRM_COMMAND_BASE) {
  case DRM_AMDXDNA_CREATE_HWCTX: return create_context(argument);
  case DRM_AMDXDNA_DESTROY_HWCTX: contexts[((struct amdxdna_drm_destroy_hwctx *)argument)->handle].open = false; return 0;
  case DRM_AMDXDNA_CONFIG_HWCTX: return load_design(argument);
  case DRM_AMDXDNA_CREATE_BO: return create_buffer(argument);
  case DRM_AMDXDNA_GET_BO_INFO: return describe_buffer(argument);
  case DRM_AMDXDNA_SYNC_BO: return sync_buffer(argument);
  case DRM_AMDXDNA_EXEC_CMD: return execute(argument);
  case DRM_AMDXDNA_GET_INFO: return describe_device(argument);
  case DRM_AMDXDNA_WAIT_CMD: return wait_by_command(argument);
  default: return fail(EOPNOTSUPP);
  }
}

/* XRT maps every buffer locked. Here the pages are only counted, so the rig needs no limit of its own. */
void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
  if (flags & MAP_LOCKED && is_node(fd)) {
    bool injected = due_fault() == NO_MEMLOCK;
    if (injected) announce(NO_MEMLOCK);
    if (injected || locked_bytes + size > memlock_limit()) return errno = EAGAIN, MAP_FAILED;
    for (struct buffer *each = buffers + 1; each < buffers + buffers_end; each++)
      if (each->size && each->offset == (uint64_t)offset) each->locked = true, locked_bytes += each->size;
    flags &= ~MAP_LOCKED;
    fd = memory;
  }
  return (void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset);
}

int getrlimit64(__rlimit_resource_t resource, struct rlimit64 *limit) {
  if (resource != RLIMIT_MEMLOCK) return prlimit64(0, resource, NULL, limit);
  limit->rlim_cur = limit->rlim_max = memlock_limit();
  return 0;
}
