/*
 * glibc's allocator gives pages back to the kernel without going through
 * mapping.c, as other allocators do. So its free and realloc are watched.
 *
 * A freed block whose pages stay mapped stays registered, as on a NIC.
 * Registration caches count on that when malloc returns the block again.
 */
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <malloc.h>

#include "shim.h"

/* What glibc keeps in front of each block. */
struct block_header {
	size_t padding; /* of a block that has a mapping to itself */
	size_t size_and_flags;
};

enum { OWN_MAPPING = 2, IN_THREAD_HEAP = 4, FLAGS = 7 };

extern void *__curbrk;

static atomic_bool allocator_is_glibc;

/*
 * A thread's heap has 64 MiB of addresses, and is unmapped once all its blocks are
 * free. While it has a region, the first block to be freed is shrunk instead.
 */
#define THREAD_HEAP_SIZE ((uintptr_t)64 << 20)
#define WANTS_ANCHOR ((void *)1)

static void *_Atomic anchors[4096];
static atomic_int anchor_count;

static void *_Atomic *anchor_of(const void *address)
{
	return &anchors[(uintptr_t)address / THREAD_HEAP_SIZE % LENGTH(anchors)];
}

static void next_free(void *block)
{
	static void (*_Atomic next)(void *);
	static THREAD_LOCAL volatile bool finding;

	if (!next) {
		if (finding) /* dlsym is dropping the text of an old error */
			return;
		finding = true;
		next = NEXT(free);
		finding = false;
	}
	next(block);
}

void watch_allocator(void)
{
	Dl_info allocator, libc;

	allocator_is_glibc = dladdr(NEXT(free), &allocator) && dladdr(NEXT(gnu_get_libc_version), &libc) &&
			     allocator.dli_fbase == libc.dli_fbase;
}

void want_anchor(const void *region, size_t length)
{
	void *none = NULL;

	atomic_compare_exchange_strong(anchor_of((char *)region + length / 2), &none, WANTS_ANCHOR);
}

void drop_idle_anchors(void)
{
	for (size_t i = 0; anchor_count && i < LENGTH(anchors); i++) {
		void *block = anchors[i];
		uintptr_t heap = (uintptr_t)block & -THREAD_HEAP_SIZE;

		if (block > WANTS_ANCHOR && !is_registered(heap, heap + THREAD_HEAP_SIZE) &&
		    atomic_compare_exchange_strong(&anchors[i], &block, WANTS_ANCHOR)) {
			anchor_count--;
			next_free(block);
		}
	}
}

static struct block_header *header_of(void *block)
{
	return (struct block_header *)block - 1;
}

static bool should_anchor(void *block)
{
	uintptr_t heap = (uintptr_t)block & -THREAD_HEAP_SIZE;
	void *wanted = WANTS_ANCHOR;

	if (!(header_of(block)->size_and_flags & IN_THREAD_HEAP) || *anchor_of(block) != wanted)
		return false;
	if (is_registered(heap, heap + THREAD_HEAP_SIZE))
		return true;
	atomic_compare_exchange_strong(anchor_of(block), &wanted, NULL);
	return false;
}

static bool become_anchor(void *block)
{
	void *wanted = WANTS_ANCHOR;

	/* glibc shrinks a block in place. */
	if (NEXT(realloc)(block, 1) != block || !atomic_compare_exchange_strong(anchor_of(block), &wanted, block))
		return false;
	anchor_count++;
	return true;
}

/* Gives an empty range unless the block has a mapping to itself. */
static struct fw_loss mapping_of(void *block)
{
	struct block_header *header = header_of(block);
	uintptr_t at = (uintptr_t)header;

	if (!(header->size_and_flags & OWN_MAPPING))
		return (struct fw_loss){};
	return (struct fw_loss){ FW_UNMAPPING, at - header->padding, at + (header->size_and_flags & ~FLAGS), next_serial(), 0 };
}

/* Nothing tells when the main heap will shrink, so it is measured before and after. */
static struct fw_loss measure_heap(void)
{
	uint64_t serial = __atomic_load_n(&shared.serial, __ATOMIC_ACQUIRE);

	return (struct fw_loss){ .kind = FW_UNMAPPED, .end = (uintptr_t)__atomic_load_n(&__curbrk, __ATOMIC_RELAXED), .serial = serial };
}

static void report_shrinking(struct fw_loss before)
{
	uintptr_t now = (uintptr_t)__atomic_load_n(&__curbrk, __ATOMIC_RELAXED);

	if (now < before.end) {
		before.start = page_ceiling(now);
		report_loss(before);
	}
}

static bool watches_block(void *block)
{
	return block && watches_memory() && allocator_is_glibc;
}

void free(void *block)
{
	if (!watches_block(block))
		return next_free(block);
	if (header_of(block)->size_and_flags & OWN_MAPPING)
		report_loss(mapping_of(block));
	else if (should_anchor(block) && become_anchor(block))
		return;
	struct fw_loss heap = measure_heap();
	next_free(block);
	report_shrinking(heap);
}

void *realloc(void *block, size_t size)
{
	if (!watches_block(block))
		return NEXT(realloc)(block, size);
	if (!size) {
		free(block);
		return NULL;
	}
	struct fw_loss mapping = mapping_of(block), heap = measure_heap();
	size_t had = malloc_usable_size(block);
	if (size > had && (is_registered(mapping.start, mapping.end) || should_anchor(block))) {
		/* glibc would decide whether to move it only when that is too late to report. */
		void *moved = malloc(size);

		if (moved) {
			memcpy(moved, block, had);
			free(block);
		}
		return moved;
	}
	if (mapping.end && size <= had) {
		mapping.start = page_ceiling((uintptr_t)block + size + sizeof(size_t));
		report_loss(mapping);
	}
	void *resized = NEXT(realloc)(block, size);
	report_shrinking(heap);
	return resized;
}

int malloc_trim(size_t pad)
{
	struct fw_loss heap = measure_heap();
	int result = NEXT(malloc_trim)(pad);

	report_shrinking(heap);
	return result;
}
