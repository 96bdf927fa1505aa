/*
 * The shim stands in for libibverbs.so.1, and is preloaded into every process
 * under "farwire run". It loads the Go core only when a device is first used.
 *
 * Whatever is not static, and not declared here, is exported.
 */
#ifndef FARWIRE_SHIM_H
#define FARWIRE_SHIM_H

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "../core/calls.h"

/* The header's inline wrappers call the functions that we define under these names. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define OUTER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

#pragma GCC visibility push(hidden)

/* core.c */

extern struct fw_calls core;
extern atomic_bool core_loaded;
extern struct fw_shared shared;
extern THREAD_LOCAL volatile int in_core;

int enter_core(void);
void leave_core(void);

/* Calls the core, loading it if need be. */
#define CORE(name, ...) CORE_OR(EIO, name, __VA_ARGS__)
#define CORE_OR(failure, name, ...) ({ \
	int result_ = (failure); \
	if (!enter_core()) { \
		result_ = core.name(__VA_ARGS__); \
		leave_core(); \
	} \
	result_; \
})

/* Destroys an object. Without a core, it was inherited over a fork and there is nothing to do. */
#define RELEASE(name, ...) (core_loaded ? CORE(name, __VA_ARGS__) : 0)

/* The three ways in which libibverbs reports an errno. */

static inline int as_errno(int error)
{
	if (error)
		errno = error;
	return error;
}

static inline int as_minus_one(int error)
{
	return as_errno(error) ? -1 : 0;
}

static inline void *as_null(int error)
{
	errno = error;
	return NULL;
}

/* Returns a new object, or frees it if the core refused it. */
static inline void *created(void *object, int error)
{
	if (!error)
		return object;
	free(object);
	return as_null(error);
}

/* Frees an object, unless the core refused to destroy it. */
static inline int destroyed(void *object, int error)
{
	if (!error)
		free(object);
	return as_errno(error);
}

/* next.c */

void *find_next(void *_Atomic *cache, const char *name);

/* The definition of a libc function that ours hides. */
#define NEXT_AS(type, name) ({ \
	static void *_Atomic cache_; \
	(type)(cache_ ?: find_next(&cache_, name)); \
})
#define NEXT(name) NEXT_AS(__typeof__(&name), #name)

/* signals.c */

extern THREAD_LOCAL volatile uint64_t deferred_signals;

void finish(void);
void relay_signals(void);
void deliver_deferred_signals(void);
int provide_signal_stack(void);

/* threads.c */

extern THREAD_LOCAL bool is_core_thread;

void core_thread_begins(void);
void core_thread_ends(void);
void end_with_last_thread(void);

/* loss.c */

/* Whether this thread's calls to the C library may take away registered memory. */
static inline bool watches_memory(void)
{
	return __atomic_load_n(&shared.range_count, __ATOMIC_RELAXED) && !in_core && !is_core_thread;
}

uintptr_t page_floor(uintptr_t address);
uintptr_t page_ceiling(uintptr_t address);
bool is_registered(uintptr_t start, uintptr_t end);
uint64_t next_serial(void);
bool report_loss(struct fw_loss loss); /* returns whether it touches a region */
bool patch_fault(const siginfo_t *info);
void forget_regions(void);

/* heap.c */

void watch_allocator(void);
void want_anchor(const void *region, size_t length);
void drop_idle_anchors(void);

/* events.c */

enum event_fd_kind { NOT_OURS, VERBS_EVENTS, CM_EVENTS };

int new_event_fd(enum event_fd_kind kind);
enum event_fd_kind event_fd_kind(int fd);
bool forget_event_fd(int fd);
void renew_event_fds(void);
int await_event(int fd);
void acknowledge(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *count, unsigned int events);
void await_acknowledgements(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *count, uint32_t reported);

/* fork.c */

void close_device_fds(void);

/* Each of these fills in its part of a new context's operations. */

void set_memory_ops(struct verbs_context *context);
void set_cq_ops(struct verbs_context *context);
void set_qp_ops(struct verbs_context *context);

/* device.c */

uint64_t device_guid(void);

/* qp.c and wr.c */

struct queue_pair {
	union {
		struct ibv_qp_ex ex;
		/* The end of ibv_qp_ex, which our headers may be too old to have. */
		struct {
			char older[offsetof(struct ibv_qp_ex, wr_abort) + sizeof(void *)];
			void (*wr_atomic_write)(struct ibv_qp_ex *, uint32_t rkey, uint64_t addr, const void *word);
			void (*wr_flush)(struct ibv_qp_ex *, uint32_t rkey, uint64_t addr, size_t length, uint8_t type,
					 uint8_t level);
		};
	};
	struct ibv_qp_cap cap;
	struct builder *builder; /* NULL unless the program asked for ibv_wr_* */
};

int add_builder(struct queue_pair *qp);
void free_builder(struct builder *builder);

#pragma GCC visibility pop

#endif
