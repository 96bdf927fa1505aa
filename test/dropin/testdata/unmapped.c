/* Registered memory that goes away. A late request must neither crash the program nor touch what is there now. */
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "check.h"

#define PAGE ((size_t)getpagesize())
#define SIZE (16 * PAGE)
#define READ_WRITE (PROT_READ | PROT_WRITE)

static struct end near, far;
static struct ibv_mr *mr;

static void connect_ends(void)
{
	near = new_end(), far = new_end();
	join(&near, &far);
}

/* A failed request ends its connection. */
static void reconnect(void)
{
	add_qp(&near), add_qp(&far);
	join(&near, &far);
}

static char *map_at(void *at, size_t size, int flags)
{
	char *memory = mmap(at, size, READ_WRITE, MAP_ANONYMOUS | (flags & MAP_SHARED ?: MAP_PRIVATE) | flags, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

static char *registered(char *memory, size_t size)
{
	if (!near.qp)
		connect_ends();
	mr = CHECK(ibv_reg_mr(far.pd, memset(memory, 'o', size), size, ALL_ACCESS | IBV_ACCESS_MW_BIND));
	return memory;
}

static char *new_region(void)
{
	return registered(map_at(NULL, SIZE, 0), SIZE);
}

static int write_late(char *at)
{
	return write_to(&near, near.mr->lkey, strcpy(near.data, "written"), mr->rkey, at);
}

/* Returns the first byte that a Read finds, or 0 if it fails. */
static char read_late(char *at)
{
	if (read_from(&near, mr->rkey, at) == IBV_WC_SUCCESS)
		return near.data[0];
	reconnect();
	return 0;
}

static void expect_live(char *at)
{
	CHECK(write_late(at) == IBV_WC_SUCCESS && !strcmp(at, "written"));
}

/* As on a NIC: the old bytes can be read and written, and the new ones are left alone. */
static void expect_pinned(char *at)
{
	memset(at, 'n', 8);
	CHECK(read_late(at) == 'o' && write_late(at) == IBV_WC_SUCCESS && read_late(at) == 'w' && *at == 'n');
}

static void expect_swallowed(char *at)
{
	memset(at, 'n', 8);
	CHECK(write_late(at) == IBV_WC_SUCCESS && *at == 'n' && !read_late(at));
}

static void expect_refused(char *at)
{
	CHECK(write_late(at) == IBV_WC_REM_ACCESS_ERR);
	reconnect();
}

/* Goes past the C library, as a language's own runtime may. */
static long raw_call(long number, void *address, size_t size)
{
#ifdef __x86_64__
	__asm__ volatile("syscall" : "+a"(number) : "D"(address), "S"(size) : "rcx", "r11", "memory");
	return number;
#else
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = (long)address, x1 __asm__("x1") = size;

	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1) : "memory");
	return x0;
#endif
}

static bool is_mapped(char *at)
{
	return !msync(at - (uintptr_t)at % PAGE, 1, MS_ASYNC);
}

CASE(munmap_of_a_part)
{
	char *memory = new_region();

	CHECK(!munmap(memory + PAGE, PAGE) && !syscall(SYS_munmap, memory + 3 * PAGE, PAGE));
	CHECK(read_late(memory + PAGE + 8) == 'o' && write_late(memory + PAGE + 8) == IBV_WC_SUCCESS);
	expect_pinned(map_at(memory + PAGE, PAGE, MAP_FIXED));
	expect_pinned(map_at(memory + 3 * PAGE, PAGE, MAP_FIXED));
	expect_live(memory);
	expect_live(memory + 2 * PAGE);

	/* A new region at the same address has the new pages. */
	expect_live(registered(memory, SIZE) + PAGE);
}

CASE(requests_that_span_holes)
{
	char *memory = new_region(), *copy = map_at(NULL, SIZE, 0);
	struct ibv_sge all = { (uintptr_t)copy, SIZE - 100, CHECK(ibv_reg_mr(near.pd, copy, SIZE, ALL_ACCESS))->lkey };

	map_at(memory + PAGE, PAGE, MAP_FIXED);
	map_at(memory + 8 * PAGE, 8 * PAGE, MAP_FIXED);
	for (size_t i = 0; i < SIZE; i++)
		copy[i] = i % 251;
	CHECK(transfer(&near, IBV_WR_RDMA_WRITE, all, mr->rkey, memory + 100) == IBV_WC_SUCCESS);
	CHECK(!memcmp(memory + 2 * PAGE, copy + 2 * PAGE - 100, 6 * PAGE) && !memory[PAGE] && !memory[SIZE - 1]);
	memset(copy, 0, SIZE);
	CHECK(transfer(&near, IBV_WR_RDMA_READ, all, mr->rkey, memory + 100) == IBV_WC_SUCCESS);
	for (size_t i = 0; i < all.length; i++)
		CHECK(copy[i] == (char)(i % 251));
}

