/*
 * The calls that take pages away. Each goes on to the C library's own function,
 * which a registration cache may have patched so as to hear of it too.
 */
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "shim.h"

#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24
#endif
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

/* All of them take only integers and pointers, at most seven. */
typedef uintptr_t word;
typedef word hooked_fn(word, word, word, word, word, word, word);

struct call {
	hooked_fn *next;
	word *words;
	word *arg; /* those of the system call */
	uint64_t serial;
	bool reported;
};

static word run(struct call *c)
{
	word *w = c->words;

	return c->next(w[0], w[1], w[2], w[3], w[4], w[5], w[6]);
}

static bool has_failed(word result)
{
	return (int)result == -1;
}

static void report(struct call *c, enum fw_loss_kind kind, word start, word length)
{
	c->reported |= report_loss((struct fw_loss){ kind, start, start + length, c->serial, 0 });
}

/* Gives the regions their pages back, as the call has failed. */
static void retract(struct call *c)
{
	if (c->reported)
		report(c, FW_KEPT, 0, page_floor(UINTPTR_MAX));
}

static word run_or_retract(struct call *c)
{
	word result = run(c);

	if (has_failed(result))
		retract(c);
	return result;
}

static word map(struct call *c)
{
	word *arg = c->arg;

	if ((arg[3] & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED) {
		report(c, FW_UNMAPPING, arg[0], arg[1]);
		return run_or_retract(c);
	}
	word result = run(c);
	if (!has_failed(result)) /* any region there has lost its pages already, though perhaps unseen */
		report(c, FW_UNMAPPED, result, arg[1]);
	return result;
}

static word remap(struct call *c)
{
	word start = c->arg[0], had = page_ceiling(c->arg[1]), wants = page_ceiling(c->arg[2]), flags = c->arg[3];
	bool moves = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP);

	if (!moves && wants > had && flags & MREMAP_MAYMOVE && is_registered(start, start + had)) {
		int saved = errno;

		c->arg[3] &= ~MREMAP_MAYMOVE;
		if (!has_failed(run(c)))
			return start;
		c->arg[3] = flags, errno = saved, moves = true;
	}
	if (wants < had)
		report(c, FW_UNMAPPING, start + wants, had - wants);
	if (flags & MREMAP_FIXED)
		report(c, FW_UNMAPPING, c->arg[4], wants);
	if (moves)
		report(c, FW_MOVING, start, had);
	return run_or_retract(c);
}

/* MADV_FREE is not among these, since it leaves pinned pages alone. */
static word advise(struct call *c)
{
	int advice = c->arg[2];

	if (advice == MADV_DONTNEED || advice == MADV_DONTNEED_LOCKED)
		report(c, FW_DISCARDING, c->arg[0], c->arg[1]);
	else if (advice == MADV_REMOVE)
		report(c, FW_UNMAPPING, c->arg[0], c->arg[1]);
	word result = run(c);
	if (has_failed(result) && errno != ENOMEM) /* which says only that a part was not mapped */
		retract(c);
	return result;
}

static word protect(struct call *c)
{
	word start = c->arg[0], end = start + c->arg[1];

	if (~c->arg[2] & (PROT_READ | PROT_WRITE))
		report_loss((struct fw_loss){ FW_PROTECTING, start, end, c->serial, c->arg[2] });
	word result = run(c);
	report(c, FW_PROTECTED, start, end - start);
	return result;
}

static word attach(struct call *c)
{
	struct shmid_ds segment;

	if (c->arg[2] & SHM_REMAP && !shmctl(c->arg[0], IPC_STAT, &segment))
		report(c, FW_UNMAPPING, page_floor(c->arg[1]), segment.shm_segsz);
	return run_or_retract(c);
}

static word current_break(void)
{
	return NEXT(syscall)(SYS_brk, 0);
}

static word move_break(struct call *c, word from, word to)
{
	if (to && to < from)
		report(c, FW_UNMAPPING, page_ceiling(to), page_ceiling(from) - page_ceiling(to));
	word result = run(c);
	if (c->reported && current_break() == from)
		retract(c);
	return result;
}

enum { SBRK = -1 }; /* which is no system call */

static word watch(long number, struct call *c)
{
	c->serial = next_serial();
	switch (number) {
	case SYS_munmap:
		report(c, FW_UNMAPPING, c->arg[0], c->arg[1]);
		return run_or_retract(c);
	case SYS_shmdt:
		report(c, FW_DETACHING, c->arg[0], page_floor(UINTPTR_MAX) - c->arg[0]);
		return run_or_retract(c);
	case SYS_mmap:
		return map(c);
	case SYS_mremap:
		return remap(c);
	case SYS_madvise:
		return advise(c);
	case SYS_shmat:
		return attach(c);
	case SYS_brk:
		return move_break(c, current_break(), c->arg[0]);
	case SBRK: {
		word from = current_break();

		return move_break(c, from, from + c->arg[0]);
	}
	default:
		return protect(c);
	}
}

#define HOOK(name, number, first_arg) \
	hooked_fn hook_##name __asm__(#name); \
	word hook_##name(word a, word b, word c, word d, word e, word f, word g) \
	{ \
		hooked_fn *next = NEXT_AS(hooked_fn *, #name); \
		if (!watches_memory() || !is_watched(number)) \
			return next(a, b, c, d, e, f, g); \
		word words[] = { a, b, c, d, e, f, g }; \
		return watch(number, &(struct call){ .next = next, .words = words, .arg = words + first_arg }); \
	}

static bool is_watched(long number)
{
	return number == SYS_mmap || number == SYS_munmap || number == SYS_mremap || number == SYS_madvise || number == SYS_mprotect ||
	       number == SYS_pkey_mprotect || number == SYS_shmat || number == SYS_shmdt || number == SYS_brk || number == SBRK;
}

HOOK(mmap, SYS_mmap, 0)
HOOK(mmap64, SYS_mmap, 0)
HOOK(munmap, SYS_munmap, 0)
HOOK(mremap, SYS_mremap, 0)
HOOK(madvise, SYS_madvise, 0)
HOOK(mprotect, SYS_mprotect, 0)
HOOK(pkey_mprotect, SYS_pkey_mprotect, 0)
HOOK(shmat, SYS_shmat, 0)
HOOK(shmdt, SYS_shmdt, 0)
HOOK(brk, SYS_brk, 0)
HOOK(sbrk, SBRK, 0)
HOOK(syscall, (long)a, 1)

/* dlsym is not safe in a signal handler, where syscall may first be called. */
__attribute__((constructor)) static void find_syscall(void)
{
	syscall(SYS_getpid);
}