CASE(requests_that_were_posted_already)
{
	char *memory = new_region();
	struct ibv_sge sge = { (uintptr_t)strcpy(memory, "in time"), 8, mr->lkey };
	struct ibv_send_wr *bad_send, send = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &sge, .num_sge = 1 };

	CHECK(!ibv_post_send(far.qp, &send, &bad_send) && !ibv_post_recv(far.qp, &receive, &bad_receive));
	map_at(memory, SIZE, MAP_FIXED);
	post_receive(&near);
	expect_text(&near, "in time");
	post_text(&near, "late");
	CHECK(next_completion(&far).status == IBV_WC_SUCCESS && !*memory);
}

CASE(windows)
{
	char *memory = new_region();
	struct ibv_mw *mw = CHECK(ibv_alloc_mw(far.pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = { 0, IBV_SEND_SIGNALED, { mr, (uintptr_t)memory + PAGE, 2 * PAGE, IBV_ACCESS_REMOTE_WRITE } };

	CHECK(!ibv_bind_mw(far.qp, mw, &bind) && next_completion(&far).status == IBV_WC_SUCCESS);
	map_at(memory + PAGE, PAGE, MAP_FIXED);
	CHECK(write_to(&near, near.mr->lkey, strcpy(near.data, "written"), mw->rkey, memory + 2 * PAGE - 4) == IBV_WC_SUCCESS);
	CHECK(!memory[2 * PAGE - 4] && !strcmp(memory + 2 * PAGE, "ten"));
}

CASE(too_much_to_copy)
{
	enum { LARGE = 32 << 20 };

	expect_swallowed(map_at(registered(map_at(NULL, LARGE, 0), LARGE), LARGE, MAP_FIXED) + LARGE / 2);
}

CASE(failed_calls_change_nothing)
{
	char *memory = new_region();

	FAILS_WITH(EINVAL, munmap(memory + 1, PAGE));
	FAILS_WITH(EBADF, mmap(memory, SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED);
	FAILS_WITH(EINVAL, madvise(memory, SIZE, MADV_REMOVE));
	FAILS_WITH(EINVAL, mremap(memory, SIZE, SIZE, MREMAP_FIXED, memory + SIZE) == MAP_FAILED);
	FAILS_WITH(EINVAL, mprotect(memory, SIZE, 1 << 20));
	expect_live(memory);
}

CASE(mremap_shrinks_grows_and_moves)
{
	char *memory = new_region();

	CHECK(mremap(memory, SIZE, SIZE / 2, 0) == memory && mremap(memory, SIZE / 2, SIZE, MREMAP_MAYMOVE) == memory);
	expect_live(memory + PAGE);
	expect_pinned(memory + SIZE / 2);

	char *moved = mremap(memory, SIZE / 2, SIZE, MREMAP_MAYMOVE); /* its second half is in the way */
	CHECK(moved != MAP_FAILED && moved != memory && *moved == 'o');
	expect_refused(map_at(memory, PAGE, MAP_FIXED));
	CHECK(!*memory);

	memory = new_region();
	expect_pinned(mremap(moved, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, memory));
}

CASE(madvise_discards_private_pages_only)
{
	char *memory = new_region();

	CHECK(!madvise(memory, PAGE, MADV_DONTNEED) && !madvise(memory + PAGE, PAGE, MADV_FREE));
	expect_pinned(memory);
	expect_live(memory + PAGE);

	memory = registered(map_at(NULL, SIZE, MAP_SHARED), SIZE);
	CHECK(!madvise(memory, SIZE, MADV_DONTNEED));
	expect_live(memory);
	CHECK(!madvise(memory, PAGE, MADV_REMOVE));
	expect_refused(memory);
}

CASE(shared_memory_loses_no_write_in_silence)
{
	int segment = shmget(IPC_PRIVATE, SIZE, 0600);
	char *memory = shmat(segment, NULL, 0);

	CHECK(memory != (char *)-1 && !shmctl(segment, IPC_RMID, NULL));
	CHECK(!shmdt(registered(memory, SIZE)));
	expect_refused(memory + SIZE - 8);
}

CASE(mprotect_lasts_until_it_is_undone)
{
	char *memory = new_region();

	CHECK(!mprotect(memory, 2 * PAGE, PROT_READ) && !mprotect(memory + PAGE, PAGE, PROT_NONE));
	CHECK(read_late(memory) == 'o' && !read_late(memory + PAGE));
	expect_refused(memory);
	CHECK(!mprotect(memory, SIZE, READ_WRITE));
	expect_live(memory);
	expect_live(memory + PAGE);
}

CASE(sbrk_and_brk)
{
	connect_ends();
	sbrk(-(uintptr_t)sbrk(0) % PAGE);
	char *memory = registered(sbrk(SIZE), SIZE);

	CHECK(sbrk(-PAGE) == memory + SIZE && !brk(memory + PAGE) && !brk(memory + SIZE));
	expect_live(memory);
	expect_pinned(memory + PAGE);
	expect_pinned(memory + SIZE - PAGE);
}

enum { BLOCK = 1 << 20 };

CASE(free_and_realloc_of_mapped_blocks)
{
	mallopt(M_MMAP_THRESHOLD, BLOCK / 4);
	char *volatile block = registered(malloc(BLOCK), BLOCK), *page = block + BLOCK / 2 - (uintptr_t)block % PAGE;

	free(block);
	expect_pinned(map_at(page, PAGE, MAP_FIXED_NOREPLACE));

	block = registered(malloc(BLOCK), BLOCK), page = block - (uintptr_t)block % PAGE;
	CHECK(realloc(block, BLOCK / 2) == block);
	expect_live(block + BLOCK / 2 - 8);
	expect_pinned(map_at(page + BLOCK - PAGE, PAGE, MAP_FIXED_NOREPLACE));
	CHECK(*(char *)realloc(block, 8 * BLOCK) == 'o');
	expect_pinned(map_at(page + PAGE, PAGE, MAP_FIXED_NOREPLACE));
}

CASE(free_that_shrinks_the_heap)
{
	connect_ends();
	mallopt(M_MMAP_THRESHOLD, 16 * BLOCK);
	char *volatile room = malloc(BLOCK), *volatile block = malloc(4 * BLOCK), *volatile above = malloc(BLOCK);

	CHECK(realloc(room, BLOCK / 2) == room && malloc(BLOCK / 2 - 100000)); /* small blocks will go below */
	/* While its pages stay, a freed block is still registered, for a cache to use. */
	free(registered(block, 4 * BLOCK));
	char *again = malloc(4 * BLOCK);
	CHECK(again <= block && again + BLOCK > block);
	expect_live(block + 3 * BLOCK);
	free(again);
	free(above);
	CHECK(!is_mapped(block + 3 * BLOCK) && malloc(4 * BLOCK) == again);
	expect_swallowed(block + 3 * BLOCK);
}

static void *empty_a_thread_heap(void *unused)
{
	enum { COUNT = 10 }; /* more than one heap holds */
	char *volatile blocks[COUNT];

	for (int i = 0; i < COUNT; i++)
		blocks[i] = malloc(8 * BLOCK);
	registered(blocks[COUNT - 1], PAGE);
	for (int i = COUNT - 1; i >= 0; i--)
		free(blocks[i]);
	CHECK(is_mapped(blocks[COUNT - 1]) && write_late(blocks[COUNT - 1]) == IBV_WC_SUCCESS);
	CHECK(!ibv_dereg_mr(mr));
	return NULL;
}

CASE(free_in_a_thread)
{
	pthread_t thread;

	connect_ends();
	mallopt(M_MMAP_THRESHOLD, 16 * BLOCK);
	CHECK(!pthread_create(&thread, NULL, empty_a_thread_heap, NULL) && !pthread_join(thread, NULL));
}

CASE(behind_the_c_librarys_back)
{
	char *memory = new_region();

	CHECK(!raw_call(SYS_munmap, memory, SIZE / 2));
	expect_swallowed(map_at(memory, PAGE, MAP_FIXED_NOREPLACE));
	CHECK(write_late(memory + PAGE) == IBV_WC_SUCCESS);
	while (is_mapped(memory + PAGE))
		usleep(1000);
	expect_live(memory + SIZE / 2);
}

CASE(a_truncated_file)
{
	int file = memfd_create("data", 0);

	CHECK(!ftruncate(file, SIZE));
	char *memory = registered(mmap(NULL, SIZE, READ_WRITE, MAP_SHARED, file, 0), SIZE), byte = 0;
	CHECK(!ftruncate(file, PAGE));
	if (write_late(memory + PAGE) != IBV_WC_SUCCESS)
		reconnect();
	expect_live(memory);

	/* The program has its own page back. */
	for (CHECK(!ftruncate(file, SIZE)); byte != 'p'; usleep(1000)) {
		memory[PAGE] = 'p';
		CHECK(pread(file, &byte, 1, PAGE) == 1);
	}
}

CASE(the_programs_own_faults_still_kill_it)
{
	setrlimit(RLIMIT_CORE, &(struct rlimit){});
	CHECK(WTERMSIG(IN_CHILD(char *memory = new_region(); raw_call(SYS_munmap, memory, SIZE); *(volatile char *)memory = 0)) == SIGSEGV);
}

static atomic_bool stop;

static void *write_for_ever(void *memory)
{
	struct ibv_sge page = { (uintptr_t)memset(near.data, 'w', 4096), 4096, near.mr->lkey };

	for (size_t i = 0; !stop; i++)
		CHECK(transfer(&near, IBV_WR_RDMA_WRITE, page, mr->rkey, (char *)memory + i * 4000 % (SIZE - 4096)) == IBV_WC_SUCCESS);
	return NULL;
}

CASE(under_fire)
{
	for (int round = 0; round < 20; round++) {
		char *memory = new_region();
		pthread_t writer;

		stop = false;
		CHECK(!pthread_create(&writer, NULL, write_for_ever, memory));
		while (*(volatile char *)memory != 'w')
			usleep(100);
		for (size_t at = 0; at < SIZE; at += PAGE)
			map_at(memory + at, PAGE, MAP_FIXED);
		stop = true;
		CHECK(!pthread_join(writer, NULL) && !memchr(memory, 'w', SIZE));
	}
}
